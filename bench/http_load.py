"""Starts graphkiln serve, and keeps it busy from clients that cost as little as they can."""

import asyncio
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench.results import Row

MOST_ANSWER_BYTES = 1 << 26
END_OF_STREAM = b"data: [DONE]\n\n\r\n0\r\n\r\n"


@dataclass(frozen=True)
class Reply:
    request: int
    start: float
    end: float


@dataclass(frozen=True)
class Server:
    pid: int
    port: int
    ready_s: float

    def cpu_seconds(self) -> float:
        times = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return sum(map(int, times)) / os.sysconf("SC_CLK_TCK")

    def peak_megabytes(self) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6

    def ask(self, path: str, request: Row) -> Row:
        async def once() -> bytes:
            reader, writer = await self._connect()
            writer.write(encoded(path, request))
            body = await read_body(reader)
            writer.close()
            return body

        answer: Row = json.loads(asyncio.run(once()))
        return answer

    def load(self, path: str, requests: Sequence[Row], clients: int, seconds: float) -> list[Reply]:
        """Each client sends its next request once it has its answer, and sends at least one."""
        messages = [encoded(path, request) for request in requests]
        replies: list[Reply] = []
        end = time.perf_counter() + seconds

        async def client(number: int) -> None:
            reader, writer = await self._connect()
            while True:
                start = time.perf_counter()
                writer.write(messages[number % len(messages)])
                await read_body(reader)
                replies.append(Reply(number % len(messages), start, time.perf_counter()))
                if replies[-1].end > end:
                    break
                number += clients
            writer.close()

        async def all_clients() -> None:
            await asyncio.gather(*map(client, range(clients)))

        asyncio.run(all_clients())
        return replies

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        return await asyncio.open_connection("127.0.0.1", self.port, limit=MOST_ANSWER_BYTES)


def span_of(replies: Sequence[Reply]) -> float:
    return max(reply.end for reply in replies) - min(reply.start for reply in replies)


def encoded(path: str, request: Row) -> bytes:
    body = json.dumps(request)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


async def read_body(reader: asyncio.StreamReader) -> bytes:
    head = await reader.readuntil(b"\r\n\r\n")
    if length := re.search(rb"content-length: (\d+)", head):
        body = await reader.readexactly(int(length[1]))
    elif not (body := await reader.readuntil(b"\r\n0\r\n\r\n")).endswith(END_OF_STREAM):
        raise RuntimeError(f"a stream was cut short: {body[-300:]!r}")
    if not head.startswith(b"HTTP/1.1 200"):
        raise RuntimeError(f"the server refused a request: {body[:300]!r}")
    return body


@contextmanager
def serving(model: Path, *flags: str) -> Iterator[Server]:
    line = [sys.executable, "-m", "graphkiln", "serve", str(model), "--port", "0", *flags]
    start = time.perf_counter()
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            if not (port := re.search(r":(\d+)/", process.stdout.readline())):
                raise RuntimeError("the server did not start")
            yield Server(process.pid, int(port[1]), time.perf_counter() - start)
        finally:
            process.terminate()
