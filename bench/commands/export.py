"""Writes each workload of `run` to EXPORTS/WORKLOAD/model.onnx, and times nothing.

`two-drivers --exports` and `./dev replay` take the folder. Exits with 1 if an export fails.
"""

from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from bench.arguments import add_jobs, add_names, chosen
from bench.devices import TORCH_DEVICES
from bench.kept_exports import export_once, in_parallel
from bench.workloads.groups import GROUPS, expanded
from bench.workloads.table import WORKLOADS


def write(arguments: Namespace, name: str) -> None:
    folder = arguments.exports / name
    export_once(name, folder, arguments.target, model_only=arguments.models_only)
    print(folder / "model.onnx", flush=True)


def add_arguments(parser: ArgumentParser) -> None:
    add_names(parser, [*GROUPS, *WORKLOADS])
    parser.add_argument("--exports", type=Path, required=True, help="the folder to write to")
    parser.add_argument(
        "--target", choices=TORCH_DEVICES, default="gpu", help="where PyTorch builds the models"
    )
    parser.add_argument(
        "--models-only",
        action="store_true",
        help="leave out the inputs and the limit of error, which takes minutes on a CPU",
    )
    add_jobs(parser, cores_each=1)


def main(arguments: Namespace) -> int:
    names = chosen(expanded(arguments.names or WORKLOADS), WORKLOADS)
    jobs = in_parallel(partial(write, arguments), names, arguments.jobs)
    failures = {name: error for name in names if (error := jobs[name].exception())}
    for name, error in failures.items():
        print(f"{name} was not exported: {error!r}")
    return 1 if failures else 0
