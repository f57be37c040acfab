"""Opens a model, and finds out which routes it has."""

import asyncio
import logging
import time
from argparse import Namespace
from collections.abc import Awaitable, Callable
from pathlib import Path

from starlette.responses import Response

from graphkiln import _hub
from graphkiln._core import InputError, Source
from graphkiln._options import make_request
from graphkiln._program import Program, build, describe, source_of
from graphkiln._serve import completions, embeddings
from graphkiln._serve.encoder import require_token_inputs
from graphkiln._serve.fields import Fields
from graphkiln._serve.folder import ModelFolder
from graphkiln._serve.heads import HeadBuilder, choose_head
from graphkiln._serve.metrics import Metrics
from graphkiln._serve.tensors import TensorRoutes
from graphkiln._serve.tokens import RowMaker
from graphkiln._serve.traffic import Events

TextRoutes = dict[str, Callable[[Fields], Awaitable[Response | Events]]]
TEXT_PATHS = (embeddings.EMBEDDINGS, embeddings.RERANK, completions.COMPLETIONS, completions.CHAT)


class ServedModel:
    def __init__(self, name: str, model: str, settings: Namespace, metrics: Metrics) -> None:
        self.name, self.created = name, int(time.time())
        self.folder = ModelFolder(Path(_hub.fetch(model, generates=True)))
        self._settings, self._metrics = settings, metrics
        self._request = make_request(settings.options)
        self._source = source_of(self.folder.file, self._request)
        self.text_routes: TextRoutes = {}
        try:
            self.text_routes = self._open_text()
        except InputError as error:
            if Path(model).name != self.folder.file.name:
                raise
            # Whoever names a file may want only its tensors, whatever lies beside it.
            logging.getLogger("graphkiln").warning("%s takes only tensors: %s", name, error)
        # A second program holds the weights a second time, so it waits until it is asked for.
        is_wanted = not self.text_routes or settings.max_batch > 1 or settings.warm_up
        self._tensors = self._open_tensors() if is_wanted else None
        self._opening: asyncio.Task[TensorRoutes] | None = None

    async def tensors(self) -> TensorRoutes:
        if not self._tensors:
            if not self._opening or (self._opening.done() and self._opening.exception()):
                self._opening = asyncio.create_task(asyncio.to_thread(self._open_tensors))
            self._tensors = await asyncio.shield(self._opening)
        return self._tensors

    def _open_tensors(self) -> TensorRoutes:
        return TensorRoutes(self.name, self._compile(self._source), self._settings, self._metrics)

    def _compile(self, source: Source) -> Program:
        program = build(source, self._request)
        self.target = program.target
        return program

    def _open_text(self) -> TextRoutes:
        folder = self.folder
        if not (tokenizer := folder.find("tokenizer.json")):
            return {}
        inputs = describe(self._source.inputs(self._request))
        outputs = describe(self._source.stated_outputs)
        if completions.is_decoder(inputs, outputs):
            decoder = completions.DecoderRoutes(
                self.name, folder, tokenizer, self._settings, self._metrics
            )
            self.target = decoder.target
            chat = {completions.CHAT: decoder.chat} if decoder.has_chat_template else {}
            return {completions.COMPLETIONS: decoder.complete, **chat}
        try:
            if not (head := choose_head(folder, outputs)):
                return {}
            require_token_inputs(inputs)
            rows = RowMaker(folder, tokenizer, takes_pairs=head.scores)
            source = HeadBuilder(self._source, folder, [info.name for info in inputs]).build(head)
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"the settings beside {folder.file} are malformed: {error!r}"
            ) from None
        routes = embeddings.EncoderRoutes(
            self.name, self._compile(source), rows, folder, self._settings, self._metrics
        )
        if head.scores:
            return {embeddings.RERANK: routes.rerank}
        return {embeddings.EMBEDDINGS: routes.embed}
