"""A program that is narrowed to float16 mends an overflow however it is called."""

import logging
from concurrent.futures import ThreadPoolExecutor

import graphkiln
import numpy as np
import pytest
from harness import onnxruntime_outputs, relative_error
from test_overflow import WARNING, X, loud_layer, narrows_activations

WANT = onnxruntime_outputs(loud_layer(), [X])[0]


@narrows_activations
def test_threads_share_one_warning(target, caplog):
    program = graphkiln.compile(loud_layer(), target=target, precision="fp16")
    with caplog.at_level(logging.WARNING, "graphkiln"), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: program.run({"x": X})["y"], range(16)))
    assert max(relative_error(got, WANT) for got in results) < 3e-3
    assert caplog.text.count(WARNING) == 1


def test_the_callers_buffer_gets_the_mended_result(target, tmp_path):
    program = graphkiln.compile(loud_layer(), target=target, precision="fp16")
    y = np.zeros_like(WANT)
    program.run({"x": X}, outputs={"y": y})
    assert relative_error(y, WANT) < 3e-3
    program.save(tmp_path / "saved.kiln")
    loaded = graphkiln.load(tmp_path / "saved.kiln", check_overflow=False)
    np.testing.assert_array_equal(loaded.run({"x": X})["y"], y)


@narrows_activations
def test_the_caller_may_opt_out(target):
    program = graphkiln.compile(loud_layer(), target=target, precision="fp16", check_overflow=False)
    assert not relative_error(program.run({"x": X})["y"], WANT) < 0.01


@pytest.mark.targets("gpu")
def test_on_the_callers_stream(target):
    torch = pytest.importorskip("torch")
    program = graphkiln.compile(loud_layer(), target=target, precision="fp16")
    with torch.cuda.stream(torch.cuda.Stream()):
        # By the time of the overflow, the run is a CUDA graph.
        for _ in range(4):
            program.run({"x": torch.tensor(X / 100, device="cuda")})
        y = program.run({"x": torch.tensor(X, device="cuda")})["y"].cpu().numpy()
    assert relative_error(y, WANT) < 3e-3


@pytest.mark.targets("cpu", "gpu")
def test_in_onnx_runtime(target):
    from graphkiln import ort

    session = ort.session(loud_layer(), target=target, precision="fp16")
    assert relative_error(session.run(None, {"x": X})[0], WANT) < 3e-3
