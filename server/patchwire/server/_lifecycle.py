"""Starts the parts of a server in order, and stops them in reverse."""

import asyncio
import gc
import logging
import os
import resource
import secrets
import signal
import time
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from patchwire.server import heap, logs, security
from patchwire.server._addresses import bind
from patchwire.server._cache import Cache
from patchwire.server._calls import Calls
from patchwire.server._grpc_calls import SERVICE_NAME, routes
from patchwire.server._loans import Loan
from patchwire.server._memory import Memory
from patchwire.server._metrics import Metrics
from patchwire.server._pool import Pool
from patchwire.server._segments import LentSegments
from patchwire.server._service import Service
from patchwire.server.settings import Settings, WorkerSettings
from patchwire.wire.transport import CAN_BE_SHARED, unix_path

_log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_LAST_BYTES_SECONDS = 2.0
# Otherwise a second server on the same port starts, and takes a share of the calls.
_OWN_PORT = ("grpc.so_reuseport", 0)
_GRPC_OPTIONS = (
    _OWN_PORT,
    # So that a client with no SDK can send a large photo in one message.
    ("grpc.max_receive_message_length", 64 << 20),
    # A client looks a DNS name up again only when it reconnects, and would never find new replicas.
    ("grpc.max_connection_age_ms", 300_000),
    # The SDK pings during a call, to notice a server that has vanished.
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
)


def run(settings: Settings) -> None:
    heap.keep_freed_memory()
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_not_a_hang_up)
    # Each lent segment holds two descriptors, and the usual soft limit is 1024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
    try:
        uvloop.run(_serve(settings))
    finally:
        if settings.private_to is not None and (path := unix_path(settings.listen[0])):
            with suppress(OSError):
                Path(path).parent.rmdir()


def _is_not_a_hang_up(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback if a client leaves between a handler's end and the sending of its status."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))


async def _serve(settings: Settings) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    if settings.private_to is not None:
        _stop_with_parent(settings.private_to, stop)

    async with AsyncExitStack() as parts:
        server, credentials = grpc.aio.server(options=_GRPC_OPTIONS), security.credentials(settings.security)
        addresses = [
            parts.enter_context(bind(server, address, credentials, settings.socket_mode)) for address in settings.listen
        ]
        pools, cache = await _start_pools(settings, parts), Cache(settings.capacity.cache_bytes)
        segments = LentSegments(secrets.token_hex(16), max_kept_bytes=settings.capacity.memory_budget // 8)
        await parts.enter_async_context(segments)

        metrics, checks = Metrics(pools, cache), health.aio.HealthServicer()
        calls = Calls(settings.capacity, metrics)
        service = Service(pools[0], pools[-1], segments, settings.limits, cache, metrics)
        server.add_generic_rpc_handlers([routes(service, calls, settings.security.tokens)])
        if settings.shared_memory and CAN_BE_SHARED:
            make_loan = partial(Loan, calls=calls, process=service.process_directly)
            segments.listen(addresses, settings.socket_mode, make_loan)
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        await checks.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
        reflection.enable_server_reflection((SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
        if settings.metrics_listen:
            address = parts.enter_context(metrics.serving(settings.metrics_listen))
            _log.info("Metrics are served", extra=logs.fields(address=address))
        if settings.health_listen:
            await _serve_health(checks, settings, parts)
        gc.freeze()  # Without the modules to go through, a full collection is quick, and so comes sooner.
        await server.start()
        _announce(addresses, pools, settings)

        await stop.wait()
        await checks.enter_graceful_shutdown()
        await _drain(calls, settings)
        await server.stop(0 if calls.in_flight else min(_LAST_BYTES_SECONDS, settings.drain_seconds))


async def _start_pools(settings: Settings, parts: AsyncExitStack) -> list[Pool]:
    """The CPU workers, and then the device's one if there is a device."""
    sizes = {"cpu": settings.workers} | ({} if settings.device == "cpu" else {settings.device: 1})
    memory = Memory(settings.capacity.memory_budget, processes=sum(sizes.values()) + 1)
    pools = []
    for device, size in sizes.items():
        for_workers = WorkerSettings(
            limits=settings.limits,
            device=device,
            allowance_bytes=memory.allowance,
            heartbeat_seconds=min(1.0, settings.capacity.stall_seconds / 4),
            log_level=settings.log_level,
            log_format=settings.log_format,
        )
        pools.append(await parts.enter_async_context(Pool(size, for_workers, settings.capacity, memory)))
    return pools


async def _serve_health(checks: object, settings: Settings, parts: AsyncExitStack) -> None:
    """Kubernetes' probes speak no TLS."""
    assert settings.health_listen is not None
    server = grpc.aio.server(options=[_OWN_PORT])
    address = parts.enter_context(bind(server, settings.health_listen, None, settings.socket_mode))
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    await server.start()
    parts.push_async_callback(server.stop, 0)
    _log.info("Health is served", extra=logs.fields(address=address))


async def _drain(calls: Calls, settings: Settings) -> None:
    """The port stays open meanwhile, so that a health check reads NOT_SERVING and not a refusal."""
    _log.info("Draining", extra=logs.fields(calls=calls.in_flight))
    await asyncio.sleep(settings.drain_delay_seconds)
    calls.is_draining, deadline = True, time.monotonic() + settings.drain_seconds
    while calls.in_flight and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)


def _stop_with_parent(parent: int, stop: asyncio.Event) -> None:
    # PR_SET_PDEATHSIG fires when the starting *thread* ends, and a pipe stays open in forked children.
    if os.getppid() == parent:
        asyncio.get_running_loop().call_later(_POLL_SECONDS, _stop_with_parent, parent, stop)
    else:
        stop.set()


def _announce(addresses: list[str], pools: list[Pool], settings: Settings) -> None:
    found = pools[0].abilities
    _log.info("%d workers, %s kernels, JPEG by %s", pools[0].size, found.kernels, found.jpeg_decoder)
    _log.info("Requests share %d bytes, and video is reduced on %s", pools[0].memory.budget, pools[-1].abilities.device)
    if found.kernels == "plain":
        _log.info("The C kernels are not in use: Pillow and NumPy give the same bytes, more slowly")
    if found.jpeg_decoder == "pillow":
        _log.info("libturbojpeg is not in use: Pillow gives the same bytes, more slowly")
    security.warn_if_exposed(addresses, settings.security)
    # The one line on standard output. Whoever starts a server can wait for it.
    with suppress(BrokenPipeError):
        print("patchwire is listening on", " ".join(addresses), flush=True)
