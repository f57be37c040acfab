"""verify finds the kernel or the node that is wrong, and leaves a small case that shows it."""

import json
import random
from collections import Counter

import numpy as np
import onnx
import pytest
from harness import (
    CASES,
    ODD,
    model,
    normal,
    oddly_named,
    onnxruntime_outputs,
    read_tensors,
    relative_error,
)

BERT, RESNET = CASES / "models/bert_legacy", CASES / "models/resnet_legacy"
WORKERS = ("MatMul", "Gemm", "Conv", "Add", "Relu", "Softmax", "Layer", "MaxPool", "Global")
compiled = pytest.mark.targets("cpu", "emulated", "gpu")
on_cpu = pytest.mark.targets("cpu")


def words_for(case):
    return case / "model.onnx", "--inputs", case / "test_data_set_0"


def verify(engine, *words, status=1, **fault):
    env = {f"GRAPHKILN_FAULTY_{name.upper()}": str(value) for name, value in fault.items()}
    return json.loads(engine("verify", *words, "--json", status=status, env=env).stdout)


def places_in(engine, *words):
    """Each step that makes floats, with a node that no other step computes."""
    steps = json.loads(engine("perf", *words, "--json", "-d", "-n", 1).stdout)["steps"]
    counts = Counter(node for step in steps for node in step["nodes"])
    places = []
    for step in steps:
        own = [node for node in step["nodes"] if counts[node] == 1 and node.startswith(WORKERS)]
        if own and "-> float" in step["shapes"]:
            places.append((step, own[-1]))
    return places


@compiled
@pytest.mark.slow("emulated")
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("case", [BERT, RESNET], ids=["bert", "resnet"])
def test_a_planted_fault_is_named_and_reproduced(faulty, case, seed, tmp_path):
    places = places_in(faulty, *words_for(case))
    assert len(places) >= 10
    step, node = random.Random(0).sample(places, 10)[seed]
    folder = tmp_path / "reproducer"
    report = verify(faulty, *words_for(case), "--bisect", "--save-reproducer", folder, node=node)
    found = report["bisect"]
    # Gathered windows are no value of the model, so they are named with their reader.
    gathers_windows = case == RESNET and "gather" in step["name"]
    culprit = found["kernels"][-2 if gathers_windows else -1]
    assert (found["cause"], culprit) == ("wrong_kernel", step["name"])
    assert node in found["nodes"]
    others = {own for other, own in places if other is not step}
    assert others.isdisjoint(found["nodes"])

    proto = onnx.load(folder / "model.onnx")
    onnx.checker.check_model(proto, full_check=True)
    assert len(proto.graph.node) == report["reproducer"]["nodes"] <= len(step["nodes"]) + 10
    faulty("test", folder, status=1, env={"GRAPHKILN_FAULTY_NODE": node})
    faulty("test", folder)
    data = folder / "test_data_set_0"
    theirs = onnxruntime_outputs(proto, read_tensors(data, "input"))
    for got, want in zip(theirs, read_tensors(data, "output"), strict=True):
        assert relative_error(got, want) < 1e-5


@compiled
@pytest.mark.parametrize("precision", ["--fp16", "--bf16"])
def test_a_reproducer_in_narrow_precision_fails_only_with_its_fault(faulty, precision, tmp_path):
    proto = model(
        "(float[n, 64] x) => (float[n, 64] y)"
        "{ a = MatMul(x, v) b = Tanh(a) c = MatMul(b, w) y = Softmax(c) }",
        v=normal(64, 64) / 8,
        w=normal(64, 64, seed=1),
    )
    node, folder = "Tanh node that makes 'b'", tmp_path / "reproducer"
    report = verify(faulty, faulty.save(proto), precision, "--save-reproducer", folder, node=node)
    assert report["bisect"]["nodes"][-1] == node
    words = report["reproducer"]["command"].split()[1:]
    assert precision in words
    faulty.command(*words, status=1, env={"GRAPHKILN_FAULTY_NODE": node})
    faulty.command(*words)


@compiled
@pytest.mark.slow("emulated")
@pytest.mark.parametrize("flags", [[], ["--fp16"]], ids=["fp32", "fp16"])
@pytest.mark.parametrize("case", sorted((CASES / "models").iterdir()), ids=lambda path: path.name)
def test_no_right_kernel_is_blamed(engine, case, flags):
    found = verify(engine, *words_for(case), "--bisect", *flags, status=0)["bisect"]
    assert found["steps"] > 0
    assert found["cause"] is None


@on_cpu
def test_the_pass_that_makes_a_wrong_kernel_is_named(faulty):
    kernel = next(name for name in faulty.launches(BERT / "model.onnx") if "attention" in name)
    found = verify(faulty, *words_for(BERT), "-b", kernel=kernel)["bisect"]
    assert "fuse_attention" in found["cures"]
    assert "use_winograd" not in found["cures"]
    assert sum(node.startswith("Softmax") for node in found["nodes"]) == 1


def chain(length):
    """Products that keep their input's size, and are one kernel each."""
    body = " ".join(f"x{i + 1} = MatMul(x{i}, w)" for i in range(length))
    rotation = np.linalg.qr(normal(16, 16))[0]
    return model(f"(float[4, 16] x0) => (float[4, 16] x{length}) {{ {body} }}", w=rotation)


@on_cpu
def test_small_errors_that_add_up_are_drift(faulty):
    flags = "-b", "--atol", 0, "--rtol", 1e-1, "--rms-tol", 2.2e-4
    found = verify(faulty, faulty.save(chain(8)), *flags, kernel="matmul", share=5e-5)["bisect"]
    assert (found["cause"], found["step"]) == ("drift", 5)
    assert found["nodes"] == ["MatMul node that makes 'x5'"]


@on_cpu
def test_a_fault_that_hides_from_a_stepwise_run_is_one_of_timing(faulty):
    found = verify(faulty, faulty.save(chain(3)), "-b", kernel="matmul", race=1)["bisect"]
    assert (found["cause"], found["nodes"]) == ("timing", [])


@compiled
@pytest.mark.parametrize("kind", ["float", "float16"])
def test_the_first_node_that_overflows_is_named_with_its_magnitude(engine, kind, tmp_path):
    """The residual stream grows tenfold in each layer, from 1 to 1e5 in the fifth."""
    if (engine.target, kind) == ("cpu", "float"):
        pytest.skip("the cpu target narrows only weights")
    dtype = np.float32 if kind == "float" else np.float16
    body = " ".join(f"p{i} = MatMul(x{i}, w) x{i + 1} = Add(x{i}, p{i})" for i in range(7))
    proto = model(
        f"({kind}[2, 16] x0) => ({kind}[2, 16] y) {{ {body} y = LayerNormalization(x7, one) }}",
        w=np.eye(16, dtype=dtype) * 9,
        one=np.ones(16, dtype),
    )
    first = np.linspace(-0.7, 0.7, 32, dtype=dtype).reshape(2, 16)
    words = engine.save(proto), "--inputs", engine.inputs([first]), "--bisect"
    words += ("--fp16", "--no-overflow-check") if kind == "float" else ("--ref-use-double",)
    found = verify(engine, *words)["bisect"]
    assert found["cause"] == "overflow"
    assert found["overflow"]["node"] == "Add node that makes 'x5'"
    assert found["overflow"]["magnitude"] == pytest.approx(70000, rel=5e-3)
    text = engine("verify", *words, "--save-reproducer", tmp_path / "case", status=1).stdout
    assert "Overflow: Add node that makes 'x5' reaches" in text
    assert "y: FAILED, relative L2 error nan" in text
    assert "the target has 32 NaN or infinite, the first at [0, 0]" in text
    if kind == "float":
        engine("test", tmp_path / "case", "--fp16", "--no-overflow-check", status=1)
        engine("test", tmp_path / "case")


@on_cpu
def test_each_node_alone_and_each_prefix(faulty, tmp_path):
    path, node = faulty.save(chain(9)), "MatMul node that makes 'x6'"
    trials = verify(faulty, path, "-i", "--save-reproducer", tmp_path / "a", node=node)["nodes"]
    assert len(trials) == 9
    assert [trial["node"] for trial in trials if trial["failure"]] == [node]
    trials = verify(faulty, path, "-r", "--save-reproducer", tmp_path / "b", node=node)["prefixes"]
    assert min(trial["length"] for trial in trials if trial["failure"]) == 6
    assert max(trial["length"] for trial in trials if not trial["failure"]) == 5
    for name in "ab":
        assert [x.output for x in onnx.load(tmp_path / name / "model.onnx").graph.node] == [["x6"]]


@on_cpu
@pytest.mark.parametrize("case", ["bert_dynamo", "gpt2_past_legacy", "lstm_legacy", "yolo_legacy"])
def test_right_nodes_pass_alone(engine, case):
    report = verify(engine, *words_for(CASES / "models" / case), "-i", "-r", status=0)
    assert len(report["nodes"]) > 5
    assert len(report["prefixes"]) == 1


@on_cpu
def test_a_fault_within_a_branch_is_reproduced_with_the_branch(faulty, tmp_path):
    proto = model(
        """(float[3] x, bool c) => (float[3] y) {
          a = Exp(x)
          b = If(c) <then_branch = t () => (float[3] p) { p = Sin(a) },
                     else_branch = e () => (float[3] q) { q = Identity(a) }>
          y = Neg(b) }"""
    )
    node, folder = "Sin node that makes 'p'", tmp_path / "case"
    words = faulty.save(proto), "--fill1", "c", "--save-reproducer", folder
    assert "If node that makes 'b'" in verify(faulty, *words, node=node)["bisect"]["nodes"]
    saved, data = onnx.load(folder / "model.onnx"), folder / "test_data_set_0"
    assert [x.op_type for x in saved.graph.node] == ["If"]
    theirs = onnxruntime_outputs(saved, read_tensors(data, "input"))
    assert relative_error(theirs[0], read_tensors(data, "output")[0]) < 1e-6
    faulty("test", folder, status=1, env={"GRAPHKILN_FAULTY_NODE": node})


@on_cpu
def test_the_figures_of_each_output(faulty):
    proto = model("(float[2, 7] x) => (float[2, 7] y) { y = Sqrt(x) }")
    x = np.full((2, 7), 4, np.float32)
    x[0, 3], x[1, 0] = -1, 1
    words = faulty.save(proto), "--inputs", faulty.inputs([x])
    (output,) = verify(faulty, *words, kernel="sqrt")["outputs"]
    want = np.sqrt(np.delete(x, 3))
    got = want.astype(np.float64)
    got[[0, 6]] += 1 + np.sqrt(np.mean(want**2))
    assert output["worst"] == {"index": [1, 0], "expected": 1, "found": pytest.approx(got[6])}
    assert output["share_outside"] == pytest.approx(2 / 14)
    assert output["relative_error"] == pytest.approx(relative_error(got, want))
    cosine = got @ want / np.linalg.norm(got) / np.linalg.norm(want)
    assert output["cosine"] == pytest.approx(cosine)
    nan = {"count": 1, "first": [0, 3]}
    assert output["non_finite"] == {"found": nan, "expected": nan, "differing": 0}


@on_cpu
def test_names_stay_out_of_paths(faulty, tmp_path):
    node, folder = f"Softmax node '{ODD}Softmax'", tmp_path / "deep/case"
    report = verify(faulty, faulty.save(oddly_named()), "--save-reproducer", folder, node=node)
    assert node in report["bisect"]["nodes"]
    files = {path.name for path in folder.parent.rglob("*") if path.is_file()}
    assert files == {"model.onnx", "data.json", "input_0.pb", "output_0.pb"}


@on_cpu
def test_a_reproducer_replaces_nothing(faulty, ref, tmp_path):
    folder, path = tmp_path / "case", faulty.save(chain(2))
    assert "no reproducer" in faulty("verify", path, "--save-reproducer", folder).stderr
    assert not folder.exists()
    folder.mkdir()
    (folder / "model.onnx").write_text("mine")
    assert "not an empty" in faulty("verify", path, "--save-reproducer", folder, status=2).stderr
    assert (folder / "model.onnx").read_text() == "mine"
    assert "ref has none" in ref("verify", path, "--bisect", status=2).stderr
