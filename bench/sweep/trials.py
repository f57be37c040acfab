"""Checks one case against PyTorch, and times it beside its peers."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import graphkiln
import torch
from torch import Tensor

from bench import timing
from bench.accuracy import LEAST_ERROR_LIMIT, relative_error
from bench.cpu_engines import ENGINES, PEERS
from bench.devices import TORCH_DEVICES, allow_tf32
from bench.driver import Driver
from bench.peer import channels_last
from bench.results import Row
from bench.roofline import Roofline, measured_roofline
from bench.sweep.cases import Case
from bench.sweep.net import Net, filled
from bench.workers import time_limit

GPU_TURN_SECONDS = 0.005
CPU_TURN_MS, CPU_TURNS = 20, 3
CPU_ERROR_LIMIT = 1e-4
MOST_SECONDS = 60  # For one case, so that a kernel which hangs does not end the sweep.
LOWEST_PRIORITY = 19


@dataclass(frozen=True)
class Settings:
    folder: Path
    target: str
    seed: int
    threads: int
    driver: Path

    def path_of(self, case: Case) -> Path:
        return self.folder / f"{case.line.replace(' ', '_')}.onnx"


def model_file(case: Case, settings: Settings) -> Path:
    """It appears whole or not at all, since the process that writes it may be killed."""
    path = settings.path_of(case)
    model = case.net(settings.target).model(settings.seed)
    path.with_suffix(".part").write_bytes(model.SerializeToString())
    return path.with_suffix(".part").replace(path)


def compile_ahead(case: Case, settings: Settings) -> None:
    """Leaves the kernels in the disk cache. It yields the processor to the process that times."""
    os.setpriority(os.PRIO_PROCESS, 0, LOWEST_PRIORITY)
    torch.set_num_threads(1)
    with time_limit(MOST_SECONDS):
        graphkiln.compile(model_file(case, settings), target=settings.target)


def roofline_for(settings: Settings) -> Roofline:
    torch.set_num_threads(settings.threads)
    return measured_roofline(TORCH_DEVICES[settings.target])


def tensors_of(net: Net, seed: int, device: str) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The inputs, and those with the weights. A convolution's weights have their channels last."""
    inputs = filled(net.inputs, seed + 1, device)
    weights = {name: x.to(device) for name, x in filled(net.weights, seed, "cpu").items()}
    for node in net.graph.node:
        if node.op_type in ("Conv", "ConvTranspose"):
            weights[node.input[1]] = channels_last(weights[node.input[1]])
    return inputs, inputs | weights


def judged(got: Tensor, want: Tensor, limit: float) -> Row:
    if got.shape != want.shape:
        raise ValueError(f"the output is {list(got.shape)}, and should be {list(want.shape)}")
    error = relative_error(got, want)
    return {"error": error, "error_limit": limit, "correct": error <= limit}


def replay_ms(path: Path, inputs: dict[str, Tensor], settings: Settings) -> float:
    """By `graphkiln perf`, which replays a run without asking whether an index was bad."""
    driver = Driver(settings.driver, settings.folder, [])
    driver.model = path
    driver.feed_arrays({name: x.cpu().numpy() for name, x in inputs.items()})
    return float(driver.perf()["replay_ms"])


def on_gpu(net: Net, path: Path, settings: Settings) -> Row:
    """Beside eager PyTorch, in a CUDA graph as Graphkiln is."""
    inputs, tensors = tensors_of(net, settings.seed, "cuda")
    torch.backends.cudnn.benchmark = False  # The answer in float32 is not timed.
    want = net.run_eagerly(
        {k: x.float() if x.is_floating_point() else x for k, x in tensors.items()}
    )
    torch.backends.cudnn.benchmark = True
    eager = partial(net.run_eagerly, tensors)
    limit = max(2 * relative_error(eager(), want), LEAST_ERROR_LIMIT)
    program = graphkiln.compile(path, target="gpu")
    outputs = program.run(inputs)
    calls: dict[str, Callable[[], object]] = {
        "graphkiln_ms": partial(program.run, inputs, outputs=outputs),
        "eager_ms": timing.captured(eager),
    }
    times = {}
    for key, call in calls.items():
        for _ in range(2):  # Graphkiln records its graph when a size recurs.
            call()
        times[key] = timing.device_ms(call, GPU_TURN_SECONDS)
    if timing.waits_for_gpu(calls["graphkiln_ms"]):
        times["call_ms"] = times["graphkiln_ms"]
        times["graphkiln_ms"] = replay_ms(path, inputs, settings)
    return times | judged(outputs[net.output.name], want, limit)


def on_cpu(net: Net, path: Path, seed: int, threads: int) -> Row:
    """Beside ONNX Runtime and OpenVINO, on the same file."""
    inputs, tensors = tensors_of(net, seed, "cpu")
    arrays = {name: x.numpy() for name, x in inputs.items()}
    calls = {f"{name}_ms": load(path, arrays, threads, "fp32") for name, load in ENGINES.items()}
    got = torch.from_numpy(calls["graphkiln_ms"]())
    clocks: dict[str, Callable[[], float]] = {
        key: partial(timing.median_ms, partial(timing.waited_ms, call), 1, CPU_TURN_MS)
        for key, call in calls.items()
    }
    return timing.in_turns(clocks, CPU_TURNS) | judged(
        got, net.run_eagerly(tensors), CPU_ERROR_LIMIT
    )


def trial(case: Case, settings: Settings, roofline: Roofline) -> Row:
    torch.set_num_threads(settings.threads)
    allow_tf32(False)
    with time_limit(MOST_SECONDS):
        net, path = case.net(settings.target), settings.path_of(case)
        if not path.exists():
            model_file(case, settings)
        if settings.target == "gpu":
            row = on_gpu(net, path, settings)
        else:
            row = on_cpu(net, path, settings.seed, settings.threads)
    peer_ms = min(row[f"{peer}_ms"] for peer in ("eager", *PEERS) if f"{peer}_ms" in row)
    return row | {
        "peer_ms": peer_ms,
        "ratio": peer_ms / row["graphkiln_ms"],
        "floor_ms": roofline.least_ms(net.flops, net.least_bytes),
    }
