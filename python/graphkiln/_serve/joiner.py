"""Runs several requests of tensors as one, along the first axis."""

import threading
from typing import Any

import numpy as np

from graphkiln._arrays import as_array
from graphkiln._core import InputError
from graphkiln._program import Program, TensorInfo
from graphkiln._serve import independence
from graphkiln._serve.protocol import Tensors

# An output such as a class can come out right by chance, so one trial would not do.
DISCRETE_TRIALS = 16


def labels_of(info: TensorInfo) -> tuple[int | str | None, ...]:
    return info.shape or ()


class Unjoined:
    """Runs each request by itself."""

    def __init__(self, program: Program) -> None:
        self.program = program

    def cost_of(self, _request: Tensors) -> int:
        return 1

    def group(self, requests: list[Tensors]) -> list[list[int]]:
        return [[index] for index in range(len(requests))]

    def run(self, requests: list[Tensors], cancel: threading.Event) -> list[Tensors]:
        return [self.program.run(inputs, cancel=cancel) for inputs in requests]


class Joiner(Unjoined):
    """With a mask, requests of different lengths are padded with zeros, and results cut back."""

    def __init__(self, program: Program, mask: str | None) -> None:
        super().__init__(program)
        self.mask, self.length = mask, None
        inputs = {info.name: info for info in program.inputs}
        for info in (*program.inputs, *program.outputs):
            if not info.shape or isinstance(info.shape[0], int):
                raise InputError(f"batching needs an open first axis, and '{info.name}' is {info}")
        if mask is not None:
            if mask not in inputs:
                raise InputError(f"there is no input '{mask}'; the inputs are {[*inputs]}")
            if len(shape := labels_of(inputs[mask])) != 2 or not isinstance(shape[1], str):
                raise InputError(
                    f"the mask must be [batch, length], both named, found {inputs[mask]}"
                )
            self.length = shape[1]
        self.padded = {
            info.name: [i for i, x in enumerate(labels_of(info)) if i and x and x == self.length]
            for info in (*program.inputs, *program.outputs)
        }
        # Such a size could not be cut back by its name.
        self.pads = mask is not None and not any(
            size is None or (isinstance(size, str) and size != self.length)
            for info in program.outputs
            for size in labels_of(info)[1:]
        )

    def require_independence(self, sizes: dict[str, int]) -> None:
        """Refuses a model whose answers joining could change. It is tried at these sizes."""
        first_labels = {labels_of(info)[0] for info in self.program.inputs}
        sizes = {label: size for label, size in sizes.items() if label not in first_labels}
        if self.length:
            sizes[self.length] = independence.PADDED_LENGTH
        is_discrete = any(x.dtype is None or x.dtype.kind in "biu" for x in self.program.outputs)
        try:
            trials = (
                self._try(sizes, seed) for seed in range(DISCRETE_TRIALS if is_discrete else 1)
            )
            objection = next(filter(None, trials), None)
        except InputError as error:
            raise InputError(
                f"--max-batch tries made-up inputs, of the sizes of --warm-up: {error}"
            ) from None
        if objection:
            raise InputError(objection)

    def _try(self, sizes: dict[str, int], seed: int) -> str | None:
        made_up = self.program._compiled.make_up_inputs(independence.TRIAL_ROWS, sizes, seed)
        inputs = {name: as_array(tensor) for name, tensor in made_up.items()}
        row = {name: x[:1] for name, x in inputs.items()}
        run = independence.without_random_outputs(self.program.run, row)
        if name := independence.changed_by_neighbours(run, inputs):
            return f"--max-batch would change the answers: the rows of the output '{name}' interact"
        if self.mask and self.pads:
            name = independence.changed_by_padding(run, row, self.mask, self.padded)
        return name and f"--mask would change the answers: the output '{name}' depends on padding"

    def kind_of(self, inputs: Tensors) -> Any:
        """Equal for requests that can be joined. None for one whose own sizes disagree."""
        if inputs.keys() != {info.name for info in self.program.inputs}:
            return None
        if any(inputs[x.name].ndim != len(labels_of(x)) for x in self.program.inputs):
            return None
        lengths = {x.shape[axis] for name, x in inputs.items() for axis in self.padded[name]}
        if len({len(x) for x in inputs.values()}) != 1 or len(lengths) > 1 or 0 in lengths:
            return None
        # A row that hides every token would see the padding as well.
        pads = self.pads and self.mask and inputs[self.mask].any(1).all()
        return tuple(
            tuple(
                None if pads and i in self.padded[name] else n for i, n in enumerate(x.shape) if i
            )
            for name, x in sorted(inputs.items())
        )

    def group(self, requests: list[Tensors]) -> list[list[int]]:
        groups: dict[Any, list[int]] = {}
        for index, inputs in enumerate(requests):
            kind = self.kind_of(inputs)
            groups.setdefault(index if kind is None else kind, []).append(index)
        return list(groups.values())

    def run(self, requests: list[Tensors], cancel: threading.Event) -> list[Tensors]:
        if len(requests) == 1:
            return super().run(requests, cancel)
        joined, rows = {}, [len(next(iter(inputs.values()))) for inputs in requests]
        for name in requests[0]:
            parts = [inputs[name] for inputs in requests]
            shape = np.max([x.shape for x in parts], 0)
            joined[name] = np.concatenate(
                [np.pad(x, [(0, 0), *((0, n) for n in (shape - x.shape)[1:])]) for x in parts]
            )
        results = self.program.run(joined, cancel=cancel)
        if any(len(y) != sum(rows) for y in results.values()):
            raise InputError("an output does not have a row for each of the inputs'")
        answers = []
        for inputs, end, count in zip(requests, np.cumsum(rows), rows, strict=True):
            own = slice(inputs[self.mask].shape[1] if self.mask else None)
            answer = {}
            for name, y in results.items():
                cuts = (own if i in self.padded[name] else slice(None) for i in range(1, y.ndim))
                answer[name] = y[(slice(end - count, end), *cuts)]
            answers.append(answer)
        return answers
