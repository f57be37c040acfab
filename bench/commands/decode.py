"""Times a token of each Llama at a context of 512, beside PyTorch on the same GPU.

It needs the Python package as well as the driver.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from bench.arguments import add_driver, add_json, add_names, at_least, chosen
from bench.decoding import DecodingContest, skeleton_of, write_files
from bench.devices import require_gpu
from bench.driver import Driver, commit_of
from bench.results import Row
from bench.workers import fill_in
from bench.workloads.table import DECODERS


def set_up(arguments: Namespace, name: str, folder: Path) -> Callable[[], Row]:
    contest = DecodingContest(name, compiles_peer=not arguments.eager_only)
    driver = Driver(arguments.driver, folder, [])
    write_files(name, contest.model, driver)
    torch.cuda.empty_cache()
    return partial(contest.measure, driver, arguments.long_text)


def add_arguments(parser: ArgumentParser) -> None:
    add_names(parser, DECODERS, "MODEL")
    add_json(parser, "decode.json")
    add_driver(parser)
    parser.add_argument("--eager-only", action="store_true", help="leave out torch.compile")
    parser.add_argument(
        "--long-text", type=at_least(1), default=4096, help="tokens to generate for the peak memory"
    )
    parser.add_argument(
        "--export-only", action="store_true", help="make and keep the exports, which needs no GPU"
    )


def main(arguments: Namespace) -> int:
    names = chosen(arguments.names or DECODERS, DECODERS)
    if arguments.export_only:
        print(*map(skeleton_of, names), sep="\n")
        return 0
    require_gpu()
    results = {"commit": commit_of(arguments.driver), "gpu": torch.cuda.get_device_name()}
    return fill_in(results, names, set_up, arguments, jobs=len(names))
