"""Trial runs that show whether a model's answer depends on its neighbours, or on padding.

Each makes two comparisons. Runs of equal shapes take the same kernels, so a change to what should
not matter must leave the answer all but unchanged. Runs of different shapes round differently, so
they show only gross effects, such as a division by the padded length.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln._serve.protocol import Tensors

Run = Callable[[Tensors], Tensors]

# Relative errors. The second is above the rounding of a deep model in bfloat16.
AT_EQUAL_SHAPES, AT_OTHER_SHAPES = 1e-5, 0.05
# One row is watched, beside either of two sets of neighbours.
NEIGHBOURS = 2
TRIAL_ROWS = 1 + 2 * NEIGHBOURS
SHORT_LENGTH, PADDED_LENGTH = 4, 16


def _differs(got: NDArray[Any], want: NDArray[Any], tolerance: float) -> bool:
    if got.shape != want.shape:
        return True
    a, b = (np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0) for x in (got, want))
    return bool(np.linalg.norm(a - b) > tolerance * np.linalg.norm(b))


def _first_difference(got: Tensors, want: Tensors, tolerance: float) -> str | None:
    return next((name for name in want if _differs(got[name], want[name], tolerance)), None)


def without_random_outputs(run: Run, inputs: Tensors) -> Run:
    """An output that differs between two equal runs can show nothing."""
    first, second = run(inputs), run(inputs)
    steady = [name for name in first if not _differs(first[name], second[name], AT_EQUAL_SHAPES)]
    return lambda given: {name: y for name, y in run(given).items() if name in steady}


def changed_by_neighbours(run: Run, inputs: Tensors) -> str | None:
    """The name of an output in which a row depends on other rows. `inputs` have TRIAL_ROWS."""
    inputs = {name: x.copy() for name, x in inputs.items()}
    some, others = list(range(1, 1 + NEIGHBOURS)), list(range(1 + NEIGHBOURS, TRIAL_ROWS))
    for x in inputs.values():
        if x.dtype.kind not in "biu":
            x[0] /= 2  # So that the range of the whole tensor is set by the neighbours.
        elif x.max(initial=0) <= 1:
            x[others] = x[some]  # It may be a mask, which decides what work is skipped.

    def watched_among(rows: list[int]) -> Tensors:
        outputs = run({name: x[rows] for name, x in inputs.items()})
        uneven.extend(name for name, y in outputs.items() if len(y) != len(rows))
        return {name: y[rows.index(0) :][:1] for name, y in outputs.items()}

    uneven: list[str] = []  # The outputs that have no row for each of the inputs'.
    alone = watched_among([0])
    for rows, other_rows in (([0, *some], [0, *others]), ([*some, 0], [*others, 0])):
        joined = watched_among(rows)
        changed = _first_difference(joined, alone, AT_OTHER_SHAPES)
        changed = changed or _first_difference(joined, watched_among(other_rows), AT_EQUAL_SHAPES)
        if changed:
            return changed
    return next(iter(uneven), None)


def changed_by_padding(
    run: Run, inputs: Tensors, mask: str, length_axes: Mapping[str, Sequence[int]]
) -> str | None:
    """The name of an output that changes when zeros are appended to a row, and masked out.

    Args:
        inputs: One row, of PADDED_LENGTH.
        length_axes: Of each input and output that has any.
    """

    def live(name: str, x: NDArray[Any]) -> tuple[slice, ...]:
        axes = length_axes.get(name, ())
        return tuple(slice(SHORT_LENGTH if axis in axes else None) for axis in range(x.ndim))

    def cut(tensors: Tensors) -> Tensors:
        return {name: x[live(name, x)] for name, x in tensors.items()}

    short = cut(inputs | {mask: np.ones_like(inputs[mask])})
    padded = {name: np.zeros_like(x) for name, x in inputs.items()}
    for name, x in padded.items():
        x[live(name, x)] = short[name]
    with_zeros = cut(run(padded))
    with_others = cut(run(inputs | {mask: padded[mask]}))
    changed = _first_difference(with_zeros, run(short), AT_OTHER_SHAPES)
    return changed or _first_difference(with_zeros, with_others, AT_EQUAL_SHAPES)
