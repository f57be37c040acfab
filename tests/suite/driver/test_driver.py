"""The commands and their flags."""

import json
import re
import shutil

import numpy as np
import onnx
import pytest
from harness import CASES, model, normal, read_tensors, write_tensors

BERT = CASES / "models/bert_dynamo/model.onnx"
DOUBLE = model("(float[batch, width] x) => (y) { y = Add(x, x) }")


def generated(result):
    """The shape of each input that the driver made up."""
    return {
        name: json.loads(shape)
        for name, shape in re.findall(r"Generated (\S+): \w+ (\[.*\])", result.stderr)
    }


def test_version_names_a_commit(ref):
    assert re.fullmatch(
        r"graphkiln \d+\.\d+\.\d+ \(commit ([0-9a-f]{12}|unknown)\)\n",
        ref.command("--version").stdout,
    )


def test_params_lists_the_inputs(ref):
    lines = ref.command("params", BERT).stdout.splitlines()
    assert lines == [
        f"{name}: int64 [batch, sequence]"
        for name in ("input_ids", "attention_mask", "token_type_ids")
    ]


def test_onnx_lists_the_operators(ref):
    assert {"MatMul", "Attention", "com.microsoft.Attention"} <= set(
        ref.command("onnx", "--list").stdout.split()
    )


def test_doctor_says_what_it_found(ref):
    report = ref.command("doctor", env={"GRAPHKILN_CACHE_DIR": "/somewhere"}).stdout
    assert re.search(r"NVRTC: 13\.\d+ at /", report)
    assert "Kernel cache: /somewhere" in report


def test_read_prints_the_graph_before_and_after_optimisation(ref, tmp_path):
    assert "= softmax" in ref.command("read", BERT, "--text").stdout
    ref.command("read", BERT, "-O", "-o", tmp_path / "graph.txt")
    assert (tmp_path / "graph.txt").read_text().count("= attention") == 2
    assert (
        "[3, 7, 64]"
        in ref.command("read", BERT, "--fix-dim", "batch=3", "--fix-dim", "sequence=7").stdout
    )


def test_the_target_is_announced_unless_logging_is_off(ref):
    assert re.search(
        r"Target: (cpu \(no GPU is usable: .+|gpu \(.+default)", ref.command("run", BERT).stderr
    )
    assert not ref.command("run", BERT, "--log-level", "error").stderr


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        ([], [1, 16]),
        (["--batch", 3], [3, 16]),
        (["--dim-param", "@sequence", 5, "@batch", 2], [2, 5]),
        (["--dim-param", "sequence=5", "--batch", 4], [4, 5]),
        (["--input-dim", "@input_ids", 2, 9], [2, 9]),
        (["--input-dim", "attention_mask=2,9"], [2, 9]),
    ],
    ids=str,
)
def test_size_flags_reach_every_input(ref, flags, shape):
    assert list(generated(ref("run", *flags, BERT)).values()) == [shape] * 3


@pytest.mark.parametrize("folder", sorted((CASES / "models").iterdir()), ids=lambda path: path.name)
def test_generated_inputs_satisfy_the_model(ref, folder):
    assert "NaN" not in ref("run", folder / "model.onnx", "--batch", 2).stdout


def test_seeds_and_fills(ref, tmp_path):
    def output(*flags):
        ref("run", ref.save(DOUBLE), "--outputs", tmp_path / "new/folder", *flags)
        return read_tensors(tmp_path / "new/folder", "output")[0]

    assert np.array_equal(output("--seed", 1), output("--seed", 1))
    assert not np.array_equal(output("--seed", 1), output("--seed", 2))
    assert (output("--fill1", "x") == 2).all()
    assert (output("--fill0", "@x") == 0).all()


@pytest.mark.parametrize(
    "form",
    [np.asarray, np.asfortranarray, lambda x: x.astype(">f4")],
    ids=["plain", "fortran", "big-endian"],
)
def test_an_input_from_npy(ref, tmp_path, form):
    x = normal(3, 5)
    np.save(tmp_path / "x.npy", form(x))
    result = ref("run", ref.save(DOUBLE), "--input", f"x={tmp_path}/x.npy", "--outputs", tmp_path)
    assert result.stdout.startswith("y: float32 [3, 5], min ")
    assert np.array_equal(read_tensors(tmp_path, "output")[0], 2 * x)


@pytest.mark.parametrize(("declared", "given"), [("int64", np.int32), ("int32", np.int64)])
def test_integer_inputs_convert_between_widths(ref, declared, given):
    (y,) = ref.run(model(f"({declared}[2] x) => (y) {{ y = Neg(x) }}"), [np.array([5, -7], given)])
    assert (y.dtype.name, y.tolist()) == (declared, [-5, 7])


@pytest.mark.parametrize("words", [["--help"], ["a.onnx", "--port", 1], ["--gpu", "a.onnx"]])
def test_serve_says_what_to_install(ref, words):
    assert "pip install 'graphkiln[serve]'" in ref.command("serve", *words, status=2).stderr


def test_the_flags_of_migraphx(ref, tmp_path):
    path = ref.save(model("(float[2] a, float[2] b) => (y) { sum = Add(a, b) y = Neg(sum) }"))
    ignored = "--disable-fast-math", "--mlir", "--skip-unknown-operators"
    assert "mean -2" in ref("run", "--fill1", "a", "b", path, *ignored).stdout
    assert "sum: float32 [2], min 2" in ref("run", path, "--fill1", "a", "b", "--trim", 1).stdout
    np.save(file := tmp_path / "x.npy", np.float32([3, 3]))
    assert "mean -6" in ref("run", path, "--load-arg", "@a", file, "@b", file).stdout
    assert "= neg" in ref("compile", path).stdout
    assert "empty" in ref("compile", path, "-o", "", status=2).stderr
    assert "No such file" in ref("run", "--fill1", "a", "absent.onnx", status=2).stderr


def test_perf_prints_its_report(engine):
    n = r"-?[\d.e+]+"
    pattern = rf"""Summary:
(\w+: {n}ms / \d+ = {n}ms, \d+%\n)+
Batch size: 2
Rate: {n} inferences/sec
Total time: {n}ms \(Min: {n}ms, Max: {n}ms, Mean: {n}ms, Median: {n}ms\)
Percentiles \(90%, 95%, 99%\): \({n}ms, {n}ms, {n}ms\)
Total instructions time: {n}ms
Overhead time: {n}ms, {n}ms
Overhead: {n}%, {n}%

Target: \w+
Compile time: .*
Peak memory: .*
Throughput:
(  \w+ at {n} (GB|TFLOP)/s.*\n)+Time by ONNX operator:
(  \d+%, {n}ms: .*\n)+graphkiln .*: graphkiln perf .*
"""
    assert re.fullmatch(pattern, engine("perf", engine.save(DOUBLE), "-n", 3, "--batch", 2).stdout)


@pytest.mark.targets("emulated", "gpu")
@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (
            "(float16[20, 7] x, float16[7, 16] w) => (y) { y = MatMul(x, w) }",
            "multiple of 16 bytes",
        ),
        ("(double[1, 2, 5, 5] x, double[2, 2, 3, 3] w) => (y) { y = Conv(x, w) }", "float64"),
        ("(float16[20, 8] x, float16[8, 16] w) => (y) { y = MatMul(x, w) }", None),
    ],
)
def test_perf_says_why_no_fast_kernel_runs_a_node(engine, text, reason):
    lines = engine("perf", engine.save(model(text)), "-n", 1).stdout.splitlines()
    general = [line for line in lines if line.startswith("General kernel: ")]
    assert [reason in line for line in general] == ([True] if reason else [])


def test_perf_as_json_names_the_nodes_of_each_step(engine):
    report = json.loads(engine("perf", engine.save(DOUBLE), "-n", 3, "--json", "-d").stdout)
    assert {"target", "median_ms", "compile_s", "kernels_compiled", "peak_bytes"} <= set(report)
    assert ("replay_ms" in report) == (engine.flag == "--gpu")
    assert [(step["name"], step["count"], step["nodes"]) for step in report["steps"]] == [
        ("add", 1, ["Add node that makes 'y'"])
    ]


@pytest.mark.targets("gpu")
def test_a_second_process_compiles_nothing(engine, tmp_path):
    def compiled(cache, *flags):
        result = engine(
            "perf", BERT, "-n", 1, "--json", *flags, env={"GRAPHKILN_CACHE_DIR": str(cache)}
        )
        return json.loads(result.stdout)["kernels_compiled"], result.stderr

    assert compiled(tmp_path)[0] > 0
    assert compiled(tmp_path, "--batch", 5)[0] == 0
    assert "set GRAPHKILN_CACHE_DIR" in compiled(BERT / "not a folder")[1]


def test_time_prints_one_line(ref):
    assert re.fullmatch(
        r"Total time: [\d.]+ms\n", ref("time", ref.save(DOUBLE), "--enable-offload-copy").stdout
    )


def test_verify_fails_outside_its_tolerances(ref):
    assert "Verification passed" in ref("verify", BERT, "--ref-use-double").stdout
    assert (
        "FAILED"
        in ref("verify", BERT, "--ref-use-double", "--atol", 0, "--rtol", 0, status=1).stdout
    )
    assert "FAILED" in ref("verify", BERT, "--fp16", "--rms-tol", 1e-5, status=1).stdout
    assert "the worst is at [" in ref("verify", BERT, "--fp16", "--atol", 1e-5, status=1).stdout


@pytest.mark.targets("ref", "emulated", "gpu")  # The cpu target narrows only weights.
def test_verify_fails_on_an_overflow_whatever_the_tolerance(engine):
    proto = model(
        "(float[2, 32] x) => (y) { y = MatMul(x, w) }", w=np.full((32, 32), 6e4, np.float32)
    )
    result = engine(
        "verify",
        engine.save(proto),
        "--fp16",
        "--no-overflow-check",
        "--fill1",
        "x",
        "--rms-tol",
        1e9,
        status=1,
    )
    assert "64 differ by NaN or infinity" in result.stdout


def test_test_counts_cases_and_goes_on_after_failures(ref, tmp_path):
    x = np.float32([[1, np.nan]])
    outputs = {
        "right": 2 * x,
        "value": 2.1 * x,
        "type": np.float64(2 * x),
        "shape": 2 * x[0],
        "loose": 2.1 * x,
        "broken": x,
    }
    for name, y in outputs.items():
        shutil.move(ref.case(DOUBLE, [([x], [y])]), tmp_path / "cases" / name)
    (tmp_path / "cases/loose/data.json").write_text('{"rtol": 0.1}')
    (tmp_path / "cases/broken/model.onnx").write_text("not a model")
    report = ref("test", tmp_path / "cases", status=1).stdout
    assert re.findall(r"(\w+): passed", report) == ["loose", "right"]
    assert "the worst is at [0, 0]: expected 2.0999999, found 2" in report
    assert report.endswith("2 passed, 4 failed\n")
    ref("test", tmp_path / "cases/loose", "--rtol", 1e-3, status=1)


def test_weights_in_another_file(engine):
    w, x = normal(300, 8), normal(2, 300)
    path = engine.save(DOUBLE)
    onnx.save(
        model("(float[n, 300] x) => (y) { y = MatMul(x, w) }", w=w),
        path,
        save_as_external_data=True,
        location="weights.bin",
    )
    np.testing.assert_allclose(engine.run(path, [x])[0], x @ w, atol=1e-4)


def varint(number):
    return bytes(
        number >> shift & 127 | (128 if number >> shift + 7 else 0)
        for shift in range(0, max(number.bit_length(), 1), 7)
    )


@pytest.mark.parametrize("place", ["inline", "external"])
def test_files_over_two_gigabytes(ref, tmp_path, place):
    """The weight lies beyond a hole of 3 GB, which takes no room on the disk."""
    hole, w = 3 << 30, normal(300)
    proto = model("(float[300] x) => (y) { y = Add(x, w) }", w=w)
    path = tmp_path / "model.onnx"
    if place == "inline":
        head, tail = b"\x32" + varint(hole), proto.SerializeToString()  # A long doc_string.
    else:
        onnx.external_data_helper.set_external_data(
            proto.graph.initializer[0], "w.bin", hole, w.nbytes
        )
        proto.graph.initializer[0].ClearField("raw_data")
        path.write_bytes(proto.SerializeToString())
        head, tail = b"", w.tobytes()
    with (path if place == "inline" else tmp_path / "w.bin").open("wb") as file:
        file.write(head)
        file.seek(hole, 1)
        file.write(tail)
    write_tensors(tmp_path, "input", [w])
    ref("run", path, "--inputs", tmp_path, "--outputs", tmp_path)
    assert np.array_equal(read_tensors(tmp_path, "output")[0], 2 * w)
