"""Compares Graphkiln with ONNX Runtime, which shares none of its code, and finds the first node
that differs. A frozen TensorFlow graph is compared with TensorFlow.

    python -m graphkiln.accuracy model.onnx --batch 4 --fp16

Any other flag is one of `graphkiln run`, such as those for the target, precision and inputs.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln import InputError, SystemFailure, _hub

try:
    import onnx
    import onnxruntime
    from onnx import numpy_helper
except ImportError as missing:
    print(f"graphkiln: {missing}; install graphkiln[accuracy]", file=sys.stderr)
    sys.exit(3)

__all__: list[str] = []

_DRIVER = [sys.executable, "-m", "graphkiln"]
_DIFFERS, _BAD_INPUT, _CANNOT_COMPARE = 1, 2, 3
_TOLERANCE, _NARROW_TOLERANCE = 1e-3, 5e-2


class _Stop(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class _Rule:
    tolerance: float
    by_argmax: bool = False

    def difference(self, got: Any, want: Any) -> str | None:
        """What is wrong with a tensor, a sequence or an absent value."""
        if isinstance(want, list) and isinstance(got, list):
            if len(got) != len(want):
                return f"expected {len(want)} tensors, found {len(got)}"
            return next(filter(None, map(self.difference, got, want)), None)
        if got is None or want is None:
            return None if got is want else "only one of them has a value"
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            return f"expected {want.dtype} {list(want.shape)}, found {got.dtype} {list(got.shape)}"
        if self.by_argmax and want.ndim > 0 and want.size > 0:
            got, want = got.argmax(-1), want.argmax(-1)
        if want.dtype.kind in "biu":
            wrong, errors = got != want, np.abs(got.astype(np.float64) - want)
        else:
            got, want = got.astype(np.float64), want.astype(np.float64)
            wrong = ~np.isclose(got, want, self.tolerance, self.tolerance * _rms(want), True)
            with np.errstate(invalid="ignore"):
                errors = np.nan_to_num(np.abs(got - want), nan=np.inf)
        if not wrong.any():
            return None
        worst = np.unravel_index(np.where(wrong, errors, -1).argmax(), want.shape)
        return (
            f"{np.sum(wrong)} of {want.size} elements differ; the worst is at "
            f"{list(map(int, worst))}: expected {want[worst]:.8g}, found {got[worst]:.8g}"
        )


def _rms(tensor: Any) -> float:
    finite = tensor[np.isfinite(tensor)].astype(np.float64)
    return float(np.sqrt(np.mean(finite**2))) if finite.size else 0.0


def _read(path: Path, is_sequence: bool, is_optional: bool) -> Any:
    if is_optional:
        return numpy_helper.to_optional(onnx.OptionalProto.FromString(path.read_bytes()))
    if is_sequence:
        return numpy_helper.to_list(onnx.SequenceProto.FromString(path.read_bytes()))
    return numpy_helper.to_array(onnx.load_tensor(path))


def _write(path: Path, value: Any, declared: onnx.ValueInfoProto) -> None:
    message: Any
    if declared.type.HasField("optional_type"):
        message = numpy_helper.from_optional(value, declared.name)
    elif isinstance(value, list):
        message = numpy_helper.from_list(value, declared.name)
    else:
        message = numpy_helper.from_array(value, declared.name)
    path.write_bytes(message.SerializeToString())


def _true_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    constants = {tensor.name for tensor in graph.initializer}
    constants |= {tensor.values.name for tensor in graph.sparse_initializer}
    return [declared for declared in graph.input if declared.name not in constants]


def _save_model(model: onnx.ModelProto, path: Path) -> None:
    weights = sum(int(np.prod(tensor.dims)) for tensor in model.graph.initializer)
    is_large = weights > 200_000_000  # A file holds 2 GB, and an element up to 8 bytes.
    onnx.save(model, path, save_as_external_data=is_large, location="weights.bin")


def _run_ours(path: Path, flags: Sequence[str], folder: Path) -> None:
    files = ["--save-inputs", str(folder), "--outputs", str(folder)]
    ours = subprocess.run(
        [*_DRIVER, "run", str(path), *flags, *files], stdout=subprocess.PIPE, check=False
    )
    if ours.returncode != 0:
        status = _BAD_INPUT if ours.returncode == _BAD_INPUT else _CANNOT_COMPARE
        raise _Stop(status, f"{path}: Graphkiln did not run it")


def _write_tolerance(case: Path, tolerance: float, expected: Sequence[Any]) -> None:
    floats = [x for x in expected if isinstance(x, np.ndarray) and x.dtype.kind == "f"]
    atol = tolerance * max(map(_rms, floats), default=1)
    (case / "data.json").write_text(json.dumps({"rtol": tolerance, "atol": atol}) + "\n")


def _with_inputs(flags: Sequence[str], folder: Path) -> list[str]:
    has_inputs = any(flag.startswith("--inputs") for flag in flags)
    return [*flags] if has_inputs else [*flags, "--inputs", str(folder)]


class _Comparison:
    """One model, run by both engines on the inputs that the driver's flags give."""

    peer = "ONNX Runtime"

    def __init__(self, path: Path, flags: Sequence[str], folder: Path) -> None:
        _run_ours(path, flags, folder)
        try:
            self.graph = onnx.load(path, format="protobuf", load_external_data=False).graph
            self.inputs = {
                declared.name: _read(
                    folder / f"input_{k}.pb",
                    declared.type.HasField("sequence_type"),
                    declared.type.HasField("optional_type"),
                )
                for k, declared in enumerate(_true_inputs(self.graph))
            }
            options = onnxruntime.SessionOptions()
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.log_severity_level = 4
            session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
            self.expected = session.run(None, self.inputs)
        except Exception as error:  # Its errors share no narrower class.
            raise _Stop(_CANNOT_COMPARE, f"{path}: ONNX Runtime cannot run it: {error}") from error
        self.path, self.flags, self.folder = path, flags, folder

    def is_narrow(self) -> bool:
        types = {tensor.data_type for tensor in self.graph.initializer}
        types |= {output.type.tensor_type.elem_type for output in self.graph.output}
        return not types.isdisjoint((onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16))

    def differences(self, rule: _Rule) -> dict[str, str | None]:
        found = {}
        for k, (declared, want) in enumerate(zip(self.graph.output, self.expected, strict=True)):
            is_optional = declared.type.HasField("optional_type")
            got = _read(self.folder / f"output_{k}.pb", isinstance(want, list), is_optional)
            found[declared.name] = rule.difference(got, want)
        return found

    def save(self, case: Path, tolerance: float) -> None:
        data_set = case / "test_data_set_0"
        data_set.mkdir(parents=True)
        _save_model(onnx.load(self.path, format="protobuf"), case / "model.onnx")
        for k, declared in enumerate(_true_inputs(self.graph)):
            _write(data_set / f"input_{k}.pb", self.inputs[declared.name], declared)
        for k, declared in enumerate(self.graph.output):
            _write(data_set / f"output_{k}.pb", self.expected[k], declared)
        _write_tolerance(case, tolerance, self.expected)

    def all_nodes(self, rule: _Rule) -> list[tuple[str, str | None]]:
        """Runs both again on the same inputs, with every value of the graph as an output."""
        model = onnx.load(self.path, format="protobuf")
        graph, path = model.graph, self.folder / "exposed.onnx"
        outputs = {declared.name for declared in graph.output}
        used = outputs | {name for node in graph.node for name in node.input if name}
        makers = {name: node for node in graph.node for name in node.output if name in used}
        graph.output.extend(onnx.ValueInfoProto(name=x) for x in makers if x not in outputs)
        _save_model(model, path)
        flags = _with_inputs(self.flags, self.folder)
        found = _Comparison(path, flags, self.folder / "exposed").differences(rule)

        def title(name: str, node: onnx.NodeProto) -> str:
            return f"'{node.name}'" if node.name else f"that makes '{name}'"

        return [(f"{node.op_type} node {title(x, node)}", found[x]) for x, node in makers.items()]


def _named_tensors(folder: Path, kind: str) -> dict[str, Any]:
    count = len(list(folder.glob(f"{kind}_*.pb")))
    tensors = [onnx.load_tensor(folder / f"{kind}_{k}.pb") for k in range(count)]
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in tensors}


class _GraphComparison:
    """The same for a frozen TensorFlow graph."""

    peer = "TensorFlow"

    def __init__(self, path: Path, flags: Sequence[str], folder: Path) -> None:
        _run_ours(path, flags, folder)
        self.path, self.flags, self.folder = path, flags, folder
        self.inputs, self.got = _named_tensors(folder, "input"), _named_tensors(folder, "output")
        try:
            import tensorflow as tf

            with tf.Graph().as_default() as self.graph, tf.compat.v1.Session() as session:
                tf.import_graph_def(tf.compat.v1.GraphDef.FromString(path.read_bytes()), name="")
                feed = {self._tensor(name): value for name, value in self.inputs.items()}
                self.expected = [
                    *map(np.asarray, session.run([*map(self._tensor, self.got)], feed))
                ]
        except Exception as error:  # Its errors share no narrower class.
            raise _Stop(_CANNOT_COMPARE, f"{path}: TensorFlow cannot run it: {error}") from error

    def _tensor(self, name: str) -> Any:
        return self.graph.get_tensor_by_name(name if ":" in name else f"{name}:0")

    def is_narrow(self) -> bool:
        values = [value for node in self.graph.get_operations() for value in node.outputs]
        return any(value.dtype.name in ("float16", "bfloat16") for value in values)

    def differences(self, rule: _Rule) -> dict[str, str | None]:
        return dict(
            zip(self.got, map(rule.difference, self.got.values(), self.expected), strict=True)
        )

    def save(self, case: Path, tolerance: float) -> None:
        if any(flag.startswith("--output-names") for flag in self.flags):
            raise _Stop(_BAD_INPUT, "a test case has a graph's last nodes, not --output-names")
        data_set = case / "test_data_set_0"
        data_set.mkdir(parents=True)
        shutil.copy(self.path, case / "model.pb")
        for kind, values in (("input", self.inputs.values()), ("output", self.expected)):
            for k, value in enumerate(values):
                _write(data_set / f"{kind}_{k}.pb", value, onnx.ValueInfoProto())
        _write_tolerance(case, tolerance, self.expected)

    def all_nodes(self, rule: _Rule) -> list[tuple[str, str | None]]:
        needed = {self._tensor(name).name for name in self.got}
        values: list[Any] = []
        for node in reversed(self.graph.get_operations()):
            made = [value for value in node.outputs if value.name in needed]
            if made and node.inputs:
                needed |= {value.name for value in node.inputs}
                values += made
        flags = [
            *_with_inputs(self.flags, self.folder),
            "--output-names",
            *(x.name for x in values),
        ]
        found = _GraphComparison(self.path, flags, self.folder / "exposed").differences(rule)
        return [(f"{x.op.type} node '{x.op.name}'", found[x.name]) for x in reversed(values)]


def _first_difference(comparison: _Comparison | _GraphComparison, rule: _Rule) -> str:
    try:
        nodes = comparison.all_nodes(rule)
    except _Stop as stop:
        return f"The first node that differs was not found: {stop}"
    for node, difference in nodes:
        if difference:
            return f"The first that differs is {node}: {difference}"
    return (
        "No node differs once all are outputs, which undoes fusion. Try graphkiln verify --bisect"
    )


def _is_tensorflow(path: Path) -> bool:
    """A graph starts with a node, and an ONNX model with a number."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(1) == b"\n"


def _parse(words: Sequence[str]) -> tuple[argparse.Namespace, Path, list[str]]:
    parser = argparse.ArgumentParser(
        prog="python -m graphkiln.accuracy",
        usage="%(prog)s MODEL [flags]",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--tolerance", type=float, help="of an element; relative, plus that of RMS")
    parser.add_argument("--argmax", action="store_true", help="compare each row's argmax alone")
    parser.add_argument("--save", type=Path, metavar="DIR", help="write a test case")
    own, flags = parser.parse_known_args(words)
    models = [x for x in flags if x.endswith(".onnx") or _hub.is_name(x) or Path(x).is_file()]
    if not models:
        parser.error("MODEL must be an ONNX file or a TensorFlow graph")
    if own.tolerance is not None and not own.tolerance >= 0:
        parser.error("a tolerance must be at least zero")
    if own.save and own.save.exists() and (not own.save.is_dir() or any(own.save.iterdir())):
        parser.error(f"{own.save}: it is not an empty folder, and is left as it is")
    flags.remove(models[0])
    return own, Path(_hub.fetch(models[0])), flags


def _check(words: Sequence[str], folder: Path) -> int:
    own, path, flags = _parse(words)
    comparison = (_GraphComparison if _is_tensorflow(path) else _Comparison)(path, flags, folder)
    is_narrow = not {"--tf32", "--fp16", "--bf16"}.isdisjoint(flags) or comparison.is_narrow()
    tolerance = own.tolerance
    if tolerance is None:
        tolerance = _NARROW_TOLERANCE if is_narrow else _TOLERANCE
    if own.save:
        comparison.save(own.save, tolerance)
    differences = comparison.differences(_Rule(tolerance, own.argmax))
    for name, difference in differences.items():
        print(f"{name}: FAILED, {difference}" if difference else f"{name}: passed")
    if not any(differences.values()):
        print(f"Graphkiln agrees with {comparison.peer}")
        return 0
    print(_first_difference(comparison, _Rule(tolerance)))
    return _DIFFERS


def _main(words: Sequence[str]) -> int:
    try:
        with tempfile.TemporaryDirectory() as folder:
            return _check(words, Path(folder))
    except (_Stop, OSError, InputError, SystemFailure) as error:
        print(f"graphkiln: {error}", file=sys.stderr)
        if isinstance(error, InputError):
            return _BAD_INPUT
        return error.status if isinstance(error, _Stop) else _CANNOT_COMPARE


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
