"""Element types, as ONNX and NumPy spell them."""

from typing import Any

import numpy as np

from graphkiln import _arrays
from graphkiln.onnxruntime._errors import refuse

# By their numbers in TensorProto.DataType. ONNX Runtime packs narrower elements, and we do not.
_NUMPY_NAMES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
    16: "bfloat16",
    17: "float8_e4m3fn",
    18: "float8_e4m3fnuz",
    19: "float8_e5m2",
    20: "float8_e5m2fnuz",
}
_NUMBERS = {name: number for number, name in _NUMPY_NAMES.items()}


def type_text(numpy_name: str) -> str:
    """Such as "tensor(float)"."""
    own = {"float32": "float", "float64": "double"}.get(numpy_name, numpy_name.replace("_", ""))
    return f"tensor({own})"


def from_type_text(text: str) -> np.dtype[Any]:
    for name in _NUMBERS:
        if type_text(name) == text:
            return _arrays.numpy_type(name)
    refuse(f"the type {text}")


def onnx_number(numpy_name: str) -> int:
    if numpy_name not in _NUMBERS:
        refuse(f"the element type {numpy_name}")
    return _NUMBERS[numpy_name]


def element_type(given: Any) -> np.dtype[Any]:
    """From ONNX's number, or from anything that NumPy takes for a type."""
    number = given if isinstance(given, int) else onnx_number(np.dtype(given).name)
    if number not in _NUMPY_NAMES:
        refuse(f"the element type {number}")
    return _arrays.numpy_type(_NUMPY_NAMES[number])
