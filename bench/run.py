"""Exports workloads, checks Graphkiln's answers, and times it beside PyTorch on the same GPU.

A ratio is the time of the faster of eager and compiled PyTorch over Graphkiln's.
"""

import argparse
import os
import shlex
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from contest import Contest
from driver import BUILT, Driver
from traffic import moved_bytes
from workers import Row, commit_of, fill_in
from workloads import WORKLOADS

DEFAULT_WORKLOADS = ["attention-fp16", "layernorm-long", "layernorm-rows"]


def set_up(arguments: argparse.Namespace, name: str, folder: Path) -> Callable[[], Row]:
    workload = WORKLOADS[name]
    driver = Driver(arguments.driver, folder, ["--tf32"] * workload.tf32 + arguments.flags)
    contest = Contest(workload, driver, compiles_peer=not arguments.eager_only)

    def measure() -> Row:
        row = contest.measure(arguments.rounds)
        if arguments.traffic:
            precision = "tf32" if workload.tf32 else "fp32"
            row["traffic_mb"] = moved_bytes(driver.model, driver.cache, precision) / 1e6
        return row

    return measure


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
    results = {
        "commit": commit_of(arguments.driver),
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "flags": arguments.flags,
    }
    is_right = fill_in(results, names, partial(set_up, arguments), arguments.jobs, arguments.json)
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
