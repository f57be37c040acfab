"""Draws architectures of different families from timm and transformers, and times them like `run`.

Half are from each library. A seed orders the families, and picks a member of each. One is skipped,
and listed, if PyTorch cannot run or export it. Graphkiln has no say in that, and no GPU is used.
"""

import json
import tempfile
import warnings
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

import torch

from bench.accuracy import first_output, relative_error
from bench.arguments import UsageError, add_json, at_least
from bench.devices import require_gpu
from bench.exporting import export_by_dynamo, open_axes_of, sample_of
from bench.gpu_runs import add_run_arguments, run_workloads
from bench.results import Row, save_results, summary_of
from bench.workers import time_limit
from bench.workloads.drawn import LIBRARIES, Unsuitable, draw, workload_named
from bench.workloads.weights import cast_floats, enliven

# Between the answers for two inputs. Any less is lost in float16's rounding, and so checks nothing.
LEAST_CHANGE = 2e-3


def try_export(name: str, seconds: int) -> None:
    """Only the newer exporter will do, as a trace can quietly fix what depends on the input."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    with time_limit(seconds), tempfile.TemporaryDirectory() as folder:
        workload = workload_named(name)
        model, inputs = workload.build()
        pair = tuple(x[:2] for x in inputs)
        answer = first_output(enliven(model, pair, workload.norm_bias), pair)
        if not 0 < answer.abs().max() < torch.finfo(torch.float16).max:
            raise Unsuitable("with random weights, its output is zero or overflows float16")
        if relative_error(answer.roll(1, 0), answer) < LEAST_CHANGE:
            raise Unsuitable("with random weights, its output hardly depends on its input")
        sample = sample_of(cast_floats(inputs, torch.float16))
        path = Path(folder) / "model.onnx"
        export_by_dynamo(model.half(), sample, path, open_axes_of(model, inputs))


def objection_to(name: str, seconds: int) -> str | None:
    """As text, since not every library's exceptions can be sent between processes."""
    try:
        try_export(name, seconds)
    except Exception as error:
        return summary_of(error)
    return None


def earlier_draw(path: Path, seed: int) -> Row:
    try:
        results: Row = json.loads(path.read_text())
        if results["seed"] != seed:
            raise UsageError(f"{path} is of seed {results['seed']}, not {seed}")
        return {key: results[key] for key in ("seed", *LIBRARIES, "drawn", "skipped")}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is not a result of draw: {summary_of(error)}") from None


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--count", type=at_least(1), default=12, help="by default 12")
    add_json(parser, "draw.json")
    parser.add_argument("--choose-only", action="store_true", help="write the draw, and stop")
    parser.add_argument("--chosen", type=Path, metavar="FILE", help="time the draw of that result")
    add_run_arguments(parser)


def main(arguments: Namespace) -> int:
    if not arguments.choose_only:
        require_gpu()
    if arguments.chosen:
        results = earlier_draw(arguments.chosen, arguments.seed)
    else:
        objection = partial(objection_to, seconds=arguments.time_limit)
        results = draw(arguments.seed, arguments.count, objection, arguments.jobs)
    save_results(results, arguments.json)
    return 0 if arguments.choose_only else run_workloads(results, results["drawn"], arguments)
