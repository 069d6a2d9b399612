"""Prometheus metrics. No label holds anything that a client chose."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from patchwire.server._addresses import cannot_listen, split_host_and_port
from patchwire.server._cache import Cache
from patchwire.server.quotas import RequestMemory, SpoolSpace
from patchwire.server.scheduler import Scheduler

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120, 600)


class Metrics:
    """`requests`, `request_seconds`, `stage_seconds` and `output_bytes` give a series by its labels."""

    def __init__(
        self, schedulers: Sequence[Scheduler], cache: Cache, requests_memory: RequestMemory, spool: SpoolSpace
    ) -> None:
        self._registry = registry = CollectorRegistry()
        requests = Counter("patchwire_requests", "Calls that ended.", ("method", "code", "reason"), registry=registry)
        seconds = Histogram(
            "patchwire_request_seconds", "A call's whole time.", ("method",), buckets=_SECONDS, registry=registry
        )
        stages = Histogram(
            "patchwire_stage_seconds", "A batch's time in one stage.", ("stage",), buckets=_SECONDS, registry=registry
        )
        output = Counter("patchwire_output_bytes", "Tensor bytes sent.", ("transport",), registry=registry)
        # Finding a series by its labels costs more than counting.
        self.requests, self.output_bytes = functools.cache(requests.labels), functools.cache(output.labels)
        self.request_seconds, self.stage_seconds = functools.cache(seconds.labels), functools.cache(stages.labels)

        memory = schedulers[0].memory
        waiting = Gauge(
            "patchwire_queue_length", "Jobs that wait for a worker or memory.", ("lane",), registry=registry
        )
        waiting.labels("image").set_function(lambda: sum(each.queue.length(is_long=False) for each in schedulers))
        waiting.labels("video").set_function(lambda: sum(each.queue.length(is_long=True) for each in schedulers))

        def busy() -> int:
            return sum(each.queue.running for each in schedulers)

        def held_bytes() -> int:
            return memory.held_bytes + busy() * memory.allowance_bytes + cache.pinned_bytes

        for name, help, read in (
            ("workers", "Jobs that can run at once.", lambda: sum(each.size for each in schedulers)),
            ("busy_workers", "Jobs that are running.", busy),
            ("memory_budget_bytes", "The memory budget.", lambda: memory.total_bytes),
            ("memory_in_use_bytes", "Memory set aside for calls.", held_bytes),
            ("cache_bytes", "Results that the cache holds.", lambda: cache.size_bytes),
            ("request_bytes", "Memory that calls' requests take.", lambda: requests_memory.held_bytes),
            ("spool_bytes", "Uploads that are spooled.", lambda: spool.held_bytes),
        ):
            Gauge(f"patchwire_{name}", help, registry=registry).set_function(read)
        self.in_flight = Gauge("patchwire_calls_in_flight", "Calls that have begun and not ended.", registry=registry)
        registry.register(_Totals(schedulers, cache))
        ProcessCollector(registry=registry)

    @contextmanager
    def serving(self, address: str) -> Iterator[str]:
        """Gives the address with its chosen port."""
        host, port = split_host_and_port(address)
        try:
            server, _ = start_http_server(port, host.strip("[]"), self._registry)
        except OSError as error:
            raise cannot_listen(address, f"{error.strerror}. Choose another with --metrics-listen") from None
        try:
            yield f"{host}:{server.server_port}"
        finally:
            server.shutdown()
            server.server_close()


class _Totals(Collector):
    """Counts that their owners keep."""

    def __init__(self, schedulers: Sequence[Scheduler], cache: Cache) -> None:
        self._schedulers, self._cache = schedulers, cache

    def collect(self) -> Iterator[Metric]:
        restarts = sum(each.restarts for each in self._schedulers)
        yield CounterMetricFamily("patchwire_worker_restarts", "Workers that were replaced.", restarts)
        lookups = CounterMetricFamily("patchwire_cache_lookups", "Cacheable calls, by outcome.", labels=["outcome"])
        for outcome, count in self._cache.outcomes.items():
            lookups.add_metric([outcome], count)
        yield lookups
