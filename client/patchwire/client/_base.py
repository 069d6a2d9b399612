"""What both clients share: their settings, and a connection for each process."""

import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from functools import partial
from typing import Any, Literal, get_args

from patchwire import recipes
from patchwire.client import _in_process
from patchwire.client._many import Many
from patchwire.client._private_server import PrivateServer, is_being_hashed
from patchwire.client.transport import (
    Call,
    Options,
    Request,
    Servers,
    Tls,
    accept_views,
    closed_error,
    connect,
    split_addresses,
    too_old,
)
from patchwire.errors import InvalidArgument
from patchwire.internal import checks
from patchwire.internal.credentials import checked_token
from patchwire.internal.inputs import Media, Payload, are_large_pillow_images, open_media
from patchwire.recipes import Recipe, RecipeLike
from patchwire.results import Result, ServerInfo
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.wire.messages import info_from_message
from patchwire.wire.recipes import recipe_from_message, shared_recipe_message

Transport = Literal["auto", "stream", "shared_memory"]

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
        """Sets up a client. Nothing is sent until the first call.

        Args:
            address: HOST:PORT or unix:PATH, or several to balance over. With none, or "private", a private server
                starts, which needs the [server] extra.
            transport: "auto" uses shared memory where the server is on this host, "shared_memory" requires that, and
                "stream" always sends the tensors over gRPC.
            workers: How many worker processes the private server has.
            tls: A `Tls`, or True to trust the public authorities.
            token: The bearer token that the server asks for.
            retries: How often a call that may yet succeed is tried again, within its timeout.
            cache: With False, the server's result cache is neither read nor filled.

        Raises:
            InvalidArgument: A setting is wrong.
            FailedPrecondition: A private server is asked for without the [server] extra.
            Unavailable: The private server did not start.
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
        self._private_server = None
        if address is None or (isinstance(address, str) and checks.fold(address) == "private"):
            count = None if workers is None else checks.whole("workers", workers, reason="INVALID_REQUEST")
            self._private_server = PrivateServer(count)
            address = self._private_server.address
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
        is_nameless = self._private_server is not None and is_being_hashed()  # Its address is new on every run.
        return partial(type(self), None if is_nameless else self._addresses, **settings), ()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.address!r}, transport={self.transport!r})"

    @property
    def server_pid(self) -> int | None:
        """The process id of the private server, or None if the client was given an address."""
        return None if self._private_server is None else self._private_server.pid

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._connected: Servers | None = None
        self._threads = ThreadPoolExecutor(_MAX_THREADS, thread_name_prefix="patchwire")

    @property
    def _servers(self) -> Servers:
        with self._lock:
            if self._is_closed:
                raise closed_error()
            if self._connected is None:
                self._connected = connect(self._addresses, self._options)
            return self._connected

    def _resolve(self, recipe: RecipeLike, call: Call) -> Recipe:
        """A name that is no preset here may be one of the server's."""
        try:
            return recipes.resolve(recipe)
        except InvalidArgument as error:
            if error.reason != "UNKNOWN_PRESET" or not isinstance(recipe, str) or os.path.exists(recipe):  # noqa: PTH110
                raise
        info = self._servers.message(Request("Info", pb.InfoRequest(request_id=call.request_id), {}), call)
        name = checks.choice("the preset", recipe, info.presets, "UNKNOWN_PRESET")
        return recipe_from_message(info.preset_recipes[name])

    def _process(self, recipe: RecipeLike, seed: int | None, media: Media, call: Call) -> Result:
        servers, recipe = self._servers, self._resolve(recipe, call)
        if self._stays_in_process([media]):
            return _in_process.run(lambda here: here.process(media, recipe, seed=seed), call)
        with open_media(media) as source:
            return followed(recipe, servers.result(self._process_request(source, recipe, seed, 0, call), call))

    def _stays_in_process(self, items: Sequence[object]) -> bool:
        return self.transport == "auto" and are_large_pillow_images(items) and _in_process.is_possible()

    def _process_request(self, source: Payload, recipe: Recipe, seed: int | None, frames: int, call: Call) -> Request:
        common = common_fields(recipe, seed, call)
        message = pb.ProcessRequest(batch_frames=frames, skip_cache=not self._options.cache, **common)
        return Request("Process", message, {"media": source}, frames > 0, accept_views(message))

    def _info(self, call: Call) -> ServerInfo:
        request = Request("Info", pb.InfoRequest(request_id=call.request_id), {})
        return info_from_message(self._servers.message(request, call))

    def _many(self, items: object, recipe: Recipe, seed: int | None, each: Call) -> Many:
        if isinstance(items, str | bytes | bytearray | os.PathLike | Mapping) or hasattr(items, "read"):
            raise InvalidArgument("process_many takes several items, and got one: put it in a list", "INVALID_REQUEST")
        if self._is_closed:
            raise closed_error()
        return Many(partial(self._process, recipe, checks.seed(seed)), self._threads, each)

    def _window(self, max_in_flight: int | None, call: Call) -> int:
        if max_in_flight is not None:
            return checks.whole("max_in_flight", max_in_flight, reason="INVALID_REQUEST")
        # One at work and one waiting for each worker.
        return min(2 * self._info(call).workers * len(self._addresses), 64)

    def _close(self) -> None:
        with self._lock:
            self._is_closed = True
            servers, self._connected = self._connected, None
        for server in servers.all if servers else ():
            server.transport.close()
        if self._private_server is not None:
            self._private_server.stop()

    def _after_fork(self) -> None:
        if self._connected is not None:
            for server in self._connected.all:
                server.transport.leave_to_parent()
            _inherited.append(self._connected)
        self._reset()


def _after_fork() -> None:
    for client in _clients:
        client._after_fork()


os.register_at_fork(after_in_child=_after_fork)


def followed(recipe: Recipe, result: Result) -> Result:
    """A server passes over the fields that it does not know, and its fingerprint then differs."""
    if result.fingerprint != recipe.fingerprint:
        raise too_old(result.request_id)
    return result


def common_fields(recipe: Recipe, seed: int | None, call: Call) -> dict[str, Any]:
    return {"recipe": shared_recipe_message(recipe), "seed": checks.seed(seed), "request_id": call.request_id}
