"""The tokens of one call of generate(), as they come."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from graphkiln import _core, _text


@dataclass(frozen=True)
class Token:
    """One generated token.

    Attributes:
        row: The number of the prompt that it continues.
        id: Its number in the vocabulary.
        text: What it adds to the text, or None where the model has no tokenizer.
        ending: On the last of a row, why it is: "stop", "length" or "capacity".
    """

    row: int
    id: int
    text: str | None
    ending: str | None


@dataclass(frozen=True)
class Usage:
    """The tokens of all the rows of a call, so far.

    Attributes:
        prompt_tokens: Those of the prompts.
        completion_tokens: Those that the stream has handed out.
    """

    prompt_tokens: int
    completion_tokens: int


class Stream:
    """An iterator over tokens. One thread at a time may read it, and any may cancel it."""

    def __init__(
        self, generation: _core.Generation, tokenizer: Path | None, stops: Sequence[str]
    ) -> None:
        prompts = generation.prompts
        self._generation = generation
        self._detokenizers = [
            _text.detokenizer(tokenizer, x) if tokenizer else None for x in prompts
        ]
        self._open_rows = {row: _text.StopStrings(stops) for row in range(len(prompts))}
        self._ready: deque[Token] = deque()
        self._prompt_tokens = sum(map(len, prompts))
        self._completion_tokens = 0
        self._is_cancelled = False

    @property
    def usage(self) -> Usage:
        return Usage(self._prompt_tokens, self._completion_tokens)

    def cancel(self) -> None:
        """Ends the iteration, and the work for it."""
        self._is_cancelled = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Token:
        while not self._ready and self._open_rows and not self._is_cancelled:
            for row, token, ending in self._generation.next():
                if row in self._open_rows:
                    self._ready.append(self._read(row, token, ending))
        if self._is_cancelled or not self._ready:
            raise StopIteration
        self._completion_tokens += 1
        return self._ready.popleft()

    def _read(self, row: int, token: int, ending: str) -> Token:
        text = None
        if detokenize := self._detokenizers[row]:
            piece = "" if ending == "stop" else detokenize(token)
            text, has_stopped = self._open_rows[row](piece, bool(ending))
            ending = "stop" if has_stopped else ending
        if ending:
            del self._open_rows[row]
        return Token(row, token, text, ending or None)
