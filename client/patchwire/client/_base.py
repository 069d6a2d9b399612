"""What Client and AsyncClient share: an address, and a connection to it for each process."""

import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, get_args

from patchwire import _checks
from patchwire.client._call import Call
from patchwire.client._connection import Connection, Transport, closed_error
from patchwire.client._fork_gate import gate
from patchwire.client._private_server import PrivateServer

_MAX_THREADS = 256

_clients: "weakref.WeakSet[BaseClient]" = weakref.WeakSet()
_inherited: list[Connection] = []  # Never freed: that would run gRPC's clean-up on the parent's state.


class BaseClient:
    def __init__(
        self, address: str | None = None, transport: Transport = "auto", *, workers: int | None = None
    ) -> None:
        """`address` is HOST:PORT or unix:PATH. Without one, a private server of `workers` processes starts."""
        self.transport = _checks.choice("transport", transport, get_args(Transport), "INVALID_REQUEST")
        self._server = None
        if address is None:
            count = None if workers is None else _checks.whole("workers", workers, reason="INVALID_REQUEST")
            self._server = PrivateServer(count)
            address = self._server.address
        elif not isinstance(address, str) or not address or address.startswith(("http://", "https://")):
            raise _checks.refuse("address", address, "it must be HOST:PORT or unix:PATH", "INVALID_REQUEST")
        elif workers is not None:
            rule = "only a private server takes it: leave out the address, or start that server with --workers"
            raise _checks.refuse("workers", workers, rule, "INVALID_REQUEST")
        self.address = address
        self._is_closed = False
        self._reset()
        _clients.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy calls the same server, and never stops it."""
        return partial(type(self), self.address, self.transport), ()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.address!r}, transport={self.transport!r})"

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._open_connection: Connection | None = None
        self._threads = ThreadPoolExecutor(_MAX_THREADS, thread_name_prefix="patchwire")

    @property
    def _connection(self) -> Connection:
        with self._lock:
            if self._is_closed:
                raise closed_error()
            if self._open_connection is None:
                with gate:
                    self._open_connection = Connection(self.address, self.transport)
            return self._open_connection

    def _window(self, max_in_flight: int | None, timeout: float | None) -> int:
        if max_in_flight is not None:
            return _checks.whole("max_in_flight", max_in_flight, reason="INVALID_REQUEST")
        # One at work and one waiting for each worker.
        return min(2 * self._connection.info(Call(timeout)).workers, 64)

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
