"""Graphkiln as an execution provider of ONNX Runtime."""

import os
import threading
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Unpack

from graphkiln import _core, _hub
from graphkiln._extras import require
from graphkiln._options import Options, Path, as_settings, make_request
from graphkiln._program import ModelProto

__all__ = ["PROVIDER", "register", "session"]

onnxruntime = require("onnxruntime", "ort")
PROVIDER = "GraphkilnExecutionProvider"

# SessionOptions cannot be copied, and take a provider only once. These have it, with these options.
_equipped: weakref.WeakKeyDictionary[Any, dict[str, str]] = weakref.WeakKeyDictionary()
_equipped_lock = threading.Lock()


@cache
def register() -> Any:
    """Registers the provider, once, and returns its device for add_provider_for_devices()."""
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 24):
        raise ImportError(
            f"onnxruntime {onnxruntime.__version__} is too old; pip install 'graphkiln[ort]'"
        )
    onnxruntime.register_execution_provider_library("graphkiln", _core.__file__)
    return next(device for device in onnxruntime.get_ep_devices() if device.ep_name == PROVIDER)


def _heeding(run_options: Any, run: Callable[[], Any]) -> Any:
    """A plugin cannot see `terminate`, so the thread that runs it is watched from outside."""
    if run_options is None:
        return run()
    errors = onnxruntime.capi.onnxruntime_pybind11_state
    try:
        return _core.call_cancellably(run, lambda: bool(run_options.terminate))
    except errors.EPFail as error:
        if run_options.terminate:
            raise errors.Fail("the run was terminated: its RunOptions.terminate is set") from error
        raise


class _Session(onnxruntime.InferenceSession):  # type: ignore[name-defined]
    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        return _heeding(run_options, partial(super().run, output_names, input_feed, run_options))

    def run_with_ort_values(
        self, output_names: Any, input_dict_ort_values: Any, run_options: Any = None
    ) -> Any:
        run = partial(super().run_with_ort_values, output_names, input_dict_ort_values, run_options)
        return _heeding(run_options, run)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> Any:
        return _heeding(run_options, partial(super().run_with_iobinding, iobinding, run_options))


def _equip(sess_options: Any, chosen: dict[str, str]) -> None:
    earlier = _equipped.get(sess_options)
    if earlier is None:
        sess_options.add_provider_for_devices([register()], chosen)
    else:
        for name in earlier | chosen:
            if earlier.get(name) != chosen.get(name):
                key = f"ep.{PROVIDER.lower()}.{name}"
                sess_options.add_session_config_entry(key, chosen.get(name, ""))
    _equipped[sess_options] = chosen


def session(
    model: Path | bytes | ModelProto,
    sess_options: Any = None,
    **compile_options: Unpack[Options],
) -> Any:
    """An onnxruntime.InferenceSession that leaves to Graphkiln all that it supports.

    Args:
        model: A path, a name on the hub, the bytes of a file, or an onnx.ModelProto.
        sess_options: Its SessionOptions, which gain the provider. They may be given here again.
        compile_options: As for compile(). graphkiln.Options lists them.
    """
    make_request(compile_options)  # A mistake is then an InputError, and not ONNX Runtime's.
    settings = {name: as_settings(name, value) for name, value in compile_options.items()}
    chosen = {name: ",".join(texts) for name, texts in settings.items() if texts}
    model = _hub.fetch(model)
    source = model if isinstance(model, str | os.PathLike | bytes) else model.SerializeToString()
    if sess_options is None:
        sess_options = onnxruntime.SessionOptions()
        # Our own passes do this work, and recognise more in a graph that it has not rewritten.
        sess_options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    with _equipped_lock:
        _equip(sess_options, chosen)
        return _Session(source, sess_options, enable_fallback=False)
