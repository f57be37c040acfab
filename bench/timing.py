"""The clocks: CUDA events for work that is queued, and the host's for calls that are waited for."""

import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial

import torch

REPLAYS = 10
REST_SECONDS = 0.3
HEAD_START_CYCLES = 10**6  # Half a millisecond, in which Python can queue all the replays.


def queued_ms(
    call: Callable[[], object], seconds: float, before: Callable[[], object] = lambda: None
) -> float:
    """The median of back-to-back runs, as `graphkiln perf` measures its own."""
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(samples) < 3 or time.perf_counter() < deadline:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        before()
        start.record()
        for _ in range(REPLAYS):
            call()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) / REPLAYS)
    return statistics.median(samples)


def rested_ms(call: Callable[[], object], seconds: float) -> float:
    """The same after a rest. A card that has just worked hard runs at a lower clock."""
    time.sleep(REST_SECONDS)
    return queued_ms(call, seconds)


def captured(call: Callable[[], object]) -> Callable[[], object]:
    """The replay of a CUDA graph of the call. Raises RuntimeError if the call waits for the GPU."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
        with torch.cuda.graph(graph, stream=stream), warnings.catch_warnings(action="ignore"):
            # PyTorch then refuses a wait before CUDA sees it. A capture that CUDA has aborted would
            # leave PyTorch's allocator unusable.
            torch.cuda.set_sync_debug_mode("error")
            try:
                call()
            finally:
                torch.cuda.set_sync_debug_mode("default")
    replay: Callable[[], object] = graph.replay
    return replay


def replay_ms(call: Callable[[], object], seconds: float = 0.5) -> float:
    """Replays the call as a CUDA graph, so that its time holds none of Python's."""
    return queued_ms(captured(call), seconds)


def device_ms(call: Callable[[], object], seconds: float) -> float:
    """As `queued_ms`, for calls that take the GPU less time than they take Python.

    The GPU spins while the host queues them, so it never waits for the next.
    """
    return queued_ms(call, seconds, partial(torch.cuda._sleep, HEAD_START_CYCLES))


def waits_for_gpu(call: Callable[[], object]) -> bool:
    """Whether the call returns only once what was queued before it has run."""
    torch.cuda._sleep(10 * HEAD_START_CYCLES)
    before = torch.cuda.current_stream().record_event()
    call()
    return bool(before.query())


def waited_ms(call: Callable[[], object]) -> float:
    """One call that is waited for, by the host's clock."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    call()
    wait()
    return 1000 * (time.perf_counter() - start)


def median_ms(sample_ms: Callable[[], float], least_count: int, least_total_ms: float) -> float:
    """Takes samples until there are enough of them, and they add up to enough time."""
    samples: list[float] = []
    while len(samples) < least_count or sum(samples) < least_total_ms:
        samples.append(sample_ms())
    return statistics.median(samples)


def call_ms(call: Callable[[], object]) -> float:
    """The median of half a second of calls, each of which is waited for."""
    return median_ms(lambda: waited_ms(call), 5, 500)


def in_turns(clocks: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The median of each clock. They alternate, so that a drift of the machine hits all alike."""
    turns = [{key: clock() for key, clock in clocks.items()} for _ in range(rounds)]
    return {key: statistics.median(turn[key] for turn in turns) for key in clocks}
