"""Graphkiln as an execution provider of ONNX Runtime."""

import os
from functools import cache
from typing import Any, Unpack

from graphkiln import _core, _hub
from graphkiln._extras import require
from graphkiln._options import Options, Path, as_settings, make_request
from graphkiln._program import ModelProto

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
    **compile_options: Unpack[Options],
) -> Any:
    """An onnxruntime.InferenceSession that leaves to Graphkiln all that it supports.

    Args:
        model: A path, the bytes of a file, or an onnx.ModelProto.
        options: Its SessionOptions, which gain the provider.
        compile_options: As for compile(). graphkiln.Options lists them.
    """
    make_request(compile_options)  # A mistake is then an InputError, and not ONNX Runtime's.
    if options is None:
        options = onnxruntime.SessionOptions()
        # Our own passes do this work, and recognise more in a graph that it has not rewritten.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings = {name: as_settings(name, value) for name, value in compile_options.items()}
    chosen = {name: ",".join(texts) for name, texts in settings.items() if texts}
    options.add_provider_for_devices([register()], chosen)
    model = _hub.fetch(model)
    source = model if isinstance(model, str | os.PathLike | bytes) else model.SerializeToString()
    return onnxruntime.InferenceSession(source, options, enable_fallback=False)
