import importlib
from typing import Any

from graphkiln.onnxruntime._types import from_type_text


class TypeHelper:
    """From a type such as "tensor(float)" to those of other libraries."""

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return from_type_text(ort_type).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return getattr(importlib.import_module("torch"), from_type_text(ort_type).name)
