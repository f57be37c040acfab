"""Libraries that call ONNX Runtime, unchanged, with Graphkiln in its place."""

import importlib

import numpy as np
import pytest
from harness import ROOT, python_of

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "name", ["sentence-transformers", "fastembed", "rapidocr", "silero-vad", "piper"]
)
def test_a_library_gives_its_usual_results(name, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    libraries = importlib.import_module("bench.libraries")
    python, folder = python_of("libraries"), tmp_path / "files"
    libraries.gather_files(name, folder)
    with (
        libraries.Worker(python, name, folder, on_graphkiln=True) as ours,
        libraries.Worker(python, name, folder, on_graphkiln=False) as theirs,
    ):
        assert (ours.has_loaded_onnxruntime, theirs.has_loaded_onnxruntime) == (False, True)
    assert libraries.agree(ours.result, theirs.result)
    if name == "rapidocr":
        assert ours.result.tolist() == libraries.LINES
    elif name == "silero-vad":
        assert ours.result.shape == (3, 2)
    else:
        assert np.abs(ours.result).max() > 0.1
