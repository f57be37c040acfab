"""Holds a contest for each of several workloads, for `run` and `draw`.

Each has two processes. One exports the model and checks Graphkiln's answer, while the other
compiles the peer, and then waits for its turn to time both.
"""

import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path

import torch
import torch._inductor.config

from bench.arguments import UsageError, add_driver, add_jobs, add_rounds, at_least
from bench.contest import Contest, export_and_check
from bench.devices import require_gpu
from bench.driver import Driver, commit_of
from bench.results import Row, ratio_summary
from bench.traffic import moved_bytes
from bench.workers import fill_in, time_limit
from bench.workloads.drawn import workload_named

MOST_DRIVER_SECONDS = 120  # So that a kernel which hangs does not hold up the other rows.


def driver_for(arguments: Namespace, name: str, folder: Path) -> Driver:
    driver = Driver(arguments.driver, folder, workload_named(name).driver_flags + arguments.flags)
    driver.timeout = MOST_DRIVER_SECONDS
    return driver


def check(arguments: Namespace, name: str, folder: Path) -> Row:
    torch.set_num_threads(1)
    with time_limit(arguments.time_limit):
        return export_and_check(workload_named(name), driver_for(arguments, name, folder))


def set_up(arguments: Namespace, name: str, folder: Path) -> Callable[[], Row]:
    # The other cores are setting up other rows.
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    workload, driver = workload_named(name), driver_for(arguments, name, folder)
    with time_limit(arguments.time_limit):
        contest = Contest(workload, compiles_peer=not arguments.eager_only)

    def measure() -> Row:
        row = contest.measure(driver, arguments.rounds, times_cold_start=not arguments.warm)
        if arguments.traffic:
            precision = "tf32" if workload.tf32 else "fp32"
            row["traffic_mb"] = moved_bytes(driver.model, driver.cache, precision) / 1e6
        return row

    return measure


def add_run_arguments(parser: ArgumentParser) -> None:
    add_driver(parser)
    parser.add_argument(
        "--flags", type=shlex.split, default=[], help="for the driver: --flags='--use matmul=ours'"
    )
    parser.add_argument("--eager-only", action="store_true", help="leave out torch.compile")
    parser.add_argument("--warm", action="store_true", help="leave out the cold starts")
    parser.add_argument(
        "--traffic", action="store_true", help="count bytes too; needs ncu and the Python package"
    )
    add_rounds(parser)
    add_jobs(parser, cores_each=1)
    parser.add_argument(
        "--resident", type=at_least(1), default=20, help="how many peers the GPU holds at once"
    )
    parser.add_argument(
        "--time-limit", type=at_least(1), default=300, help="the seconds that a set-up may take"
    )


def run_workloads(results: Row, names: list[str], arguments: Namespace) -> int:
    if arguments.traffic and arguments.flags:
        raise UsageError("--traffic counts a run with default options, so it takes no --flags")
    require_gpu()
    results |= {
        "commit": commit_of(arguments.driver),
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "flags": arguments.flags,
    }
    status = fill_in(
        results, names, set_up, arguments, arguments.jobs, check=check, resident=arguments.resident
    )
    print(ratio_summary(results["rows"]))
    return status
