"""The routes of encoders: OpenAI's /v1/embeddings, and Cohere's /v1/rerank."""

import base64
import math
import uuid
from argparse import Namespace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from starlette.responses import Response

from graphkiln._program import Program
from graphkiln._serve.batcher import Batcher
from graphkiln._serve.encoder import Encoder
from graphkiln._serve.errors import Refusal, json_response
from graphkiln._serve.fields import REQUIRED, Fields, as_inputs, bad_field, limit_inputs
from graphkiln._serve.folder import ModelFolder
from graphkiln._serve.metrics import Metrics
from graphkiln._serve.tokens import Row, RowMaker

EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
QUICK_SECONDS = 0.002  # Changing threads twice would add a fifth to such a run.


def require_finite(number: np.float32) -> np.float32:
    if not math.isfinite(number):
        raise Refusal(500, "the model's answer holds a NaN or an infinity")
    return number


def normalised(vector: NDArray[np.float32]) -> NDArray[np.float32]:
    """On the host, so that the length is 1 to float32's precision whatever the model's is."""
    return vector / (math.sqrt(require_finite(vector.dot(vector))) or 1)


class EncoderRoutes:
    def __init__(
        self,
        name: str,
        program: Program,
        rows: RowMaker,
        folder: ModelFolder,
        settings: Namespace,
        metrics: Metrics,
    ) -> None:
        self._name, self._rows, self._max_inputs = name, rows, settings.max_inputs
        self._prompt_tokens = metrics.prompt_tokens.labels(name)
        encoder = Encoder(name, program, rows.vocabulary_size, rows.max_length)
        self._batcher = Batcher(
            encoder, metrics, name, encoder.budget, encoder.threads, quick=QUICK_SECONDS
        )
        config = folder.read("config_sentence_transformers.json")
        self._prompts = config.get("prompts") or {}
        self._default_prompt = config.get("default_prompt_name")
        self._width = encoder.width
        self._default_width = min(config.get("truncate_dim") or encoder.width, encoder.width)

    async def embed(self, fields: Fields) -> Response:
        given = fields.take("input", str, list, default=REQUIRED)
        inputs: list[Any] = as_inputs("input", given, self._max_inputs)
        encoding = fields.choice("encoding_format", ("float", "base64"), "float")
        width = fields.number("dimensions", int, 1, self._width, self._default_width)
        truncates = fields.take("truncate", bool, default=False)
        prompt = self._take_prompt(fields) if isinstance(inputs[0], str) else None
        fields.refuse_the_rest(ignored=["user"])

        if prompt is None:
            rows = self._rows.of_tokens(inputs, truncates)
        else:
            rows = await self._rows.of_texts(inputs, prompt, truncates)
        vectors, tokens = await self._run(rows)
        values: list[Any] = [normalised(vector[:width]) for vector in vectors]
        if encoding == "base64":
            values = [base64.b64encode(vector).decode() for vector in values]
        data = [{"object": "embedding", "index": i, "embedding": x} for i, x in enumerate(values)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return json_response({"object": "list", "data": data, "model": self._name, "usage": usage})

    async def rerank(self, fields: Fields) -> Response:
        query = self._take_prompt(fields) + fields.take("query", str, default=REQUIRED)
        documents = fields.take("documents", list, default=REQUIRED)
        limit_inputs("documents", len(documents), self._max_inputs)
        texts: list[Any] = [x.get("text") if isinstance(x, dict) else x for x in documents]
        if not texts or not all(isinstance(text, str) for text in texts):
            raise bad_field("documents", "must hold one or more strings, or objects with a 'text'")
        top_n = fields.number("top_n", int, 1)
        returns_documents = fields.take("return_documents", bool)
        most_of_document = fields.number("max_tokens_per_doc", int, 1)
        truncates = fields.take("truncate", bool, default=most_of_document is not None)
        fields.refuse_the_rest(neutral={"rank_fields": ["text"]})

        rows = await self._rows.of_pairs(query, texts, truncates, most_of_document)
        vectors, tokens = await self._run(rows)
        scores = [require_finite(vector[0]) for vector in vectors]
        results: list[dict[str, Any]] = []
        for index in sorted(range(len(scores)), key=lambda index: -scores[index])[:top_n]:
            results.append({"index": index, "relevance_score": scores[index]})
            if returns_documents:
                results[-1]["document"] = {"text": texts[index]}
        return json_response(
            {
                "id": uuid.uuid4().hex,
                "model": self._name,
                "results": results,
                "meta": {"tokens": {"input_tokens": tokens}},
                "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            }
        )

    def _take_prompt(self, fields: Fields) -> str:
        name = fields.choice("prompt_name", self._prompts, self._default_prompt)
        return self._prompts.get(name) or ""

    async def _run(self, rows: list[Row]) -> tuple[list[NDArray[np.float32]], int]:
        """A vector for each row, and the number of their tokens."""
        vectors = await self._batcher.submit(rows)
        tokens = sum(len(row.ids) for row in rows)
        self._prompt_tokens.inc(tokens)
        return vectors, tokens
