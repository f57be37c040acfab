"""The routes of decoders: OpenAI's /v1/completions and /v1/chat/completions."""

import asyncio
import functools
import threading
import time
import uuid
import warnings
from argparse import Namespace
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

from graphkiln._generation import Generator, generate
from graphkiln._program import TensorInfo
from graphkiln._serve.choices import ChatForm, CompletionForm, Message
from graphkiln._serve.errors import Refusal, json_response
from graphkiln._serve.fields import REQUIRED, Fields, as_inputs, bad_field, limit_inputs
from graphkiln._serve.folder import ModelFolder
from graphkiln._serve.metrics import Metrics
from graphkiln._serve.tokens import most_characters, positions_of
from graphkiln._serve.traffic import Events
from graphkiln._stream import Stream, Token

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
# Where a request gives no max_tokens. The first is OpenAI's.
COMPLETION_TOKENS, CHAT_TOKENS = 16, 4096
MOST_LOGPROBS, MOST_BIASES, MOST_STOPS, MOST_STOP_CHARACTERS = 20, 1024, 16, 256
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
# OpenAI's fields that cannot change an answer, and the values of others that ask for nothing.
IGNORED = ("user", "metadata", "safety_identifier", "prompt_cache_key", "parallel_tool_calls")
NEUTRAL = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "best_of": 1,
    "echo": False,
    "suffix": "",
    "tools": [],
    "tool_choice": "none",
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "service_tier": "auto",
    "store": False,
}

# generate() warns of a text that is cut short, which a client learns from its finish_reason.
warnings.filterwarnings("ignore", module=__name__)


def is_decoder(
    inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]
) -> bool:
    """It takes a KV cache, and gives logits for each token."""
    has_cache = any(len(info.shape or ()) > 2 for info in inputs)
    return has_cache and any(x.name == "logits" and len(x.shape or ()) != 2 for x in outputs)


def read_message(members: Any) -> dict[str, str]:
    message = Fields(members, "a message")
    role = ROLES[message.choice("role", ROLES, REQUIRED)]
    content = message.take("content", str, list, default=REQUIRED)
    name = message.take("name", str)
    message.refuse_the_rest(ignored=["annotations"], neutral={"tool_calls": []})
    if isinstance(content, list):
        parts = [Fields(part, "a part of a message") for part in content]
        for part in parts:
            part.choice("type", ["text"], REQUIRED)
        content = "\n".join(part.take("text", str, default=REQUIRED) for part in parts)
    return {"role": role, "content": content} | ({"name": name} if name else {})


def take_stops(fields: Fields) -> list[str]:
    given = fields.take("stop", str, list, default=[])
    stops = [given] if isinstance(given, str) else given
    are_short = all(isinstance(x, str) and len(x) <= MOST_STOP_CHARACTERS for x in stops)
    if len(stops) > MOST_STOPS or not are_short:
        limits = f"{MOST_STOPS} strings of at most {MOST_STOP_CHARACTERS} characters"
        raise bad_field("stop", f"may hold up to {limits}")
    return [stop for stop in stops if stop]


def take_biases(fields: Fields) -> list[Any] | None:
    """OpenAI's logit_bias, as transformers' sequence_bias."""
    given = fields.take("logit_bias", dict, default={})
    if len(given) > MOST_BIASES or not all(key.isdecimal() and len(key) < 10 for key in given):
        raise bad_field("logit_bias", f"may map up to {MOST_BIASES} token ids to numbers")
    biases = Fields(given)
    return [[[int(key)], biases.number(key, float, -100, 100, 0)] for key in given] or None


async def in_bursts(stream: Stream) -> AsyncGenerator[list[Token], None]:
    """All the tokens that have come since the last burst, so a busy server writes less often."""
    ready: list[Token] = []
    arrived, loop = asyncio.Event(), asyncio.get_running_loop()
    reader: asyncio.Future[None] = loop.create_future()

    def read() -> None:
        try:
            for token in stream:
                ready.append(token)
                loop.call_soon_threadsafe(arrived.set)
            loop.call_soon_threadsafe(reader.set_result, None)
        except Exception as error:
            loop.call_soon_threadsafe(reader.set_exception, error)

    reader.add_done_callback(lambda _: arrived.set())
    with stream:
        threading.Thread(target=read, daemon=True).start()
        while ready or not reader.done():
            await arrived.wait()
            arrived.clear()
            if burst := ready[:]:
                del ready[: len(burst)]
                yield burst
        reader.result()


def by_row(tokens: list[Token]) -> list[list[Token]]:
    rows: dict[int, list[Token]] = {}
    for token in tokens:
        rows.setdefault(token.row, []).append(token)
    return [rows[row] for row in sorted(rows)]


@dataclass(frozen=True)
class Order:
    """What a request asks for."""

    keywords: dict[str, Any]  # For generate().
    choices: int  # For each prompt.
    form: CompletionForm
    arrival: float


class DecoderRoutes:
    def __init__(self, name: str, folder: ModelFolder, settings: Namespace, metrics: Metrics) -> None:
        self._name, self._max_inputs = name, settings.max_inputs
        self._generator = Generator(folder.file, **settings.options)
        self.target = self._generator.target
        self.has_chat_template = self._generator.has_chat_template
        config = folder.read("genai_config.json").get("search", {})
        config |= folder.read("generation_config.json")
        self._samples, self._stated_tokens = config.get("do_sample"), config.get("max_new_tokens")
        self._most_characters = most_characters(positions_of(folder) or 0)
        self._tokenizer = folder.tokenizer
        self._prompt_tokens = metrics.prompt_tokens.labels(name)
        self._generated_tokens = metrics.generated_tokens.labels(name)
        self._first_token_seconds = metrics.first_token_seconds.labels(name)

    async def complete(self, fields: Fields) -> Response | Events:
        given = fields.take("prompt", str, list, default=REQUIRED)
        prompts = as_inputs("prompt", given, self._max_inputs)
        self._limit_characters("prompt", max(map(len, prompts)))
        choices = fields.number("n", int, 1, default=1)
        limit_inputs("n", choices * len(prompts), self._max_inputs)
        keywords = {
            "prompt": [prompt for prompt in prompts for _ in range(choices)],
            "max_new_tokens": fields.number("max_tokens", int, 1, default=COMPLETION_TOKENS),
        }
        return await self._answer(fields, keywords, choices, CompletionForm)

    async def chat(self, fields: Fields) -> Response | Events:
        messages = [*map(read_message, fields.take("messages", list, default=REQUIRED))]
        if not messages:
            raise bad_field("messages", "must not be empty")
        self._limit_characters("messages", sum(len(x["content"]) for x in messages))
        choices = fields.number("n", int, 1, default=1)
        limit_inputs("n", choices, self._max_inputs)
        most_tokens = fields.number("max_tokens", int, 1, default=self._stated_tokens or CHAT_TOKENS)
        keywords = {
            "messages": [messages] * choices,
            "template_variables": fields.take("chat_template_kwargs", dict),
            "max_new_tokens": fields.number("max_completion_tokens", int, 1, default=most_tokens),
        }
        return await self._answer(fields, keywords, choices, ChatForm)

    def _limit_characters(self, param: str, count: int) -> None:
        if count > self._most_characters:
            message = f"'{param}' has a length of {count}, and may have {self._most_characters}"
            raise Refusal(400, message, param=param, code="context_length_exceeded")

    def _take_sampling(self, fields: Fields) -> dict[str, Any]:
        given = {
            "temperature": fields.number("temperature", float, 0),
            "top_p": fields.number("top_p", float, 0, 1),
            "top_k": fields.number("top_k", int, 1),
            "repetition_penalty": fields.number("repetition_penalty", float, 0),
            "seed": fields.take("seed", int),
            "stop": take_stops(fields),
            "stop_tokens": [] if fields.take("ignore_eos", bool) else None,
            "sequence_bias": take_biases(fields),
        }
        return {name: value for name, value in given.items() if value is not None}

    async def _answer(
        self, fields: Fields, keywords: dict[str, Any], choices: int, form: type[CompletionForm]
    ) -> Response | Events:
        streams = fields.take("stream", bool)
        options = Fields(fields.take("stream_options", dict, default={}))
        streams_usage = options.take("include_usage", bool, default=False)
        options.refuse_the_rest(neutral={"include_obfuscation": False})
        keywords |= self._take_sampling(fields)
        fields.refuse_the_rest(IGNORED, NEUTRAL | {"logprobs": False})

        spell = functools.partial(self._spell) if "logprobs" in keywords else None
        order = Order(keywords, choices, form(spell), time.monotonic())
        stream = await asyncio.to_thread(lambda: generate(self._generator, **keywords))
        if streams:
            return self._events(order, stream, streams_usage)
        async with aclosing(self._read(order, stream)) as bursts:
            tokens = [token async for burst in bursts for token in burst]
        answer = self._envelope(form.id_prefix, form.whole_object)
        answer["choices"] = [*map(order.form.whole, by_row(tokens))]
        return json_response(answer | {"usage": usage_of(order, stream)})

    def _spell(self, token: int) -> str:
        return str(self._tokenizer.decode([token], skip_special_tokens=False))

    def _envelope(self, id_prefix: str, kind: str) -> Message:
        identifier = f"{id_prefix}-{uuid.uuid4().hex}"
        return {"id": identifier, "object": kind, "created": int(time.time()), "model": self._name}

    async def _events(self, order: Order, stream: Stream, with_usage: bool) -> Events:
        envelope = self._envelope(order.form.id_prefix, order.form.chunk_object)
        envelope |= {"usage": None} if with_usage else {}
        async with aclosing(self._read(order, stream)) as bursts:
            async for burst in bursts:
                choices = [choice for token in burst for choice in order.form.chunks([token])]
                if choices:
                    yield [envelope | {"choices": [choice]} for choice in choices]
        if with_usage:
            yield [envelope | {"choices": [], "usage": usage_of(order, stream)}]

    async def _read(self, order: Order, stream: Stream) -> AsyncGenerator[list[Token], None]:
        self._prompt_tokens.inc(stream.usage.prompt_tokens // order.choices)
        is_first = True
        async with aclosing(in_bursts(stream)) as bursts:
            async for burst in bursts:
                if is_first:
                    self._first_token_seconds.observe(time.monotonic() - order.arrival)
                    is_first = False
                self._generated_tokens.inc(len(burst))
                yield burst


def usage_of(order: Order, stream: Stream) -> Message:
    """A prompt counts once, however many choices it has."""
    read, made = stream.usage.prompt_tokens // order.choices, stream.usage.completion_tokens
    return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}
