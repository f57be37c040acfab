"""The kinds of row that the table of workloads has."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)

T = TypeVar("T")
Inputs = tuple[Tensor, ...]
Built = tuple[nn.Module, Inputs]
# A module, and its inputs at two sizes. The first is timed. Axes that differ stay symbolic.
Specimen = tuple[nn.Module, list[Inputs]]


@dataclass(frozen=True)
class Workload:
    """A model at one input size, on the GPU or the CPU."""

    build: Callable[[], Built]
    dtype: torch.dtype = torch.float16
    tf32: bool = False
    compiles: bool = True  # Whether torch.compile could change anything.
    replays: bool = True  # Whether a CUDA graph can hold it: no shape depends on the data.
    norm_bias: float = 0  # As a ZooModel's.

    @property
    def driver_flags(self) -> list[str]:
        return ["--tf32"] if self.tf32 else []


@dataclass(frozen=True)
class Decoder:
    """A language model that `decode` times token by token."""

    build: Callable[[], nn.Module]


@dataclass(frozen=True)
class Size:
    """Picks between the two values that a zoo model has for one of its dimensions."""

    is_full: bool

    def __call__(self, small: T, full: T) -> T:
        return full if self.is_full else small


@dataclass(frozen=True)
class ZooModel:
    """A PyTorch model that `zoo` checks at two input sizes. It has a small form for the tests."""

    kind: str
    build: Callable[[Size], Specimen]
    is_traced: bool = False  # By PyTorch's older exporter.
    is_exported_on_cpu: bool = False
    dtype: torch.dtype = torch.float16  # At full size.
    finds_boxes: bool = False
    is_int8: bool = False
    # The mean bias of its batch norms in float16. With a bias near 0 each norm magnifies rounding
    # errors, and after enough of them no tolerance tells a right answer from a wrong one.
    norm_bias: float = 0


@dataclass(frozen=True)
class ZooGraph:
    """A frozen TensorFlow graph for `zoo`, by its small and its full name in make_tensorflow.py."""

    small: str
    full: str
    kind: str = "tensorflow"
