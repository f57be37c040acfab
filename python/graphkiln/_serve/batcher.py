"""Runs the items of many requests together: whatever waits when the engine is free."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from graphkiln._core import Cancelled, DeviceLost
from graphkiln._serve.metrics import Metrics

Item = TypeVar("Item")
Result = TypeVar("Result")


# If a run on the event loop takes longer than this after all, it is given up to a thread.
PATIENT_SECONDS = 0.01


class BatchRunner(Protocol[Item, Result]):
    def cost_of(self, item: Item, /) -> int:
        """Its share of a batch's budget."""

    def group(self, items: list[Item], /) -> list[list[int]]:
        """Splits a batch into the runs that it takes, as indices into it."""

    def run(self, items: list[Item], cancel: threading.Event, /) -> list[Result]: ...


class _Job:
    """The items of one request."""

    def __init__(self, items: Sequence[Any], costs: list[int]) -> None:
        self.items, self.costs = items, costs
        # In order of cost, so that the parts of a large request hold items of like sizes.
        self.waiting = deque(sorted(range(len(items)), key=costs.__getitem__))
        self.results: dict[int, Any] = {}
        self.future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.arrival = time.monotonic()

    def end(self, error: Exception | None = None) -> None:
        """From any thread."""
        self.future.get_loop().call_soon_threadsafe(self._settle, error)

    def _settle(self, error: Exception | None) -> None:
        if self.future.done():
            return
        if error:
            self.future.set_exception(error)
        else:
            self.future.set_result(None)


class _Entry(NamedTuple):
    job: _Job
    place: int


class _Abandoned(threading.Event):
    """Counts as set once nobody waits for any of these entries."""

    def __init__(self, entries: list[_Entry]) -> None:
        self.jobs = {entry.job for entry in entries}

    def is_set(self) -> bool:
        return all(job.future.done() for job in self.jobs)


class _Overdue(threading.Event):
    """Counts as set once the event loop has waited long enough."""

    def __init__(self) -> None:
        self._deadline = time.monotonic() + PATIENT_SECONDS

    def is_set(self) -> bool:
        return time.monotonic() > self._deadline


class Batcher(Generic[Item, Result]):
    """Requests take turns, a budget at a time, so a large one does not hold up the small ones.

    Args:
        budget: The most that a batch's items cost together, unless it has only one.
        threads: A second one takes only full batches. It prepares one while the GPU runs another.
        delay: The seconds for which a batch that is not full waits for more.
        quick: A lone item that will take fewer seconds than this runs on the event loop, which
            spares waking a thread and being woken. It needs costs that tell how long items take.
    """

    def __init__(
        self,
        runner: BatchRunner[Item, Result],
        metrics: Metrics,
        name: str,
        budget: int,
        threads: int = 1,
        delay: float = 0,
        quick: float = 0,
    ) -> None:
        self._runner, self._budget, self._delay, self._quick = runner, budget, delay, quick
        self._queue_seconds = metrics.queue_seconds.labels(name)
        self._batch_requests = metrics.batch_requests
        self._jobs: deque[_Job] = deque()
        self._waiting_cost, self._requests = 0, 0
        self._quick_cost = -1  # The most that a run may cost, as far as is known, and be quick.
        self._lock = threading.Lock()
        self._has_work = threading.Condition(self._lock)
        self._has_full_batch = threading.Condition(self._lock)
        for number in range(threads):
            threading.Thread(target=self._work, args=[number == 0], name=name, daemon=True).start()

    async def submit(self, items: Sequence[Item]) -> list[Result]:
        """Cancelling the caller drops its items, and ends a run that nobody else waits for."""
        costs = [self._runner.cost_of(item) for item in items]
        self._requests += 1
        try:
            if len(items) == 1 and costs[0] <= self._quick_cost:
                await asyncio.sleep(0)  # For the requests that have arrived along with it.
                if self._requests == 1:
                    with suppress(Cancelled):
                        return self._run_on_the_loop(items[0])
            return await self._queue(_Job(items, costs))
        finally:
            self._requests -= 1

    def _run_on_the_loop(self, item: Item) -> list[Result]:
        results = self._timed_run([item], _Overdue())
        self._queue_seconds.observe(0)
        self._batch_requests.observe(1)
        return results

    def _timed_run(self, items: list[Item], cancel: threading.Event) -> list[Result]:
        start, cost = time.monotonic(), sum(map(self._runner.cost_of, items))
        try:
            results = self._runner.run(items, cancel)
        finally:
            if not (is_quick := time.monotonic() - start < self._quick):
                self._quick_cost = min(self._quick_cost, cost - 1)
        if is_quick:
            self._quick_cost = max(self._quick_cost, cost)
        return results

    async def _queue(self, job: _Job) -> list[Result]:
        with self._lock:
            self._jobs.append(job)
            self._waiting_cost += sum(job.costs)
            self._has_work.notify()
            if self._is_full():
                self._has_full_batch.notify()
        try:
            await job.future
        finally:
            self._withdraw(job)
        return [job.results[place] for place in range(len(job.items))]

    def _withdraw(self, job: _Job) -> None:
        with self._lock:
            if job.waiting:
                self._jobs.remove(job)
                self._waiting_cost -= sum(job.costs[place] for place in job.waiting)

    def _is_full(self) -> bool:
        return self._waiting_cost >= self._budget

    def _work(self, takes_any: bool) -> None:
        while True:
            self._run_batch(self._wait_for_batch(takes_any))

    def _wait_for_batch(self, takes_any: bool) -> list[_Entry]:
        with self._lock:
            if takes_any:
                self._has_work.wait_for(lambda: self._jobs)
                patience = self._jobs[0].arrival + self._delay - time.monotonic()
                if patience > 0:
                    self._has_work.wait_for(self._is_full, patience)
            else:
                self._has_full_batch.wait_for(self._is_full)
            return self._take_batch()

    def _take_batch(self) -> list[_Entry]:
        batch: list[_Entry] = []
        room = self._budget
        while self._jobs:
            job, before = self._jobs[0], len(batch)
            is_untouched = len(job.waiting) == len(job.items)
            while job.waiting and (job.costs[job.waiting[0]] <= room or not batch):
                batch.append(_Entry(job, job.waiting.popleft()))
                room -= job.costs[batch[-1].place]
            if is_untouched and len(batch) > before:
                self._queue_seconds.observe(time.monotonic() - job.arrival)
            if job.waiting:
                # One that has had a whole batch goes to the back.
                self._jobs.rotate(-1 if before == 0 else 0)
                break
            self._jobs.popleft()
        self._waiting_cost -= self._budget - room
        return batch

    def _run_batch(self, batch: list[_Entry]) -> None:
        for group in self._runner.group([job.items[place] for job, place in batch]):
            self._run([batch[index] for index in group])

    def _run(self, entries: list[_Entry]) -> None:
        entries = [entry for entry in entries if not entry.job.future.done()]
        if not entries:
            return
        abandoned = _Abandoned(entries)
        self._batch_requests.observe(len(abandoned.jobs))
        try:
            results = self._timed_run([job.items[place] for job, place in entries], abandoned)
        except Exception as error:
            if len(entries) == 1 or isinstance(error, Cancelled | DeviceLost):
                for job in abandoned.jobs:
                    job.end(error)
            else:
                # Halving finds the item that is to blame, or a size for which there is memory.
                self._run(entries[: len(entries) // 2])
                self._run(entries[len(entries) // 2 :])
            return
        for (job, place), result in zip(entries, results, strict=True):
            job.results[place] = result
        for job in abandoned.jobs:
            if len(job.results) == len(job.items):
                job.end()
