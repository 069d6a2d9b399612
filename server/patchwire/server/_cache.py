"""Results by a hash of all that made them. Single-flight: equal requests under way are computed once."""

import asyncio
import hashlib
import itertools
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from google.protobuf.message import Message

from patchwire.recipes import Recipe
from patchwire.recipes.recipe import draws_a_seed
from patchwire.server.transport import Batch, Digest
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.wire.recipes import MAX_SMALL_BYTES, requested_recipe

_ENTRY_OVERHEAD_BYTES = 1024
_MAX_HASHED_IN_LOOP_BYTES = 1 << 20
_MAX_COPIED_IN_LOOP_BYTES = 8 << 20
_BLANK_BYTES = 8 << 20
_MAX_BLANKS = 128
# Every other field is in the key, so that a new one cannot be forgotten.
_UNKEYED_REQUEST_FIELDS = ("media", "request_id", "shared_memory", "skip_cache")
_UNKEYED_MEDIA_FIELDS = ("name", "data", "upload_bytes", "segment_bytes")


class _Entry:
    """A copy of a batch, which is whole once `filled` is done.

    It is kept in chunks, because the allocator can make those of what any other entry has freed.
    """

    def __init__(self, header: bytes, batch: Batch) -> None:
        self._header, self._tensor_bytes, self.size_bytes = header, batch.size_bytes, _entry_bytes(header, batch)
        self._tensors = [[np.empty(len(chunk), np.uint8).data for chunk in chunks] for chunks in batch.tensors]
        loop = asyncio.get_running_loop()
        if batch.size_bytes > _MAX_COPIED_IN_LOOP_BYTES:
            self.filled = loop.run_in_executor(None, self._copy, batch)
        else:  # Cheaper than waking a thread. This too runs only once the reply has started.
            self.filled = loop.create_future()
            loop.call_soon(self._copy_in_loop, batch)

    async def batch(self) -> Batch:
        await asyncio.shield(self.filled)
        message = pb.ProcessResponse(trailer=pb.Trailer(cached=True))
        message.header.ParseFromString(self._header)
        message.header.ClearField("shared_memory_offsets")
        return Batch(message, self._tensor_bytes, self._tensors)

    def _copy_in_loop(self, batch: Batch) -> None:
        self._copy(batch)
        self.filled.set_result(None)

    def _copy(self, batch: Batch) -> None:
        for own, chunk in zip(itertools.chain(*self._tensors), itertools.chain(*batch.tensors), strict=True):
            np.copyto(np.asarray(own), chunk)  # NumPy releases the GIL.


def _entry_bytes(header: bytes, batch: Batch) -> int:
    return len(header) + batch.size_bytes + _ENTRY_OVERHEAD_BYTES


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
        # Fresh pages would cost a miss as much as its decode. So they are touched now, and freed as entries need them,
        # to an allocator that keeps them: see `heap.keep_freed_memory`.
        self._blanks = [np.ones(_BLANK_BYTES, np.uint8) for _ in range(min(max_bytes // _BLANK_BYTES, _MAX_BLANKS))]
        self._reserved_bytes = len(self._blanks) * _BLANK_BYTES

    def takes(self, request: pb.ProcessRequest) -> bool:
        if not self._max_bytes or request.skip_cache or request.batch_frames:
            return False
        if request.recipe.ByteSize() > MAX_SMALL_BYTES:  # Reading a long list of frames would hold up the event loop.
            return False
        return request.HasField("seed") or not _draws_its_own_seed(requested_recipe(request))

    async def get(
        self, key: bytes, compute: Callable[[], Awaitable[Batch]], hold_until: Callable[["asyncio.Future[None]"], None]
    ) -> Batch:
        """A cached header has another call's id.

        `compute` must give tensors that no client can write to. A miss does not wait for them to be copied, so they
        must last until the future that `hold_until` is given is done.
        """
        if (entry := self._entries.get(key)) is not None:
            self._entries.move_to_end(key)
            self.outcomes["hit"] += 1
            return await entry.batch()
        # A failure is not shared: it may be the other client's own cancel, and it names that client's file.
        while (computation := self._computations.get(key)) is not None:
            if (entry := await self._join(computation)) is not None:
                self.outcomes["joined"] += 1
                return await entry.batch()
        self.outcomes["miss"] += 1
        computation = self._computations[key] = _Computation()
        try:
            batch = await compute()
            header = batch.message.header.SerializeToString()
            if is_kept := (size_bytes := _entry_bytes(header, batch)) <= self._max_entry_bytes:
                self._make_room(size_bytes)
            if is_kept or computation.waiters:
                computation.entry = entry = _Entry(header, batch)
                hold_until(entry.filled)
                if is_kept:
                    self._keep(key, entry)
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

    def _make_room(self, size_bytes: int) -> None:
        """Before an entry is allocated, so that it gets the memory that this frees."""
        while self.size_bytes + size_bytes > self._max_bytes:
            self.size_bytes -= self._entries.popitem(last=False)[1].size_bytes
        while self._blanks and self.size_bytes + size_bytes + len(self._blanks) * _BLANK_BYTES > self._reserved_bytes:
            del self._blanks[0]  # The lowest, since the allocator gives the top of its heap back.

    def _keep(self, key: bytes, entry: _Entry) -> None:
        if (old := self._entries.pop(key, None)) is not None:
            self.size_bytes -= old.size_bytes
        self._entries[key] = entry
        self.size_bytes += entry.size_bytes


async def key_of(request: pb.ProcessRequest, content: Digest, data: bytes) -> bytes:
    """`content` has had the bytes of an upload, and `data` is other media's. How it came makes no difference."""
    if len(data) > _MAX_HASHED_IN_LOOP_BYTES:
        await asyncio.to_thread(content.update, data)
    else:
        content.update(data)
    media = _fields(request.media, _UNKEYED_MEDIA_FIELDS)
    rest = pb.ProcessRequest(media=media, **_fields(request, _UNKEYED_REQUEST_FIELDS))
    return hashlib.sha256(content.digest() + rest.SerializeToString(deterministic=True)).digest()


def _fields(message: Message, without: Sequence[str]) -> dict[str, Any]:
    return {each.name: value for each, value in message.ListFields() if each.name not in without}


def _draws_its_own_seed(recipe: Recipe | None) -> bool:
    return recipe is not None and (draws_a_seed(recipe) or _draws_its_own_seed(recipe.video))
