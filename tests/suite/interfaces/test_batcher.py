"""Where the server's batcher runs its items. Each item is its own cost, and its result."""

import asyncio
import threading
import time
from contextlib import suppress

import graphkiln
from graphkiln._serve.batcher import Batcher
from graphkiln._serve.metrics import Metrics

FAILING = 50


class Recorder:
    def __init__(self):
        self.runs, self.stalls = [], False

    def cost_of(self, item):
        return item

    def group(self, items):
        return [list(range(len(items)))]

    def run(self, items, cancel):
        is_on_the_loop = threading.current_thread() is threading.main_thread()
        self.runs.append((is_on_the_loop, items))
        if items == [FAILING]:
            raise graphkiln.InputError("it fails at once")
        while self.stalls and is_on_the_loop:
            if cancel.is_set():
                raise graphkiln.Cancelled("it is overdue")
            time.sleep(0.001)
        return items


def runs_of(*rounds, stalls=False):
    """The requests of a round arrive together. Any run counts as quick."""
    recorder = Recorder()
    recorder.stalls = stalls

    async def send():
        batcher = Batcher(recorder, Metrics(), "model", budget=100, quick=1000)
        for items in rounds:
            with suppress(graphkiln.InputError):
                results = await asyncio.gather(*(batcher.submit([x]) for x in items))
                assert results == [[x] for x in items]

    asyncio.run(send())
    return recorder.runs


def test_only_a_cost_that_is_known_to_be_quick_stays_on_the_loop():
    assert runs_of([5], [4], [6], [6]) == [(False, [5]), (True, [4]), (False, [6]), (True, [6])]


def test_a_quick_failure_says_nothing_of_a_cost():
    assert runs_of([FAILING], [5]) == [(False, [FAILING]), (False, [5])]


def test_requests_that_arrive_together_go_to_the_thread():
    assert not any(is_on_the_loop for is_on_the_loop, _ in runs_of([5], [1, 2, 3]))


def test_a_run_that_stalls_on_the_loop_is_started_again_on_the_thread():
    assert runs_of([5], [5], stalls=True) == [(False, [5]), (True, [5]), (False, [5])]
