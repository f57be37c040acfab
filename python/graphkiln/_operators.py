"""Operators that the user writes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from graphkiln import _arrays, _core
from graphkiln._core import InputError, Tensor

Attributes = dict[str, Any]
Type = tuple[np.dtype[Any], tuple[int, ...]]
Shapes = Callable[[list[Type], Attributes], Sequence[tuple[DTypeLike, Sequence[int]]]]
HostKernel = Callable[[list[NDArray[Any]], list[NDArray[Any]], Attributes], None]
DeviceKernel = Callable[[list[Any], list[Any], Attributes, int], None]


def _plain(attributes: Attributes) -> Attributes:
    return {
        name: _arrays.as_array(value, writable=False) if isinstance(value, Tensor) else value
        for name, value in attributes.items()
    }


def register_operator(
    domain: str,
    name: str,
    *,
    shapes: Shapes,
    host: HostKernel | None = None,
    device: DeviceKernel | None = None,
) -> None:
    """Lets every program in the process use an operator of your own. Any thread may call it.

    Args:
        domain: Any but ONNX's own.
        name: The nodes' op_type. It replaces an earlier operator with these names.
        shapes: From (inputs, attributes) to the outputs. Each of those is (dtype, shape).
        host: Takes (inputs, outputs, attributes), and fills the outputs, which are NumPy arrays.
        device: The same for tensors on the GPU, which speak DLPack. It also takes the handle of
            the CUDA stream on which it must queue its work.
    """

    def output_types(
        inputs: list[tuple[str, list[int]]], attributes: Attributes
    ) -> list[tuple[str, list[int]]]:
        given = [(_arrays.numpy_type(dtype), tuple(shape)) for dtype, shape in inputs]
        outputs = shapes(given, _plain(attributes))
        try:
            return [(np.dtype(dtype).name, [int(n) for n in shape]) for dtype, shape in outputs]
        except (TypeError, ValueError):
            raise InputError(
                f"the shape function of {domain}.{name} must return a list of (dtype, shape), "
                f"found {outputs!r}"
            ) from None

    def on_host(
        inputs: list[Tensor], outputs: list[Tensor], attributes: Attributes, _: int
    ) -> None:
        assert host is not None
        sources = [_arrays.as_array(tensor, writable=False) for tensor in inputs]
        host(sources, [_arrays.as_array(x) for x in outputs], _plain(attributes))

    def on_device(
        inputs: list[Tensor], outputs: list[Tensor], attributes: Attributes, stream: int
    ) -> None:
        assert device is not None
        device(inputs, outputs, _plain(attributes), stream)

    _core.register_operator(
        domain, name, output_types, on_host if host else None, on_device if device else None
    )
