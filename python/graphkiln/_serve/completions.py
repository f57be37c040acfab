"""The routes of decoders: OpenAI's /v1/completions and /v1/chat/completions."""

import asyncio
import time
import uuid
import warnings
from argparse import Namespace
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from starlette.responses import Response

from graphkiln import _text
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
# Without max_tokens, OpenAI's completions have so many tokens, and a chat may fill the context.
COMPLETION_TOKENS = 16
USUAL_CONTEXT = 8192  # For a folder that states none.
MOST_CHOICES, MOST_LOGPROBS, MOST_BIASES = 128, 20, 1024
MOST_STOPS, MOST_STOP_CHARACTERS = 16, 256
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


def is_decoder(inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> bool:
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


def read_messages(entries: list[Any], most: int) -> list[dict[str, str]]:
    if not entries:
        raise bad_field("messages", "must not be empty")
    limit_inputs("messages", len(entries), most)
    contents = [entry.get("content") for entry in entries if isinstance(entry, dict)]
    limit_inputs("content", sum(len(x) for x in contents if isinstance(x, list)), most)
    return [*map(read_message, entries)]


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


def take_chat_logprobs(fields: Fields) -> int | None:
    count: int = fields.number("top_logprobs", int, 0, MOST_LOGPROBS, default=0)
    if fields.take("logprobs", bool):
        return count
    if count:
        raise bad_field("top_logprobs", "needs 'logprobs' to be true")
    return None


async def in_bursts(stream: Stream) -> AsyncGenerator[list[Token], None]:
    """All the tokens that have come since the last burst, so a busy server writes less often."""
    ready: list[Token] = []
    arrived = asyncio.Event()

    async def read() -> None:
        async for token in stream:
            ready.append(token)
            arrived.set()

    reader = asyncio.create_task(read())
    reader.add_done_callback(lambda _: arrived.set())
    try:
        while ready or not reader.done():
            await arrived.wait()
            arrived.clear()
            if burst := ready[:]:
                ready.clear()
                yield burst
        reader.result()
    finally:
        reader.cancel()
        stream.cancel()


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
    def __init__(
        self, name: str, folder: ModelFolder, tokenizer: Path, settings: Namespace, metrics: Metrics
    ) -> None:
        self._name, self._max_inputs = name, settings.max_inputs
        self._generator = Generator(folder.file, **settings.options)
        self.target = self._generator.target
        self.has_chat_template = self._generator.has_chat_template
        config = folder.read("genai_config.json").get("search", {})
        config |= folder.read("generation_config.json")
        self._samples = config.get("do_sample")
        self._context = positions_of(folder) or USUAL_CONTEXT
        self._most_characters = most_characters(self._context)
        self._spell = _text.speller(tokenizer)
        self._prompt_tokens = metrics.prompt_tokens.labels(name)
        self._generated_tokens = metrics.generated_tokens.labels(name)
        self._cached_tokens = metrics.cached_tokens.labels(name)
        metrics.kv_cache_pages.labels(name).set_function(lambda: self._generator.held_pages)
        self._first_token_seconds = metrics.first_token_seconds.labels(name)

    async def complete(self, fields: Fields) -> Response | Events:
        given = fields.take("prompt", str, list, default=REQUIRED)
        prompts = as_inputs("prompt", given, self._max_inputs)
        self._limit_characters("prompt", max(map(len, prompts)))
        choices = fields.number("n", int, 1, MOST_CHOICES, default=1)
        limit_inputs("n", choices * len(prompts), self._max_inputs)
        keywords = {
            "prompt": [prompt for prompt in prompts for _ in range(choices)],
            "max_new_tokens": fields.number("max_tokens", int, 1, default=COMPLETION_TOKENS),
            "logprobs": fields.number("logprobs", int, 0, MOST_LOGPROBS),
        }
        return await self._answer(fields, keywords, choices, CompletionForm)

    async def chat(self, fields: Fields) -> Response | Events:
        messages = read_messages(fields.take("messages", list, default=REQUIRED), self._max_inputs)
        variables = fields.take("chat_template_kwargs", dict, default={})
        size = sum(len(text) for message in messages for text in message.values())
        self._limit_characters("messages", size + len(repr(variables)))
        choices = fields.number("n", int, 1, MOST_CHOICES, default=1)
        limit_inputs("n", choices, self._max_inputs)
        most_tokens = fields.number("max_tokens", int, 1)
        keywords = {
            "messages": [messages] * choices,
            "template_variables": variables,
            "max_new_tokens": fields.number("max_completion_tokens", int, 1, default=most_tokens),
            "max_length": self._context,  # A number of new tokens takes precedence.
            "logprobs": take_chat_logprobs(fields),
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
            "min_p": fields.number("min_p", float, 0, 1),
            "do_sample": self._samples or None,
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
        fields.refuse_the_rest(IGNORED, NEUTRAL)

        spell = None if keywords["logprobs"] is None else self._spell
        order = Order(keywords, choices, form(spell), time.monotonic())
        stream = await asyncio.to_thread(lambda: generate(self._generator, **keywords))
        if streams:
            return self._events(order, stream, streams_usage)
        async with aclosing(self._read(order, stream)) as bursts:
            tokens = [token async for burst in bursts for token in burst]
        answer = self._envelope(form.id_prefix, form.whole_object)
        answer["choices"] = [*map(order.form.whole, by_row(tokens))]
        return json_response(answer | {"usage": usage_of(order, stream)})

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
        self._cached_tokens.inc(stream.usage.cached_tokens // order.choices)


def usage_of(order: Order, stream: Stream) -> Message:
    """A prompt counts once, however many choices it has."""
    usage = stream.usage
    read, cached = usage.prompt_tokens // order.choices, usage.cached_tokens // order.choices
    return {
        "prompt_tokens": read,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": read + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
