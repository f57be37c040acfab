"""Writes models and cases to disk, and runs the driver on them."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import onnx.printer
import onnxruntime
import pytest
from onnx import helper, numpy_helper

ROOT = Path(__file__).parents[2]
CASES = ROOT / "tests/cases"
ODD = "../a\"'`\\ </script><img src=x onerror=alert(1)> &amp; */\n#error \U0001f525 "
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = {"float": np.dtype(np.float32), "float16": np.dtype(np.float16), "bfloat16": BFLOAT16}
# The whole suite can be run as for another GPU. Some fusions need Hopper's instructions.
ARCHITECTURE = os.environ.get("GRAPHKILN_GPU_ARCH") or "sm_90"
IS_HOPPER = ARCHITECTURE.startswith("sm_90")
IS_TURING = ARCHITECTURE == "sm_75"
# A named architecture would let a program be compiled without its card.
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "GRAPHKILN_GPU_ARCH": ""}

NOISE = "(float[1] x) => (float[1] y) { y = RandomUniformLike(x) }"
# Negates x `count` times.
NEGATIONS = """(float[1] x, int64 count) => (float[1] y) { y = Loop(count, , x)
    <body = step (int64 i, bool go, float[1] a) => (bool on, float[1] b) {
        on = Identity(go) b = Neg(a) }> }"""


def model(text, opset=20, **weights):
    """A model from the graph's part of ONNX's text form, less its name."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1, "example" : 1]>'
    result = onnx.parser.parse_model(f"{header} graph {text}")
    for name, value in weights.items():
        result.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return result


def single_node(
    operator, inputs, outputs, *, domain="com.microsoft", opset=20, fed=None, **options
):
    """A model of one node, whose inputs are arrays or None, and the arrays to run it on.

    If `fed` is given, it maps the numbers of the graph's inputs to their open axes, and the other
    arrays are initializers.
    """
    names = ["" if x is None else f"in{i}" for i, x in enumerate(inputs)]
    while not names[-1]:
        names.pop()
    given = {i: np.asarray(x) for i, x in enumerate(inputs) if x is not None}
    fed = dict.fromkeys(given, ()) if fed is None else fed
    results = [f"out{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(operator, names, results, "it", domain=domain, **options)],
        "graph",
        [
            helper.make_tensor_value_info(
                names[i],
                helper.np_dtype_to_tensor_dtype(given[i].dtype),
                [None if axis in fed[i] else size for axis, size in enumerate(given[i].shape)],
            )
            for i in fed
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(x, names[i]) for i, x in given.items() if i not in fed],
    )
    opsets = [helper.make_opsetid(*x) for x in ({domain: 1} | {"": opset}).items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), [given[i] for i in fed]


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def token_inputs(batch, length):
    """For the small BERTs among the cases."""
    ids = np.random.default_rng([batch, length]).integers(128, size=(batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids % 2}


def oddly_named():
    """A small model whose every name would break a format that took it for more than text."""
    proto = model(
        "(float[n, 8] x) => (float[n, 8] y) { h = MatMul(x, w) r = Relu(h) y = Softmax(r) }",
        w=normal(8, 8),
    )
    for node in proto.graph.node:
        node.name = ODD + node.op_type
        node.input[:], node.output[:] = [ODD + x for x in node.input], [ODD + node.output[0]]
    for value in [*proto.graph.input, *proto.graph.output, *proto.graph.initializer]:
        value.name = ODD + value.name
    return proto


def minilm_path():
    """all-MiniLM-L6-v2. It is downloaded, unless GRAPHKILN_MINILM names a copy."""
    if "GRAPHKILN_MINILM" in os.environ:
        return Path(os.environ["GRAPHKILN_MINILM"])
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def onnxruntime_session(proto, threads=1):
    """A function from a list of inputs to a list of outputs, with nothing optimised."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    names = [declared.name for declared in session.get_inputs()]
    return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))


def onnxruntime_outputs(proto, inputs):
    return onnxruntime_session(proto)(inputs)


def programs_built(engine, proto, all_inputs, *flags):
    """How many graphs are compiled for these inputs, which must give ONNX Runtime's outputs."""
    case = engine.case(proto, [(x, onnxruntime_outputs(proto, x)) for x in all_inputs])
    log = engine("test", case, "--atol", 1e-5, "--log-level", "debug", *flags).stderr
    return log.count("built a program")


def write_tensors(folder, kind, arrays):
    folder.mkdir(parents=True, exist_ok=True)
    for number, array in enumerate(arrays):
        onnx.save_tensor(numpy_helper.from_array(np.asarray(array)), folder / f"{kind}_{number}.pb")


def read_tensors(folder, kind):
    count = len(list(folder.glob(f"{kind}_*.pb")))
    return [
        numpy_helper.to_array(onnx.load_tensor(folder / f"{kind}_{k}.pb")) for k in range(count)
    ]


def relative_error(got, want):
    want = np.asarray(want, np.float64)
    return np.linalg.norm(got.astype(np.float64) - want) / np.linalg.norm(want)


def execute(*words, **options):
    """Runs any command, which must succeed, and returns its standard output."""
    result = subprocess.run(
        [*map(str, words)], capture_output=True, text=True, timeout=1800, check=False, **options
    )
    assert result.returncode == 0, f"{words}\n{result.stdout[-4000:]}\n{result.stderr[-4000:]}"
    return result.stdout


def python_of(environment):
    """One of those that ./dev test --full sets up."""
    python = ROOT / ".venv" / environment / "bin/python"
    if not python.exists():
        pytest.skip(f"there is no environment for {environment}")
    return python


def generate_with(environment, script, *words):
    execute(python_of(environment), CASES / "generators" / script, *words)


class Engine:
    """The driver, on one target."""

    def __init__(self, binaries, target, folder):
        self.binary = binaries / ("graphkiln-emulated" if target == "emulated" else "graphkiln")
        self.target, self.folder = target, folder
        self.flag = "--gpu" if target == "emulated" else f"--{target}"

    def command(self, *words, status=0, env=None):
        """Runs exactly these words, and checks the exit status unless it is None."""
        line = [self.binary, *map(str, words)]
        result = subprocess.run(
            line,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=900,
            env=os.environ | (env or {}),
            check=False,
        )
        assert status in (None, result.returncode), f"{line}\n{result.stdout}\n{result.stderr}"
        return result

    def __call__(self, name, *words, **options):
        return self.command(name, self.flag, *words, **options)

    def save(self, proto):
        """Writes the model into a folder of its own."""
        if isinstance(proto, Path):
            return proto
        path = Path(tempfile.mkdtemp(dir=self.folder)) / "model.onnx"
        onnx.save(proto, path)
        return path

    def inputs(self, arrays):
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        write_tensors(folder, "input", arrays)
        return folder

    def run(self, proto, inputs, *flags):
        folder = self.inputs(inputs)
        self("run", self.save(proto), "--inputs", folder, "--outputs", folder, *flags)
        return read_tensors(folder, "output")

    def refusal(self, proto, inputs, *flags):
        """What the driver says when it refuses to run."""
        return self(
            "run", self.save(proto), "--inputs", self.inputs(inputs), *flags, status=2
        ).stderr

    def case(self, proto, data_sets):
        """Writes a case from pairs of inputs and outputs."""
        folder = self.save(proto).parent
        for number, (inputs, outputs) in enumerate(data_sets):
            write_tensors(folder / f"test_data_set_{number}", "input", inputs)
            write_tensors(folder / f"test_data_set_{number}", "output", outputs)
        return folder

    def check(self, proto, data_sets, *flags, rtol=1e-4, atol=1e-5):
        """Runs the data sets in turn through one compiled program."""
        self("test", self.case(proto, data_sets), "--rtol", rtol, "--atol", atol, *flags)

    def check_all(self, cases, *flags, rtol=1e-4, atol=1e-5):
        """The same for many models, by name, in one process."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        for name, (proto, data_sets) in cases.items():
            self.case(proto, data_sets).rename(folder / name)
        result = self("test", folder, "--rtol", rtol, "--atol", atol, *flags, status=None)
        failed = [line for line in result.stdout.splitlines() if "FAILED" in line]
        shown = [
            onnx.printer.to_text(cases[Path(line.split(":")[0]).name][0].graph)[:700]
            for line in failed
        ]
        assert result.returncode == 0, "\n".join([*failed, *shown, result.stderr[-3000:]])

    def check_with_onnxruntime(self, proto, *all_inputs, **options):
        self.check(proto, [(x, onnxruntime_outputs(proto, x)) for x in all_inputs], **options)

    def sanitize(self, tool, *words):
        """Runs a command under one of compute-sanitizer's tools, which must find nothing."""
        if not shutil.which("compute-sanitizer"):
            pytest.skip("compute-sanitizer is not installed")
        options = ["--tool", tool, "--error-exitcode", 9]
        report = execute("compute-sanitizer", *options, self.binary, *words, self.flag)
        assert " 0 errors" in report.replace("(", " ")

    def launches(self, proto, *flags):
        """How often each kernel is launched in a run."""
        report = json.loads(self("perf", self.save(proto), "--json", "-n", 1, *flags).stdout)
        return {kernel["name"]: kernel["count"] for kernel in report["kernels"]}
