"""Starts the parts of a server in order, and stops them in reverse."""

import asyncio
import logging
import os
import resource
import secrets
import signal
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from patchwire.server import _heap
from patchwire.server._addresses import bind
from patchwire.server._pool import Pool
from patchwire.server._segments import LentSegments
from patchwire.server._service import SERVICE_NAME, Service
from patchwire.server._settings import Settings
from patchwire.wire._segment import CAN_BE_SHARED, unix_path

_log = logging.getLogger(__name__)

_DRAIN_SECONDS = 10.0
_PRIVATE_DRAIN_SECONDS = 0.5
_PARENT_POLL_SECONDS = 0.1
_GRPC_OPTIONS = (
    # So that a client with no SDK can send a large photo in one message.
    ("grpc.max_receive_message_length", 64 << 20),
    # Otherwise a second server on the same port starts, and takes a share of the calls.
    ("grpc.so_reuseport", 0),
)


def run(settings: Settings) -> None:
    _heap.keep_freed_memory()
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
        server = grpc.aio.server(options=_GRPC_OPTIONS)
        addresses = [parts.enter_context(bind(server, address)) for address in settings.listen]
        pool = await parts.enter_async_context(Pool(settings.workers, settings.limits))
        reducers = pool
        if settings.device != "cpu":
            reducers = await parts.enter_async_context(Pool(1, settings.limits, settings.device))
            _log.info("Video is reduced on %s", reducers.abilities.device)
        segments = await parts.enter_async_context(LentSegments(instance_id=secrets.token_hex(16)))
        if settings.shared_memory and CAN_BE_SHARED:
            segments.listen(addresses)

        server.add_generic_rpc_handlers([Service(pool, reducers, segments, settings.limits).handler()])
        checks = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        await checks.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
        reflection.enable_server_reflection((SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
        await server.start()
        _announce(addresses, pool)

        await stop.wait()
        await checks.enter_graceful_shutdown()
        await server.stop(_DRAIN_SECONDS if settings.private_to is None else _PRIVATE_DRAIN_SECONDS)


def _stop_with_parent(parent: int, stop: asyncio.Event) -> None:
    # PR_SET_PDEATHSIG fires when the starting *thread* ends, and a pipe stays open in forked children.
    if os.getppid() == parent:
        asyncio.get_running_loop().call_later(_PARENT_POLL_SECONDS, _stop_with_parent, parent, stop)
    else:
        stop.set()


def _announce(addresses: list[str], pool: Pool) -> None:
    found = pool.abilities
    _log.info("%d workers, %s kernels, JPEG by %s", pool.size, found.kernels, found.jpeg_decoder)
    if found.kernels == "plain":
        _log.info("The C kernels are not in use: Pillow and NumPy give the same bytes, more slowly")
    if found.jpeg_decoder == "pillow":
        _log.info("libturbojpeg is not in use: Pillow gives the same bytes, more slowly")
    # The one line on standard output. Whoever starts a server can wait for it.
    with suppress(BrokenPipeError):
        print("patchwire is listening on", " ".join(addresses), flush=True)
