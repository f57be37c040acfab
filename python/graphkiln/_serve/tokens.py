"""Turns texts into the rows of an encoder's input."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphkiln import _text
from graphkiln._core import InputError
from graphkiln._serve.errors import Refusal, too_long
from graphkiln._serve.folder import ModelFolder
from graphkiln._serve.traffic import off_the_loop

# For a folder that states no length.
USUAL_LENGTH = 512
# transformers writes a huge number where a tokenizer has no limit.
NO_LENGTH = 10**9
# These number their positions from 2, so two of their embeddings cannot be used.
OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet", "longformer")
# Only so much of a text is tokenised, so that a huge one is refused or truncated quickly.
LEAST_CHARACTERS, CHARACTERS_PER_TOKEN = 1 << 18, 16
# Texts are tokenised in parts of this size. A refusal or a client's leaving spares the later ones.
PART_CHARACTERS = 1 << 17
TO_TRUNCATE = '; "truncate": true cuts it'


class Row(NamedTuple):
    ids: NDArray[np.int64]
    types: NDArray[np.int64] | int = 0
    prompt_length: int = 0  # The leading tokens that a model may leave out of its pooling.


def most_characters(most_tokens: int) -> int:
    return max(LEAST_CHARACTERS, CHARACTERS_PER_TOKEN * most_tokens)


def positions_of(folder: ModelFolder) -> int | None:
    config = folder.read("config.json")
    config |= config.get("text_config") or {}
    positions: int | None = config.get("max_position_embeddings") or config.get("n_positions")
    positions = positions or folder.read("genai_config.json").get("model", {}).get("context_length")
    return (
        positions - 2 if positions and config.get("model_type") in OFFSET_POSITIONS else positions
    )


def max_length_of(folder: ModelFolder) -> int:
    """As sentence-transformers finds it, but never beyond the model's positions."""
    positions = positions_of(folder)
    stated = folder.read("sentence_bert_config.json").get("max_seq_length")
    stated = stated or folder.read("tokenizer_config.json").get("model_max_length")
    lengths = [int(length) for length in (stated, positions) if length and 0 < length < NO_LENGTH]
    return min(lengths, default=USUAL_LENGTH)


def longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths to which Hugging Face's tokenizers cut a pair."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)


class SpecialTokens:
    """What a tokenizer puts around one text or a pair, as in [CLS] A [SEP] B [SEP].

    It is learnt from one example. Texts can then be tokenised bare, and cut or reused freely.
    """

    def __init__(self, tokenizer: Any, texts: int) -> None:
        example = "a " + tokenizer.decode([tokenizer.get_vocab_size() // 2])
        bare = list(tokenizer.encode(example, add_special_tokens=False).ids)
        (whole,) = tokenizer.encode_batch([example if texts == 1 else (example, example)])
        ids, types = list(whole.ids), list(whole.type_ids)
        self._has_types, self.count = any(types), len(ids) - texts * len(bare)
        self._around: list[tuple[list[int], list[int]]] = []
        self._text_types: list[int] = []
        for _ in range(texts):
            starts = [i for i in range(len(ids)) if bare and ids[i : i + len(bare)] == bare]
            if not starts:
                raise InputError("the tokenizer's special tokens cannot be told from a text's")
            start, end = starts[0], starts[0] + len(bare)
            self._around.append((ids[:start], types[:start]))
            self._text_types.append(types[start])
            ids, types = ids[end:], types[end:]
        self._around.append((ids, types))

    @property
    def leading(self) -> int:
        return len(self._around[0][0])

    def around(self, *texts: list[int], prompt_length: int = 0) -> Row:
        ids, types = map(list, self._around[0])
        for text, kind, after in zip(texts, self._text_types, self._around[1:], strict=True):
            ids += text + after[0]
            types += [kind] * len(text) + after[1]
        return Row(
            np.array(ids, np.int64),
            np.array(types, np.int64) if self._has_types else 0,
            prompt_length,
        )


class RowMaker:
    """Tokenises as sentence-transformers does. `param` names a request's field, for its errors."""

    def __init__(self, folder: ModelFolder, tokenizer: Path, takes_pairs: bool) -> None:
        self._tokenizer = _text._tokenizer(tokenizer)
        self._special = SpecialTokens(self._tokenizer, 2 if takes_pairs else 1)
        self.vocabulary_size: int = self._tokenizer.get_vocab_size()
        self.max_length = max_length_of(folder)
        self._room = self.max_length - self._special.count
        self._most_characters = most_characters(self.max_length)
        self._lowers = folder.read("sentence_bert_config.json").get("do_lower_case", False)
        self._keeps_end = folder.read("tokenizer_config.json").get("truncation_side") == "left"

    async def of_texts(self, texts: list[str], prompt: str, truncates: bool) -> list[Row]:
        prompt_length = 0
        if prompt:
            prompt_length = self._special.leading + len((await self._tokenise([prompt]))[0])
        rows: list[Row] = []
        for part in self._parts(texts):
            for text, ids in zip(part, await self._tokenise(part, prompt), strict=True):
                self._require_fit("input", len(rows), len(ids), [text], truncates)
                kept = self._cut(ids, self._room)
                rows.append(self._special.around(kept, prompt_length=prompt_length))
        return rows

    async def of_pairs(
        self, query: str, documents: list[str], truncates: bool, most_of_document: int | None
    ) -> list[Row]:
        (first,) = await self._tokenise([query])
        rows: list[Row] = []
        for part in self._parts(documents):
            for text, ids in zip(part, await self._tokenise(part), strict=True):
                second = ids[:most_of_document]
                texts = [query, text] if len(second) == len(ids) else [query]
                self._require_fit(
                    "documents", len(rows), len(first) + len(second), texts, truncates
                )
                lengths = longest_first(len(first), len(second), self._room)
                rows.append(self._special.around(*map(self._cut, (first, second), lengths)))
        return rows

    def of_tokens(self, inputs: list[list[int]], truncates: bool) -> list[Row]:
        """These have their special tokens already."""
        for index, ids in enumerate(inputs):
            if len(ids) > self.max_length and not truncates:
                raise too_long(f"input[{index}]", len(ids), self.max_length, "input", TO_TRUNCATE)
            if min(ids) < 0 or max(ids) >= self.vocabulary_size:
                complaint = f"has a token outside the vocabulary of {self.vocabulary_size}"
                raise Refusal(400, f"input[{index}] {complaint}", param="input")
        return [Row(np.array(self._cut(ids, self.max_length), np.int64)) for ids in inputs]

    def _parts(self, texts: list[str]) -> list[list[str]]:
        parts: list[list[str]] = []
        size = PART_CHARACTERS
        for text in texts:
            if size >= PART_CHARACTERS:
                parts.append([])
                size = 0
            parts[-1].append(text)
            size += len(text)
        return parts

    async def _tokenise(self, texts: list[str], prompt: str = "") -> list[list[int]]:
        texts = [self._cut(prompt + text, self._most_characters) for text in texts]
        if self._lowers:
            texts = [text.lower() for text in texts]
        size = sum(map(len, texts))
        return await off_the_loop(size, _text.encode_all, self._tokenizer, texts, False)

    def _cut(self, sequence: Any, length: int) -> Any:
        return sequence[max(len(sequence) - length, 0) :] if self._keeps_end else sequence[:length]

    def _require_fit(
        self, param: str, index: int, tokens: int, texts: Sequence[str], truncates: bool
    ) -> None:
        what = f"{param}[{index}]" + (", with the query," if param == "documents" else "")
        length = tokens + self._special.count
        was_read_whole = max(map(len, texts)) <= self._most_characters
        if tokens > self._room and not truncates:
            shown = length if was_read_whole else f"at least {length}"
            raise too_long(what, shown, self.max_length, param, TO_TRUNCATE)
        if not was_read_whole and not truncates:
            message = f"{what} has more than {self._most_characters} characters{TO_TRUNCATE}"
            raise Refusal(400, message, param=param)
        if length == 0:
            raise Refusal(400, f"{what} has no tokens", param=param)
