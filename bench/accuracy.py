"""How far an answer is from the right one, and how far it may be."""

import copy

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from bench.devices import allow_tf32
from bench.workloads.kinds import Inputs
from bench.workloads.weights import cast_floats

LEAST_ERROR_LIMIT = 1e-5


def relative_error(got: Tensor, want: Tensor) -> float:
    """In the L2 norm. Integers must be equal, and give 0 or 1."""
    if not want.is_floating_point():
        return float(not torch.equal(got, want))
    return float((got.float() - want).norm(dtype=torch.float64) / want.norm(dtype=torch.float64))


def array_error(got: NDArray[np.generic], want: NDArray[np.generic]) -> float:
    return relative_error(torch.tensor(got), torch.tensor(want))


def first_output(model: nn.Module, inputs: Inputs) -> Tensor:
    """It is the one that is checked."""
    outputs = model(*inputs)
    return outputs[0] if isinstance(outputs, tuple) else outputs


def true_answer(model: nn.Module, inputs: Inputs) -> tuple[Tensor, float]:
    """The answer in float32, and the limit of error: twice PyTorch's in the model's precision."""
    own = first_output(model, inputs)
    was_allowed = torch.backends.cuda.matmul.allow_tf32
    allow_tf32(False)
    want = first_output(copy.deepcopy(model).float(), cast_floats(inputs, torch.float32))
    allow_tf32(was_allowed)
    return want, max(2 * relative_error(own, want), LEAST_ERROR_LIMIT)
