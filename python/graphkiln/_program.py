"""Compiling, loading and running programs."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Protocol, Unpack

import numpy as np

from graphkiln import _arrays, _core, _hub
from graphkiln._core import InputError, Tensor
from graphkiln._options import Options, Path, make_request


class ModelProto(Protocol):
    def SerializeToString(self) -> bytes: ...


@dataclass(frozen=True)
class TensorInfo:
    """What is known of an input or an output before a run. None stands for what is not.

    An open size is its label, such as "batch" or "past + sequence".
    """

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[int | str | None, ...] | None
    is_sequence: bool = False

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if n is None else n for n in self.shape]
        return f"{'sequence of ' * self.is_sequence}{self.dtype} [{', '.join(map(str, sizes))}]"


@dataclass(frozen=True)
class Metadata:
    """What a model says about itself. What it does not state is empty.

    `properties` are ONNX's metadata_props, where exporters put class names, sample rates and the
    like.
    """

    producer_name: str
    producer_version: str
    domain: str
    model_version: int
    description: str
    graph_name: str
    graph_description: str
    properties: Mapping[str, str]


def describe(values: Sequence[tuple[str, str | None, Any, bool]]) -> tuple[TensorInfo, ...]:
    return tuple(
        TensorInfo(name, None if dtype is None else _arrays.numpy_type(dtype), shape, is_sequence)
        for name, dtype, shape, is_sequence in values
    )


class Program:
    """A model that is compiled for every size of its inputs. Threads may run it at once.

    compile() and load() make one.
    """

    def __init__(self, compiled: _core.Program) -> None:
        self._compiled = compiled
        self._inputs = {info.name: info for info in describe(compiled.inputs)}
        self._overridable = {info.name: info for info in describe(compiled.overridable_inputs)}
        self._outputs = describe(compiled.outputs)
        self._metadata = Metadata(**compiled.metadata)
        self._output_names = [info.name for info in self._outputs]
        self._takes_sequences = any(info.is_sequence for info in self._inputs.values())

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """In the model's order."""
        return tuple(self._inputs.values())

    @property
    def overridable_inputs(self) -> tuple[TensorInfo, ...]:
        """The inputs that have a default in the model. A run may give them too."""
        return tuple(self._overridable.values())

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        """In the model's order."""
        return self._outputs

    @property
    def metadata(self) -> Metadata:
        """The model's properties, its producer and its descriptions."""
        return self._metadata

    @property
    def target(self) -> str:
        """Where it runs: "gpu", "cpu" or "ref"."""
        return self._compiled.target

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        outputs: Mapping[str, Any] | None = None,
        stream: int | None = None,
        timeout: float | None = None,
        cancel: threading.Event | None = None,
    ) -> dict[str, Any]:
        """Runs the model, and returns its outputs by name, in the model's order.

        NumPy arrays and lists give NumPy arrays. Tensors on the GPU are used in place and give
        tensors of their own library there, which are ready in the order of its current stream.

        Args:
            inputs: By name. A sequence is a list of arrays, and an absent optional is None.
            outputs: Buffers for any of the outputs, of their exact types and shapes.
            stream: The handle of a CUDA stream to use instead.
            timeout: In seconds. After it, the run raises Cancelled at its next step.
            cancel: It does so too once this is set.
        """
        if not hasattr(inputs, "items"):
            raise InputError(
                f"the inputs must be a dict of {list(self._inputs)}, found {type(inputs).__name__}"
            )
        values = list(inputs.values())
        if self._takes_sequences:
            values += [
                item for value in values if isinstance(value, list | tuple) for item in value
            ]
        library, like, device = _arrays.find_leader(values)
        allocate = library.allocator(like)
        if outputs and device == _arrays.HOST:
            library, _, device = _arrays.find_leader(list(outputs.values()))

        waits = False
        if device != _arrays.HOST and stream is None:
            stream = library.current_stream(device)
            waits, stream = stream is None, stream or 0
        tensors = {name: self._take(name, value, stream) for name, value in inputs.items()}
        buffers = (
            {name: _take_buffer(name, x, stream) for name, x in outputs.items()} if outputs else {}
        )
        results = dict(
            zip(
                self._output_names,
                self._compiled.run(
                    tensors, buffers, stream, allocate, timeout, cancel.is_set if cancel else None
                ),
                strict=True,
            )
        )
        if waits or (allocate is None and stream is not None):
            _core.synchronize(device, stream or 0)
        if allocate is None:
            results = {name: _adopt(library, result, like) for name, result in results.items()}
        if outputs:
            results.update(outputs)
        return results

    def warm_up(self, sizes: Mapping[str, int | Sequence[int]]) -> None:
        """Takes the memory that the largest inputs need, ahead of traffic.

        Args:
            sizes: A size for each label, as in {"batch": 64}, or a shape for the name of an input.
        """
        by_label = {name: int(size) for name, size in sizes.items() if isinstance(size, Integral)}
        shapes = {name: shape for name, shape in sizes.items() if name not in by_label}
        self._compiled.warm_up(by_label, shapes)  # type: ignore[arg-type]

    def trim(self) -> None:
        """Gives back the memory that no run is using, but for the weights."""
        self._compiled.trim()

    def save(self, path: Path) -> None:
        """Writes the model, the options and the kernels to a .kiln file, for load()."""
        self._compiled.save(path)

    def __repr__(self) -> str:
        def listed(infos: Sequence[TensorInfo]) -> str:
            return ", ".join(f"{info.name}: {info}" for info in infos)

        return f"<Program on {self.target}: ({listed(self.inputs)}) -> ({listed(self.outputs)})>"

    def _take(self, name: str, value: Any, stream: int | None) -> Tensor | list[Tensor] | None:
        info = self._inputs.get(name) or self._overridable.get(name)
        if info is None:
            raise InputError(
                f"there is no input '{name}'; the inputs are [{', '.join(self._inputs)}]"
            )
        if value is None:
            return None
        try:
            if info.is_sequence and isinstance(value, list | tuple):
                return [_arrays.take(item, info.dtype, stream) for item in value]
            return _arrays.take(value, info.dtype, stream)
        except InputError as error:
            raise InputError(f"the input '{name}' must be {info}, but {error}") from None


def _take_buffer(name: str, value: Any, stream: int | None) -> Tensor:
    try:
        return _arrays.take_buffer(value, stream)
    except InputError as error:
        raise InputError(f"the buffer for the output '{name}' will not do: {error}") from None


def _adopt(library: _arrays.Library, result: Any, like: Any) -> Any:
    if isinstance(result, list):
        return [library.adopt(item, like) for item in result]
    return library.adopt(result, like) if isinstance(result, Tensor) else result


@contextmanager
def progress_line() -> Iterator[Callable[[str, int, int], None] | None]:
    """Gives what draws a line of progress on a terminal, once the work has taken a moment."""
    start, drawn = time.monotonic(), False

    def draw(stage: str, done: int, total: int) -> None:
        nonlocal drawn
        if time.monotonic() - start > 0.3:
            drawn = True
            count = f": {done} of {total}" if total else ""
            print(f"\rGraphkiln: {stage}{count}\x1b[K", end="", file=sys.stderr, flush=True)

    try:
        yield draw if sys.stderr and sys.stderr.isatty() else None
    finally:
        if drawn:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def build(source: _core.Source, request: _core.Request) -> Program:
    with progress_line() as meter:
        return Program(source.compile(request, meter))


def source_of(
    model: Path | bytes | ModelProto, request: _core.Request, output_names: Sequence[str] = ()
) -> _core.Source:
    outputs = [output_names] if isinstance(output_names, str) else list(output_names)
    if isinstance(model, str | os.PathLike):
        return _core.Source.read(_hub.fetch(model), request, outputs)
    if isinstance(model, bytes | bytearray | memoryview):
        return _core.Source.from_bytes(bytes(model), request, outputs)
    if not hasattr(model, "SerializeToString"):
        raise InputError(
            f"the model must be a path, bytes or a ModelProto, found {type(model).__name__}"
        )
    return _core.Source.from_bytes(model.SerializeToString(), request, outputs)


def compile(
    model: Path | bytes | ModelProto,
    *,
    output_names: Sequence[str] = (),
    **options: Unpack[Options],
) -> Program:
    """Compiles an ONNX model, or a frozen TensorFlow graph, for every size of its inputs.

    Args:
        model: A path, a name such as "hf://OWNER/NAME", the bytes of a file, or an onnx.ModelProto.
        output_names: Of a TensorFlow graph. By default the nodes that no other reads.
        options: Such as `target`, `precision` or `disable_passes`. graphkiln.Options lists them.
    """
    request = make_request(options)
    return build(source_of(model, request, output_names), request)


def load(path: Path, **options: Unpack[Options]) -> Program:
    """Opens what Program.save() wrote.

    The options apply on top of the saved ones, but `precision` and `fixed_dims` cannot be changed.
    """
    if _hub.is_name(path):
        raise InputError(
            f"{path}: a saved program holds machine code, which is never taken from the hub; "
            "compile() takes a model's name"
        )
    request = make_request(options)
    return build(_core.Source.read_saved(path, request), request)
