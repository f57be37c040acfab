"""Times Graphkiln through ONNX Runtime and torch.compile, on a GPU, beside what those replace.

It needs the Python package. Calls are timed by the host's clock, each to its end.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import graphkiln
import peer
import torch
from contest import relative_error, true_answer
from exporting import export, input_names
from graphkiln._dynamo import backend
from workloads import WORKLOADS, instantiate

calls: dict[str, Callable[[], object]] = {}  # Of a worker.


def set_up(name: str, way: str, folder: Path) -> str:
    """With empty caches."""
    os.environ |= dict.fromkeys(["GRAPHKILN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"], str(folder))
    torch.set_grad_enabled(False)
    model, inputs = instantiate(WORKLOADS[name], "cuda")
    want, limit = true_answer(model, inputs)
    if way == "host":
        export(model, inputs, path := folder / "model.onnx")
        arrays = dict(zip(input_names(inputs), (x.cpu().numpy() for x in inputs), strict=True))
        program, session = graphkiln.compile(path), graphkiln.ort.session(path)
        calls.update(own=lambda: program.run(arrays), provider=lambda: session.run(None, arrays))
        error = relative_error(torch.tensor(session.run(None, arrays)[0]).cuda(), want)
        return f"the provider's error is {error:.2g} (limit {limit:.2g})"
    if way == "inductor":
        model, inputs = peer.with_channels_last(model, inputs)
    options = {"mode": "reduce-overhead"} if way == "inductor" else {"backend": backend}
    start, function = time.perf_counter(), torch.compile(model, **options)
    error = relative_error(function(*inputs), want)
    calls[way] = lambda: function(*inputs)
    return f"{way} compiles in {time.perf_counter() - start:.1f} s, with an error of {error:.2g}"


def measure() -> dict[str, float]:
    turns = [{key: peer.call_ms(call) for key, call in calls.items()} for _ in range(3)]
    return {key: round(statistics.median(turn[key] for turn in turns), 3) for key in calls}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["bert-base-b1", "resnet50-b8"])
    rows = [
        (x, way) for x in parser.parse_args().names for way in ("host", "graphkiln", "inductor")
    ]
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in rows]
        folders = [Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in rows]
        jobs = [w.submit(set_up, *rows[i], folders[i]) for i, w in enumerate(workers)]
        notes = [job.result() for job in jobs]
        for (name, _), worker, note in zip(rows, workers, notes, strict=True):
            print(name, worker.submit(measure).result(), "ms;", note, flush=True)


if __name__ == "__main__":
    main()
