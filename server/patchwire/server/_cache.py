"""Results by a hash of all that made them. Single-flight: equal requests under way are computed once."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from google.protobuf.message import Message

from patchwire.recipes import FrameSampling, Recipe
from patchwire.server.transport import Batch, Digest
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.wire.recipes import MAX_SMALL_BYTES, requested_recipe

_ENTRY_OVERHEAD_BYTES = 1024
_MAX_HASHED_IN_LOOP_BYTES = 1 << 20
# Every other field is in the key, so that a new one cannot be forgotten.
_UNKEYED_REQUEST_FIELDS = ("media", "request_id", "shared_memory", "skip_cache")
_UNKEYED_MEDIA_FIELDS = ("name", "upload_bytes", "segment_bytes")


class _Entry:
    def __init__(self, header: bytes, tensors: Sequence[memoryview]) -> None:
        self._header = header
        self._tensors = [np.frombuffer(data, np.uint8).copy().data for data in tensors]  # NumPy releases the GIL.
        self.size_bytes = len(header) + sum(map(len, tensors)) + _ENTRY_OVERHEAD_BYTES

    def batch(self) -> Batch:
        message = pb.ProcessResponse(trailer=pb.Trailer(cached=True))
        message.header.ParseFromString(self._header)
        return Batch(message, sum(map(len, self._tensors)), self._tensors)


@dataclass(slots=True)
class _Computation:
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    waiters: int = 0
    entry: _Entry | None = None


class Cache:
    """Calls that wait for an equal one are in no queue, so past `max_waiters` they fail with `refusal()`."""

    def __init__(self, max_bytes: int, max_waiters: int, refusal: Callable[[], Exception]) -> None:
        self._max_bytes, self._max_waiters, self._refusal = max_bytes, max_waiters, refusal
        self._max_entry_bytes = max_bytes // 4  # One large video must not push out a hundred pictures.
        self.size_bytes = 0
        self.outcomes = {"hit": 0, "joined": 0, "miss": 0}
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()
        self._computations: dict[bytes, _Computation] = {}

    def takes(self, request: pb.ProcessRequest) -> bool:
        if not self._max_bytes or request.skip_cache or request.batch_frames:
            return False
        if request.recipe.ByteSize() > MAX_SMALL_BYTES:  # Reading a long list of frames would hold up the event loop.
            return False
        return request.HasField("seed") or not _draws_its_own_seed(requested_recipe(request))

    async def get(self, key: bytes, compute: Callable[[], Awaitable[Batch]]) -> Batch:
        """`compute` must give tensors that no client can write to. A cached header has another call's id."""
        if (entry := self._entries.get(key)) is not None:
            self._entries.move_to_end(key)
            self.outcomes["hit"] += 1
            return entry.batch()
        # A failure is not shared: it may be the other client's own cancel, and it names that client's file.
        while (computation := self._computations.get(key)) is not None:
            if (entry := await self._join(computation)) is not None:
                self.outcomes["joined"] += 1
                return entry.batch()
        self.outcomes["miss"] += 1
        computation = self._computations[key] = _Computation()
        try:
            batch = await compute()
            assert batch.tensors is not None
            if computation.waiters or batch.size_bytes <= self._max_entry_bytes:
                header = batch.message.header.SerializeToString()
                computation.entry = await asyncio.to_thread(_Entry, header, batch.tensors)
                self._keep(key, computation.entry)
            return batch
        finally:
            del self._computations[key]
            computation.ended.set()

    async def _join(self, computation: _Computation) -> _Entry | None:
        if sum(each.waiters for each in self._computations.values()) > self._max_waiters:
            raise self._refusal()
        computation.waiters += 1
        try:
            await computation.ended.wait()
        finally:
            computation.waiters -= 1
        return computation.entry

    def _keep(self, key: bytes, entry: _Entry) -> None:
        if entry.size_bytes > self._max_entry_bytes:
            return
        if (old := self._entries.pop(key, None)) is not None:
            self.size_bytes -= old.size_bytes
        self._entries[key] = entry
        self.size_bytes += entry.size_bytes
        while self.size_bytes > self._max_bytes:
            self.size_bytes -= self._entries.popitem(last=False)[1].size_bytes


async def key_of(request: pb.ProcessRequest, content: Digest) -> bytes:
    """`content` has had the bytes of the upload, if there is one. How the media came makes no difference."""
    media = _fields(request.media, _UNKEYED_MEDIA_FIELDS)
    if len(data := media.pop("data", b"")) > _MAX_HASHED_IN_LOOP_BYTES:
        await asyncio.to_thread(content.update, data)
    else:
        content.update(data)
    rest = pb.ProcessRequest(media=media, **_fields(request, _UNKEYED_REQUEST_FIELDS))
    return hashlib.sha256(content.digest() + rest.SerializeToString(deterministic=True)).digest()


def _fields(message: Message, without: Sequence[str]) -> dict[str, Any]:
    return {each.name: value for each, value in message.ListFields() if each.name not in without}


def _draws_its_own_seed(recipe: Recipe | None) -> bool:
    if recipe is None:
        return False
    sampling = recipe.sampling
    is_unseeded = isinstance(sampling, FrameSampling) and sampling.is_random and sampling.seed is None
    return is_unseeded or _draws_its_own_seed(recipe.video)
