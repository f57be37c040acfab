"""Tensors on the host or on a GPU."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln import _arrays, _core
from graphkiln._arrays import HOST
from graphkiln._core import Tensor
from graphkiln.onnxruntime import _types
from graphkiln.onnxruntime._errors import InvalidArgument, refuse


def device_number(device_type: str, device_id: int) -> int:
    if device_type not in ("cpu", "cuda", "gpu"):
        refuse(f"the device '{device_type}'")
    return HOST if device_type == "cpu" else device_id


def as_tensor(data: Any) -> Tensor:
    return data if isinstance(data, Tensor) else _arrays.take(data, None, None)


def moved(data: Any, device: int) -> Any:
    """As a NumPy array on the host, or a Tensor on a GPU. It is copied only if it is elsewhere."""
    if isinstance(data, list):
        return [moved(item, device) for item in data]
    if data is None or (device == HOST and isinstance(data, np.ndarray)):
        return data
    tensor = as_tensor(data)
    if tensor.device != device:
        source, tensor = tensor, _core.allocate(device, tensor.dtype, tensor.shape)
        _core.copy(tensor, source)
    return _arrays.as_array(tensor) if device == HOST else tensor


class OrtValue:
    """A tensor. As a result of a run, it may also be a sequence, or an absent optional."""

    def __init__(self, data: Any) -> None:
        self._data = data

    @classmethod
    def ortvalue_from_numpy(
        cls,
        numpy_obj: NDArray[Any],
        /,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> "OrtValue":
        """On the host, it shares the memory of a contiguous array."""
        _types.element_type(numpy_obj.dtype)  # Refuses strings.
        dense = np.asarray(numpy_obj, order="C")
        return cls(moved(dense, device_number(device_type, device_id)))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(
        cls, data: NDArray[Any], /, onnx_element_type: int
    ) -> "OrtValue":
        """Reads the bits of the array as elements of that type."""
        dtype = _types.element_type(onnx_element_type)
        if dtype.itemsize != data.itemsize:
            raise InvalidArgument(f"the elements of {dtype} and {data.dtype} differ in size")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> "OrtValue":
        zeros = np.zeros(shape, _types.element_type(element_type))
        return cls.ortvalue_from_numpy(zeros, device_type, device_id)

    def _tensor(self) -> Tensor:
        if not self.is_tensor():
            raise InvalidArgument("this OrtValue holds no tensor")
        return as_tensor(self._data)

    def numpy(self) -> NDArray[Any]:
        array: NDArray[Any] = moved(self._tensor(), HOST)
        return array

    def update_inplace(self, np_arr: "NDArray[Any] | OrtValue") -> None:
        source = np_arr._tensor() if isinstance(np_arr, OrtValue) else as_tensor(np_arr)
        _core.copy(self._tensor(), source)

    def data_ptr(self) -> int:
        return self._tensor().address

    def device_name(self) -> str:
        return "cpu" if self._tensor().device == HOST else "cuda"

    def shape(self) -> list[int]:
        return list(self._tensor().shape)

    def data_type(self) -> str:
        if self.is_tensor_sequence() and self._data:
            return f"seq({OrtValue(self._data[0]).data_type()})"
        return _types.type_text(self._tensor().dtype)

    def element_type(self) -> int:
        return _types.onnx_number(self._tensor().dtype)

    def tensor_size_in_bytes(self) -> int:
        return math.prod(self.shape()) * _arrays.numpy_type(self._tensor().dtype).itemsize

    def has_value(self) -> bool:
        return self._data is not None

    def is_tensor(self) -> bool:
        return self.has_value() and not self.is_tensor_sequence()

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._data, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def __dlpack__(self, **options: Any) -> Any:
        return self._tensor().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor().__dlpack_device__()
