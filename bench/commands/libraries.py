"""Times five libraries on the CPU, unchanged, on ONNX Runtime and on graphkiln.onnxruntime.

It needs the Python package, and the environment that `./dev test --full` makes for the libraries.
A time is that of a whole use, with the library's own work, such as tokenising.
"""

import statistics
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

from bench.arguments import add_json, add_names, add_rounds, at_least, chosen, executable
from bench.libraries import LIBRARIES, Worker, agree, gather_files
from bench.paths import ROOT
from bench.results import Row, correctness, print_row, ratio_summary, save_results


def race(name: str, folder: Path, arguments: Namespace) -> Row:
    gather_files(name, folder)
    clock = "process_time" if arguments.cpu_time else "perf_counter"
    with (
        Worker(arguments.python, name, folder, True, arguments.threads) as ours,
        Worker(arguments.python, name, folder, False, arguments.threads) as theirs,
    ):
        # The first use in a turn brings the weights back into the caches.
        turns = [
            [min(worker.milliseconds(clock) for _ in range(3)) for worker in (ours, theirs)]
            for _ in range(arguments.rounds)
        ]
        own_ms, peer_ms = map(statistics.median, zip(*turns, strict=True))
        is_correct = agree(ours.result, theirs.result)
    return {"ms": own_ms, "peer_ms": peer_ms, "ratio": peer_ms / own_ms, "correct": is_correct}


def add_arguments(parser: ArgumentParser) -> None:
    add_names(parser, LIBRARIES, "LIBRARY")
    add_rounds(parser)
    add_json(parser, "libraries.json")
    parser.add_argument(
        "--python",
        type=executable,
        default=str(ROOT / ".venv/libraries/bin/python"),
        help="one that has the libraries; by default that of .venv/libraries",
    )
    parser.add_argument(
        "--threads", type=at_least(1), default=0, help="by default each library's own choice"
    )
    parser.add_argument(
        "--cpu-time", action="store_true", help="for a busy machine, with --threads 1"
    )


def main(arguments: Namespace) -> int:
    rows: dict[str, Row] = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in chosen(arguments.names or LIBRARIES, LIBRARIES):
            rows[name] = race(name, Path(folder, name), arguments)
            print_row(name, correctness(rows[name]), rows[name])
    save_results({"rows": rows}, arguments.json)
    print(ratio_summary(rows))
    return int(not all(row["correct"] for row in rows.values()))
