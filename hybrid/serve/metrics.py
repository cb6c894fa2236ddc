"""What `/metrics` shows. Labels come from the server's own models and statuses, never from a request."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Metrics:
    """Each app has its own registry, so that it can be mounted beside other metrics."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "hybrid_requests", "Inference requests, by HTTP status.", ["model", "status"], registry=registry
        )
        self.seconds = Histogram(
            "hybrid_request_seconds",
            "From the arrival of a successful request to its reply.",
            ["model"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.batches = Histogram(
            "hybrid_batch_requests",
            "Requests that one run of the model served.",
            ["model"],
            buckets=[1 << power for power in range(9)],
            registry=registry,
        )
        self.in_flight = Gauge(
            "hybrid_requests_in_flight",
            "Requests that are arriving, waiting, running or being answered.",
            ["model"],
            registry=registry,
        )
        self.sequences = Gauge("hybrid_open_sequences", "Sequences whose state is kept.", ["model"], registry=registry)
        self.tokens = Counter(
            "hybrid_tokens",
            "Tokens of prompts, the cached ones among them, and of completions.",
            ["model", "kind"],
            registry=registry,
        )
        self.cache = Gauge(
            "hybrid_cache_bytes", "Keys and values that a text model holds.", ["model", "state"], registry=registry
        )
