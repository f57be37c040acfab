"""What /metrics tells Prometheus."""

from collections.abc import Iterable
from typing import Any

import prometheus_client as prometheus
from starlette.responses import Response

# From a millisecond to two minutes.
SECONDS = (*(step * 10.0**power for power in range(-3, 2) for step in (1, 2.5, 5)), 120)

prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]


class Metrics:
    def __init__(self) -> None:
        self._registry = prometheus.CollectorRegistry()

        def add(kind: Any, name: str, text: str, *labels: str, **more: Any) -> Any:
            return kind(name, text, labels, "graphkiln", registry=self._registry, **more)

        def add_seconds(name: str, text: str, *labels: str) -> Any:
            return add(prometheus.Histogram, name, text, *labels, buckets=SECONDS)

        counter, gauge = prometheus.Counter, prometheus.Gauge
        self.requests = add(counter, "requests", "Requests to run a model, by status", "status")
        self.request_seconds = add_seconds("request_seconds", "From the headers to the answer")
        self.queued_requests = add(gauge, "queued_requests", "Admitted and not answered")
        self.replicas = add(gauge, "replicas", "Processes that are ready")
        self.batch_requests = add(prometheus.Summary, "batch_requests", "Requests in each run")
        self.queue_seconds = add_seconds("queue_seconds", "Waiting for the engine", "model")
        self.prompt_tokens = add(counter, "prompt_tokens", "Tokens that were read", "model")
        self.generated_tokens = add(counter, "generated_tokens", "Tokens that were made", "model")
        self.cached_tokens = add(counter, "cached_tokens", "Tokens read from the KV cache", "model")
        self.kv_cache_pages = add(gauge, "kv_cache_pages", "That requests hold now", "model")
        self.first_token_seconds = add_seconds(
            "first_token_seconds", "From admission to the first generated token", "model"
        )

    def collect(self) -> list[Any]:
        return list(self._registry.collect())


def exposition(families: Iterable[Any]) -> Response:
    class Collected:
        def collect(self) -> Iterable[Any]:
            return families

    text = prometheus.generate_latest(Collected())
    return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)
