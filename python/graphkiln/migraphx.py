"""The everyday names of AMD MIGraphX's Python module: `import graphkiln.migraphx as migraphx`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln import _arrays, _core, _hub
from graphkiln._core import InputError, Tensor
from graphkiln._options import Path, Paths, make_request, set_option
from graphkiln._program import Program, TensorInfo, build, describe, source_of
from graphkiln._quantize import samples_for

__all__ = [
    "argument",
    "argument_from_pointer",
    "fill_argument",
    "from_gpu",
    "generate_argument",
    "get_target",
    "gpu_sync",
    "load",
    "parse_onnx",
    "parse_onnx_buffer",
    "program",
    "quantize_bf16",
    "quantize_fp8",
    "quantize_fp16",
    "quantize_int8",
    "save",
    "shape",
    "target",
    "to_gpu",
]

_TYPE_NAMES = {
    "float16": "half",
    "float32": "float",
    "float64": "double",
    "bfloat16": "bf16",
    "float8_e4m3fn": "fp8e4m3fn",
    "float8_e4m3fnuz": "fp8e4m3fnuz",
    "float8_e5m2": "fp8e5m2",
    "float8_e5m2fnuz": "fp8e5m2fnuz",
}
_OUTPUT = "main:#output_{}"
_ENDLESS = 2**63 - 1

# Where run_async() has queued work since the last gpu_sync().
_busy_streams: set[int] = set()


class shape:
    """An element type, and either lengths or dynamic dimensions."""

    @dataclass
    class dynamic_dimension:
        min: int = 0
        max: int = 0
        optimals: set[int] = field(default_factory=set)

        def is_fixed(self) -> bool:
            return self.min == self.max

    def __init__(
        self,
        type: str = "float_type",
        lens: Sequence[int] = (1,),
        strides: Sequence[int] | None = None,
        dyn_dims: Sequence[dynamic_dimension] | None = None,
    ) -> None:
        name = type.removesuffix("_type")
        try:
            self._dtype = _arrays.numpy_type({v: k for k, v in _TYPE_NAMES.items()}.get(name, name))
        except TypeError:
            raise InputError(f"there is no type '{type}'") from None
        self._dims = list(dyn_dims or [self.dynamic_dimension(int(n), int(n)) for n in lens])
        if strides is not None and any(
            n > 1 and a != b for n, a, b in zip(lens, strides, self.strides(), strict=True)
        ):
            raise InputError(f"only dense row-major strides are supported, found {list(strides)}")

    def lens(self) -> list[int]:
        """The greatest, where it is dynamic."""
        return [dim.max for dim in self._dims]

    def strides(self) -> list[int]:
        return [math.prod(self.lens()[axis + 1 :]) for axis in range(self.ndim())]

    def type_string(self) -> str:
        return _TYPE_NAMES.get(self._dtype.name, self._dtype.name) + "_type"

    def type_size(self) -> int:
        return self._dtype.itemsize

    def ndim(self) -> int:
        return len(self._dims)

    def elements(self) -> int:
        return math.prod(self.lens())

    def bytes(self) -> int:
        return self.elements() * self.type_size()

    def dynamic(self) -> bool:
        return not all(dim.is_fixed() for dim in self._dims)

    def dyn_dims(self) -> list[dynamic_dimension]:
        return list(self._dims)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, shape) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        sizes = (str(d.max) if d.is_fixed() else f"[{d.min}, {d.max}]" for d in self._dims)
        return f"{self.type_string()}, {{{', '.join(sizes)}}}"


class argument(np.ndarray[Any, Any]):
    """A view of any buffer on the host."""

    def __new__(cls, buffer: Any) -> "argument":
        return np.asarray(buffer).view(cls)

    def get_shape(self) -> shape:
        return shape(self.dtype.name, np.shape(self))

    def data_ptr(self) -> int:
        return int(self.ctypes.data)

    def tolist(self) -> list[Any]:
        """All the elements, in one flat list."""
        return list(np.asarray(self).reshape(-1).tolist())


@dataclass(frozen=True)
class _GpuArgument:
    tensor: Tensor

    def get_shape(self) -> shape:
        return shape(self.tensor.dtype, self.tensor.shape)

    def data_ptr(self) -> int:
        return self.tensor.address


@dataclass(frozen=True)
class target:
    name: str


class program:
    """parse_onnx() and load() make one. It runs at any size, whatever shapes it reports."""

    def __init__(self, source: _core.Source) -> None:
        self._source, self._request = source, _core.Request()
        self._inputs = describe(source.inputs(self._request))
        self._ranges = _core.input_ranges(source)
        self._compiled: Program | None = None
        self._offloads = True

    def compile(
        self,
        t: target,
        offload_copy: bool = True,
        fast_math: bool = True,
        exhaustive_tune: bool = False,
    ) -> None:
        """`fast_math` changes nothing."""
        set_option(self._request, "exhaustive_tune", exhaustive_tune)
        set_option(self._request, "target", t.name)
        self._compiled = build(self._source, self._request)
        self._offloads = offload_copy or t.name != "gpu"

    def is_compiled(self) -> bool:
        return self._compiled is not None

    def get_parameter_names(self) -> list[str]:
        return list(self.get_parameter_shapes())

    def get_parameter_shapes(self) -> dict[str, shape]:
        """Without offload_copy, the outputs are among them."""
        shapes = {info.name: _shape_of(info, self._ranges.get(info.name)) for info in self._inputs}
        outputs = [] if self._offloads else self.get_output_shapes()
        return shapes | {_OUTPUT.format(i): output for i, output in enumerate(outputs)}

    def get_output_shapes(self) -> list[shape]:
        def outputs_at(end: int) -> tuple[TensorInfo, ...]:
            shapes = {name: [ends[end] for ends in axes] for name, axes in self._ranges.items()}
            return describe(_core.outputs_at(self._source, shapes))

        least, most = map(_shape_of, outputs_at(0)), map(_shape_of, outputs_at(1))
        return [
            shape(
                a.type_string(),
                dyn_dims=[
                    shape.dynamic_dimension(x.min, y.max)
                    for x, y in zip(a.dyn_dims(), b.dyn_dims(), strict=True)
                ],
                lens=(),
            )
            for a, b in zip(least, most, strict=True)
        ]

    def run(self, params: Mapping[str, Any]) -> list[Any]:
        return self._run(params, None)

    def run_async(self, params: Mapping[str, Any], stream: int, stream_name: str = "") -> list[Any]:
        _busy_streams.add(stream)
        return self._run(params, stream)

    def _run(self, params: Mapping[str, Any], stream: int | None) -> list[Any]:
        if self._compiled is None:
            raise InputError("the program must be compiled before it runs")
        values = {k: v.tensor if isinstance(v, _GpuArgument) else v for k, v in params.items()}
        names = [info.name for info in self._compiled.outputs]
        keys = {name: _OUTPUT.format(i) for i, name in enumerate(names)}
        buffers = {name: values[key] for name, key in keys.items() if key in values}
        inputs = {key: value for key, value in values.items() if "#output_" not in key}
        # MIGraphX has no rank 0: its scalars have the lengths [1].
        for info in self._inputs:
            value = inputs.get(info.name)
            if info.shape == () and isinstance(value, np.ndarray) and value.size == 1:
                inputs[info.name] = value.reshape(())
        results = self._compiled.run(inputs, outputs=buffers, stream=stream)
        return [_wrap(results[name]) for name in names]

    def _set_precision(self, name: str) -> None:
        set_option(self._request, "precision", name)
        if self._compiled:
            self._compiled = build(self._source, self._request)

    def _quantize(self, name: str, t: target, calibration: Sequence[Mapping[str, Any]]) -> None:
        set_option(self._request, "target", t.name)
        samples = samples_for(self._source, calibration)
        options = _core.Quantising(name, False, "least-error", (None, None, None))
        quantised, _ = self._source.quantise(self._request, samples, options, None)
        self._source = _core.with_input_ranges(quantised, self._ranges)
        if self._compiled:
            self._compiled = build(self._source, self._request)


def _wrap(result: Any) -> Any:
    if isinstance(result, Tensor):
        return _GpuArgument(result)
    return argument(result) if isinstance(result, np.ndarray) else result


def _shape_of(info: TensorInfo, ranges: Sequence[tuple[int, int]] | None = None) -> shape:
    if ranges is None:
        ranges = [(n, n) if isinstance(n, int) else (0, _ENDLESS) for n in info.shape or ()]
    dims = [shape.dynamic_dimension(*ends) for ends in ranges]
    return shape("float" if info.dtype is None else info.dtype.name, (), dyn_dims=dims)


def _parse(
    source: _core.Source,
    default_dim_value: int = 0,
    default_dyn_dim_value: shape.dynamic_dimension | None = None,
    dim_params: Mapping[str, shape.dynamic_dimension | int] | None = None,
    map_input_dims: Mapping[str, Sequence[int]] | None = None,
    map_dyn_input_dims: Mapping[str, Sequence[shape.dynamic_dimension]] | None = None,
    # An unknown operator is always an error, and a loop has no limit.
    skip_unknown_operators: bool = False,
    print_program_on_error: bool = False,
    max_loop_iterations: int = 0,
    limit_max_iterations: int = 0,
) -> program:
    def ends(size: shape.dynamic_dimension | int) -> tuple[int, int]:
        if isinstance(size, shape.dynamic_dimension):
            return size.min, size.max
        return int(size), int(size)

    default = default_dyn_dim_value or default_dim_value or 1
    ranges = {
        info.name: [
            ends(n if isinstance(n, int) else (dim_params or {}).get(n or "", default))
            for n in info.shape
        ]
        for info in describe(source.inputs(_core.Request()))
        if info.shape is not None and not info.is_sequence
    }
    for given in (map_input_dims, map_dyn_input_dims):
        ranges |= {name: [ends(size) for size in sizes] for name, sizes in (given or {}).items()}
    return program(_core.with_input_ranges(source, ranges))


def parse_onnx(
    filename: Path, *arguments: Any, external_data_folders: Paths = (), **options: Any
) -> program:
    """Takes MIGraphX's arguments for sizes, such as default_dim_value and map_input_dims."""
    request = make_request({"external_data_folders": external_data_folders})
    return _parse(source_of(filename, request), *arguments, **options)


def parse_onnx_buffer(buffer: bytes, *arguments: Any, **options: Any) -> program:
    """The same for the bytes of a model."""
    return _parse(source_of(bytes(buffer), _core.Request()), *arguments, **options)


def parse_tf(
    filename: Path,
    is_nhwc: bool = True,
    batch_size: int = 1,
    map_input_dims: Mapping[str, Sequence[int]] | None = None,
    output_names: Sequence[str] = (),
) -> program:
    """With `is_nhwc`, the graph's NHWC inputs and outputs are NCHW to the caller."""
    source = _core.Source.read(_hub.fetch(filename), _core.Request(), list(output_names), is_nhwc)
    return _parse(source, batch_size, map_input_dims=map_input_dims)


def get_target(name: str) -> target:
    make_request({"target": name})  # Refuses an unknown name.
    return target(name)


def save(p: program, filename: Path, format: str = "msgpack") -> None:
    """Writes a .kiln file, whatever its name and `format`."""
    if p._compiled:
        p._compiled.save(filename)
    else:
        _core.save_uncompiled(p._source, p._request, filename)


def load(filename: Path, format: str = "msgpack") -> program:
    source = _core.Source.read_saved(filename, _core.Request())
    loaded = program(source)
    if _core.was_compiled(source):
        loaded._compiled = build(source, loaded._request)
    return loaded


def quantize_fp16(prog: program) -> None:
    prog._set_precision("fp16")


def quantize_bf16(prog: program) -> None:
    prog._set_precision("bf16")


def quantize_int8(prog: program, t: target, calibration: Sequence[Mapping[str, Any]] = ()) -> None:
    prog._quantize("int8", t, calibration)


def quantize_fp8(prog: program, t: target, calibration: Sequence[Mapping[str, Any]] = ()) -> None:
    prog._quantize("fp8", t, calibration)


def generate_argument(s: shape, seed: int = 0) -> argument:
    """Floats lie in [-1, 1], and other elements are 0 or 1, which any index or mask can be."""
    random = np.random.default_rng(seed)
    is_float = "float" in s._dtype.name
    values: NDArray[Any] = (
        random.uniform(-1, 1, s.lens()) if is_float else random.integers(2, size=s.lens())
    )
    return argument(np.asarray(values).astype(s._dtype))


def fill_argument(s: shape, value: float) -> argument:
    return argument(np.full(s.lens(), value, s._dtype))


def argument_from_pointer(s: shape, address: int) -> _GpuArgument:
    """A view of memory on the first GPU."""
    return _GpuArgument(_core.view(address, 0, s._dtype.name, s.lens(), s))


def to_gpu(arg: Any, host: bool = False) -> _GpuArgument:
    return _GpuArgument(_core.copy_to_device(_arrays.take(np.asarray(arg), None, None)))


def from_gpu(arg: Any) -> argument:
    if not isinstance(arg, _GpuArgument):
        return argument(arg)
    gpu_sync()
    return argument(_arrays.as_array(_core.copy_to_host(arg.tensor)))


def gpu_sync() -> None:
    while _busy_streams:
        _core.synchronize(0, _busy_streams.pop())
