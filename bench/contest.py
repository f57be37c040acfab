"""One workload, checked against PyTorch and timed beside it."""

import statistics
import time
import traceback
from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torch._dynamo.exc import TorchDynamoException

from bench import peer, timing
from bench.accuracy import first_output, relative_error, true_answer
from bench.devices import allow_tf32
from bench.driver import Driver, start_seconds
from bench.exporting import export
from bench.results import Row, summary_of
from bench.roofline import H100
from bench.workloads.kinds import Inputs, Workload
from bench.workloads.weights import instantiate

TURN_SECONDS = 0.5  # As long as `graphkiln perf` replays its own graph.


def least_traffic(model: nn.Module, inputs: Inputs) -> int:
    """The bytes of the inputs, the output, and the weights that are read whole."""
    layers = [module for module in model.modules() if not isinstance(module, nn.Embedding)]
    weights = {x for layer in layers for x in layer.parameters(recurse=False)}
    return sum(x.nbytes for x in (*weights, *inputs, first_output(model, inputs)))


def export_and_check(workload: Workload, driver: Driver) -> Row:
    """Writes the driver's model, and runs it. The answer for another input must fail the check."""
    torch.set_grad_enabled(False)
    allow_tf32(workload.tf32)
    model, inputs = instantiate(workload, "cuda")
    want, limit = true_answer(model, inputs)
    # On a GPU, some layers become fused operators that the exporter lacks.
    model, inputs = model.cpu(), tuple(x.cpu() for x in inputs)
    torch.cuda.empty_cache()
    export(model, inputs, driver.model)
    first, *others = inputs
    driver.feed((first.roll(1, int(first.shape[1] > 1)), *others))
    other_error = relative_error(driver.output(), want)
    driver.feed(inputs)
    error = relative_error(driver.output(), want)
    return {
        "error": error,
        "error_limit": limit,
        "other_input_error": other_error,
        "correct": error <= limit < other_error,
    }


class Contest:
    """The constructor sets up the peers, which is slow. Only `measure` needs a quiet machine."""

    def __init__(self, workload: Workload, *, compiles_peer: bool) -> None:
        torch.set_grad_enabled(False)
        allow_tf32(workload.tf32)
        # cuDNN keeps the first kernel that it chooses for a shape and a type, and batch norms are
        # calibrated in float32.
        torch.backends.cudnn.benchmark = workload.dtype == torch.float32
        self.workload = workload
        self.model, self.inputs = instantiate(workload, "cuda")
        torch.backends.cudnn.benchmark = True
        peer.spare_empty_masks()
        self.traffic = least_traffic(self.model, self.inputs)
        self.notes: Row = {}
        layouts = peer.layouts(self.model, self.inputs)
        # Each peer has a call for each layout, and the fastest counts.
        self.peers: dict[str, list[Callable[[], object]]] = {
            "eager_ms": [partial(model, *inputs) for model, inputs in layouts]
        }
        torch.cuda.empty_cache()
        if workload.compiles and compiles_peer:
            try:
                self.peers["compiled_ms"] = [
                    peer.compiled(*layout) for layout in peer.layouts_to_compile(layouts)
                ]
            except TorchDynamoException as error:
                traceback.print_exc()
                self.notes["compile_failure"] = summary_of(error)
        torch.cuda.empty_cache()

    def clock_of(self, key: str) -> Callable[[], float]:
        """Times a turn of that peer, in its fastest layout."""
        calls = self.peers[key]
        if not self.workload.replays:
            return lambda: min(map(timing.call_ms, calls))
        runs = list(calls)  # A model may take a slower path under capture.
        for call in calls:
            try:
                runs.append(timing.captured(call))
            except RuntimeError as error:
                self.notes.setdefault("uncaptured", {})[key] = summary_of(error)
        fastest = min(runs, key=lambda run: min(timing.waited_ms(run) for _ in range(4)))
        return partial(timing.queued_ms, fastest, TURN_SECONDS)

    def measure(self, driver: Driver, rounds: int, *, times_cold_start: bool) -> Row:
        ours = "replay_ms" if self.workload.replays else "median_ms"
        peer_peak = peer.peak_bytes(self.model, self.inputs)
        clocks = {key: self.clock_of(key) for key in self.peers}
        reports: list[Row] = []
        times: dict[str, list[float]] = {key: [] for key in clocks}
        driver.feed(self.inputs)
        if times_cold_start:
            driver.empty_cache()
        for _ in range(rounds):
            # The card slows as it warms, so the contenders take turns, each after a rest.
            reports.append(driver.perf())
            for key, clock in clocks.items():
                time.sleep(timing.REST_SECONDS)
                times[key].append(clock())
        typical = sorted(reports, key=lambda report: report[ours])[rounds // 2]
        medians = {key: statistics.median_high(samples) for key, samples in times.items()}
        starts = [start_seconds(report) for report in reports]
        flops = sum(kernel["flops"] for kernel in typical["kernels"])
        return {
            "batch": typical["batch"],
            "ratio": min(medians.values()) / typical[ours],
            "graphkiln_ms": typical[ours],
            **medians,
            "floor_ms": H100.least_ms(flops, self.traffic),
            "turns_ms": [report[ours] for report in reports],
            **({"cold_s": starts.pop(0)} if times_cold_start else {}),
            **({"warm_s": starts[-1]} if starts else {}),
            "cuda_start_s": typical["startup_s"],
            "peak_mb": typical["peak_bytes"] / 1e6,
            "peer_peak_mb": peer_peak / 1e6,
            **self.notes,
            "kernels": typical["kernels"],
        }
