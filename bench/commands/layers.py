"""Prints the heavy layers of workloads as a table of cases for `sweep --table`. It needs no GPU.

bench/sweep/layers.txt is its output for the group `popular`.
"""

from argparse import ArgumentParser, Namespace

from bench.arguments import add_names
from bench.sweep.layers import heavy_layers
from bench.workloads.drawn import chosen_workloads, workload_named
from bench.workloads.groups import GROUPS
from bench.workloads.table import WORKLOADS


def add_arguments(parser: ArgumentParser) -> None:
    add_names(parser, [*GROUPS, *WORKLOADS])
    parser.add_argument(
        "--least-share", type=float, default=0.01, help="of a model's roofline; by default 0.01"
    )


def main(arguments: Namespace) -> int:
    names = chosen_workloads(arguments.names or ["popular"])
    print("# Written by `python -m bench layers`.")
    for name in names:
        print(f"\n[{name}]", *heavy_layers(workload_named(name), arguments.least_share), sep="\n")
    return 0
