"""ONNX Runtime's session, over a program."""

import copy
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graphkiln import _core, _hub
from graphkiln._arrays import HOST
from graphkiln._core import InputError, SystemFailure
from graphkiln._options import Path, make_request
from graphkiln._program import TensorInfo, build, describe, source_of
from graphkiln.onnxruntime import _providers, _types
from graphkiln.onnxruntime._binding import IOBinding
from graphkiln.onnxruntime._errors import (
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NoSuchFile,
    refuse,
)
from graphkiln.onnxruntime._providers import Providers
from graphkiln.onnxruntime._settings import NO_FALLBACK, SHRINKS_ARENAS, RunOptions, SessionOptions
from graphkiln.onnxruntime._values import OrtValue, moved


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def _node_arg(known: TensorInfo, stated: TensorInfo | None = None) -> NodeArg:
    """Libraries size their buffers by the labels that the file states, so open sizes keep those."""
    shape = list(known.shape or ())
    if stated and stated.shape is not None and len(stated.shape) == len(shape):
        shape = [
            size if isinstance(size, int) else label
            for size, label in zip(shape, stated.shape, strict=True)
        ]
    text = _types.type_text("undefined" if known.dtype is None else known.dtype.name)
    return NodeArg(known.name, f"seq({text})" if known.is_sequence else text, shape)


class InferenceSession:
    """A compiled model. Threads may run it at once."""

    def __init__(
        self,
        path_or_bytes: Path | bytes,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        # ONNX Runtime ignores the other keywords, and libraries pass it their own.
        if int(kwargs.get("read_config_from_model", 0)):
            refuse("read_config_from_model")
        if not isinstance(sess_options, SessionOptions | None):
            raise InvalidArgument(
                f"sess_options must be this module's SessionOptions, found {type(sess_options)}"
            )
        self._sess_options = copy.deepcopy(sess_options) or SessionOptions()
        self._sess_options._check()
        # Libraries read these two, though they are private.
        self._model_path: str | None = None
        self._model_bytes: bytes | None = None
        if isinstance(path_or_bytes, str | os.PathLike):
            self._model_path = os.fspath(_hub.fetch(path_or_bytes))
            if not os.path.exists(self._model_path):  # noqa: PTH110
                raise NoSuchFile(f"{self._model_path}: No such file or directory")
        else:
            self._model_bytes = path_or_bytes
        self._compile(providers, provider_options)

    def _compile(
        self, providers: Providers | None, provider_options: Sequence[Mapping[Any, Any]] | None
    ) -> None:
        settings = self._sess_options
        may_fall_back = settings._entries.get(NO_FALLBACK) != "1"
        placement = _providers.place(providers, provider_options, may_fall_back)
        options = {"threads": settings.intra_op_num_threads, **placement.options}
        options |= _providers.process_options
        failure: type[InputError] = InvalidArgument
        try:
            request = make_request(options)
            failure = InvalidProtobuf
            source = source_of(self._model_path or self._model_bytes or b"", request)
            failure = InvalidGraph
            labels = {n for info in describe(source.inputs(request)) for n in info.shape or ()}
            for label, size in settings._fixed_dims.items():
                if label in labels:
                    request.set("fixed_dims", f"{label}={size}".encode())
            program = build(source, request)
        except InputError as error:
            raise failure(str(error)) from None
        except SystemFailure as error:
            raise Fail(str(error)) from error
        self._program, self._placement = program, placement
        self._inputs = [_node_arg(info) for info in program.inputs]
        self._outputs = list(map(_node_arg, program.outputs, describe(source.stated_outputs)))
        self._output_names = [output.name for output in self._outputs]

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [_node_arg(info) for info in self._program.overridable_inputs]

    def get_modelmeta(self) -> ModelMetadata:
        own = self._program.metadata
        return ModelMetadata(
            own.producer_name,
            own.graph_name,
            own.graph_description,
            own.domain,
            own.description,
            own.model_version,
            dict(own.properties),
        )

    def get_session_options(self) -> SessionOptions:
        return copy.deepcopy(self._sess_options)

    def get_providers(self) -> list[str]:
        return list(self._placement.providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return copy.deepcopy(self._placement.providers)

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
    ) -> None:
        """Compiles the model again."""
        self._compile(providers, provider_options)

    def disable_fallback(self) -> None:
        """Changes nothing: a run that fails is never tried on another device."""

    def enable_fallback(self) -> None:
        """Changes nothing: a run that fails is never tried on another device."""

    def end_profiling(self) -> str:
        """The name of the profile, which is empty when there is none."""
        return ""

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The outputs with these names, or else all, as NumPy arrays."""
        if output_names:
            self._require_outputs(output_names)
        results = self._run(input_feed, run_options)
        return [moved(results[name], HOST) for name in output_names or self._output_names]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Calls `callback(outputs, user_data, error)` on another thread. The error may be empty."""
        feed = dict(input_feed)

        def work() -> None:
            try:
                outputs, problem = self.run(output_names, feed, run_options), ""
            except (InputError, SystemFailure) as error:
                outputs, problem = [], str(error)
            callback(outputs, user_data, problem)

        threading.Thread(target=work).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        iobinding._run(self, run_options)

    def _require_outputs(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._output_names:
                raise InvalidArgument(
                    f"there is no output '{name}'; the outputs are {self._output_names}"
                )

    def _run(
        self,
        feed: Mapping[str, Any],
        options: RunOptions | None,
        buffers: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        if options and options.terminate:
            raise Fail("the run was terminated: its RunOptions.terminate is set")
        inputs = {name: x._data if isinstance(x, OrtValue) else x for name, x in feed.items()}
        stream, cancel = self._placement.stream, options._terminated if options else None
        try:
            results = self._program.run(inputs, outputs=buffers, stream=stream, cancel=cancel)
            if stream and buffers:
                _core.synchronize(int(self._placement.options["device"]), stream)
        except InputError as error:
            raise InvalidArgument(str(error)) from None
        except _core.Cancelled:
            raise Fail("the run was terminated: its RunOptions.terminate is set") from None
        except SystemFailure as error:
            raise Fail(str(error)) from error
        if options and options._entries.get(SHRINKS_ARENAS):
            self._program.trim()
        return results
