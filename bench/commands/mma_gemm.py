"""Times the mma.sync GEMM with a bias and GELU, beside a Triton GEMM that is held to mma.sync."""

# Triton reads the annotations of a kernel, and has none for a pointer.
# ruff: noqa: ANN001

import os
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

import graphkiln
import onnx
import torch
import triton
import triton.language as tl
from torch import Tensor

from bench import timing
from bench.accuracy import relative_error
from bench.arguments import add_json
from bench.devices import require_gpu
from bench.results import Row, print_row, ratio_summary, save_results

# The K and N of BERT-large's four GEMMs.
SHAPES = [(1024, 3072), (1024, 1024), (1024, 4096), (4096, 1024)]
# The peer takes the fastest of these: a tile's M, N and K, its warps and its stages.
PEER_TILINGS = [
    (128, 256, 64, 8, 3),
    (256, 128, 64, 8, 3),
    (128, 128, 64, 4, 3),
    (128, 128, 32, 4, 4),
    (128, 128, 64, 8, 3),
    (64, 128, 64, 4, 3),
]
LARGEST_ERROR = 2e-3
Call = Callable[[], object]


def add_arguments(parser: ArgumentParser) -> None:
    add_json(parser, "mma-gemm.json")
    parser.add_argument("--architecture", default="sm_80", help="as GRAPHKILN_GPU_ARCH takes it")
    parser.add_argument("--rows", type=int, default=32 * 384, help="a multiple of 256")
    parser.add_argument("--seconds", type=float, default=0.1, help="for each sample")


@triton.jit(do_not_specialize=["m"])  # type: ignore[untyped-decorator]
def peer_kernel(  # type: ignore[no-untyped-def]
    x, w, bias, y, m, n, k, block_m: tl.constexpr, block_n: tl.constexpr, block_k: tl.constexpr
) -> None:
    """Whole tiles only, walked eight rows of tiles at a time."""
    per_group = 8 * (n // block_n)
    top = tl.program_id(0) // per_group * 8
    height, in_group = tl.minimum(m // block_m - top, 8), tl.program_id(0) % per_group
    rows = (top + in_group % height) * block_m + tl.arange(0, block_m)
    columns = in_group // height * block_n + tl.arange(0, block_n)
    left = x + rows[:, None] * k + tl.arange(0, block_k)[None, :]
    right = w + columns[None, :] * k + tl.arange(0, block_k)[:, None]
    sums = tl.zeros((block_m, block_n), tl.float32)
    for _ in range(k // block_k):
        sums = tl.dot(tl.load(left), tl.load(right), sums)
        left += block_k
        right += block_k
    sums += tl.load(bias + columns)[None, :]
    result = 0.5 * sums * (1 + tl.erf(sums * 0.70710678))
    tl.store(y + rows[:, None] * n + columns[None, :], result.to(tl.float16))


def peer_calls(x: Tensor, w: Tensor, bias: Tensor, y: Tensor) -> list[Call]:
    """One for each tiling. The weights are [N, K]."""
    (m, k), n = x.shape, len(w)
    calls: list[Call] = []
    for *tile, warps, stages in PEER_TILINGS:
        launch = peer_kernel[(m // tile[0] * (n // tile[1]),)]
        call = partial(launch, x, w, bias, y, m, n, k, *tile, num_warps=warps, num_stages=stages)
        if "wgmma" in call().asm["ptx"]:
            raise RuntimeError("this Triton does not heed DISABLE_MMA_V3")
        calls.append(call)
    return calls


def our_call(x: Tensor, w: Tensor, bias: Tensor, y: Tensor, choice: str = "ours") -> Call:
    proto = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 20]> layer (float16[m, {x.shape[1]}] x) => (y) {{
        s = Gemm <transB = 1> (x, w, b) y = Gelu(s) }}"""
    )
    for name, value in ("w", w), ("b", bias):
        proto.graph.initializer.append(onnx.numpy_helper.from_array(value.cpu().numpy(), name))
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(proto, path := Path(folder) / "model.onnx")
        program = graphkiln.compile(path, target="gpu", use=f"matmul={choice}")
        program.run({"x": x}, outputs={"y": y})
    return partial(program.run, {"x": x}, outputs={"y": y})


def operands(m: int, k: int, n: int) -> tuple[Tensor, Tensor, Tensor]:
    x, w, bias = (torch.randn(s, device="cuda").half() for s in [(m, k), (n, k), (n,)])
    return x, w / k**0.5, bias


def measure(m: int, k: int, n: int, seconds: float) -> Row:
    x, w, bias = operands(m, k, n)
    want = torch.nn.functional.gelu(x.float() @ w.float().T + bias)
    results = [x.new_empty(m, n) for _ in range(2)]
    ours = our_call(x, w, bias, results[0])
    peer = min(peer_calls(x, w, bias, results[1]), key=lambda x: timing.device_ms(x, seconds / 4))
    calls = {"graphkiln": ours, "triton": peer}
    ms = timing.in_turns({x: partial(timing.device_ms, calls[x], seconds) for x in calls}, 3)
    return {
        "correct": all(relative_error(y, want) < LARGEST_ERROR for y in results),
        **{f"{side}_tflops": 2e-9 * m * n * k / ms[side] for side in ms},
        "ratio": ms["triton"] / ms["graphkiln"],
    }


def main(arguments: Namespace) -> int:
    os.environ.update(GRAPHKILN_GPU_ARCH=arguments.architecture, DISABLE_MMA_V3="1")
    require_gpu()
    rows: dict[str, Row] = {}
    for k, n in SHAPES:
        name = f"{arguments.rows}x{n}x{k}"
        rows[name] = measure(arguments.rows, k, n, arguments.seconds)
        print_row(name, "correct" if rows[name]["correct"] else "WRONG", rows[name])
        save_results(rows, arguments.json)
    print(ratio_summary(rows))
    return 0 if all(row["correct"] for row in rows.values()) else 1
