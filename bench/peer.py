"""PyTorch at its best: replayed as a CUDA graph, so that its time holds none of Python's."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import nn
from workloads import Inputs

REPLAYS = 10


def queued_ms(call: Callable[[], object], seconds: float) -> float:
    """The median of back-to-back runs, as `graphkiln perf` measures its own."""
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(samples) < 3 or time.perf_counter() < deadline:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(REPLAYS):
            call()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) / REPLAYS)
    return statistics.median(samples)


def replay_ms(call: Callable[[], object], seconds: float = 0.5) -> float:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        call()
    return queued_ms(graph.replay, seconds)


def waited_ms(call: Callable[[], object]) -> float:
    """One call that is waited for, by the host's clock."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    call()
    wait()
    return 1000 * (time.perf_counter() - start)


def call_ms(call: Callable[[], object]) -> float:
    """The median of half a second of such calls."""
    samples: list[float] = []
    while len(samples) < 5 or sum(samples) < 500:
        samples.append(waited_ms(call))
    return statistics.median(samples)


def with_channels_last(model: nn.Module, inputs: Inputs) -> tuple[nn.Module, Inputs]:
    """The layout that cuDNN is fastest in. The peer is not charged for turning its input."""
    if not any(isinstance(module, nn.Conv2d) for module in model.modules()):
        return model, inputs
    torch.backends.cudnn.benchmark = True
    for parameter in model.parameters():
        if parameter.dim() == 4:
            parameter.data = parameter.contiguous(memory_format=torch.channels_last)
    return model, tuple(x.contiguous(memory_format=torch.channels_last) for x in inputs)


def compiled(model: nn.Module, inputs: Inputs) -> Callable[[], object]:
    """Through torch.compile, with frozen weights and fixed shapes."""
    torch.compiler.reset()
    function = torch.compile(model, dynamic=False, options={"freezing": True})
    function(*inputs)
    return lambda: function(*inputs)


def peak_bytes(model: nn.Module, inputs: Inputs) -> int:
    """The tensors that are alive at the worst moment of an eager run, with no allocator slack."""
    model(*inputs)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model(*inputs)
    resident = sum(x.nbytes for x in (*model.parameters(), *inputs))
    return int(resident + torch.cuda.max_memory_allocated() - before)
