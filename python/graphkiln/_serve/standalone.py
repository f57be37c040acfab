"""Runs the application in this process, on uvicorn."""

import asyncio
import resource
import signal
import socket
import sys
from argparse import Namespace
from types import FrameType

import uvicorn
import uvloop
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from graphkiln._serve.application import Application, announce

BACKLOG = 4096
MOST_HEADER_BYTES = 1 << 20
# After the last answer is written, its client has this long to take it.
FLUSH_SECONDS = 4
# Longer than clients and load balancers usually keep a connection, so that they close it first.
KEEP_ALIVE_SECONDS = 75
# A thread that feeds the engine waits at most this long for the GIL, not Python's usual 5 ms.
SWITCH_SECONDS = 0.0005


class BoundedProtocol(HttpToolsProtocol):
    """uvicorn alone would wait for ever for a request's headers, and take any number of them."""

    header_seconds: float
    _timer: asyncio.TimerHandle | None = None
    _header_bytes: int | None = None  # While headers are arriving.

    def _close_after(self, seconds: float | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = (
            None if seconds is None else self.loop.call_later(seconds, self.transport.close)
        )

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_after(KEEP_ALIVE_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        self._close_after(None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._header_bytes is None:
            return
        if self._header_bytes == 0:
            self._close_after(self.header_seconds)
        self._header_bytes += len(data)
        if self._header_bytes > MOST_HEADER_BYTES:
            self.transport.close()

    def on_message_begin(self) -> None:
        self._header_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        self._close_after(None)
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        # The rest of a refused body may trickle in, which would put off uvicorn's own timer.
        if not self.pipeline:
            self._close_after(KEEP_ALIVE_SECONDS)
        super().on_response_complete()


class DrainingServer(uvicorn.Server):
    """On a signal it goes on listening, so that new requests get 503 while the old ones end."""

    def __init__(self, application: Application) -> None:
        BoundedProtocol.header_seconds = application.settings.client_timeout
        config = uvicorn.Config(
            application,
            http=BoundedProtocol,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=FLUSH_SECONDS,
        )
        super().__init__(config)
        self._must_stop, self._loop = application.traffic.must_stop, asyncio.get_running_loop()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A further Ctrl-C ends it at once.
        self._loop.call_soon_threadsafe(self._must_stop.set)


def listen(settings: Namespace) -> socket.socket:
    address = settings.address, settings.port
    listener = socket.create_server(address, family=settings.family, backlog=BACKLOG)
    # Connections inherit this: the kernel drops a client that takes none of its answer for so long.
    milliseconds = min(round(1000 * settings.client_timeout), 2**31 - 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    settings.port = listener.getsockname()[1]
    return listener


async def serve(settings: Namespace) -> None:
    application = Application(settings)
    server, traffic = DrainingServer(application), application.traffic
    serving = asyncio.create_task(server.serve([listen(settings)]))
    loading = asyncio.create_task(asyncio.to_thread(application.load))
    stopping = asyncio.create_task(traffic.must_stop.wait())
    await asyncio.wait([loading, stopping], return_when=asyncio.FIRST_COMPLETED)
    if not stopping.done():
        await loading
        announce(settings, application.text_paths())
    await stopping
    await traffic.drain()
    server.should_exit = True
    await serving
    if traffic.fault:
        raise traffic.fault


def run(settings: Namespace) -> None:
    # Each connection takes a file, and the usual soft limit is only 1,024.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    sys.setswitchinterval(SWITCH_SECONDS)
    # Not asyncio.run(), which would wait for a compilation that is still under way.
    uvloop.new_event_loop().run_until_complete(serve(settings))
