"""The life of a request that runs a model: its upload, its place in the queue, and its end."""

import asyncio
import time
from argparse import Namespace
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from typing import Any, TypeVar

import orjson
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from graphkiln._core import DeviceLost
from graphkiln._serve.errors import Refusal, as_refusal
from graphkiln._serve.metrics import Metrics

T = TypeVar("T")
# Server-sent events. Each item has the messages that are ready, which are written at once.
Events = AsyncGenerator[list[dict[str, Any]], None]
Handler = Callable[[bytes], Awaitable[Response | Events]]

CLIENT_LEFT = 499  # As nginx logs it.
# Unfinished uploads may together hold this many of the largest bodies. Small ones are exempt, so
# that large ones which stall cannot keep them out.
UPLOADS_AT_ONCE, SMALL_BODY_BYTES = 16, 1 << 20
# Less work than this takes about as long as handing it to another thread.
INLINE_BYTES = 4096
EVENT_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


async def off_the_loop(size: int, work: Callable[..., T], *arguments: Any) -> T:
    """Does work on `size` bytes in a thread, unless it is too little to hold up other requests."""
    return work(*arguments) if size < INLINE_BYTES else await asyncio.to_thread(work, *arguments)


def unavailable(cause: str) -> Refusal:
    return Refusal(503, cause, headers={"Retry-After": "1"})


def as_event(message: dict[str, Any]) -> bytes:
    return b"data: %s\n\n" % orjson.dumps(message)


class Traffic:
    """All the requests in flight."""

    def __init__(self, settings: Namespace, metrics: Metrics) -> None:
        self.settings, self.metrics = settings, metrics
        self.exchanges: set[Exchange] = set()
        self.admitted, self.uploaded_bytes = 0, 0
        self.is_stopping = False
        self.fault: DeviceLost | None = None
        self.must_stop = asyncio.Event()
        self.private_paths: list[str] = []
        metrics.queued_requests.set_function(lambda: self.admitted)

    def require_room(self) -> None:
        if self.is_stopping:
            raise unavailable("the server is shutting down")
        if self.admitted >= self.settings.max_queue:
            raise unavailable(f"the queue is full, with {self.admitted} requests")

    @contextmanager
    def place_in_queue(self) -> Iterator[None]:
        self.require_room()
        self.admitted += 1
        try:
            yield
        finally:
            self.admitted -= 1

    def refusal_for(self, error: Exception) -> Refusal:
        refusal = as_refusal(error, self.private_paths)
        if isinstance(error, DeviceLost) and not self.fault:
            self.fault, self.is_stopping = error, True
            self._interrupt_all(500, str(refusal))
            self.must_stop.set()
        return refusal

    async def drain(self) -> None:
        """Admits no more, and returns once those admitted are answered, or their time is over."""
        self.is_stopping = True
        deadline = time.monotonic() + self.settings.drain_timeout
        while self.admitted and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        self._interrupt_all(503, "the server is shutting down")

    def _interrupt_all(self, status: int, cause: str) -> None:
        for exchange in self.exchanges:
            exchange.interrupt(Refusal(status, cause))


class Exchange:
    """The ASGI application for one request. Whatever interrupts it cancels its handler."""

    def __init__(self, traffic: Traffic, request: Request, handler: Handler) -> None:
        self._traffic, self._request, self._handler = traffic, request, handler
        self._deadline = asyncio.timeout(None)
        self._interruption: Refusal | None = None
        self._is_streaming = False

    def interrupt(self, cause: Refusal) -> None:
        if not self._interruption and not self._deadline.expired():
            self._interruption = cause
            self._deadline.reschedule(0)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status = time.perf_counter(), CLIENT_LEFT
        try:
            response = await self._answer_unless_interrupted(receive, send)
            status = 200
            if response:
                await response(scope, receive, send)
        except Exception as error:
            refusal = self._traffic.refusal_for(error)
            status = refusal.status
            if self._is_streaming:
                event = as_event(refusal.body(scope["path"]))
                await send({"type": "http.response.body", "body": event})
            else:
                await refusal.response(scope["path"])(scope, receive, send)
        finally:
            self._traffic.metrics.requests.labels(status).inc()
            self._traffic.metrics.request_seconds.observe(time.perf_counter() - start)

    async def _answer_unless_interrupted(self, receive: Receive, send: Send) -> Response | None:
        try:
            async with self._deadline:
                self._traffic.exchanges.add(self)
                return await self._answer(receive, send)
        except TimeoutError:
            seconds = self._traffic.settings.client_timeout
            late = f"the body did not arrive within {seconds:g} s"
            raise self._interruption or Refusal(
                408, late, headers={"Connection": "close"}
            ) from None
        finally:
            self._traffic.exchanges.discard(self)

    async def _answer(self, receive: Receive, send: Send) -> Response | None:
        """None once it has sent a stream."""
        self._traffic.require_room()
        async with asyncio.timeout(self._traffic.settings.client_timeout):
            body = await self._read_body(receive)
        with self._traffic.place_in_queue():
            watcher = asyncio.create_task(self._watch_client(receive))
            try:
                answer = await self._handler(body)
                if isinstance(answer, Response):
                    return answer
                await self._stream(answer, send)
                return None
            finally:
                watcher.cancel()

    async def _read_body(self, receive: Receive) -> bytes:
        traffic, headers = self._traffic, self._request.headers
        limit = traffic.settings.max_body
        too_large = f"a request may have {limit} bytes"
        if int(headers.get("content-length", 0)) > limit:
            raise Refusal(413, too_large)
        if headers.get("content-encoding", "identity") != "identity":
            raise Refusal(400, "a compressed request is not supported")
        pieces, size = [], 0
        try:
            while (message := await receive())["type"] == "http.request":
                pieces.append(message.get("body", b""))
                size += len(pieces[-1])
                traffic.uploaded_bytes += len(pieces[-1])
                if size > limit:
                    raise Refusal(413, too_large)
                if not message.get("more_body"):
                    return b"".join(pieces)
                if size > SMALL_BODY_BYTES and traffic.uploaded_bytes > UPLOADS_AT_ONCE * limit:
                    raise unavailable("too many large uploads are under way")
            raise Refusal(CLIENT_LEFT, "the client has left")
        finally:
            traffic.uploaded_bytes -= size

    async def _watch_client(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.interrupt(Refusal(CLIENT_LEFT, "the client has left"))

    async def _stream(self, events: Events, send: Send) -> None:
        async with aclosing(events):
            async for messages in events:
                # Until the first event, an error can still have its own status.
                if not self._is_streaming:
                    start = {"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS}
                    await send(start)
                    self._is_streaming = True
                body = b"".join(map(as_event, messages))
                await send({"type": "http.response.body", "body": body, "more_body": True})
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
