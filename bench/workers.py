"""Sets up rows of a benchmark side by side, measures them one by one, and keeps the results."""

import faulthandler
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from bench.results import Row, correctness, print_row, save_results, summary_of, unfinished

T = TypeVar("T")
# These take the command's arguments, a row's name and a folder for that row. They must be defined
# at the top of their module, so that workers can import them.
SetUp = Callable[[Namespace, str, Path], Callable[[], Row]]  # Returns what measures the row.
Check = Callable[[Namespace, str, Path], Row]

prepared: list[Callable[[], Row]] = []  # In a worker, between its two jobs.


def prepare(set_up: SetUp, arguments: Namespace, name: str, folder: Path) -> None:
    prepared.append(set_up(arguments, name, folder))


def measure() -> Row:
    return prepared.pop()()


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Past it, the worker prints where it is and exits. A library could swallow an exception."""
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def new_workers(job: Callable[..., object], count: int = 1) -> ProcessPoolExecutor:
    """Importing a job's module takes seconds, so workers fork from a server that has done so."""
    os.environ |= {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # The server must not start CUDA.
        "HF_HUB_OFFLINE": "1",  # Some default configurations would download others.
    }
    context = multiprocessing.get_context("forkserver")
    module = (job.func if isinstance(job, partial) else job).__module__
    context.set_forkserver_preload([module, "torch._dynamo", "onnxscript"])
    return ProcessPoolExecutor(count, context)


def in_own_process(job: Callable[..., T], *operands: object) -> Future[T]:
    """The process ends with the job, which frees its memory on the GPU."""
    worker = new_workers(job)
    future = worker.submit(job, *operands)
    worker.shutdown(wait=False)
    return future


def run_at_most(jobs: int, starts: Iterable[Callable[[], Future[Any]]]) -> list[Future[Any]]:
    """Starts each in order, once fewer than `jobs` are running. Returns when all have ended."""
    futures: list[Future[Any]] = []
    for start in starts:
        if len(running := [future for future in futures if not future.done()]) >= jobs:
            wait(running, return_when=FIRST_COMPLETED)
        futures.append(start())
    wait(futures)
    return futures


def run_together(
    names: list[str], set_up: SetUp, check: Check | None, arguments: Namespace, jobs: int
) -> Iterator[tuple[str, Row]]:
    """Each row has a process of its own, and another for its check."""
    with ExitStack() as stack:
        folders = [Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in names]
        workers = [stack.enter_context(new_workers(set_up)) for _ in names]
        operands = [(arguments, name, folder) for name, folder in zip(names, folders, strict=True)]
        starts: list[Callable[[], Future[Any]]] = [
            partial(worker.submit, prepare, set_up, *row)
            for worker, row in zip(workers, operands, strict=True)
        ]
        starts += [partial(in_own_process, check, *row) for row in operands if check]
        start = time.perf_counter()
        futures = run_at_most(jobs, starts)
        print(f"Setting up took {time.perf_counter() - start:.0f} s", file=sys.stderr)
        for number, (name, worker) in enumerate(zip(names, workers, strict=True)):
            try:
                futures[number].result()
                accuracy = futures[len(names) + number].result() if check else {}
                row = worker.submit(measure).result() | accuracy
            except Exception as error:
                traceback.print_exc()
                row = {"failure": summary_of(error)}
            worker.shutdown()
            yield name, row


def fill_in(
    results: Row,
    names: list[str],
    set_up: SetUp,
    arguments: Namespace,
    jobs: int,
    *,
    check: Check | None = None,
    resident: int | None = None,
) -> int:
    """Adds rows to `results`, which is saved after each. Returns 0 if all are correct, else 1.

    `resident` rows, or else `jobs`, are set up before any of them is measured.
    """
    rows = results.setdefault("rows", {})
    rows |= unfinished(names)
    count = resident or jobs
    for first in range(0, len(names), count):
        for name, row in run_together(names[first : first + count], set_up, check, arguments, jobs):
            rows[name] = row
            print_row(name, correctness(row), row)
            save_results(results, arguments.json)
    return 0 if all(row.get("correct") for row in rows.values()) else 1
