"""Results by a hash of all that made them, and the computations of those that are under way."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from patchwire.recipes import FrameSampling, Recipe
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.wire.recipes import MAX_SMALL_BYTES, requested_recipe

_ENTRY_OVERHEAD_BYTES = 1024


@dataclass(frozen=True, slots=True)
class Entry:
    header: bytes
    """Without a request's id, and without offsets."""
    tensors: Sequence[memoryview]

    @property
    def size_bytes(self) -> int:
        return len(self.header) + sum(map(len, self.tensors)) + _ENTRY_OVERHEAD_BYTES


@dataclass(slots=True)
class Flight:
    """The one computation that equal requests wait for."""

    landed: asyncio.Event
    followers: int = 0
    entry: Entry | None = None


class Cache:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self.size_bytes = 0
        self.outcomes = {"hit": 0, "joined": 0, "miss": 0}
        self._entries: OrderedDict[bytes, Entry] = OrderedDict()
        self._flights: dict[bytes, Flight] = {}

    def takes(self, request: pb.ProcessRequest) -> bool:
        if not self._max_bytes or request.skip_cache or request.batch_frames:
            return False
        if request.recipe.ByteSize() > MAX_SMALL_BYTES:  # Reading a long list of frames would hold up the event loop.
            return False
        return request.HasField("seed") or not _draws_its_own_seed(requested_recipe(request))

    def is_known(self, key: bytes) -> bool:
        return key in self._entries

    async def find(self, key: bytes) -> Entry | None:
        """Waits for an equal request that is under way. On None, call `computing` before the next await."""
        if (entry := self._entries.get(key)) is not None:
            self._entries.move_to_end(key)
            self.outcomes["hit"] += 1
            return entry
        # A failure is not shared: it may be the other client's own cancel, and it names that client's file.
        while (flight := self._flights.get(key)) is not None:
            flight.followers += 1
            try:
                await flight.landed.wait()
            finally:
                flight.followers -= 1
            if flight.entry is not None:
                self.outcomes["joined"] += 1
                return flight.entry
        self.outcomes["miss"] += 1
        return None

    @asynccontextmanager
    async def computing(self, key: bytes) -> AsyncIterator[Flight]:
        """Set the flight's entry before leaving, if `wants` it."""
        flight = self._flights[key] = Flight(asyncio.Event())
        try:
            yield flight
        finally:
            del self._flights[key]
            flight.landed.set()
        if flight.entry is not None and self._fits(flight.entry.size_bytes):
            self._keep(key, flight.entry)

    def wants(self, flight: Flight, size_bytes: int) -> bool:
        return flight.followers > 0 or self._fits(size_bytes)

    def _fits(self, size_bytes: int) -> bool:
        """One large video must not push out a hundred pictures."""
        return size_bytes <= self._max_bytes // 4

    def _keep(self, key: bytes, entry: Entry) -> None:
        if (old := self._entries.pop(key, None)) is not None:
            self.size_bytes -= old.size_bytes
        self._entries[key] = entry
        self.size_bytes += entry.size_bytes
        while self.size_bytes > self._max_bytes:
            self.size_bytes -= self._entries.popitem(last=False)[1].size_bytes


def key_of(request: pb.ProcessRequest, content_digest: bytes) -> bytes:
    """Of the content, how it is to be read, the recipe and the seed."""
    rest = pb.ProcessRequest(
        media=pb.Media(pixel_shape=request.media.pixel_shape, frame_bytes=request.media.frame_bytes),
        preset=request.preset if request.HasField("preset") else None,
        recipe=request.recipe if request.HasField("recipe") else None,
        seed=request.seed if request.HasField("seed") else None,
        accept_pixels=request.accept_pixels,
        accept_ycbcr=request.accept_ycbcr,
    )
    return hashlib.sha256(content_digest + rest.SerializeToString(deterministic=True)).digest()


def _draws_its_own_seed(recipe: Recipe | None) -> bool:
    if recipe is None:
        return False
    sampling = recipe.sampling
    is_unseeded = isinstance(sampling, FrameSampling) and sampling.is_random and sampling.seed is None
    return is_unseeded or _draws_its_own_seed(recipe.video)
