"""Times a chat model with and without prompt lookup, on a text that it repeats and on new ones.

Both must give the same tokens. Only decoding is timed, from the first token to the last.
"""

import time
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from typing import Any

import graphkiln

from bench import timing
from bench.arguments import at_least
from bench.results import print_row

PASSAGE = (
    "Clay is dug from the river bank in spring, and left to weather through the summer. In autumn"
    " the potter soaks it, sieves out the stones, and kneads it until no air is left. A bowl takes"
    " ten minutes on the wheel, and then a week to dry. The kiln is fired with pine for two days,"
    " and must cool for three more before anyone may open it."
)
REQUESTS = {
    "repeats": f"Repeat this text exactly, but write oak in place of pine:\n\n{PASSAGE}",
    "story": "Write a story about a lighthouse keeper.",
    "explanation": "Explain why the sky is blue.",
}
LENGTH, ROUNDS = 80, 9


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="the folder of an exported chat model")
    parser.add_argument("--target", choices=["gpu", "cpu"], default="cpu", help="by default cpu")
    parser.add_argument("--threads", type=at_least(1), default=1, help="for the cpu target")


def main(arguments: Namespace) -> int:
    generator = graphkiln.Generator(
        arguments.model, target=arguments.target, threads=arguments.threads
    )
    answers: set[tuple[str, tuple[int, ...]]] = set()

    def token_ms(request: str, **settings: Any) -> float:
        chat = [{"role": "user", "content": request}]
        stream = graphkiln.generate(generator, messages=chat, max_new_tokens=LENGTH, **settings)
        tokens, times = zip(*((token.id, time.perf_counter()) for token in stream), strict=True)
        answers.add((request, tokens))
        return float(1000 * (times[-1] - times[0]) / (len(times) - 1))

    for name, request in REQUESTS.items():
        clocks = {
            "with_ms": partial(token_ms, request),
            "without_ms": partial(token_ms, request, prompt_lookup_num_tokens=0),
        }
        row = timing.in_turns(dict(clocks), ROUNDS)
        print_row(name, "", row | {"gain": row["without_ms"] / row["with_ms"]})
    return int(len(answers) != len(REQUESTS))
