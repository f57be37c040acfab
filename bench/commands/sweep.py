"""Checks and times single operators and short chains, and prints the worst first.

The peer is eager PyTorch on the GPU, and the faster of ONNX Runtime and OpenVINO on the CPU. Exits
with 1 if a case is wrong, or takes over 20 microseconds and over 1.25 times its peer's time. It
needs the driver and the Python package.
"""

import math
import random
import re
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from concurrent.futures import as_completed
from contextlib import contextmanager
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch

from bench.arguments import UsageError, add_driver, add_jobs, add_json, at_least
from bench.cpu_engines import PEERS
from bench.devices import TORCH_DEVICES, require_gpu
from bench.results import Row, save_results, summary_of, unfinished
from bench.sweep import trials, verdicts
from bench.sweep.cases import CASES, LAYERS, Case, cases_in
from bench.workers import new_workers

CASES_BETWEEN_SAVES = 50


def chosen_cases(arguments: Namespace) -> list[Case]:
    """In a seeded order, so that a sweep which is cut short is a fair sample."""
    try:
        cases = cases_in(arguments.table or [CASES, LAYERS])
        pattern = re.compile("|".join(arguments.patterns))
    except (OSError, re.error) as error:
        raise UsageError(str(error)) from None
    cases = [case for case in cases if pattern.search(case.line) or pattern.search(case.section)]
    if not cases:
        raise UsageError("no case matches")
    random.Random(arguments.seed).shuffle(cases)
    return cases


def machine(arguments: Namespace) -> Row:
    if arguments.target == "gpu":
        require_gpu()
        return {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    if not all(map(find_spec, PEERS)):
        raise UsageError(f"--target cpu needs {' and '.join(PEERS)}")
    return {"threads": arguments.threads, **{peer: version(peer) for peer in PEERS}}


@contextmanager
def compiled_ahead(
    cases: list[Case], settings: trials.Settings, jobs: int
) -> Iterator[Iterable[Case]]:
    """Gives each case once its kernels are in the disk cache.

    Compiling barely uses the GPU, so it goes on while other cases are timed. Not so on the CPU.
    """
    if settings.target == "cpu":
        yield cases
        return
    compilers = new_workers(trials.compile_ahead, jobs)
    try:
        futures = {compilers.submit(trials.compile_ahead, case, settings): case for case in cases}
        yield (futures[future] for future in as_completed(futures))
    finally:
        compilers.shutdown(cancel_futures=True)


def timed(cases: Iterable[Case], settings: trials.Settings) -> Iterator[tuple[Case, Row]]:
    """One process times them. A failure replaces it, as a fault ruins its CUDA context."""
    timer = new_workers(trials.trial)
    roofline = timer.submit(trials.roofline_for, settings).result()
    for case in cases:
        try:
            row = timer.submit(trials.trial, case, settings, roofline).result()
        except Exception as error:
            row = {"failure": summary_of(error)}
            print(f"{case.line}: {row['failure']}", file=sys.stderr)
            timer.shutdown()
            timer = new_workers(trials.trial)
        settings.path_of(case).unlink(missing_ok=True)
        yield case, row
    timer.shutdown()


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "patterns", nargs="*", metavar="REGEX", help="only cases whose line or section has one"
    )
    parser.add_argument("--table", type=Path, action="append", help="in place of the usual two")
    parser.add_argument("--target", choices=TORCH_DEVICES, default="gpu")
    parser.add_argument("--threads", type=at_least(1), default=1, help="for each engine on the CPU")
    parser.add_argument("--seed", type=at_least(0), default=0, help="of the data and the order")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no case after this")
    parser.add_argument("--show", type=at_least(1), default=40, help="how many lines a list has")
    parser.add_argument("--exports", type=Path, help="only write the ONNX files, to this folder")
    add_driver(parser)
    add_json(parser, "sweep.json")
    add_jobs(parser, cores_each=1)


def main(arguments: Namespace) -> int:
    cases, deadline = chosen_cases(arguments), time.monotonic() + arguments.seconds
    options = arguments.target, arguments.seed, arguments.threads, arguments.driver
    if arguments.exports:
        arguments.exports.mkdir(parents=True, exist_ok=True)
        for case in cases:
            print(trials.model_file(case, trials.Settings(arguments.exports, *options)))
        return 0
    rows = unfinished(case.line for case in cases)
    results = {**machine(arguments), "seed": arguments.seed, "cases": rows}
    with tempfile.TemporaryDirectory() as folder:
        settings = trials.Settings(Path(folder), *options)
        with compiled_ahead(cases, settings, arguments.jobs) as ready:
            for number, (case, row) in enumerate(timed(ready, settings), 1):
                rows[case.line] = {"section": case.section, **row}
                if time.monotonic() > deadline:
                    break
                if number % CASES_BETWEEN_SAVES == 0:
                    save_results(results, arguments.json)
                    print(f"{number} of {len(cases)} cases", file=sys.stderr)
            save_results(results, arguments.json)
    print(verdicts.report(rows, arguments.show))
    return 0 if all(map(verdicts.passes, rows.values())) else 1
