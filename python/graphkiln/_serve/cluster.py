"""Deploys the application on Ray Serve, as several replicas or on a cluster."""

import asyncio
import copy
import logging
import math
import multiprocessing
import os
import signal
import socket
import threading
import time
import uuid
from argparse import Namespace
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray import serve
from starlette.requests import Request
from starlette.responses import Response

from graphkiln._ray import start_ray
from graphkiln._serve.application import Application, announce, target_after_loading
from graphkiln._serve.errors import Refusal
from graphkiln._serve.guard import check_access

REPLICAS, MONITOR = "graphkiln", "graphkiln-monitor"
REPORT_SECONDS = 0.25
# A replica that is silent for so long has gone.
SILENCE_SECONDS = 5
# To Ray an upload is a request too. A replica refuses for itself, so Ray's limit is out of reach.
MOST_ONGOING = 100_000
QUIET = {"log_level": "ERROR", "enable_access_log": False}


@dataclass
class Report:
    replica: str
    is_ready: bool
    is_drained: bool
    metrics: list[Any]


def summed(families: Iterable[Any]) -> list[Any]:
    """Prometheus's metric families, with the samples of equal names and labels added up."""
    examples: dict[str, Any] = {}
    totals: dict[str, dict[Any, Any]] = {}
    for family in families:
        examples[family.name] = family
        samples = totals.setdefault(family.name, {})
        for sample in family.samples:
            key = sample.name, *sorted(sample.labels.items())
            earlier = samples[key].value if key in samples else 0
            samples[key] = sample._replace(value=earlier + sample.value)
    results = [copy.copy(family) for family in examples.values()]
    for family in results:
        family.samples = list(totals[family.name].values())
    return results


class Monitor:
    """Hears from every replica. It answers for their health, even while there is none."""

    def __init__(self, settings: Namespace) -> None:
        self.settings, self.is_stopping = settings, False
        self.heard: dict[str, tuple[float, Report]] = {}

    def alive(self) -> list[Report]:
        oldest = time.monotonic() - SILENCE_SECONDS
        return [report for when, report in self.heard.values() if when > oldest]

    def is_ready(self) -> bool:
        return not self.is_stopping and any(report.is_ready for report in self.alive())

    async def hear(self, report: Report) -> bool:
        """Returns whether the replica is to drain."""
        self.heard[report.replica] = time.monotonic(), report
        return self.is_stopping

    async def metrics(self) -> list[Any]:
        """A replica that has gone keeps its counts, so that no counter ever falls."""
        alive = {report.replica for report in self.alive()}
        return summed(
            family
            for _, report in self.heard.values()
            for family in report.metrics
            if report.replica in alive or family.type != "gauge"
        )

    async def wait_until_ready(self) -> None:
        while not self.is_ready():
            await asyncio.sleep(REPORT_SECONDS)

    async def drain(self) -> None:
        self.is_stopping = True
        while not all(report.is_drained for report in self.alive()):
            await asyncio.sleep(REPORT_SECONDS)

    async def __call__(self, request: Request) -> Response:
        path = request.scope["path"].rstrip("/")
        try:
            check_access(self.settings, path, request.headers)
            if path not in ("/v2/health/live", "/v2/health/ready"):
                raise Refusal(404, f"there is no {request.method} {path:.200}")
        except Refusal as refusal:
            return refusal.response(path)
        return Response(status_code=200 if path.endswith("live") or self.is_ready() else 503)


class Replica:
    """One copy of the application."""

    async def __init__(self, settings: Namespace) -> None:  # type: ignore[misc]
        share_of_cores = max(len(os.sched_getaffinity(0)) // settings.replicas, 1)
        settings.options.setdefault("threads", share_of_cores)
        self.application, self.monitor = Application(settings), serve.get_app_handle(MONITOR)
        self.application.collect_metrics = self.monitor.metrics.remote
        await asyncio.to_thread(self.application.load)
        self.reporting = asyncio.create_task(self.keep_reporting())

    def __serve_build_asgi_app__(self) -> Application:
        return self.application

    async def text_paths(self) -> dict[str, list[str]]:
        return self.application.text_paths()

    async def keep_reporting(self) -> None:
        application, name = self.application, uuid.uuid4().hex
        draining: asyncio.Task[None] | None = None
        while True:
            is_drained = bool(draining and draining.done())
            report = Report(name, application.is_ready(), is_drained, application.metrics.collect())
            with suppress(Exception):  # The monitor may be restarting.
                if await self.monitor.hear.remote(report) and not draining:
                    draining = asyncio.create_task(application.traffic.drain())
            await asyncio.sleep(REPORT_SECONDS)

    def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        if self.application.traffic.fault:
            raise self.application.traffic.fault


def gpu_share(replicas: int, gpus: float) -> float:
    """A whole GPU for each replica where there are enough, and otherwise an equal part of one."""
    return 1 / math.ceil(replicas / gpus) if gpus else 1


def check_before_starting(settings: Namespace) -> str:
    """What is wrong shows here, in plain words and not in Ray's. Returns the target."""
    trial = copy.deepcopy(settings)
    if settings.ray:
        trial.options["target"] = "cpu"  # A cluster's GPUs may all be on other machines.
    else:
        socket.create_server((settings.address, settings.port), family=settings.family).close()
    # In a process of its own, so that this one is left with no weights and no CUDA context.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        target = process.submit(target_after_loading, trial).result()
    return str(settings.options.get("target", target))


def deploy(settings: Namespace, stop: threading.Event) -> None:
    serve.start(http_options={"host": settings.host, "port": settings.port}, logging_config=QUIET)
    common = {"logging_config": QUIET, "max_ongoing_requests": MOST_ONGOING}
    resources: dict[str, float] = {"num_cpus": 0}
    deployment = serve.deployment(Monitor, ray_actor_options=dict(resources), **common)
    monitor = serve.run(deployment.bind(settings), name=MONITOR, route_prefix="/v2/health")

    gpus = ray.cluster_resources().get("GPU", 0)
    # A cluster with no GPU yet may add some. A Ray of our own that sees none never will.
    if settings.options["target"] == "gpu" and (gpus or settings.ray):
        resources["num_gpus"] = gpu_share(settings.replicas, gpus)
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="Replica",
        num_replicas=settings.replicas,
        ray_actor_options=resources,
        # Ray holds requests only while there is no replica.
        max_queued_requests=settings.replicas * settings.max_queue + 16,
        health_check_period_s=1,
        **common,
    )
    replicas = serve.run(deployment.bind(settings), name=REPLICAS, route_prefix="/")
    monitor.wait_until_ready.remote().result()
    announce(settings, replicas.text_paths.remote().result())
    stop.wait()
    monitor.drain.remote().result()


def run(settings: Namespace) -> None:
    settings.options["target"] = check_before_starting(settings)
    start_ray(settings.ray, logging_level=logging.WARNING)
    # Ray has set a handler that exits at once.
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    try:
        deploy(settings, stop)
    finally:
        if settings.ray:  # The cluster's other applications go on.
            for name in (REPLICAS, MONITOR):
                serve.delete(name)
        else:
            serve.shutdown()
        ray.shutdown()
