"""A model's routes for tensors, under /v2/models/NAME."""

from argparse import Namespace
from contextlib import suppress
from typing import Any

from starlette.responses import Response

from graphkiln._core import InputError
from graphkiln._program import Program
from graphkiln._serve import protocol
from graphkiln._serve.batcher import Batcher
from graphkiln._serve.joiner import Joiner, Unjoined
from graphkiln._serve.metrics import Metrics
from graphkiln._serve.traffic import off_the_loop

PLATFORM = "onnx_onnxv1"


class TensorRoutes:
    def __init__(self, name: str, program: Program, settings: Namespace, metrics: Metrics) -> None:
        self.name, self.program = name, program
        for info in (*program.inputs, *program.outputs):
            protocol.describe(info)  # Refuses what the protocol cannot carry.
        sizes, runner = dict(settings.warm_up), Unjoined(program)
        if settings.max_batch > 1:
            runner = Joiner(program, settings.mask)
            runner.require_independence(sizes)
        # Inputs that are made up may not suit a model, unless their sizes were chosen for it.
        with suppress(*[] if sizes else [InputError]):
            program.warm_up(sizes)
        delay = settings.batch_delay / 1000
        self._batcher = Batcher(runner, metrics, name, settings.max_batch, delay=delay)

    def metadata(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "versions": ["1"],
            "platform": PLATFORM,
            "inputs": [*map(protocol.describe, self.program.inputs)],
            "outputs": [*map(protocol.describe, self.program.outputs)],
        }

    def configuration(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "platform": PLATFORM,
            "backend": "graphkiln",
            "max_batch_size": 0,  # To Triton's clients, this says that "dims" has every axis.
            "input": [*map(protocol.configuration, self.program.inputs)],
            "output": [*map(protocol.configuration, self.program.outputs)],
        }

    async def infer(self, body: bytes, json_length: str | None) -> Response:
        sides = self.program.inputs, self.program.outputs
        query = await off_the_loop(len(body), protocol.read_query, body, json_length, *sides)
        (results,) = await self._batcher.submit([query.inputs])
        size = sum(results[name].nbytes for name in query.outputs)
        answer, length = await off_the_loop(size, protocol.write_answer, self.name, query, results)
        if length is None:
            return Response(answer, media_type="application/json")
        headers = {protocol.JSON_LENGTH: str(length)}
        return Response(answer, headers=headers, media_type="application/octet-stream")
