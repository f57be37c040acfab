"""Times the cpu target beside ONNX Runtime and OpenVINO, on the same file, inputs and threads.

They take turns. A ratio is the median over the turns of the faster peer's time over Graphkiln's.
Exits with 1 if an answer is wrong.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from bench.accuracy import array_error
from bench.arguments import UsageError, add_json, add_names, at_least, chosen
from bench.cpu_engines import ENGINES, PEERS, Call, onnxruntime_call
from bench.exporting import export, named_arrays
from bench.paths import ROOT
from bench.quantisers import QUANTISERS
from bench.results import Row, correctness, print_row, ratio_summary, save_results, summary_of
from bench.timing import median_ms, waited_ms
from bench.workers import time_limit
from bench.workloads.cpu import CPU_GROUPS, CPU_WORKLOADS, instantiate_on_cpu
from bench.workloads.drawn import draw, is_drawable

ERROR_LIMITS = {"fp32": 1e-4, "bf16": 1e-2}
# A quantised model, or one that magnifies rounding, may reach this multiple of a peer's error.
ERROR_FACTORS = {"fp32": 2, "bf16": 2, "int8": 1.25}
SENSELESS_ERROR = 0.5  # A peer that is so far off excuses nothing.
REST_SECONDS, LEAST_CALLS, LEAST_TURN_MS = 0.15, 3, 300
DRAWN_COUNT, MOST_EXPORT_SECONDS = 8, 600


@dataclass(frozen=True)
class Race:
    original: Path  # In float32.
    model: Path  # What the engines run.
    sample: Path
    precision: str
    peers: list[str]

    @property
    def engines(self) -> list[str]:
        return ["graphkiln", *self.peers]


def files_of(name: str, models: Path) -> tuple[Path, Path]:
    """The model and its inputs. A workload is exported, unless an earlier run has done that."""
    if name.endswith(".onnx"):
        return Path(name).absolute(), Path(name).absolute().with_suffix(".npz")
    path, sample = models / name / "model.onnx", models / name / "inputs.npz"
    if not sample.exists():
        model, inputs = instantiate_on_cpu(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        export(model, inputs, path)
        np.savez(sample, allow_pickle=False, **named_arrays(inputs))
    return path, sample


def objection_to(name: str, models: Path, peers: list[str]) -> str | None:
    """Why a drawn architecture cannot be exported, or the peers cannot run it."""
    torch.set_num_threads(1)
    try:
        with time_limit(MOST_EXPORT_SECONDS):
            model, sample = files_of(name, models)
            for peer in peers:
                answer = ENGINES[peer](model, dict(np.load(sample)), 1, "fp32")()
                if not 0 < np.abs(answer).max() < np.inf:
                    return f"with random weights, {peer}'s output is zero or not finite"
    except Exception as error:
        return summary_of(error)
    return None


def race_of(name: str, models: Path, peers: list[str], arguments: Namespace) -> Race:
    model, sample = files_of(name, models)
    original = model
    if arguments.int8:
        model = models / Path(name).stem / f"{arguments.int8}.onnx"
        model.parent.mkdir(parents=True, exist_ok=True)
        if not model.exists():
            QUANTISERS[arguments.int8](original, sample, model)
    return Race(original, model, sample, "bf16" if arguments.bf16 else "fp32", peers)


def processor_ms(call: Call) -> float:
    start = time.process_time()
    call()
    return 1000 * (time.process_time() - start)


def turn_ms(call: Call, by_processor: bool) -> float:
    """It starts with a rest, as ONNX Runtime's threads spin for about 50 ms after a run."""
    time.sleep(REST_SECONDS)
    return median_ms(
        partial(processor_ms if by_processor else waited_ms, call), LEAST_CALLS, LEAST_TURN_MS
    )


def errors(race: Race, calls: dict[str, Call]) -> Row:
    """Against ONNX Runtime's answer in float32."""
    truth = onnxruntime_call(race.original, dict(np.load(race.sample)), 1, "fp32")()
    found = {engine: array_error(call(), truth) for engine, call in calls.items()}
    factor = ERROR_FACTORS[race.precision if race.model == race.original else "int8"]
    excused = [factor * found[peer] for peer in race.peers if found[peer] < SENSELESS_ERROR]
    limit = max([ERROR_LIMITS[race.precision], *excused])
    row = {f"{engine}_error": error for engine, error in found.items()}
    return row | {"correct": found["graphkiln"] < limit}


def times(race: Race, calls: dict[str, Call], arguments: Namespace) -> Row:
    turns = [
        {engine: turn_ms(call, arguments.processor_time) for engine, call in calls.items()}
        for _ in range(arguments.turns)
    ]
    medians = {engine: statistics.median(turn[engine] for turn in turns) for engine in calls}
    faster = min(race.peers, key=medians.__getitem__)
    ratios = [turn[faster] / turn["graphkiln"] for turn in turns]
    row = {f"{engine}_ms": median for engine, median in medians.items()}
    return row | {"ratio": statistics.median(ratios), "least": min(ratios), "most": max(ratios)}


def first_answers(race: Race, threads: int) -> Row:
    """The time and the peak memory of each engine, in a process of its own."""
    row: Row = {}
    for engine in race.engines:
        words = [engine, race.model, race.sample, threads, race.precision]
        line = [sys.executable, "-m", "bench.cpu_engines", *map(str, words)]
        costs = json.loads(subprocess.check_output(line, cwd=ROOT))
        row |= {f"{engine}_{key}": cost for key, cost in costs.items()}
    return row


def run_race(race: Race, threads: int, arguments: Namespace) -> Row:
    inputs = dict(np.load(race.sample))
    calls = {x: ENGINES[x](race.model, inputs, threads, race.precision) for x in race.engines}
    row = errors(race, calls) | times(race, calls, arguments)
    return row | first_answers(race, threads) if arguments.start else row


def chosen_names(given: list[str]) -> list[str]:
    names = [member for name in given for member in CPU_GROUPS.get(name, [name])]
    files = [name for name in names if name.endswith(".onnx")]
    for file in map(Path, files):
        if not file.is_file() or not file.with_suffix(".npz").is_file():
            raise UsageError(f"needs {file}, and its inputs in {file.with_suffix('.npz')}")
    return chosen(names, [*CPU_WORKLOADS, *files, *filter(is_drawable, names)])


def chosen_peers(arguments: Namespace) -> list[str]:
    able = ["openvino"] if arguments.bf16 else list(PEERS)
    peers = chosen(arguments.peer or able, PEERS)
    if not set(peers) <= set(able):
        raise UsageError("only openvino has bf16")
    if missing := [peer for peer in peers if not find_spec(peer)]:
        raise UsageError(f"needs {' and '.join(missing)}, unless --peer names another")
    return peers


def add_arguments(parser: ArgumentParser) -> None:
    add_names(parser, [*CPU_GROUPS, *CPU_WORKLOADS, "or FILE.onnx, with its inputs in FILE.npz"])
    parser.add_argument(
        "--draw", type=int, metavar="SEED", help="add architectures of timm and transformers"
    )
    parser.add_argument(
        "--threads", type=at_least(1), action="append", help="by default 1, and all"
    )
    parser.add_argument("--peer", choices=PEERS, action="append", help="by default both")
    precision = parser.add_mutually_exclusive_group()
    precision.add_argument("--int8", choices=QUANTISERS, help="whose quantised file, not float32")
    precision.add_argument("--bf16", action="store_true", help="beside OpenVINO's bfloat16")
    parser.add_argument("--turns", type=at_least(1), default=5)
    parser.add_argument(
        "--processor-time", action="store_true", help="for one thread of a busy machine"
    )
    parser.add_argument(
        "--start", action="store_true", help="also the first answer's time and peak memory"
    )
    parser.add_argument("--models", type=Path, help="keeps the exported models for another time")
    add_json(parser, "cpu.json")


def main(arguments: Namespace) -> int:
    if arguments.processor_time and arguments.threads != [1]:
        raise UsageError("--processor-time needs --threads 1")
    usual = list(CPU_GROUPS) if arguments.draw is None else []
    names, peers = chosen_names(arguments.names or usual), chosen_peers(arguments)
    by_threads: dict[int, dict[str, Row]] = {}
    results: Row = {peer: version(peer) for peer in peers} | {"threads": by_threads}
    with tempfile.TemporaryDirectory() as temporary:
        models = (arguments.models or Path(temporary)).absolute()
        if arguments.draw is not None:
            objection = partial(objection_to, models=models, peers=peers)
            results |= draw(arguments.draw, DRAWN_COUNT, objection, jobs=1)
            names += results["drawn"]
        races = {name: race_of(name, models, peers, arguments) for name in names}
        for threads in arguments.threads or sorted({1, len(os.sched_getaffinity(0))}):
            rows = by_threads[threads] = {}
            for name, race in races.items():
                rows[name] = run_race(race, threads, arguments)
                print_row(name, correctness(rows[name]), rows[name])
                save_results(results, arguments.json)
            print(f"With --threads {threads}: {ratio_summary(rows)}")
    return int(not all(row["correct"] for rows in by_threads.values() for row in rows.values()))
