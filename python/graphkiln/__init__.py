"""Compiles an ONNX model once, and runs it at any batch size and length.

program = graphkiln.compile("model.onnx", precision="fp16")
outputs = program.run({"input_ids": ids, "attention_mask": mask})
"""

import atexit
import importlib
import importlib.util
import logging
from types import ModuleType

from graphkiln import _core
from graphkiln._core import Cancelled, DeviceLost, InputError, SystemFailure
from graphkiln._generation import Generator, generate
from graphkiln._operators import register_operator
from graphkiln._options import Options
from graphkiln._program import Metadata, Program, TensorInfo, compile, load
from graphkiln._quantize import quantize
from graphkiln._stream import Candidate, Stream, Token, Usage

__all__ = [
    "Cancelled",
    "Candidate",
    "DeviceLost",
    "Generator",
    "InputError",
    "Metadata",
    "Options",
    "Program",
    "Stream",
    "SystemFailure",
    "TensorInfo",
    "Token",
    "Usage",
    "compile",
    "generate",
    "load",
    "quantize",
    "register_operator",
]
__version__ = _core.version


def __getattr__(name: str) -> ModuleType:
    # These need libraries that the rest does not.
    if name not in ("backend", "batch", "migraphx", "onnxruntime", "ort"):
        raise AttributeError(f"module 'graphkiln' has no attribute '{name}'")
    return importlib.import_module(f"graphkiln.{name}")


def _start() -> None:
    logger = logging.getLogger("graphkiln")
    levels = (logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)
    _core.send_logs_to(lambda level, message: logger.log(levels[level], "%s", message))
    atexit.register(_core.forget_callbacks)

    wheels = importlib.util.find_spec("nvidia")
    roots = (wheels and wheels.submodule_search_locations) or []
    _core.set_wheel_folders([f"{root}/{part}/lib" for root in roots for part in ("cu13", "cudnn")])


_start()
