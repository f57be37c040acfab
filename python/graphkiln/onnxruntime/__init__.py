"""Stands in for ONNX Runtime's Python package, which need not be installed.

import graphkiln.onnxruntime as onnxruntime  # In your own code.
graphkiln.onnxruntime.install()  # Before you import a library that imports onnxruntime.
"""

import importlib
from types import ModuleType

from graphkiln import _core
from graphkiln.onnxruntime._binding import IOBinding
from graphkiln.onnxruntime._install import API_VERSION, install
from graphkiln.onnxruntime._providers import (
    get_all_providers,
    get_available_providers,
    get_device,
    set_seed,
)
from graphkiln.onnxruntime._session import InferenceSession, ModelMetadata, NodeArg
from graphkiln.onnxruntime._settings import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from graphkiln.onnxruntime._values import OrtValue

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]
__version__ = API_VERSION


def get_version_string() -> str:
    return API_VERSION


def get_build_info() -> str:
    return f"Graphkiln {_core.version}, with the interface of ONNX Runtime {API_VERSION}"


def set_default_logger_severity(severity: int) -> None:
    """Changes nothing: messages go to Python's logger "graphkiln"."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Changes nothing: messages go to Python's logger "graphkiln"."""


def disable_telemetry_events() -> None:
    """Changes nothing: there is no telemetry."""


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """Changes nothing: Graphkiln finds NVIDIA's libraries when it needs them."""


def __getattr__(name: str) -> ModuleType:
    if name == "capi":
        return importlib.import_module(f"{__name__}.capi")
    raise AttributeError(f"Graphkiln stands in for onnxruntime, and does not have its '{name}'")
