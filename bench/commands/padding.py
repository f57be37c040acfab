"""Times text encoders on padded batches, and checks and times batch_invariant."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import graphkiln
import torch
from torch import Tensor

from bench import timing
from bench.accuracy import relative_error
from bench.arguments import add_json, add_names, chosen
from bench.cpu_engines import onnxruntime_call
from bench.devices import require_gpu
from bench.exporting import export, named
from bench.results import Row, correctness, print_row, save_results
from bench.workers import fill_in
from bench.workloads.table import WORKLOADS
from bench.workloads.weights import instantiate

MODELS = {
    "minilm": "minilm-b1",
    "bert-base": "bert-base-b1",
    "modernbert": "modernbert-b16",
    "t5-base-encoder": "t5-base-encoder-b1",
    "qwen3-embed": "qwen3-embed-b16",
}
# In float16, T5 clamps its states if any of them is infinite, which ties all positions together.
EXPORTED_IN_FLOAT32 = {"t5-base-encoder"}
PASSAGES, CPU_BATCH, CHECKED_ROWS, ROUNDS = 128, 32, 16, 3
LARGEST_ERROR = 1e-2
Batch = tuple[Tensor, Tensor]


def add_arguments(parser: ArgumentParser) -> None:
    add_names(parser, MODELS, "MODEL")
    add_json(parser, "padding.json")
    parser.add_argument("--seconds", type=float, default=0.2, help="of each turn on the GPU")
    parser.add_argument(
        "--cpu", type=Path, metavar="FILE", help="time this BERT beside ONNX Runtime instead"
    )
    parser.add_argument("--threads", type=int, default=0, help="for --cpu; by default all cores")


def passage_lengths() -> Tensor:
    """A median of 90 tokens, with a long tail that is cut at 512."""
    noise = torch.randn(PASSAGES, generator=torch.Generator().manual_seed(0))
    return (90 * noise.mul(0.7).exp()).clamp(4, 512).long()


def batch_of(lengths: Tensor) -> Batch:
    """Token ids and their mask, padded to the longest."""
    mask = (torch.arange(int(lengths.max()), device=lengths.device) < lengths[:, None]).long()
    return torch.randint_like(mask, 5, 20000) * mask, mask


def hidden_states(program: graphkiln.Program, batch: Batch) -> Tensor:
    result: Tensor = next(iter(program.run(named(batch)).values()))
    return result


def rows_with_equal_bits(program: graphkiln.Program, batch: Batch) -> int:
    """Among the first rows, alone and in the batch."""
    together, count = hidden_states(program, batch), 0
    for row, length in enumerate(batch[1].sum(1)[:CHECKED_ROWS].tolist()):
        ids, mask = (x[row : row + 1, :length].clone() for x in batch)
        count += torch.equal(hidden_states(program, (ids, mask))[0], together[row, :length])
    return count


def set_up(arguments: Namespace, name: str, folder: Path) -> Callable[[], Row]:
    torch.set_grad_enabled(False)
    path = folder / "model.onnx"
    dtype = torch.float32 if name in EXPORTED_IN_FLOAT32 else torch.float16
    export(*instantiate(replace(WORKLOADS[MODELS[name]], dtype=dtype), "cpu"), path)
    compile_with = partial(graphkiln.compile, path, target="gpu", precision="fp16")
    plain = compile_with(disable_passes=["remove_padding"])
    packing = compile_with(padded_outputs="zeros")
    invariant = compile_with(batch_invariant=True)

    lengths = passage_lengths().cuda()
    padded = batch_of(lengths)
    dense = batch_of(torch.full_like(lengths, round(float(lengths.float().mean()))))
    want = hidden_states(plain, padded)
    errors = [
        relative_error(hidden_states(packing, padded), want * padded[1][..., None]),
        relative_error(hidden_states(invariant, padded), want),
    ]
    checks: Row = {
        "correct": all(error < LARGEST_ERROR for error in errors),
        "live_share": float(padded[1].float().mean()),
        "equal_rows": rows_with_equal_bits(plain, padded) / CHECKED_ROWS,
        "equal_rows_invariant": rows_with_equal_bits(invariant, padded) / CHECKED_ROWS,
    }

    def clock(
        program: graphkiln.Program, batch: Batch, rows: int = PASSAGES
    ) -> Callable[[], float]:
        inputs = named(tuple(x[:rows].clone() for x in batch))
        run = partial(program.run, inputs, outputs=program.run(inputs))
        return partial(timing.rested_ms, run, arguments.seconds)

    clocks = {
        "padded_ms": clock(plain, padded),
        "packed_ms": clock(packing, padded),
        "same_tokens_unpadded_ms": clock(plain, dense),
        "unpadded_with_pass_ms": clock(packing, dense),
    }
    for rows in 1, 64:
        clocks[f"plain_b{rows}_ms"] = clock(plain, dense, rows)
        clocks[f"invariant_b{rows}_ms"] = clock(invariant, dense, rows)
    return lambda: checks | timing.in_turns(clocks, ROUNDS)


def measure_on_cpu(path: Path, threads: int) -> Row:
    """The passages go in batches as they come, unsorted."""
    program = graphkiln.compile(path, target="cpu", threads=threads, padded_outputs="zeros")
    calls: dict[str, list[Callable[[], object]]] = {"graphkiln_ms": [], "onnxruntime_ms": []}
    errors = []
    for lengths in passage_lengths().split(CPU_BATCH):
        ids, mask = batch_of(lengths)
        known = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        feed = {x.name: known[x.name].numpy() for x in program.inputs}
        theirs = onnxruntime_call(path, feed, threads, "fp32")
        calls["graphkiln_ms"].append(partial(program.run, feed))
        calls["onnxruntime_ms"].append(theirs)
        got, want = torch.tensor(next(iter(program.run(feed).values()))), torch.tensor(theirs())
        errors.append(relative_error(got, want * mask[..., None] if want.dim() == 3 else want))

    def total_ms(key: str) -> float:
        return sum(map(timing.waited_ms, calls[key]))

    times = timing.in_turns({key: partial(total_ms, key) for key in calls}, ROUNDS)
    ratio = times["onnxruntime_ms"] / times["graphkiln_ms"]
    return {"correct": all(error < LARGEST_ERROR for error in errors), **times, "ratio": ratio}


def main(arguments: Namespace) -> int:
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    if arguments.cpu:
        row = measure_on_cpu(arguments.cpu, arguments.threads)
        print_row(arguments.cpu.name, correctness(row), row)
        save_results({"rows": {arguments.cpu.name: row}}, arguments.json)
        return 0 if row["correct"] else 1
    require_gpu()
    names = chosen(arguments.names or MODELS, MODELS)
    results = {"gpu": torch.cuda.get_device_name()}
    return fill_in(results, names, set_up, arguments, jobs=len(names))
