"""python -m graphkiln.accuracy, which compares with ONNX Runtime."""

import subprocess
import sys

import numpy as np
import pytest
from harness import CASES, execute, model, python_of, read_tensors, token_inputs

BERT = CASES / "models/bert_legacy"
pytestmark = pytest.mark.targets("cpu", "gpu")


@pytest.fixture
def check(faulty, capfd, monkeypatch):
    """Runs the checker on a driver in which a fault can be planted."""
    from graphkiln import accuracy

    def run(*words, status=0, node=None):
        with monkeypatch.context() as patch:
            patch.setattr(accuracy, "_DRIVER", [str(faulty.binary)])
            if node:
                patch.setenv("GRAPHKILN_FAULTY_NODE", node)
            found = accuracy._main([faulty.flag, *map(str, words)])
        said = "".join(capfd.readouterr())
        assert found == status, said
        return said

    return run


@pytest.mark.parametrize("case", sorted((CASES / "models").iterdir()), ids=lambda path: path.name)
def test_every_model_agrees(check, case):
    assert "agrees" in check(case / "model.onnx", "--inputs", case / "test_data_set_0")


def test_the_command_saves_a_case_once(engine, tmp_path):
    line = [sys.executable, "-m", "graphkiln.accuracy", "--batch", "3", BERT / "model.onnx"]
    line += [engine.flag, "--fp16", "--save", tmp_path / "case"]
    assert subprocess.run(line, check=False).returncode == 0
    assert len(read_tensors(tmp_path / "case/test_data_set_0", "input")[0]) == 3
    engine("test", tmp_path / "case", "--fp16")
    again = subprocess.run(line, capture_output=True, text=True, check=False)
    assert again.returncode == 2
    assert "not an empty folder" in again.stderr


def test_a_planted_fault_is_found_at_its_node(check, engine):
    node = "MatMul node '/model/encoder/layer.1/output/dense/MatMul'"
    inputs = engine.inputs(token_inputs(2, 5).values())
    for flags in (["--inputs", inputs], ["--batch", 2]):
        said = check(BERT / "model.onnx", *flags, status=1, node=node)
        assert f"The first that differs is {node}" in said


def test_tolerance_and_argmax(check, engine):
    path = engine.save(model("(float[1, 6] x) => (float[1, 6] y) { y = Exp(x) }"))
    node = "Exp node that makes 'y'"  # The fault raises the first element.
    falling = np.arange(6, 0, -1, dtype=np.float32)[None] / 6
    words = path, "--inputs", engine.inputs([falling])
    assert "1 of 6 elements differ; the worst is at [0, 0]" in check(*words, status=1, node=node)
    check(*words, "--argmax", node=node)
    check(*words, "--tolerance", 1, node=node)
    check(path, "--inputs", engine.inputs([falling[:, ::-1]]), "--argmax", status=1, node=node)


def test_sequences_are_compared(check, engine):
    text = "(float[4] x) => (seq(float[1]) y) { a = Exp(x) y = SplitToSequence(a) }"
    check(engine.save(model(text)))
    check(engine.save(model(text)), status=1, node="Exp node that makes 'a'")


def test_what_either_engine_cannot_run(check, engine, tmp_path):
    path = engine.save(model("(double[4] x) => (double[4] y) { y = Erf(x) }"))
    assert "ONNX Runtime cannot run it" in check(path, status=3)
    assert "missing.onnx" in check(tmp_path / "missing.onnx", status=2)
    assert "--nonsense" in check(path, "--nonsense", status=2)


@pytest.mark.slow
def test_a_frozen_graph_is_compared_with_tensorflow(engine, tmp_path):
    line = [python_of("tensorflow"), "-m", "graphkiln.accuracy", engine.flag]
    line += [CASES / "tensorflow/keras_transformer.pb"]
    assert "agrees with TensorFlow" in execute(*line, "--save", tmp_path / "case")
    engine("test", tmp_path / "case")
    narrow = subprocess.run(
        [*line, "--fp16", "--tolerance", "1e-5"], capture_output=True, text=True, check=False
    )
    assert narrow.returncode == 1
    assert "The first that differs is Einsum node" in narrow.stdout
