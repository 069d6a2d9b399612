"""What Client and AsyncClient share: addresses, and connections to them for each process."""

import os
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from functools import partial
from typing import Any, get_args

from patchwire.client._call import Call
from patchwire.client._connection import closed_error
from patchwire.client._fork_gate import gate
from patchwire.client._options import Options, Tls, Transport, split_addresses
from patchwire.client._private_server import PrivateServer
from patchwire.client._servers import Servers
from patchwire.internal import checks
from patchwire.internal.credentials import checked_token

_MAX_THREADS = 256

_clients: "weakref.WeakSet[BaseClient]" = weakref.WeakSet()
_inherited: list[Servers] = []  # Never freed: that would run gRPC's clean-up on the parent's state.


class BaseClient:
    def __init__(
        self,
        address: str | Sequence[str] | None = None,
        transport: Transport = "auto",
        *,
        workers: int | None = None,
        tls: Tls | bool | None = None,
        token: str | None = None,
        retries: int = 4,
        cache: bool = True,
    ) -> None:
        """`address` is HOST:PORT or unix:PATH, or several to balance over. Without one, a private server starts.

        `workers` is that server's. `retries` is how often a call that may yet succeed is tried again, within its
        timeout. With `cache=False` the server's result cache is neither read nor filled.
        """
        self.transport = checks.choice("transport", transport, get_args(Transport), "INVALID_REQUEST")
        if not isinstance(tls, Tls | bool | None):
            raise checks.refuse("tls", type(tls).__name__, "it must be Tls(...) or True", "INVALID_REQUEST")
        self._options = Options(
            self.transport,
            Tls() if tls is True else tls or None,
            None if token is None else checked_token(token),
            checks.whole("retries", retries, low=0, reason="INVALID_REQUEST"),
            bool(cache),
        )
        self._server = None
        if address is None:
            count = None if workers is None else checks.whole("workers", workers, reason="INVALID_REQUEST")
            self._server = PrivateServer(count)
            address = self._server.address
        elif workers is not None:
            rule = "only a private server takes it: leave out the address, or start that server with --workers"
            raise checks.refuse("workers", workers, rule, "INVALID_REQUEST")
        self._addresses = split_addresses(address)
        self.address = ",".join(self._addresses)
        self._is_closed = False
        self._reset()
        _clients.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy calls the same server, and never stops it. It holds the token too."""
        settings = {field.name: getattr(self._options, field.name) for field in fields(Options)}
        return partial(type(self), self._addresses, **settings), ()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.address!r}, transport={self.transport!r})"

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._open_connection: Servers | None = None
        self._threads = ThreadPoolExecutor(_MAX_THREADS, thread_name_prefix="patchwire")

    @property
    def _connection(self) -> Servers:
        with self._lock:
            if self._is_closed:
                raise closed_error()
            if self._open_connection is None:
                with gate:
                    self._open_connection = Servers(self._addresses, self._options)
            return self._open_connection

    def _window(self, max_in_flight: int | None, timeout: float | None) -> int:
        if max_in_flight is not None:
            return checks.whole("max_in_flight", max_in_flight, reason="INVALID_REQUEST")
        # One at work and one waiting for each worker.
        return min(2 * self._connection.info(Call(timeout)).workers * len(self._addresses), 64)

    def _close(self) -> None:
        with self._lock:
            self._is_closed = True
            connection, self._open_connection = self._open_connection, None
        if connection is not None:
            connection.close()
        if self._server is not None:
            self._server.stop()

    def _after_fork(self) -> None:
        if self._open_connection is not None:
            self._open_connection.leave_to_parent()
            _inherited.append(self._open_connection)
        self._reset()


def _after_fork() -> None:
    for client in _clients:
        client._after_fork()


os.register_at_fork(after_in_child=_after_fork)
