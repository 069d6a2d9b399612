"""The two ways a batch gets from the segment a worker wrote it in to the client."""

import asyncio
import itertools
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from patchwire.errors import Cancelled
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.wire._chunks import CHUNK_BYTES, encode_chunk
from patchwire.wire._plans import sent_tensors
from patchwire.wire._segment import Segment

Write = Callable[[bytes], Awaitable[None]]

_MAX_SPARE_BYTES = 64 << 20
_ids = itertools.count(1)


class Outlet(ABC):
    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        self.id = next(_ids)
        """Workers keep their mappings by this. No two segments ever have the same."""

    @abstractmethod
    async def deliver(self, batch: pb.ProcessResponse, write: Write, *, is_last: bool) -> None:
        """Unless `is_last`, returns only when the batch's memory may be written again."""


class SharedOutlet(Outlet):
    """A client's own segment: only the header has to travel."""

    def __init__(self, segment: Segment) -> None:
        super().__init__(segment)
        self.is_in_use = False
        self._is_withdrawn = False
        self._receipts = 0
        self._changed = asyncio.Event()

    @contextmanager
    def use(self) -> Iterator[Outlet]:
        self.is_in_use = True
        try:
            yield self
        finally:
            self.is_in_use = False
            if self._is_withdrawn:
                self.segment.close()

    async def deliver(self, batch: pb.ProcessResponse, write: Write, *, is_last: bool) -> None:
        await write(batch.SerializeToString())
        if is_last:
            return
        while not self._receipts:
            if self._is_withdrawn:
                raise Cancelled("the client took back its shared memory during the reply")
            self._changed.clear()
            await self._changed.wait()
        self._receipts -= 1

    def note_batches_read(self, count: int) -> None:
        self._receipts += count
        self._changed.set()

    def withdraw(self) -> None:
        self._is_withdrawn = True
        self._changed.set()
        # A queued job still holds the descriptor's number, which a close would free for another's segment.
        if not self.is_in_use:
            self.segment.close()


class StreamOutlet(Outlet):
    """A segment of the server's, sent on in chunks. The worker is free while a slow client reads."""

    async def deliver(self, batch: pb.ProcessResponse, write: Write, *, is_last: bool) -> None:
        offsets = list(batch.header.shared_memory_offsets)
        batch.header.ClearField("shared_memory_offsets")
        await write(pb.ProcessResponse(header=batch.header).SerializeToString())
        for offset, tensor in zip(offsets, sent_tensors(batch.header), strict=True):
            data = self.segment.view(offset, tensor.stored_bytes)
            for start in range(0, len(data), CHUNK_BYTES):
                await write(encode_chunk(data[start : start + CHUNK_BYTES]))
        await write(pb.ProcessResponse(trailer=batch.trailer).SerializeToString())


class StreamOutlets:
    def __init__(self, max_spare: int) -> None:
        self._max_spare = max_spare
        self._spare: list[StreamOutlet] = []

    @contextmanager
    def use(self) -> Iterator[Outlet]:
        outlet = self._spare.pop() if self._spare else StreamOutlet(Segment.create())
        try:
            yield outlet
        except BaseException:
            outlet.segment.close()  # Its worker may not have stopped writing yet.
            raise
        if len(self._spare) < self._max_spare and outlet.segment.mapped_bytes <= _MAX_SPARE_BYTES:
            self._spare.append(outlet)
        else:
            outlet.segment.close()
