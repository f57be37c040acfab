"""Times calls from Python beside their graph's replay, and the loading of a saved program."""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import graphkiln
import numpy as np
import torch
from driver import BUILT, Driver
from exporting import export, input_names
from workloads import WORKLOADS, instantiate

# In a process of its own, with an empty kernel cache. A first, empty model starts CUDA.
LOAD = """
import logging, os, sys, time, numpy, graphkiln.backend
os.chdir(sys.argv[1])
assert graphkiln.backend.supports_device("CUDA")
inputs = dict(numpy.load("inputs.npz"))
logging.basicConfig(level=logging.INFO)
start = time.perf_counter()
graphkiln.load("model.kiln").run(inputs)
print(f"load_to_answer_s={time.perf_counter() - start:.3f}")
"""


def microseconds(call: Callable[[], object], calls: int) -> float:
    """For each of that many calls, which are then waited for."""
    samples: list[float] = []
    while len(samples) < 5 or sum(samples) < 0.5:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        samples.append(time.perf_counter() - start)
    return 1e6 * statistics.median(samples) / calls


def measure(name: str, binary: Path, folder: Path) -> None:
    model, inputs = instantiate(WORKLOADS[name], "cuda")
    driver, names = Driver(binary, folder, []), input_names(inputs)
    export(model, inputs, driver.model)
    driver.feed(inputs)
    report = driver.perf()
    print(
        name,
        f"replay_us={1000 * report['replay_ms']:.1f}",
        f"waited_for_us={1000 * report['median_ms']:.1f}",
    )

    program = graphkiln.compile(driver.model, target="gpu")
    feeds = [{key: x.clone() for key, x in zip(names, inputs, strict=True)} for _ in range(7)]
    calls = [partial(program.run, feed, outputs=program.run(feed)) for feed in feeds]
    turns = itertools.cycle(calls)
    for label, call in (("same buffers", calls[0]), ("changing buffers", lambda: next(turns)())):
        print(
            f"  {label}: call_us={microseconds(call, 50):.1f}",
            f"waited_for_us={microseconds(call, 1):.1f}",
        )
    print(
        f"  new outputs: call_us={microseconds(lambda: program.run(feeds[0]), 50):.1f}", flush=True
    )

    program.save(folder / "model.kiln")
    np.savez(folder / "inputs.npz", **{key: x.cpu().numpy() for key, x in feeds[0].items()})
    empty_cache = os.environ | {"GRAPHKILN_CACHE_DIR": str(folder / "empty")}
    subprocess.run([sys.executable, "-c", LOAD, folder], env=empty_cache, check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["bert-base-b1"], metavar="WORKLOAD")
    parser.add_argument("--driver", type=Path, default=BUILT)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    for workload in arguments.names:
        with tempfile.TemporaryDirectory() as temporary:
            measure(workload, arguments.driver, Path(temporary))
