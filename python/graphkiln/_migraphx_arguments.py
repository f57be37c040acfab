"""MIGraphX's shapes and arguments. graphkiln.migraphx exports them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

from graphkiln import _arrays, _core
from graphkiln._arrays import HOST
from graphkiln._core import InputError, Tensor

FIRST_GPU = 0

_NUMPY_NAMES = {
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "bf16": "bfloat16",
    "fp8e4m3fn": "float8_e4m3fn",
    "fp8e4m3fnuz": "float8_e4m3fnuz",
    "fp8e5m2": "float8_e5m2",
    "fp8e5m2fnuz": "float8_e5m2fnuz",
}
_TYPE_NAMES = {numpy_name: name for name, numpy_name in _NUMPY_NAMES.items()}


def _row_major(lens: Sequence[int]) -> list[int]:
    return [math.prod(lens[axis + 1 :]) for axis in range(len(lens))]


class shape:
    """An element type, and either lengths with strides or dynamic dimensions."""

    class type_t(IntEnum):
        bool_type = 0
        half_type = 1
        float_type = 2
        double_type = 3
        uint8_type = 4
        int8_type = 5
        uint16_type = 6
        int16_type = 7
        int32_type = 8
        int64_type = 9
        uint32_type = 10
        uint64_type = 11
        fp8e4m3fnuz_type = 12
        fp8e4m3fn_type = 13
        fp8e5m2_type = 14
        bf16_type = 15
        fp8e5m2fnuz_type = 16

    @dataclass
    class dynamic_dimension:
        min: int = 0
        max: int = 0
        optimals: set[int] = field(default_factory=set)

        def is_fixed(self) -> bool:
            return self.min == self.max

    def __init__(
        self,
        type: str | type_t = "float_type",
        lens: Sequence[int] = (1,),
        strides: Sequence[int] | None = None,
        dyn_dims: Sequence[dynamic_dimension] | None = None,
    ) -> None:
        name = (type if isinstance(type, str) else shape.type_t(type).name).removesuffix("_type")
        try:
            self._dtype = _arrays.numpy_type(_NUMPY_NAMES.get(name, name))
        except TypeError:
            raise InputError(f"there is no type '{type}'") from None
        self._dims = list(dyn_dims or [self.dynamic_dimension(int(n), int(n)) for n in lens])
        self._strides = _row_major(self.lens()) if strides is None else list(map(int, strides))
        if len(self._strides) != self.ndim():
            raise InputError(f"the lengths {self.lens()} do not match the strides {self._strides}")
        # MIGraphX has no rank 0: a scalar has one axis, with a length of 1 and a stride of 0.
        if not self._dims:
            self._dims, self._strides = [self.dynamic_dimension(1, 1)], [0]

    def lens(self) -> list[int]:
        """The greatest, where it is dynamic."""
        return [dim.max for dim in self._dims]

    def strides(self) -> list[int]:
        return list(self._strides)

    def type_string(self) -> str:
        return _TYPE_NAMES.get(self._dtype.name, self._dtype.name) + "_type"

    def type(self) -> type_t:
        return shape.type_t[self.type_string()]

    def type_size(self) -> int:
        return self._dtype.itemsize

    def ndim(self) -> int:
        return len(self._dims)

    def elements(self) -> int:
        return math.prod(self.lens())

    def bytes(self) -> int:
        """From the first element to the end of the last."""
        last = sum((n - 1) * stride for n, stride in self._long_axes())
        return (last + 1) * self.type_size() if self.elements() else 0

    def dynamic(self) -> bool:
        return not all(dim.is_fixed() for dim in self._dims)

    def dyn_dims(self) -> list[dynamic_dimension]:
        return list(self._dims)

    def _long_axes(self) -> list[tuple[int, int]]:
        """The lengths and strides of the axes whose strides matter."""
        return [(n, stride) for n, stride in zip(self.lens(), self._strides, strict=True) if n > 1]

    def packed(self) -> bool:
        """Whether the elements fill their memory, in any order."""
        axes = sorted(self._long_axes(), key=lambda axis: -axis[1])
        return not self.elements() or [s for _, s in axes] == _row_major([n for n, _ in axes])

    def transposed(self) -> bool:
        strides = [stride for _, stride in self._long_axes() if stride]
        return strides != sorted(strides, reverse=True)

    def broadcasted(self) -> bool:
        return 0 in self._strides

    def standard(self) -> bool:
        return self.packed() and not self.transposed()

    def scalar(self) -> bool:
        return not any(self._strides)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, shape) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        sizes = (str(d.max) if d.is_fixed() else f"[{d.min}, {d.max}]" for d in self._dims)
        text = f"{self.type_string()}, {{{', '.join(sizes)}}}"
        return text if self.standard() else f"{text}, {{{', '.join(map(str, self._strides))}}}"


def _sizes_of(s: shape) -> list[int]:
    return [] if s.scalar() and s.elements() == 1 else s.lens()


class argument(np.ndarray[Any, Any]):
    """A view of any buffer on the host."""

    def __new__(cls, buffer: Any) -> "argument":
        array = np.asarray(buffer)
        return (array[np.newaxis] if array.ndim == 0 else array).view(cls)

    def get_shape(self) -> shape:
        strides = [stride // self.itemsize for stride in self.strides]
        is_dense = self.flags.c_contiguous and strides != [0]
        return shape(self.dtype.name, np.shape(self), None if is_dense else strides)

    def data_ptr(self) -> int:
        return int(self.ctypes.data)

    def tolist(self) -> list[Any]:
        """All the elements, in one flat list."""
        return list(np.asarray(self).reshape(-1).tolist())

    def __eq__(self, other: object) -> Any:
        """Two arguments are compared as wholes, and anything else by its elements."""
        if not isinstance(other, argument):
            return np.asarray(self) == other
        return self.dtype == other.dtype and np.array_equal(np.asarray(self), np.asarray(other))

    def __ne__(self, other: object) -> Any:
        equal = self == other
        return not equal if isinstance(other, argument) else ~equal


@dataclass(frozen=True)
class GpuArgument:
    tensor: Tensor

    def get_shape(self) -> shape:
        return shape(self.tensor.dtype, self.tensor.shape)

    def data_ptr(self) -> int:
        return self.tensor.address


def generate_argument(s: shape, seed: int = 0) -> argument:
    """Floats lie in [-1, 1], and other elements are 0 or 1, which any index or mask can be."""
    random = np.random.default_rng(seed)
    if "float" in s._dtype.name:
        return create_argument(s, random.uniform(-1, 1, s.elements()))
    return create_argument(s, random.integers(2, size=s.elements()))


def fill_argument(s: shape, value: float) -> argument:
    return create_argument(s, np.full(s.elements(), value, s._dtype))


def create_argument(s: shape, values: Any) -> argument:
    """From the elements in row-major order. The result is dense, whatever the strides of `s`."""
    array = np.array(values).astype(s._dtype, copy=False)
    if array.size != s.elements():
        raise InputError(f"the shape {s} has {s.elements()} elements, found {array.size}")
    return argument(array.reshape(_sizes_of(s)))


def argument_from_pointer(s: shape, address: int) -> argument | GpuArgument:
    """A view of memory on the host, or on the first GPU."""
    if _arrays.has_gpu() and _core.is_gpu_memory(address):
        if not s.standard():
            raise InputError(f"an argument on the GPU must be dense and row-major, found {s}")
        return GpuArgument(_core.view(address, FIRST_GPU, s._dtype.name, _sizes_of(s), s))
    span = _arrays.as_array(_core.view(address, HOST, "uint8", [s.bytes()], s))
    strides = [stride * s.type_size() for stride in s.strides()]
    return argument(np.ndarray(s.lens(), s._dtype, span, strides=strides))


def allocate_gpu(s: shape, host: bool = False) -> GpuArgument:
    return GpuArgument(_core.allocate(FIRST_GPU, s._dtype.name, _sizes_of(s)))


def to_gpu(arg: Any, host: bool = False) -> GpuArgument:
    source = _arrays.take(np.asarray(arg), None, None)
    tensor = _core.allocate(FIRST_GPU, source.dtype, source.shape)
    _core.copy(tensor, source)
    return GpuArgument(tensor)
