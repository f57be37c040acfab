"""Times decoders of the shapes of Qwen3-30B-A3B and Qwen3.5-4B in float16, whole and by layer."""

import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import graphkiln
import onnx.parser
import torch
from torch import Tensor
from torch.nn import functional

from bench import timing
from bench.accuracy import relative_error
from bench.arguments import add_names, chosen
from bench.decoding import fresh_prompt, prompt_ms, token_ms
from bench.devices import require_gpu
from bench.roofline import measured_roofline
from bench.workloads.qwen import (
    QWEN3_5_4B,
    QWEN3_30B_A3B,
    EagerMixture,
    QwenWriter,
    grouped_experts,
)

LAYERS, EXPERTS, CHOSEN = QWEN3_30B_A3B.layers, QWEN3_30B_A3B.experts, QWEN3_30B_A3B.chosen
HIDDEN, INNER = QWEN3_30B_A3B.width, QWEN3_30B_A3B.mlp
KEY_HEADS, HEADS, SIZE = (
    QWEN3_5_4B.linear_key_heads,
    QWEN3_5_4B.linear_heads,
    QWEN3_5_4B.linear_size,
)
TOLERANCE = 0.01
LOGPROB_TOLERANCE = 0.2  # The logits of these models have a deviation of about 1.


def compiled(signature: str, body: str, target: str = "gpu") -> graphkiln.Program:
    opsets = '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>'
    proto = onnx.parser.parse_model(f"{opsets} layers {signature} {{ {body} }}")
    return graphkiln.compile(proto, target=target)


def drawn(*shape: int, scale: float = 1) -> Tensor:
    return scale * torch.randn(*shape, device="cuda", dtype=torch.float16)


def our_ms(program: graphkiln.Program, feed: dict[str, Tensor], seconds: float) -> float:
    return timing.device_ms(partial(program.run, feed, outputs=program.run(feed)), seconds)


def eager_experts(feed: dict[str, Tensor]) -> Tensor:
    x = feed["x0"]
    for layer in range(LAYERS):
        x = x + grouped_experts(x, feed[f"logits{layer}"], feed["first"], feed["second"], CHOSEN)
    return x


def time_experts(seconds: float) -> bool:
    """The layers share their weights, but route differently, so L2 holds none of what they read."""
    logits = ", ".join(f"float16[n, {EXPERTS}] logits{layer}" for layer in range(LAYERS))
    program = compiled(
        f"""(float16[n, {HIDDEN}] x0, float16[{EXPERTS}, {2 * INNER}, {HIDDEN}] first,
            float16[{EXPERTS}, {HIDDEN}, {INNER}] second, {logits}) => (x{LAYERS})""",
        " ".join(
            f"""y{layer} = com.microsoft.MoE <k = {CHOSEN}, normalize_routing_weights = 1,
                activation_type = "swiglu", swiglu_fusion = 2>
                (x{layer}, logits{layer}, first, "", second)
            x{layer + 1} = Add (x{layer}, y{layer})"""
            for layer in range(LAYERS)
        ),
    )
    weights = {
        "first": drawn(EXPERTS, 2 * INNER, HIDDEN, scale=0.02),
        "second": drawn(EXPERTS, HIDDEN, INNER, scale=0.02),
    }
    print("| Tokens | A layer, µs | Weights, GB/s | PyTorch in bfloat16, µs | Ratio | Error |")
    print("|---|---|---|---|---|---|")
    holds = True
    for tokens in 1, 8, 32, 256, 2048:
        feed = weights | {"x0": drawn(tokens, HIDDEN)}
        for layer in range(LAYERS):
            # No two are equal even in bfloat16, so that both sides choose alike.
            feed[f"logits{layer}"] = drawn(tokens, EXPERTS).argsort().half() / 16
        ours = 1000 * our_ms(program, feed, seconds) / LAYERS
        # PyTorch's fast grouped matmul takes bfloat16 alone.
        peer_feed = {name: x.bfloat16() for name, x in feed.items()}
        peer = 1000 * timing.replay_ms(partial(eager_experts, peer_feed), seconds) / LAYERS
        error = relative_error(program.run(feed)[f"x{LAYERS}"], eager_experts(peer_feed))
        used = feed["logits0"].topk(CHOSEN).indices.unique().numel()
        rate = used * sum(x[0].nbytes for x in weights.values()) / ours / 1000
        against = f"{peer:.1f} | {peer / ours:.2f} | {error:.1e}"
        print(f"| {tokens} | {ours:.1f} | {rate:.0f} | {against} |", flush=True)
        holds &= error < 2 * TOLERANCE
    return holds


def time_linear_attention(seconds: float) -> bool:
    keys, values = KEY_HEADS * SIZE, HEADS * SIZE
    layer = partial(
        compiled,
        f"""(float16[1, n, {keys}] q, float16[1, n, {keys}] k, float16[1, n, {values}] v,
            float16[1, {HEADS}, {SIZE}, {SIZE}] state, float16[1, n, {HEADS}] decay,
            float16[1, n, {HEADS}] beta) => (y, last)""",
        f"""y, last = com.microsoft.LinearAttention <q_num_heads = {KEY_HEADS},
            kv_num_heads = {HEADS}> (q, k, v, state, decay, beta)""",
    )

    def feed_for(tokens: int) -> dict[str, Tensor]:
        return {
            "q": drawn(1, tokens, keys),
            "k": functional.normalize(drawn(1, tokens, KEY_HEADS, SIZE), dim=-1).flatten(2),
            "v": drawn(1, tokens, values),
            "state": drawn(1, HEADS, SIZE, SIZE),
            "decay": -drawn(1, tokens, HEADS, scale=0.1).abs(),
            "beta": drawn(1, tokens, HEADS).sigmoid(),
        }

    program, sample = layer(), feed_for(100)
    want = layer("ref").run({name: x.cpu() for name, x in sample.items()})
    error = max(relative_error(x.cpu(), want[name]) for name, x in program.run(sample).items())
    print(f"\nLinear attention differs from ref by {error:.1e}.\n")
    print("| Tokens | A layer, µs | A token, ns |\n|---|---|---|")
    for tokens in 1, 2000, 20_000:
        ours = 1000 * our_ms(program, feed_for(tokens), seconds)
        print(f"| {tokens} | {ours:.1f} | {1000 * ours / tokens:.0f} |", flush=True)
    return error < TOLERANCE


@contextmanager
def loaded(writer: QwenWriter) -> Iterator[tuple[graphkiln.Generator, dict[str, Tensor]]]:
    """Gives the weights too."""
    with tempfile.TemporaryDirectory() as folder:
        weights = writer.write(Path(folder), "cuda")
        generator = graphkiln.Generator(folder, target="gpu")
        yield generator, weights
        if generator.peak_bytes < sum(x.nbytes for x in weights.values()):
            raise RuntimeError("the layers have shared their weights on the GPU")


def likeliest_after(
    generator: graphkiln.Generator, prompt: list[int], count: int
) -> list[graphkiln.Token]:
    return list(
        graphkiln.generate(
            generator,
            prompt,
            max_new_tokens=count,
            stop_tokens=[],
            logprobs=20,
            prompt_lookup_num_tokens=0,
        )
    )


def time_decoding(generator: graphkiln.Generator, vocabulary: int, step_bytes: int) -> None:
    floor = step_bytes / measured_roofline("cuda").bytes_per_ms
    ours = min(token_ms(generator, 1, vocabulary) for _ in range(2))
    print(
        f"A token of one row takes {ours:.3f} ms. Its {step_bytes / 1e9:.2f} GB of weights take "
        f"{floor:.3f} ms to copy, which is {floor / ours:.0%} of that.",
        flush=True,
    )


def time_mixture(seconds: float) -> bool:
    """The floor leaves out the vocabulary's product. The step has one, of next to no tokens."""
    shape, length = QWEN3_30B_A3B, 2048
    writer = QwenWriter(shape)
    with loaded(writer) as (generator, weights):
        time_decoding(generator, shape.vocabulary, writer.step_bytes)
        prompt = fresh_prompt(length, shape.vocabulary)
        read_prompt = partial(EagerMixture(shape, weights), torch.tensor(prompt, device="cuda"))
        ours = prompt_ms(generator, length, shape.vocabulary)
        peer = timing.replay_ms(read_prompt, seconds)
        want = read_prompt().float().log_softmax(0).tolist()
        (token,) = likeliest_after(generator, prompt, 1)
    gap: float = max(abs(want[other.id] - other.logprob) for other in token.top_logprobs)
    print(
        f"A prompt of {length} takes {ours:.2f} ms, and {peer:.2f} ms in PyTorch: a ratio of "
        f"{peer / ours:.2f}. Log-probabilities differ by up to {gap:.3f}."
    )
    return gap < LOGPROB_TOLERANCE


def time_hybrid(_seconds: float) -> bool:
    """Decoding and prompts take different kernels, so each checks the other."""
    shape = QWEN3_5_4B
    writer = QwenWriter(shape)
    with loaded(writer) as (generator, weights):
        time_decoding(generator, shape.vocabulary, writer.step_bytes + weights["head"].nbytes)
        for length in 2000, 20_000:
            ours = prompt_ms(generator, length)
            print(
                f"A prompt of {length} takes {ours:.1f} ms: {1000 * ours / length:.1f} µs a token."
            )
        prompt = fresh_prompt(5)
        *earlier, decoded = likeliest_after(generator, prompt, 100)
        (read,) = likeliest_after(generator, prompt + [token.id for token in earlier], 1)
    pairs = zip(decoded.top_logprobs, read.top_logprobs, strict=True)
    gap = max(abs(first.logprob - second.logprob) for first, second in pairs)
    print(f"Log-probabilities after decoding and after a prompt differ by up to {gap:.3f}.")
    return gap < LOGPROB_TOLERANCE


PARTS: dict[str, Callable[[float], bool]] = {
    "mixture": time_mixture,
    "hybrid": time_hybrid,
    "expert-layers": time_experts,
    "linear-attention": time_linear_attention,
}


def add_arguments(parser: ArgumentParser) -> None:
    add_names(parser, PARTS, "PART")
    parser.add_argument("--seconds", type=float, default=0.2, help="for each side, at each size")


def main(arguments: Namespace) -> int:
    names = chosen(arguments.names or PARTS, PARTS)
    require_gpu()
    torch.manual_seed(0)
    holds = True
    for name in names:
        print(f"\n## {name}\n", flush=True)
        holds &= PARTS[name](arguments.seconds)
    return 0 if holds else 1
