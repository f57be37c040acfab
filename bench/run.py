"""Exports workloads, checks Graphkiln's answers, and times it beside PyTorch on the same GPU.

A ratio is the time of the faster of eager and compiled PyTorch over Graphkiln's.
"""

import argparse
import json
import multiprocessing
import os
import re
import shlex
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path

import torch
from contest import Contest, Row
from driver import BUILT, Driver
from traffic import moved_bytes
from workloads import WORKLOADS

DEFAULT_WORKLOADS = ["attention-fp16", "layernorm-long", "layernorm-rows"]
contests: dict[str, Contest] = {}  # Of a worker, between its two jobs.


def set_up(name: str, arguments: argparse.Namespace, folder: Path) -> None:
    workload = WORKLOADS[name]
    driver = Driver(arguments.driver, folder, ["--tf32"] * workload.tf32 + arguments.flags)
    contests[name] = Contest(workload, driver, compiles_peer=not arguments.eager_only)


def measure(name: str, arguments: argparse.Namespace) -> Row:
    contest = contests[name]
    row = contest.measure(arguments.rounds)
    if arguments.traffic:
        precision = "tf32" if contest.workload.tf32 else "fp32"
        row["traffic_mb"] = moved_bytes(contest.driver.model, contest.driver.cache, precision) / 1e6
    return row


def run_together(names: list[str], arguments: argparse.Namespace) -> Iterator[tuple[str, Row]]:
    """Exports and compiles side by side, each in a process. Then they are timed one by one."""
    with ExitStack() as stack:
        folders = [Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in names]
        spawn = multiprocessing.get_context("spawn")
        workers = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in names]
        ready = [w.submit(set_up, names[i], arguments, folders[i]) for i, w in enumerate(workers)]
        wait(ready)
        for name, worker, setting_up in zip(names, workers, ready, strict=True):
            try:
                setting_up.result()
                yield name, worker.submit(measure, name, arguments).result()
            except Exception as error:
                traceback.print_exc()
                yield name, {"failure": traceback.format_exception_only(error)[0].strip()}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--json", type=Path, default=Path("bench.json"), help="where results go")
    parser.add_argument("--driver", type=Path, default=BUILT)
    parser.add_argument(
        "--flags", type=shlex.split, default=[], help="for the driver: --flags='--use matmul=ours'"
    )
    parser.add_argument("--eager-only", action="store_true", help="leave out torch.compile")
    parser.add_argument(
        "--traffic", action="store_true", help="count bytes too; needs ncu and the Python package"
    )
    parser.add_argument("--rounds", type=int, default=3, help="turns that each contender takes")
    parser.add_argument(
        "--jobs",
        type=int,
        default=max(len(os.sched_getaffinity(0)) // 2, 1),
        help="workloads that are set up at once",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    if min(arguments.rounds, arguments.jobs) < 1:
        parser.error("--rounds and --jobs must be at least 1")
    if arguments.traffic and arguments.flags:
        parser.error("--traffic counts a run with default options, so it takes no --flags")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    names = list(dict.fromkeys(arguments.names or DEFAULT_WORKLOADS))
    version = subprocess.check_output([arguments.driver, "--version"], text=True)
    rows: dict[str, Row] = {name: {"failure": "the benchmark was cut short"} for name in names}
    results = {
        "commit": re.findall(r"commit (\w+)", version)[0],
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "flags": arguments.flags,
        "rows": rows,
    }
    for first in range(0, len(names), arguments.jobs):
        for name, row in run_together(names[first : first + arguments.jobs], arguments):
            rows[name] = row
            verdict = row.get("failure") or ("correct" if row["correct"] else "WRONG")
            figures = [f"{key}={x:.4g}" for key, x in row.items() if isinstance(x, float)]
            print(name, verdict, *figures, flush=True)
            arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    return 0 if all(row.get("correct") for row in rows.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
