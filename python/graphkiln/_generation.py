"""Generating tokens with an exported decoder."""

import array
import contextlib
import functools
import json
import operator
import pathlib
import warnings
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, Unpack

from graphkiln import _arrays, _core, _hub, _text
from graphkiln._chat import ChatTemplate, Message
from graphkiln._core import InputError
from graphkiln._options import Options, Path, make_request
from graphkiln._program import progress_line
from graphkiln._stream import Stream

Prompt = str | Sequence[int]


class Generator:
    """A decoder that is compiled to generate. Threads may use it at once.

    Args:
        model: An exported folder, the decoder's file, or a name on the hub.
        options: As for compile(). graphkiln.Options lists them.
    """

    def __init__(self, model: Path, **options: Unpack[Options]) -> None:
        request = make_request(options)
        model = _hub.fetch(model, generates=True)
        with progress_line() as meter:
            self._compiled = _core.Generator.compile(model, request, meter)

    @property
    def target(self) -> str:
        """Where it runs: "gpu", "cpu" or "ref"."""
        return self._compiled.target

    @property
    def held_pages(self) -> int:
        """The pages of the KV cache, of 64 tokens each, that running requests hold."""
        return self._compiled.held_pages

    @property
    def peak_bytes(self) -> int:
        """The most memory that it has had, as `memory_limit` counts it."""
        return self._compiled.peak_bytes

    @property
    def has_chat_template(self) -> bool:
        """Whether it takes `messages`."""
        return self._compiled.tokenizer is not None and bool(self._chat_template)

    @property
    def _tokenizer(self) -> pathlib.Path:
        if self._compiled.tokenizer is None:
            raise InputError("there is no tokenizer.json beside the model; give tokens")
        return self._compiled.tokenizer

    @functools.cached_property
    def _chat_template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer.parent)

    def _tokens_of(self, prompt: Prompt) -> list[int]:
        if not isinstance(prompt, str):
            return _as_tokens(prompt, "a prompt")
        if not prompt:
            return []
        return _text.encode(self._tokenizer, prompt, self._compiled.adds_special_tokens)

    def _tokens_of_chats(self, messages: Any, variables: Mapping[str, Any]) -> list[list[int]]:
        is_batch = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list)
        chats = messages if is_batch else [messages]
        # A template writes the special tokens itself.
        texts = (self._chat_template.render(chat, variables) for chat in chats)
        return [_text.encode(self._tokenizer, text, False) for text in texts]

    def _start(
        self, prompts: list[list[int]], inputs: Mapping[str, Any], settings: _core.Settings
    ) -> Stream:
        settings.finds_stop_strings = self._compiled.tokenizer is not None
        tensors = {name: _arrays.take_to_host(x, None) for name, x in inputs.items()}
        generation = self._compiled.start(prompts, tensors, settings)
        for message in generation.warnings:
            warnings.warn(message, stacklevel=3)
        return Stream(generation, self._compiled.tokenizer, bool(settings.logprobs))


def _as_tokens(values: Any, what: str) -> list[int]:
    tokens = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(tokens, Sequence):
        with contextlib.suppress(TypeError, OverflowError):
            return array.array("q", list(tokens)).tolist()
    raise InputError(f"{what} must be a list of tokens, found {values!r:.80}")


def _as_json(name: str, value: Any) -> str:
    try:
        return json.dumps(value, default=lambda x: x.tolist())
    except (AttributeError, TypeError):
        raise InputError(f"'{name}' must be as JSON would hold it, found {value!r:.80}") from None


def _as_batch(prompt: Any) -> list[Prompt]:
    if prompt is None:
        return []
    items = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    is_list = isinstance(items, Sequence) and not isinstance(items, str)
    return list(items) if is_list and items and not isinstance(items[0], Integral) else [items]


def _as_stops(stop: Any) -> list[str]:
    stops = [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, Sequence) or not all(isinstance(x, str) and x for x in stops):
        raise InputError(f"stop must be strings that are not empty, found {stop!r:.80}")
    return list(stops)


def generate(
    model: Path | Generator,
    prompt: Prompt | Sequence[Prompt] | None = None,
    *,
    messages: Sequence[Message] | Sequence[Sequence[Message]] | None = None,
    template_variables: Mapping[str, Any] | None = None,
    inputs: Mapping[str, Any] | None = None,
    max_new_tokens: int | None = None,
    capacity: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int | None = None,
    stop_tokens: Sequence[int] | None = None,
    stop: str | Sequence[str] | None = None,
    logprobs: int | None = None,
    **overrides: Any,
) -> Stream:
    """Continues a prompt, or several at once. The iterator may be dropped at any point.

    Calls from any thread join one running batch. Tokens are drawn only if `temperature`,
    `top_k`, `top_p`, `min_p` or `do_sample` is given. What the caller leaves open follows
    the settings in the model's folder.

    Args:
        model: A Generator, or the path from which to make one with default options.
        prompt: Text or tokens, or a list of either. An encoder that takes `inputs` needs none.
        messages: In the place of a prompt, a chat for the folder's template, or a list of chats.
        template_variables: What else the template reads, such as `tools` or `enable_thinking`.
        inputs: The encoder's, such as Whisper's input_features.
        max_new_tokens: For each prompt. By default all that `capacity` holds, or the folder's
            length, or 256.
        capacity: The most tokens in the KV cache, the prompt among them.
        temperature: Divides the logits. Zero takes the likeliest.
        top_k: Samples among this many of the likeliest tokens.
        top_p: Samples among the likeliest tokens that have this total probability.
        repetition_penalty: Above 1, it penalises the tokens that have already appeared.
        seed: The same one draws the same tokens. Without one, each call draws others.
        stop_tokens: Instead of those in generation_config.json.
        stop: Strings at which the text ends. They are left out of it.
        logprobs: Gives each token its log-probability, and this many of the likeliest tokens.
        overrides: Other settings of generation_config.json, such as `num_beams`, `min_p`,
            `language` or `return_timestamps`. None switches one off.
    """
    settings = _core.Settings()
    settings.max_new_tokens, settings.capacity = max_new_tokens, capacity
    settings.temperature, settings.top_k, settings.top_p = temperature, top_k, top_p
    settings.repetition_penalty = repetition_penalty
    settings.seed = None if seed is None else operator.index(seed) % 2**64
    settings.logprobs = logprobs
    if stop is not None:
        overrides["stop_strings"] = _as_stops(stop)
    settings.overrides = {name: _as_json(name, value) for name, value in overrides.items()}
    settings.stop_tokens = None if stop_tokens is None else _as_tokens(stop_tokens, "stop_tokens")
    generator = model if isinstance(model, Generator) else Generator(model)
    if messages is None:
        prompts = list(map(generator._tokens_of, _as_batch(prompt)))
    elif prompt is None:
        prompts = generator._tokens_of_chats(messages, template_variables or {})
    else:
        raise InputError("give a prompt or messages, and not both")
    return generator._start(prompts, inputs or {}, settings)
