"""Times calibrated files from `graphkiln quantize` beside the float16 that they were made of.

A file's error against PyTorch in float32 may be twice that of the same file run as plain Q/DQ.
"""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from contest import relative_error, true_answer
from driver import BUILT, Driver
from exporting import export, input_names
from workers import Row
from workloads import WORKLOADS, cast_floats, instantiate

DEFAULT_ROWS = ["resnet50-b64:int8", "resnet50-b1:int8", "bert-large-b32:fp8"]
CALIBRATION_BATCH = 8


def drivers_in(folder: Path, binary: Path) -> tuple[Driver, Driver]:
    return Driver(binary, folder / "float16", []), Driver(binary, folder / "quantised", [])


def set_up(row: str, folder: Path, binary: Path) -> tuple[list[Driver], Row]:
    """The inputs that it calibrates on are others than those that are checked and timed."""
    torch.set_grad_enabled(False)
    name, _, precision = row.partition(":")
    workload = WORKLOADS[name]
    model, inputs = instantiate(workload, "cuda")
    wide, narrow = drivers_in(folder, binary)
    for driver in (wide, narrow):
        driver.folder.mkdir(parents=True)
        driver.feed(inputs)
    export(model, inputs, wide.model)
    for number in range(2):
        with torch.device("cuda"):
            others = cast_floats(workload.build()[1], workload.dtype)
        arrays = [x[:CALIBRATION_BATCH].cpu().numpy() for x in others]
        np.savez(folder / f"{number}.npz", **dict(zip(input_names(inputs), arrays, strict=True)))
    words: list[str | Path] = [
        wide.model,
        f"--{precision}",
        "--calibration",
        folder,
        "-o",
        narrow.model,
    ]
    subprocess.run([binary, "quantize", *words], check=True, stdout=subprocess.DEVNULL)

    want, _ = true_answer(model, inputs)
    error = relative_error(narrow.output(), want)
    narrow.flags = ["--disable-pass", "keep_quantised"]
    plain_error = relative_error(narrow.output(), want)
    narrow.flags = []
    wide.output()
    return [wide, narrow], {
        "error": error,
        "plain_error": plain_error,
        "correct": error <= 2 * plain_error,
    }


def measure(drivers: list[Driver], rounds: int) -> Row:
    turns = [[driver.perf() for driver in drivers] for _ in range(rounds)]
    wide, narrow = (statistics.median(turn[i]["replay_ms"] for turn in turns) for i in (0, 1))
    return {
        "ratio": wide / narrow,
        "float16_ms": wide,
        "quantised_ms": narrow,
        "kernels": turns[0][1]["kernels"],
    }


def main(arguments: argparse.Namespace, models: Path) -> int:
    rows: dict[str, Row] = {}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(set_up, row, models / row, arguments.driver) for row in arguments.rows]
        prepared = [job.result() for job in jobs]
    for name, (drivers, accuracy) in zip(arguments.rows, prepared, strict=True):
        row = rows[name] = measure(drivers, arguments.rounds) | accuracy
        figures = [f"{key}={x:.4g}" for key, x in row.items() if isinstance(x, float)]
        print(name, "correct" if row["correct"] else "WRONG", *figures, flush=True)
        arguments.json.write_text(json.dumps(rows, indent=1) + "\n")
    return 0 if all(row["correct"] for row in rows.values()) else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=DEFAULT_ROWS, metavar="WORKLOAD:PRECISION")
    parser.add_argument("--json", type=Path, default=Path("precision.json"))
    parser.add_argument("--driver", type=Path, default=BUILT)
    parser.add_argument("--rounds", type=int, default=3, help="turns that each side takes")
    parser.add_argument("--models", type=Path, help="a new folder, in which the files are kept")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(given, given.models or Path(temporary)))
