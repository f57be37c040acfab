"""The arrays of other libraries, as the engine's tensors and back."""

import importlib
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln import _core
from graphkiln._core import InputError, Tensor

HOST = -1
DLPACK_CUDA, DLPACK_MANAGED = 2, 13

Allocator = Callable[[str, list[int]], Tensor]


@cache
def has_gpu() -> bool:
    return _core.default_target() == "gpu"


@cache
def numpy_type(name: str) -> np.dtype[Any]:
    if not hasattr(np, name):
        # It is slow to import, and most models have none of its types.
        return np.dtype(getattr(importlib.import_module("ml_dtypes"), name, name))
    return np.dtype(name)


@cache
def name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name


def view_array(array: NDArray[Any]) -> Tensor:
    return _core.view(array.ctypes.data, HOST, name_of(array.dtype), array.shape, array)


class _Exposed:
    """Shows NumPy the bytes of a tensor, and keeps it alive."""

    def __init__(self, tensor: Tensor, writable: bool) -> None:
        self.tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "shape": tensor.shape,
            "typestr": f"|V{numpy_type(tensor.dtype).itemsize}",
            "data": (tensor.address, not writable),
        }


def as_array(tensor: Tensor, writable: bool = True) -> NDArray[Any]:
    if 0 in tensor.shape:
        return np.empty(tensor.shape, numpy_type(tensor.dtype))
    return np.asarray(_Exposed(tensor, writable)).view(numpy_type(tensor.dtype))


class Library:
    """How the arrays of one library come and go. This one is NumPy, and takes lists too."""

    def view(self, value: Any, stream: int | None) -> Tensor | None:
        """The value in place, if it is dense."""
        dense = isinstance(value, np.ndarray) and value.flags.c_contiguous and value.dtype.isnative
        return view_array(value) if dense else None

    def densify(self, value: Any, dtype: np.dtype[Any] | None) -> Any:
        """A copy that can be viewed. Python's own numbers take `dtype`, where they fit it."""
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise InputError(f"it is no array: {error}") from None
        if dtype is not None and not hasattr(value, "dtype") and array.dtype.kind in "biuf":
            with np.errstate(all="ignore"):
                converted = array.astype(dtype)
            if "float" in dtype.name or np.array_equal(converted, array):
                array = converted
        native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
        return np.asarray(array, native, order="C")

    def is_writable(self, value: Any) -> bool:
        return bool(value.flags.writeable)

    def device_of(self, value: Any) -> int:
        return HOST

    def current_stream(self, device: int) -> int | None:
        """None if the library does not tell, so that the work must be waited for."""
        return None

    def allocator(self, like: Any) -> Allocator | None:
        """What makes arrays beside `like`. Without one, the engine does, and adopt() gets them."""
        return lambda dtype, shape: view_array(np.empty(shape, numpy_type(dtype)))

    def adopt(self, tensor: Tensor, like: Any) -> Any:
        return as_array(tensor)


class DLPack(Library):
    """Any library that speaks DLPack, such as JAX."""

    def capsule_of(self, value: Any, stream: int | None) -> object:
        # The protocol spells the default stream as 1.
        options = {} if self.device_of(value) == HOST else {"stream": stream or 1}
        try:
            return value.__dlpack__(max_version=(1, 3), **options)
        except TypeError:
            return value.__dlpack__(**options)

    def view(self, value: Any, stream: int | None) -> Tensor | None:
        return _core.from_capsule(self.capsule_of(value, stream))

    def densify(self, value: Any, dtype: np.dtype[Any] | None) -> Any:
        if self.device_of(value) == HOST:
            return np.ascontiguousarray(np.from_dlpack(value))
        if not hasattr(value, "copy"):
            raise InputError("it is not contiguous, and has no copy() to make it so")
        return value.copy()

    def is_writable(self, value: Any) -> bool:
        # JAX's arrays are immutable, though its capsules do not say so.
        is_jax = type(value).__module__.startswith("jax")
        return not is_jax and _core.is_writable(self.capsule_of(value, None))

    def device_of(self, value: Any) -> int:
        kind, number = value.__dlpack_device__()
        return int(number) if kind in (DLPACK_CUDA, DLPACK_MANAGED) else HOST

    def allocator(self, like: Any) -> Allocator | None:
        return super().allocator(like) if self.device_of(like) == HOST else None

    def adopt(self, tensor: Tensor, like: Any) -> Any:
        if not hasattr(like, "__array_namespace__"):
            return tensor
        return like.__array_namespace__().from_dlpack(tensor)


class CuPy(DLPack):
    def is_writable(self, value: Any) -> bool:
        return True

    def current_stream(self, device: int) -> int | None:
        return int(sys.modules["cupy"].cuda.get_current_stream(device).ptr)

    def allocator(self, like: Any) -> Allocator | None:
        def allocate(dtype: str, shape: list[int]) -> Tensor:
            with like.device:
                array = sys.modules["cupy"].empty(shape, numpy_type(dtype))
            return _core.view(array.data.ptr, like.device.id, dtype, shape, array)

        return allocate


class PyTorch(DLPack):
    """Through DLPack's table of C functions, which is far faster, where PyTorch has it."""

    def __init__(self) -> None:
        self.torch = sys.modules["torch"]
        table = getattr(self.torch.Tensor, "__dlpack_c_exchange_api__", None)
        self.table = table if _core.knows_exchange(table) else None

    def view(self, value: Any, stream: int | None) -> Tensor | None:
        # PyTorch can negate lazily, with a flag that DLPack does not carry.
        if value.is_neg():
            return None
        if self.table:
            return _core.from_exchange(self.table, value)
        return super().view(value.detach(), stream)

    def densify(self, value: Any, dtype: np.dtype[Any] | None) -> Any:
        return value.resolve_neg().contiguous()

    def is_writable(self, value: Any) -> bool:
        return True

    def device_of(self, value: Any) -> int:
        return int(value.get_device())

    def current_stream(self, device: int) -> int | None:
        if self.table:
            return _core.current_stream(self.table, device)
        return int(self.torch.cuda.current_stream(device).cuda_stream)

    def allocator(self, like: Any) -> Allocator | None:
        def allocate(dtype: str, shape: list[int]) -> Tensor:
            array = like.new_empty(shape, dtype=getattr(self.torch, dtype))
            return _core.view(array.data_ptr(), array.get_device(), dtype, shape, array)

        return allocate


NUMPY = Library()


def library_of(value: object) -> Library:
    kind: type = type(value)
    return _library_of_type(kind)


@cache
def _library_of_type(kind: type) -> Library:
    packages = {ancestor.__module__.partition(".")[0] for ancestor in kind.__mro__}
    if "numpy" in packages or not hasattr(kind, "__dlpack__"):
        return NUMPY
    return PyTorch() if "torch" in packages else CuPy() if "cupy" in packages else DLPack()


def take(value: Any, dtype: np.dtype[Any] | None, stream: int | None) -> Tensor:
    """A view of `value`, or else of a dense copy."""
    library = library_of(value)
    tensor = library.view(value, stream)
    if tensor is None:
        dense = library.densify(value, dtype)
        tensor = library_of(dense).view(dense, stream)
    if tensor is None:
        raise InputError("it could not be made contiguous")
    return tensor


def take_buffer(value: Any, stream: int | None) -> Tensor:
    library = library_of(value)
    tensor = library.view(value, stream)
    if tensor is None or not library.is_writable(value):
        raise InputError("it must be a contiguous, writable array")
    return tensor


def find_leader(values: Sequence[Any]) -> tuple[Library, Any, int]:
    """The outputs' library, a value of it, and its device: a GPU if any value is on one."""
    leader: tuple[Library, Any, int] = (NUMPY, None, HOST)
    for value in values:
        library = library_of(value)
        if library is not NUMPY:
            leader = (library, value, library.device_of(value))
            if leader[2] != HOST:
                break
    return leader


def take_to_host(value: Any, dtype: np.dtype[Any] | None) -> Tensor:
    library, _, device = find_leader([value])
    if device == HOST:
        return take(value, dtype, None)
    stream = library.current_stream(device) or 0
    tensor = take(value, dtype, stream)
    _core.synchronize(device, stream)
    return _core.copy_to_host(tensor)
