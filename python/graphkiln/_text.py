"""Between text and tokens, through Hugging Face's tokenizers."""

import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

from graphkiln._core import InputError


def _is_installed() -> bool:
    return importlib.util.find_spec("tokenizers") is not None


@functools.lru_cache(maxsize=4)
def _read(path: Path, _modified: int) -> Any:
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"the tokenizer cannot be read: {error}") from None
    # A file may ask for these, and would cut a long prompt in silence.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _tokenizer(path: Path) -> Any:
    if not _is_installed():
        raise InputError("text needs Hugging Face's tokenizers: pip install 'graphkiln[text]'")
    return _read(path.absolute(), path.stat().st_mtime_ns)


def encode(path: Path, text: str, adds_special_tokens: bool) -> list[int]:
    return list(_tokenizer(path).encode(text, add_special_tokens=adds_special_tokens).ids)


def speller(path: Path, prompt: list[int]) -> Callable[[int], str] | None:
    """Gives the text that each token adds. A character of several comes with the last."""
    if not _is_installed():
        return None
    from tokenizers.decoders import DecodeStream

    tokenizer, stream = _tokenizer(path), DecodeStream(ids=prompt, skip_special_tokens=True)
    return lambda token: stream.step(tokenizer, token) or ""
