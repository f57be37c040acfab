"""Exports workloads, checks Graphkiln's answers, and times it beside PyTorch on the same GPU.

A ratio is the time of the faster of eager and compiled PyTorch over Graphkiln's.
"""

import argparse
import copy
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import peer
import torch
from exporting import export, input_names
from torch import Tensor, nn
from workloads import WORKLOADS, Inputs, Workload, cast_floats, instantiate

Row = dict[str, Any]
DEFAULT_WORKLOADS = ["attention-fp16", "layernorm-long", "layernorm-rows"]


class Driver:
    """The graphkiln command on one model, with a kernel cache that starts empty."""

    def __init__(self, binary: Path, folder: Path, flags: list[str]) -> None:
        self.binary, self.folder, self.flags = binary, folder, flags
        self.model = folder / "model.onnx"
        self.inputs: list[str] = []

    def feed(self, inputs: Inputs) -> None:
        self.inputs = []
        for name, x in zip(input_names(inputs), inputs, strict=True):
            np.save(self.folder / f"{name}.npy", x.cpu().numpy())
            self.inputs += ["--input", f"{name}={self.folder / name}.npy"]

    def call(self, command: str, *words: str) -> str:
        line = [str(self.binary), command, str(self.model), "--gpu", "--log-level", "warning"]
        environment = os.environ | {"GRAPHKILN_CACHE_DIR": str(self.folder / "cache")}
        return subprocess.check_output(
            line + self.flags + self.inputs + list(words), text=True, env=environment
        )

    def output(self) -> Tensor:
        self.call("run", "--outputs", str(self.folder))
        array = onnx.numpy_helper.to_array(onnx.load_tensor(self.folder / "output_0.pb"))
        return torch.tensor(array, device="cuda")

    def perf(self) -> Row:
        report: Row = json.loads(self.call("perf", "--json", "-n", "10"))
        return report


def relative_error(got: Tensor, want: Tensor) -> float:
    if not want.is_floating_point():
        return float(not torch.equal(got, want))
    return float((got.float() - want).norm(dtype=torch.float64) / want.norm(dtype=torch.float64))


def check_answers(driver: Driver, workload: Workload, model: nn.Module, inputs: Inputs) -> Row:
    """Ours may be twice as far from float32 as PyTorch's, and another input's must be further."""
    own = model(*inputs)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    want = copy.deepcopy(model).float()(*cast_floats(inputs, torch.float32))
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = workload.tf32
    limit = max(2 * relative_error(own, want), 1e-5)
    error = relative_error(driver.output(), want)
    driver.feed((inputs[0].roll(1, int(inputs[0].shape[1] > 1)), *inputs[1:]))
    other_error = relative_error(driver.output(), want)
    return {"error": error, "error_limit": limit, "correct": error <= limit < other_error}


def measure(name: str, arguments: argparse.Namespace, folder: Path) -> Row:
    workload = WORKLOADS[name]
    torch.backends.cuda.matmul.allow_tf32 = workload.tf32
    model, inputs = instantiate(workload, "cuda")
    flags = ["--tf32"] * workload.tf32 + [f"--disable-pass={p}" for p in arguments.disable_pass]
    driver = Driver(arguments.driver, folder, flags)
    export(model, inputs, driver.model)
    driver.feed(inputs)
    cold = driver.perf()

    peers = {"eager_ms": lambda: model(*inputs)}
    if workload.compiles and not arguments.eager_only:
        peers["compiled_ms"] = peer.compiled(model, inputs)
    ours, clock = ("replay_ms", peer.replay_ms) if workload.replays else ("median_ms", peer.call_ms)
    # The card slows as it warms, so the contenders take turns, each after a rest.
    reports: list[Row] = []
    times: dict[str, list[float]] = {key: [] for key in peers}
    for _ in range(arguments.rounds):
        reports.append(driver.perf())
        for key, call in peers.items():
            time.sleep(0.5)
            times[key].append(clock(call))
    warm = sorted(reports, key=lambda report: report[ours])[len(reports) // 2]
    medians = {key: statistics.median_high(samples) for key, samples in times.items()}
    return {
        "workload": name,
        "ratio": min(medians.values()) / warm[ours],
        "graphkiln_ms": warm[ours],
        **medians,
        "cold_s": cold["compile_s"] + cold["first_run_s"],
        "warm_s": warm["compile_s"] + warm["first_run_s"],
        "cuda_start_s": warm["startup_s"],
        "peak_mb": warm["peak_bytes"] / 1e6,
        "peer_peak_mb": peer.peak_bytes(model, inputs) / 1e6,
        **check_answers(driver, workload, model, inputs),
        "kernels": warm["kernels"],
    }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--json", type=Path, default=Path("bench.json"), help="where results go")
    parser.add_argument(
        "--driver", type=Path, default=Path(__file__).parents[1] / "build/bin/graphkiln"
    )
    parser.add_argument("--eager-only", action="store_true", help="leave out torch.compile")
    parser.add_argument("--disable-pass", action="append", default=[], metavar="NAME")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each contender takes")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    torch.set_grad_enabled(False)
    rows: list[Row] = []
    for name in arguments.names or DEFAULT_WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(name, arguments, Path(folder)))
        figures = [
            f"{key}={value:.4g}" for key, value in rows[-1].items() if isinstance(value, float)
        ]
        print(name, "correct" if rows[-1]["correct"] else "WRONG", *figures, flush=True)
        results = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "rows": rows}
        arguments.json.write_text(json.dumps(results, indent=1))
    return 0 if all(row["correct"] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
