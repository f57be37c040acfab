"""The everyday names of AMD MIGraphX's Python module: `import graphkiln.migraphx as migraphx`."""

import os
import pathlib
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln import _arrays, _core, _hub
from graphkiln._core import InputError, Tensor
from graphkiln._migraphx_arguments import (
    FIRST_GPU,
    GpuArgument,
    allocate_gpu,
    argument,
    argument_from_pointer,
    create_argument,
    fill_argument,
    generate_argument,
    shape,
    to_gpu,
)
from graphkiln._options import Path, Paths, make_request, set_option
from graphkiln._program import Program, TensorInfo, build, describe, source_of
from graphkiln._quantize import samples_for

__all__ = [
    "allocate_gpu",
    "argument",
    "argument_from_pointer",
    "autocast_fp8",
    "create_argument",
    "fill_argument",
    "from_gpu",
    "generate_argument",
    "get_onnx_operators",
    "get_target",
    "gpu_sync",
    "load",
    "load_buffer",
    "parse_onnx",
    "parse_onnx_buffer",
    "parse_tf",
    "program",
    "quantize_bf16",
    "quantize_fp8",
    "quantize_fp16",
    "quantize_int8",
    "save",
    "save_buffer",
    "shape",
    "target",
    "to_gpu",
]
__version__ = _core.version

# Where an instruction's name is not that of the ONNX operator in lower case.
_OPERATORS_OF = {"dot": ["matmul", "gemm", "einsum"], "convolution": ["conv"]}
_OUTPUT = "main:#output_{}"
_ENDLESS = 2**63 - 1

# Where run_async() has queued work since the last gpu_sync().
_busy_streams: set[int] = set()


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
        self._offloads = _core.offload_copy(source)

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

        return [
            _shape_of(
                least, [(a[0], b[1]) for a, b in zip(*map(_ranges_of, (least, most)), strict=True)]
            )
            for least, most in zip(outputs_at(0), outputs_at(1), strict=True)
        ]

    def run(self, params: Mapping[str, Any]) -> list[Any]:
        return self._run(params, None)

    def run_async(self, params: Mapping[str, Any], stream: int, stream_name: str = "") -> list[Any]:
        _busy_streams.add(stream)
        return self._run(params, stream)

    def _run(self, params: Mapping[str, Any], stream: int | None) -> list[Any]:
        if self._compiled is None:
            raise InputError("the program must be compiled before it runs")
        compiled = self._compiled
        # As in MIGraphX, a parameter that the program does not have is ignored.
        inputs = {
            info.name: self._take(params[info.name], info)
            for info in compiled.inputs + compiled.overridable_inputs
            if info.name in params
        }
        buffers = {
            info.name: self._take(params[key], info)
            for number, info in enumerate(compiled.outputs)
            if (key := _OUTPUT.format(number)) in params
        }
        results = compiled.run(inputs, outputs=buffers, stream=stream)
        return [_wrap(result) for result in results.values()]

    def _take(self, value: Any, info: TensorInfo) -> Any:
        if isinstance(value, GpuArgument):
            own = value.tensor
            sizes = _declared_sizes(own.shape, info)
            return _core.view(own.address, own.device, own.dtype, sizes, own)
        if isinstance(value, np.ndarray):
            return np.asarray(value).reshape(_declared_sizes(value.shape, info))
        return value

    def _replace_source(self, source: _core.Source) -> None:
        self._source, self._inputs = source, describe(source.inputs(self._request))
        if self._compiled:
            self._compiled = build(source, self._request)

    def _set_precision(self, name: str, instructions: Iterable[str]) -> None:
        set_option(self._request, "precision", name)
        types = [x for own in instructions for x in _OPERATORS_OF.get(own, [own.replace("_", "")])]
        whole = "all" in types
        self._replace_source(self._source if whole else _core.narrowing_only(self._source, types))

    def _quantize(self, name: str, t: target, calibration: Sequence[Mapping[str, Any]]) -> None:
        set_option(self._request, "target", t.name)
        infos = {info.name: info for info in self._inputs}
        samples = samples_for(
            self._source,
            [
                {key: self._take(x, infos[key]) if key in infos else x for key, x in sample.items()}
                for sample in calibration
            ],
        )
        options = _core.Quantising(name, False, "least-error", (None, None, None))
        quantised, _ = self._source.quantise(self._request, samples, options, None)
        self._replace_source(_core.with_input_ranges(quantised, self._ranges))


def _declared_sizes(sizes: tuple[int, ...], info: TensorInfo) -> tuple[int, ...]:
    """MIGraphX gives a scalar the lengths [1], so the model tells the two apart."""
    if sizes not in ((), (1,)) or info.shape is None or len(info.shape) > 1:
        return sizes
    return (1,) * len(info.shape)


def _wrap(result: Any) -> Any:
    if isinstance(result, Tensor):
        return GpuArgument(result)
    return argument(result) if isinstance(result, np.ndarray) else result


def _ranges_of(info: TensorInfo) -> list[tuple[int, int]]:
    return [(n, n) if isinstance(n, int) else (0, _ENDLESS) for n in info.shape or ()]


def _shape_of(info: TensorInfo, ranges: Sequence[tuple[int, int]] | None = None) -> shape:
    dims = [
        shape.dynamic_dimension(*ends) for ends in (_ranges_of(info) if ranges is None else ranges)
    ]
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
    # Every kernel knows its ONNX nodes in any case.
    use_debug_symbols: bool = False,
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
    filename: Path,
    *arguments: Any,
    external_data_path: Path = "",
    external_data_folders: Paths = (),
    **options: Any,
) -> program:
    """Takes MIGraphX's arguments for sizes, such as default_dim_value and map_input_dims."""
    if os.fspath(external_data_path):
        source = _core.with_weights_in(pathlib.Path(filename).read_bytes(), external_data_path)
    else:
        source = source_of(filename, make_request({"external_data_folders": external_data_folders}))
    return _parse(source, *arguments, **options)


def parse_onnx_buffer(
    buffer: bytes, *arguments: Any, external_data_path: Path = "", **options: Any
) -> program:
    """The same for the bytes of a model."""
    if os.fspath(external_data_path):
        source = _core.with_weights_in(bytes(buffer), external_data_path)
    else:
        source = source_of(bytes(buffer), _core.Request())
    return _parse(source, *arguments, **options)


def get_onnx_operators() -> list[str]:
    return _core.operator_names()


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
        p._compiled._compiled.save(filename, p._offloads)
    else:
        _core.save_uncompiled(p._source, p._request, filename)


def load(filename: Path, format: str = "msgpack") -> program:
    source = _core.Source.read_saved(filename, _core.Request())
    loaded = program(source)
    if _core.was_compiled(source):
        loaded._compiled = build(source, loaded._request)
    return loaded


def save_buffer(p: program) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "program.kiln")
        save(p, path)
        return path.read_bytes()


def load_buffer(buffer: bytes) -> program:
    # The program maps the file, which stays readable once its name is gone.
    with tempfile.NamedTemporaryFile() as file:
        file.write(buffer)
        file.flush()
        return load(file.name)


def autocast_fp8(prog: program) -> None:
    """Makes the FP8 parameters and results float."""
    prog._replace_source(_core.with_fp8_as_float(prog._source))


def quantize_fp16(prog: program, ins_names: Iterable[str] = ("all",)) -> None:
    prog._set_precision("fp16", ins_names)


def quantize_bf16(prog: program, ins_names: Iterable[str] = ("all",)) -> None:
    prog._set_precision("bf16", ins_names)


def quantize_int8(
    prog: program,
    t: target,
    calibration: Sequence[Mapping[str, Any]] = (),
    ins_names: Iterable[str] = ("dot", "convolution"),
) -> None:
    if set(ins_names) != {"dot", "convolution"}:
        raise InputError(
            "ins_names must be both 'dot' and 'convolution'; to leave some layers in float, give "
            "graphkiln.quantize a bound on the error"
        )
    prog._quantize("int8", t, calibration)


def quantize_fp8(prog: program, t: target, calibration: Sequence[Mapping[str, Any]] = ()) -> None:
    prog._quantize("fp8", t, calibration)


def from_gpu(arg: Any) -> argument:
    if not isinstance(arg, GpuArgument):
        return argument(arg)
    gpu_sync()
    return argument(_arrays.as_array(_core.copy_to_host(arg.tensor)))


def gpu_sync() -> None:
    while _busy_streams:
        _core.synchronize(FIRST_GPU, _busy_streams.pop())
