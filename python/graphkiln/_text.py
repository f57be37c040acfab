"""Between text and tokens, through Hugging Face's tokenizers."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from graphkiln._core import InputError

# Of a prompt, on which the text of the next token can depend.
_CONTEXT_TOKENS = 64


@functools.cache
def _is_installed() -> bool:
    return importlib.util.find_spec("tokenizers") is not None


@functools.lru_cache(maxsize=4)
def _read(path: Path, _modified: int) -> Any:
    """Without the truncation and padding that a file may ask for, which would change a prompt."""
    from tokenizers import Tokenizer

    try:
        tokenizer: Any = Tokenizer.from_file(str(path))
        # In tokenizers 1.0 only a compiled tokenizer encodes, but transformers installs 0.x.
        if hasattr(tokenizer, "compile"):
            tokenizer.truncation = tokenizer.padding = None
            return tokenizer.compile()
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"the tokenizer cannot be read: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _tokenizer(path: Path) -> Any:
    if not _is_installed():
        raise InputError("text needs Hugging Face's tokenizers: pip install 'graphkiln[text]'")
    return _read(path.absolute(), path.stat().st_mtime_ns)


def encode_all(tokenizer: Any, texts: list[str], adds_special_tokens: bool) -> list[list[int]]:
    """Unlike the library's encode(), it releases the GIL."""
    # Before 1.0, encode_batch() also finds each token's place in the text, which is slow.
    encode_batch = getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)
    return [x.ids for x in encode_batch(texts, add_special_tokens=adds_special_tokens)]


def encode(path: Path, text: str, adds_special_tokens: bool) -> list[int]:
    tokenizer = _tokenizer(path)
    (tokens,) = encode_all(tokenizer, [text], adds_special_tokens)
    (added,) = encode_all(tokenizer, [""], adds_special_tokens)
    # A chat template writes the BOS token itself, so the tokenizer's would be a second one.
    return tokens[1:] if added and tokens[:2] == [added[0]] * 2 else tokens


def _common_length(a: str, b: str) -> int:
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))


class _Detokenizer:
    """Decodes each token after those before it, on which its spaces and its bytes depend.

    The library's DecodeStream repeats a prompt that ends within a character, or in U+FFFD.
    """

    def __init__(self, tokenizer: Any, prompt: list[int]) -> None:
        self._decode = functools.partial(tokenizer.decode, skip_special_tokens=True)
        prompt = prompt[-_CONTEXT_TOKENS:]
        self._tokens = list(prompt)
        # The tokens before this one are only context for the next text.
        self._context = 0
        # What has been shown. A prompt may end in up to three bytes of an unfinished character,
        # and the decoder may then garble the characters before it too.
        self._shown = [self._decode(prompt[: max(len(prompt) - cut, 0)]) for cut in range(4)]

    def __call__(self, token: int) -> str:
        self._tokens.append(token)
        text: str = self._decode(self._tokens)
        # The decoder writes U+FFFD for a character that still lacks bytes.
        if text.endswith("\ufffd"):
            return ""
        added = text[max(_common_length(shown, text) for shown in self._shown) :]
        if added:
            del self._tokens[: self._context]
            self._context, self._shown = len(self._tokens), [self._decode(self._tokens)]
        return added


class Continuation:
    """The text of one row. It ends before a stop string, and holds back what may start one."""

    def __init__(self, detokenize: _Detokenizer, stops: Sequence[str]) -> None:
        self._detokenize = detokenize
        self._stops = stops
        self._held = ""

    def __call__(self, token: int, has_text: bool, is_last: bool) -> tuple[str, bool]:
        """What can be shown after one more token, and whether the text has met a stop string."""
        text = self._held + (self._detokenize(token) if has_text else "")
        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            return text[: min(starts)], True
        doubtful = (
            start
            for start in range(len(text))
            if any(stop.startswith(text[start:]) for stop in self._stops)
        )
        shown = len(text) if is_last or not self._stops else next(doubtful, len(text))
        self._held = text[shown:]
        return text[:shown], False


def continuation(path: Path, prompt: list[int], stops: Sequence[str]) -> Continuation | None:
    """None if the library is not installed, and no stop string needs it."""
    if not stops and not _is_installed():
        return None
    return Continuation(_Detokenizer(_tokenizer(path), prompt), stops)


def speller(path: Path) -> Callable[[int], str] | None:
    """Gives the text of a token by itself, with any space that it starts with."""
    if not _is_installed():
        return None
    decode = functools.partial(_tokenizer(path).decode, skip_special_tokens=False)
    # A decoder may strip a text's first space, so the token comes after another.
    before = encode(path, "a", False)[-1:]
    return lambda token: str(decode([*before, token])[len(decode(before)) :])
