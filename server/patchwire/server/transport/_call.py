"""The client's side of a call, whichever way it came."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from typing import Any, Protocol, TypeAlias, TypeVar

from google.rpc import status_pb2

from patchwire.errors import DeadlineExceeded
from patchwire.v1 import preprocessing_pb2 as pb

_Value = TypeVar("_Value")

Outcome: TypeAlias = bytes | status_pb2.Status | None
"""A call's one response, the status that it failed with, or None if it has written its responses."""


class Digest(Protocol):
    def update(self, data: bytes, /) -> None: ...
    def digest(self) -> bytes: ...


class Call(ABC):
    request: Any = None
    """An upload has none until `receive_request`."""
    request_id = ""
    is_cached = False
    media_field = "data"
    """The field of Media that may stand in for `data` in this call."""

    @abstractmethod
    def require_credentials(self) -> None: ...

    @abstractmethod
    async def write(self, message: bytes) -> None: ...

    async def receive_request(self) -> None:
        """Sets `request` if it is not set yet, and raises if this kind of call cannot carry it."""
        return

    async def receive_uploads(self, sizes: Sequence[int], digest: Digest | None, held: ExitStack) -> list[int]:
        """Gives a descriptor for each upload, open as long as `held` is, and feeds its bytes to `digest`."""
        return []

    def snapshot(self, media: pb.Media) -> bytes:
        """The content, unless it is uploaded, where the client can no longer change it."""
        return media.data

    def has_left(self, failure: Exception) -> bool:
        """Whether `failure` only says that the client has gone."""
        return False


Handler = Callable[[str, Call], Awaitable[Outcome]]
"""Answers a call to the method of that name."""


async def wait_for_client(progress: Awaitable[_Value], stall_seconds: int) -> _Value:
    try:
        async with asyncio.timeout(stall_seconds):
            return await progress
    except TimeoutError:
        raise DeadlineExceeded(
            f"the client sent and read nothing for {stall_seconds} s: keep up, or raise the server's --stall-seconds",
            "CLIENT_STALLED",
        ) from None
