"""Sets up rows of a benchmark side by side, measures them one by one, and keeps the results."""

import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any

Row = dict[str, Any]
# From a name and a folder of its own, to what measures that row. It must be picklable.
SetUp = Callable[[str, Path], Callable[[], Row]]

prepared: list[Callable[[], Row]] = []  # In a worker, between its two jobs.


def prepare(set_up: SetUp, name: str, folder: Path) -> None:
    prepared.append(set_up(name, folder))


def measure() -> Row:
    return prepared.pop()()


def run_together(names: list[str], set_up: SetUp) -> Iterator[tuple[str, Row]]:
    """Each has a process of its own."""
    with ExitStack() as stack:
        folders = [Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in names]
        os.environ |= {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        }
        # They fork from a process that has imported the script, which takes seconds, and
        # must not have started CUDA.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([Path(sys.argv[0]).stem])
        workers = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in names]
        ready = [w.submit(prepare, set_up, names[i], folders[i]) for i, w in enumerate(workers)]
        wait(ready)
        for name, worker, setting_up in zip(names, workers, ready, strict=True):
            try:
                setting_up.result()
                row = worker.submit(measure).result()
            except Exception as error:
                traceback.print_exc()
                row = {"failure": traceback.format_exception_only(error)[0].strip()}
            worker.shutdown()
            yield name, row


def commit_of(driver: Path) -> str:
    version = subprocess.check_output([driver, "--version"], text=True)
    return str(re.findall(r"commit (\w+)", version)[0])


def fill_in(results: Row, names: list[str], set_up: SetUp, jobs: int, path: Path) -> bool:
    """Adds rows to `results`, which is written after each. Returns whether all are correct."""
    rows = results.setdefault("rows", {})
    rows |= {name: {"failure": "the benchmark was cut short"} for name in names}
    for first in range(0, len(names), jobs):
        for name, row in run_together(names[first : first + jobs], set_up):
            rows[name] = row
            verdict = row.get("failure") or ("correct" if row["correct"] else "WRONG")
            figures = [f"{key}={x:.4g}" for key, x in row.items() if isinstance(x, float)]
            print(name, verdict, *figures, flush=True)
            path.write_text(json.dumps(results, indent=1) + "\n")
    return all(row.get("correct") for row in rows.values())
