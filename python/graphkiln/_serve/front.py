"""Health and metrics, apart from the replicas, so that they answer while those are busy."""

import asyncio
import time
from dataclasses import dataclass, field

import prometheus_client as prometheus
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from graphkiln import _core

FRONT, REPORT_SECONDS = "graphkiln", 0.25
# A replica that is silent for so long has gone.
SILENCE_SECONDS = 5


@dataclass
class Report:
    """What a replica has done since its last one."""

    replica: str
    is_draining: bool = False
    admitted: int = 0
    answers: list[tuple[int, float]] = field(default_factory=list)  # Statuses and seconds.
    batches: list[int] = field(default_factory=list)


def refusal(status: int, cause: str) -> Response:
    return JSONResponse({"error": cause.encode(errors="replace").decode()}, status)


class Front:
    def __init__(self, model: str) -> None:
        self.model, self.is_draining = model, False
        self.heard: dict[str, tuple[float, Report]] = {}
        self.registry = prometheus.CollectorRegistry()
        own = {"namespace": "graphkiln", "registry": self.registry}
        self.answers = prometheus.Counter("requests", "Answered, by status", ["status"], **own)
        self.seconds = prometheus.Histogram("request_seconds", "Within a replica", **own)
        self.batches = prometheus.Summary("batch_requests", "That were run at once", **own)
        prometheus.Gauge("replicas", "That are ready", **own).set_function(
            lambda: len(self.alive())
        )
        prometheus.Gauge("queued_requests", "Admitted and not answered", **own).set_function(
            lambda: sum(report.admitted for report in self.alive())
        )

    def alive(self) -> list[Report]:
        oldest = time.monotonic() - SILENCE_SECONDS
        self.heard = {name: last for name, last in self.heard.items() if last[0] > oldest}
        return [report for _, report in self.heard.values()]

    async def hear(self, report: Report) -> bool:
        """Returns whether the replica is to admit no more."""
        self.heard[report.replica] = time.monotonic(), report
        for status, seconds in report.answers:
            self.answers.labels(status).inc()
            self.seconds.observe(seconds)
        for size in report.batches:
            self.batches.observe(size)
        return self.is_draining

    async def drain(self) -> None:
        """Returns once every request that was admitted has its answer."""
        self.is_draining = True
        while any(report.admitted or not report.is_draining for report in self.alive()):
            await asyncio.sleep(REPORT_SECONDS)

    async def __call__(self, request: Request) -> Response:
        path = request.url.path.rstrip("/")
        match path:
            case "/v2/health/live":
                return Response()
            case "/v2/health/ready":
                return Response(status_code=200 if self.alive() and not self.is_draining else 503)
            case "/v2":
                about = {"name": "graphkiln", "version": _core.version}
                return JSONResponse(about | {"extensions": ["binary_tensor_data"]})
            case "/metrics":
                text = prometheus.generate_latest(self.registry)
                return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)
        if f"{path}/".startswith(f"/v2/models/{self.model}/"):
            return refusal(503, "the model is not ready")
        return refusal(404, f"there is no {path}; the model is at /v2/models/{self.model}")
