"""Exports workloads, checks Graphkiln's answers, and times it beside PyTorch on the same GPU.

A ratio is the time of the faster of eager and compiled PyTorch over Graphkiln's. A group's name
stands for its workloads. The names that `draw` prints, such as timm:resnet18, are workloads too.
"""

from argparse import ArgumentParser, Namespace

from bench.arguments import add_json, add_names
from bench.gpu_runs import add_run_arguments, run_workloads
from bench.workloads.drawn import chosen_workloads
from bench.workloads.groups import GROUPS
from bench.workloads.table import WORKLOADS

DEFAULT_WORKLOADS = ["attention-fp16", "layernorm-long", "layernorm-rows"]


def add_arguments(parser: ArgumentParser) -> None:
    add_names(parser, [*GROUPS, *WORKLOADS])
    add_json(parser, "bench.json")
    add_run_arguments(parser)


def main(arguments: Namespace) -> int:
    return run_workloads({}, chosen_workloads(arguments.names or DEFAULT_WORKLOADS), arguments)
