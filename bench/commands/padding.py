"""Times text encoders on padded batches, and checks and times batch_invariant."""

import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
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
from bench.results import Row, print_row, save_results
from bench.workloads.table import WORKLOADS
from bench.workloads.weights import instantiate

MODELS = {
    "minilm": "minilm-b1",
    "bert-base": "bert-base-b1",
    "modernbert": "modernbert-b16",
    "t5-base-encoder": "t5-base-encoder-b1",
    "qwen3-embed": "qwen3-embed-b16",
}
PASSAGES, CPU_BATCH, CHECKED_ROWS = 128, 32, 16
LARGEST_ERROR = 1e-2
Batch = tuple[Tensor, Tensor]


def add_arguments(parser: ArgumentParser) -> None:
    add_names(parser, MODELS, "MODEL")
    add_json(parser, "padding.json")
    parser.add_argument("--seconds", type=float, default=0.2, help="for each figure on the GPU")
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


def measure_on_gpu(name: str, seconds: float) -> Row:
    model, sample = instantiate(WORKLOADS[MODELS[name]], "cpu")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        export(model, sample, path)
        plain = graphkiln.compile(path, target="gpu", disable_passes=["remove_padding"])
        packing = graphkiln.compile(path, target="gpu", padded_outputs="zeros")
        invariant = graphkiln.compile(path, target="gpu", batch_invariant=True)

    def ms(program: graphkiln.Program, batch: Batch) -> float:
        run = partial(program.run, named(batch), outputs=program.run(named(batch)))
        return timing.queued_ms(run, seconds)

    lengths = passage_lengths().cuda()
    padded = batch_of(lengths)
    dense = batch_of(torch.full_like(lengths, round(float(lengths.float().mean()))))
    want = hidden_states(plain, padded)
    errors = [
        relative_error(hidden_states(packing, padded), want * padded[1][..., None]),
        relative_error(hidden_states(invariant, padded), want),
    ]
    row: Row = {
        "correct": all(error < LARGEST_ERROR for error in errors),
        "live_share": float(padded[1].float().mean()),
        "padded_ms": ms(plain, padded),
        "packed_ms": ms(packing, padded),
        "same_tokens_unpadded_ms": ms(plain, dense),
        "unpadded_with_pass_ms": ms(packing, dense),
        "equal_rows": rows_with_equal_bits(plain, padded) / CHECKED_ROWS,
        "equal_rows_invariant": rows_with_equal_bits(invariant, padded) / CHECKED_ROWS,
    }
    for size in 1, 64:
        batch = (dense[0][:size].clone(), dense[1][:size].clone())
        row[f"invariant_cost_b{size}"] = ms(invariant, batch) / ms(plain, batch)
    return row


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

    times = timing.in_turns({key: partial(total_ms, key) for key in calls}, 3)
    ratio = times["onnxruntime_ms"] / times["graphkiln_ms"]
    return {"correct": all(error < LARGEST_ERROR for error in errors), **times, "ratio": ratio}


def main(arguments: Namespace) -> int:
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    if arguments.cpu:
        jobs = {arguments.cpu.name: partial(measure_on_cpu, arguments.cpu, arguments.threads)}
    else:
        require_gpu()
        names = chosen(arguments.names or MODELS, MODELS)
        jobs = {name: partial(measure_on_gpu, name, arguments.seconds) for name in names}
    rows: dict[str, Row] = {}
    for name, job in jobs.items():
        rows[name] = job()
        print_row(name, "correct" if rows[name]["correct"] else "WRONG", rows[name])
        save_results(rows, arguments.json)
    return 0 if all(row["correct"] for row in rows.values()) else 1
