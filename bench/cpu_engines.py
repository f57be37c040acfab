"""The engines that are compared on the CPU. Each loads a file, and gives a call that runs it.

As a program, this takes one of them from its file to a first answer, and prints what that cost. It
imports no more than that engine needs, so that the peak memory is the engine's own.
"""

import importlib
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Call = Callable[[], Array]  # Gives the first output.
PEERS = ("onnxruntime", "openvino")


def graphkiln_call(path: Path, inputs: dict[str, Array], threads: int, precision: str) -> Call:
    import graphkiln

    options: dict[str, Any] = {"target": "cpu", "threads": threads, "precision": precision}
    program = graphkiln.compile(path, **options)
    return lambda: next(iter(program.run(inputs).values()))


def onnxruntime_call(path: Path, inputs: dict[str, Array], threads: int, precision: str) -> Call:
    import onnxruntime

    if precision != "fp32":
        raise ValueError(f"ONNX Runtime has no {precision}")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, inputs)[0]


def openvino_call(path: Path, inputs: dict[str, Array], threads: int, precision: str) -> Call:
    """It is told the shapes, as it is faster with them."""
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(x.shape) for name, x in inputs.items()})
    hint = {"fp32": "f32", "bf16": "bf16"}[precision]
    options = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": hint}
    compiled = core.compile_model(model, "CPU", options)
    return lambda: compiled(inputs, share_inputs=True, share_outputs=True)[0]


ENGINES = {"graphkiln": graphkiln_call, "onnxruntime": onnxruntime_call, "openvino": openvino_call}


def peak_megabytes() -> float:
    """Unlike getrusage's figure, this leaves out the memory of the process that started us."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024e-6


def first_answer(engine: str, model: str, sample: str, threads: str, precision: str) -> None:
    importlib.import_module(engine)
    inputs = dict(np.load(sample))
    start = time.perf_counter()
    ENGINES[engine](Path(model), inputs, int(threads), precision)()
    print(json.dumps({"start_s": time.perf_counter() - start, "peak_mb": peak_megabytes()}))


if __name__ == "__main__":
    first_answer(*sys.argv[1:])
