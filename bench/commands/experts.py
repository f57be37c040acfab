"""Times the layers of Qwen3-30B-A3B's experts and of Qwen3.5-4B's linear attention, in float16."""

from argparse import ArgumentParser, Namespace
from functools import partial

import graphkiln
import onnx.parser
import torch
from torch import Tensor
from torch.nn import functional

from bench import timing
from bench.accuracy import relative_error
from bench.devices import require_gpu

LAYERS, EXPERTS, CHOSEN, HIDDEN, INNER = 8, 128, 8, 2048, 768
KEY_HEADS, HEADS, SIZE = 16, 32, 128
TOLERANCE = 0.01


def compiled(signature: str, body: str, target: str = "gpu") -> graphkiln.Program:
    opsets = '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>'
    proto = onnx.parser.parse_model(f"{opsets} layers {signature} {{ {body} }}")
    return graphkiln.compile(proto, target=target)


def drawn(*shape: int, scale: float = 1) -> Tensor:
    return scale * torch.randn(*shape, device="cuda", dtype=torch.float16)


def our_ms(program: graphkiln.Program, feed: dict[str, Tensor], seconds: float) -> float:
    return timing.device_ms(partial(program.run, feed, outputs=program.run(feed)), seconds)


def eager_experts(feed: dict[str, Tensor]) -> Tensor:
    """The same layers by PyTorch's grouped matmul, as transformers calls it."""
    x = feed["x0"]
    for layer in range(LAYERS):
        best, chosen = feed[f"logits{layer}"].topk(CHOSEN)
        experts, order = chosen.flatten().sort()
        ends = torch.histc(experts.float(), EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)
        gate, up = torch._grouped_mm(x[order // CHOSEN], feed["first"].mT, ends).chunk(2, -1)
        results = torch._grouped_mm(functional.silu(gate) * up, feed["second"].mT, ends)
        results = results * best.softmax(-1).flatten()[order, None]
        x = x + results[order.argsort()].view(-1, CHOSEN, HIDDEN).sum(1)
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

    program, sample = layer(), feed_for(70)
    want = layer("ref").run({name: x.cpu() for name, x in sample.items()})
    error = max(relative_error(x.cpu(), want[name]) for name, x in program.run(sample).items())
    print(f"\nLinear attention differs from ref by {error:.1e}.\n")
    print("| Tokens | A layer, µs | A token, ns |\n|---|---|---|")
    for tokens in 1, 2000, 20_000:
        ours = 1000 * our_ms(program, feed_for(tokens), seconds)
        print(f"| {tokens} | {ours:.1f} | {1000 * ours / tokens:.0f} |", flush=True)
    return error < TOLERANCE


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--seconds", type=float, default=0.2, help="for each side, at each size")


def main(arguments: Namespace) -> int:
    require_gpu()
    torch.manual_seed(0)
    verdicts = [time_experts(arguments.seconds), time_linear_attention(arguments.seconds)]
    return 0 if all(verdicts) else 1
