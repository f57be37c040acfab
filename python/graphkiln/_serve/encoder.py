"""Runs rows of tokens through an encoder, for one vector each."""

import logging
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln._core import InputError
from graphkiln._program import Program, TensorInfo
from graphkiln._serve import independence
from graphkiln._serve.heads import MASK, POOLED
from graphkiln._serve.protocol import Tensors
from graphkiln._serve.tokens import Row

# What a row puts at its live positions of each input. The padding is zeros.
TOKEN_INPUTS: dict[str, Callable[[Row], Any]] = {
    "input_ids": lambda row: row.ids,
    MASK: lambda _row: 1,
    "token_type_ids": lambda row: row.types,
    "position_ids": lambda row: np.arange(len(row.ids)),
    POOLED: lambda row: np.arange(len(row.ids)) >= row.prompt_length,
}
# The tokens of a batch: enough to fill the device, and few enough that others wait little.
GPU_BUDGET, CPU_BUDGET = 16384, 2048
# A further run costs about as much as this many tokens, so less padding is not worth avoiding.
GPU_RUN_TOKENS, CPU_RUN_TOKENS = 2048, 32
# On a GPU, lengths are rounded up to a multiple of this, so that sizes recur as CUDA graphs.
GPU_LENGTH_STEP = 16


def is_kv_cache(info: TensorInfo) -> bool:
    return info.name.startswith("past_key_values")


def require_token_inputs(inputs: tuple[TensorInfo, ...]) -> None:
    for info in inputs:
        if is_kv_cache(info):
            continue
        if info.name not in TOKEN_INPUTS:
            raise InputError(f"text does not give the input '{info.name}'")
        rows, length = info.shape if info.shape and len(info.shape) == 2 else (0, 0)
        if isinstance(length, int) or (isinstance(rows, int) and rows != 1):
            raise InputError(f"text needs open sizes, and the input '{info.name}' is {info}")


def empty_cache(info: TensorInfo, rows: int) -> NDArray[Any]:
    """An embedder that was exported as a decoder takes the keys and values of no tokens."""
    sizes = [size if isinstance(size, int) else 0 for size in (info.shape or ())[1:]]
    return np.empty([rows, *sizes], info.dtype)


class Encoder:
    """It joins and pads rows only where trial runs show that this cannot change an answer."""

    def __init__(self, name: str, program: Program, vocabulary_size: int, max_length: int) -> None:
        self._program, self._inputs, self._max_length = program, program.inputs, max_length
        is_gpu = program.target == "gpu"
        self.budget = GPU_BUDGET if is_gpu else CPU_BUDGET
        self.threads = 2 if is_gpu else 1
        self._run_tokens = GPU_RUN_TOKENS if is_gpu else CPU_RUN_TOKENS

        shape = independence.TRIAL_ROWS, min(independence.PADDED_LENGTH, max_length)
        ids = np.arange(np.prod(shape)).reshape(shape) * 7919 % vocabulary_size  # Scattered.
        rows = [Row(row) for row in ids]
        one, several = self._tensors_of(rows[:1], shape[1]), self._tensors_of(rows, shape[1])
        (output,) = program.run(one).values()
        self.width: int = output[0].size
        self._joins = all((info.shape or (0,))[0] != 1 for info in self._inputs)
        self._joins = self._joins and not independence.changed_by_neighbours(program.run, several)
        axes = dict.fromkeys(TOKEN_INPUTS, (1,))
        self._pads = self._joins and MASK in one
        self._pads = self._pads and not independence.changed_by_padding(
            program.run, one, MASK, axes
        )
        self._length_step = GPU_LENGTH_STEP if is_gpu and self._pads else 1
        if not self._pads:
            limit = "only texts of equal lengths" if self._joins else "no texts"
            message = "%s joins %s in a batch, as more could change its answers"
            logging.getLogger("graphkiln").warning(message, name, limit)

    def cost_of(self, row: Row) -> int:
        return len(row.ids)

    def group(self, rows: list[Row]) -> list[list[int]]:
        """From the longest row down, until the next would add too much padding."""
        lengths = [len(row.ids) for row in rows]
        most_padding = self._run_tokens if self._pads else 0
        groups: list[list[int]] = []
        longest = padding = 0
        for index in sorted(range(len(rows)), key=lengths.__getitem__, reverse=True):
            padding += longest - lengths[index]
            if not groups or not self._joins or padding > most_padding:
                groups.append([])
                longest, padding = lengths[index], 0
            groups[-1].append(index)
        return groups

    def run(self, rows: list[Row], cancel: threading.Event) -> list[NDArray[np.float32]]:
        longest = max(len(row.ids) for row in rows)
        length = min(longest + -longest % self._length_step, self._max_length)
        (output,) = self._program.run(self._tensors_of(rows, length), cancel=cancel).values()
        return list(output.reshape(len(rows), self.width))

    def _tensors_of(self, rows: list[Row], length: int) -> Tensors:
        tensors = {}
        for info in self._inputs:
            if is_kv_cache(info):
                tensors[info.name] = empty_cache(info, len(rows))
                continue
            tensor = tensors[info.name] = np.zeros((len(rows), length), info.dtype)
            for number, row in enumerate(rows):
                tensor[number, : len(row.ids)] = TOKEN_INPUTS[info.name](row)
        return tensors
