"""The tokens of one call of generate(), as they come."""

from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from graphkiln import _core, _text


@dataclass(frozen=True)
class Candidate:
    """One of the likeliest tokens at some place, with its text if the model has a tokenizer."""

    id: int
    text: str | None
    logprob: float


@dataclass(frozen=True)
class Token:
    """One generated token.

    Attributes:
        row: The number of the prompt that it continues.
        id: Its number in the vocabulary.
        text: What it adds to the text, or None where the model has no tokenizer.
        ending: On the last of a row, why it is: "stop", "length" or "capacity".
        logprob: With `logprobs`, the model's own, before any penalty or temperature.
        top_logprobs: With `logprobs`, that many of the likeliest tokens at its place.
        segment: With Whisper's timestamps, the seconds at which its segment starts and ends.
    """

    row: int
    id: int
    text: str | None
    ending: str | None
    logprob: float | None = None
    top_logprobs: tuple[Candidate, ...] = ()
    segment: tuple[float, float] | None = None


@dataclass(frozen=True)
class Usage:
    """The tokens of all the rows of a call, so far.

    Attributes:
        prompt_tokens: Those of the prompts.
        completion_tokens: Those that the stream has handed out.
        cached_tokens: Those of the prompts that were in the KV cache already.
    """

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


class Stream:
    """An iterator over tokens, for `for` or `async for`.

    One thread at a time may read it, and any may cancel it.
    """

    def __init__(self, generation: _core.Generation, tokenizer: Path | None, spells: bool) -> None:
        self._generation = generation
        self._open_rows = {
            row: _text.continuation(tokenizer, x, generation.stop_strings) if tokenizer else None
            for row, x in enumerate(generation.prompts)
        }
        self._spell = _text.speller(tokenizer) if tokenizer and spells else None
        self._ready: deque[Token] = deque()
        self._completion_tokens = 0
        self._is_cancelled = False

    @property
    def usage(self) -> Usage:
        generation = self._generation
        return Usage(generation.prompt_tokens, self._completion_tokens, generation.reused_tokens)

    def cancel(self) -> None:
        """Ends the iteration, and the work for it."""
        self._is_cancelled = True
        self._generation.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Token:
        while self._must_fetch():
            self._fetch(waits=True)
        return self._hand_out(StopIteration)

    async def __anext__(self) -> Token:
        while self._must_fetch():
            await _until_readable(self._generation.descriptor())
            self._fetch(waits=False)
        return self._hand_out(StopAsyncIteration)

    def _must_fetch(self) -> bool:
        return not self._ready and not self._generation.has_ended

    def _hand_out(self, end: type[Exception]) -> Token:
        if self._is_cancelled or not self._ready:
            raise end
        self._completion_tokens += 1
        return self._ready.popleft()

    def _fetch(self, waits: bool) -> None:
        for row, token, ending, has_text, logprob, top, segment in self._generation.next(waits):
            if row not in self._open_rows:
                continue
            text, has_stopped = None, False
            if continuation := self._open_rows[row]:
                text, has_stopped = continuation(token, has_text, bool(ending))
            if has_stopped:
                self._generation.drop_row(row)
                del self._open_rows[row]
            likeliest = tuple(
                Candidate(x, self._spell(x) if self._spell else None, p) for x, p in top
            )
            why = "stop" if has_stopped else ending or None
            self._ready.append(Token(row, token, text, why, logprob, likeliest, segment))


async def _until_readable(descriptor: int) -> None:
    import asyncio  # It takes longer to import than this package does.

    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(descriptor)
