"""Graphkiln as an execution provider of ONNX Runtime."""

import os
from functools import cache
from typing import Any

from graphkiln import _core
from graphkiln._extras import require
from graphkiln._program import ModelProto, Path, make_request

__all__ = ["PROVIDER", "register", "session"]

onnxruntime = require("onnxruntime", "ort")
PROVIDER = "GraphkilnExecutionProvider"


@cache
def register() -> Any:
    """Registers the provider, once, and returns its device for add_provider_for_devices()."""
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 24):
        raise ImportError(
            f"onnxruntime {onnxruntime.__version__} is too old; pip install 'graphkiln[ort]'"
        )
    onnxruntime.register_execution_provider_library("graphkiln", _core.__file__)
    return next(device for device in onnxruntime.get_ep_devices() if device.ep_name == PROVIDER)


def session(
    model: Path | bytes | ModelProto,
    options: Any = None,
    *,
    target: str | None = None,
    precision: str | None = None,
    device: int = 0,
    threads: int | None = None,
) -> Any:
    """An onnxruntime.InferenceSession that leaves to Graphkiln all that it supports.

    Args:
        model: A path, the bytes of a file, or an onnx.ModelProto.
        options: Its SessionOptions, which gain the provider. The others are as for compile().
    """
    request = make_request(target, device, threads, None)
    if precision is not None:
        request.set_precision(precision)
    if options is None:
        options = onnxruntime.SessionOptions()
        # Our own passes do this work, and know the exporters' spellings better than its.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    chosen = {"target": target, "precision": precision, "device": device, "threads": threads}
    options.add_provider_for_devices([register()], {k: str(v) for k, v in chosen.items() if v})
    source = model if isinstance(model, str | os.PathLike | bytes) else model.SerializeToString()
    return onnxruntime.InferenceSession(source, options, enable_fallback=False)
