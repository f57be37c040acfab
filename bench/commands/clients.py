"""Times generation for many clients, each of which sends its next request when one is answered.

The model has the shape of Llama-3.1-8B and random float16 weights, unless --model names an export.
transformers' continuous batching gets the same model and as many requests at once.
"""

import asyncio
import tempfile
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

import graphkiln
import numpy as np
import onnx
import torch
import transformers
from torch import nn

from bench.arguments import add_json, at_least
from bench.decoding import fresh_prompt, skeleton_of
from bench.devices import require_gpu
from bench.results import Row, print_row, save_results, summary_of
from bench.skeletons import save_with_weights, state_of
from bench.workloads.decoders import WithPast
from bench.workloads.kinds import Workload
from bench.workloads.table import LLAMA3_8B
from bench.workloads.weights import instantiate

NAME = "llama3-8b"
FIRST_TURN, SECOND_TURN = 4000, 50


def build() -> nn.Module:
    return LLAMA3_8B.build(max_position_embeddings=8192)


async def arrivals(generator: graphkiln.Generator, prompt: list[int], count: int) -> list[float]:
    """The seconds from the request to each of its tokens."""
    start = time.perf_counter()
    # Random weights repeat themselves, so prompt lookup would flatter them.
    stream = graphkiln.generate(
        generator, prompt, max_new_tokens=count, stop_tokens=[], prompt_lookup_num_tokens=0
    )
    return [time.perf_counter() - start async for _ in stream]


async def serve(generator: graphkiln.Generator, clients: int, arguments: Namespace) -> Row:
    async def client(requests: int) -> list[list[float]]:
        prompts = [fresh_prompt(arguments.tokens_in) for _ in range(requests)]
        return [await arrivals(generator, prompt, arguments.tokens_out) for prompt in prompts]

    # The first round grows the KV cache, and records the CUDA graphs.
    await asyncio.gather(*(client(1) for _ in range(clients)))
    start = time.perf_counter()
    answers = await asyncio.gather(*(client(arguments.requests) for _ in range(clients)))
    seconds = time.perf_counter() - start
    times = 1000 * np.concatenate(answers)
    latencies = {"first_token": times[:, 0], "per_token": np.diff(times)}
    return {"tokens_per_s": times.size / seconds} | {
        f"{name}_p{share}_ms": float(np.percentile(values, share))
        for name, values in latencies.items()
        for share in (50, 99)
    }


async def two_turns(generator: graphkiln.Generator) -> Row:
    """The least of a few times to the first token."""
    times = []
    for _ in range(3):
        first = fresh_prompt(FIRST_TURN)
        turns = first, first + fresh_prompt(SECOND_TURN)
        times.append([1000 * (await arrivals(generator, turn, 1))[0] for turn in turns])
    first_ms, second_ms = np.min(times, 0).tolist()
    return {"first_turn_ms": first_ms, "second_turn_ms": second_ms, "gain": first_ms / second_ms}


def peer_rate(model: transformers.GenerationMixin, clients: int, arguments: Namespace) -> Row:
    """From the first request to the last token, without the time to start its scheduler."""
    config = transformers.GenerationConfig(
        max_new_tokens=arguments.tokens_out, eos_token_id=-1, pad_token_id=0, do_sample=False
    )
    prompts = [fresh_prompt(arguments.tokens_in) for _ in range(clients)]
    try:
        outputs = model.generate_batch(prompts, config, record_timestamps=True).values()
        seconds = max(x.timestamps[-1] for x in outputs) - min(x.created_time for x in outputs)
    except Exception as error:  # Our own figures are still worth keeping.
        return {"peer_failure": summary_of(error)}
    return {"peer_tokens_per_s": sum(len(x.generated_tokens) for x in outputs) / seconds}


def measure(path: Path, arguments: Namespace) -> dict[str, Row]:
    generator = graphkiln.Generator(path, target=arguments.target)
    rows = {f"{x} clients": asyncio.run(serve(generator, x, arguments)) for x in arguments.clients}
    return rows | {"two turns": asyncio.run(two_turns(generator))}


def add_arguments(parser: ArgumentParser) -> None:
    add_json(parser, "clients.json")
    parser.add_argument("--model", type=Path, help="an exported decoder, timed with no peer")
    parser.add_argument("--target", choices=["gpu", "cpu"], default="gpu", help="for --model")
    parser.add_argument("--clients", type=at_least(1), nargs="+", default=[25, 250])
    parser.add_argument("--requests", type=at_least(1), default=2, help="of each client")
    parser.add_argument("--tokens-in", type=at_least(1), default=200)
    parser.add_argument("--tokens-out", type=at_least(2), default=200)
    parser.add_argument("--no-peer", action="store_true", help="leave out transformers")
    parser.add_argument(
        "--export-only", action="store_true", help="make and keep the export, which needs no GPU"
    )


def main(arguments: Namespace) -> int:
    if arguments.export_only:
        print(skeleton_of(NAME, build))
        return 0
    if arguments.model:
        rows = measure(arguments.model, arguments)
    else:
        require_gpu()
        model, _ = instantiate(Workload(lambda: (build(), ())), "cuda")
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "model.onnx"
            save_with_weights(onnx.load(skeleton_of(NAME, build)), state_of(WithPast(model)), path)
            torch.cuda.empty_cache()
            rows = measure(path, arguments)
        for clients in [] if arguments.no_peer else arguments.clients:
            rows[f"{clients} clients"] |= peer_rate(model, clients, arguments)
    for name, row in rows.items():
        print_row(name, row.get("peer_failure", ""), row)
    save_results({"rows": rows}, arguments.json)
    return 0
