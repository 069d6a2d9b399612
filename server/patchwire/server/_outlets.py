"""The two ways a batch gets to the client: in its own segment, or in chunks."""

import asyncio
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from patchwire.errors import Cancelled, ResourceExhausted
from patchwire.server._calls import Call
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.wire.messages import sent_tensors
from patchwire.wire.transport import CHUNK_BYTES, Segment, aligned_offsets, encode_chunk

_MAX_SPARE_BYTES = 64 << 20
_ids = itertools.count(1)


class Outlet(ABC):
    transport: str

    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        self.id = next(_ids)
        """Workers keep their mappings by this. No two segments ever have the same."""

    @abstractmethod
    async def deliver(self, batch: pb.ProcessResponse, call: Call, *, is_last: bool) -> None:
        """For a batch that a worker wrote here. Unless `is_last`, returns only when it may be written over."""


class SharedOutlet(Outlet):
    """A client's own segment: only the header has to travel."""

    transport = "shared_memory"

    def __init__(self, segment: Segment, after_use: Callable[[], None]) -> None:
        super().__init__(segment)
        self.is_in_use = self.was_used = False
        self._after_use = after_use
        self._is_withdrawn = False
        self._receipts = 0
        self._changed = asyncio.Event()

    @contextmanager
    def use(self) -> Iterator["SharedOutlet"]:
        self.is_in_use = self.was_used = True
        try:
            yield self
        finally:
            self.is_in_use = False
            if self._is_withdrawn:
                self.segment.close()
            else:
                self._after_use()

    async def deliver(self, batch: pb.ProcessResponse, call: Call, *, is_last: bool) -> None:
        await call.write(batch.SerializeToString())
        if not is_last:
            await call.on_the_client(self._receipt())

    async def deliver_copy(self, batch: pb.ProcessResponse, tensors: Sequence[memoryview], call: Call) -> None:
        *offsets, _ = aligned_offsets(map(len, tensors))
        try:
            # The thread can outlive a cancelled call, and by then the segment's own number may be another's.
            file = Segment(os.dup(self.segment.fileno()))
            await asyncio.to_thread(_write_at, file, offsets, tensors)
        except OSError as error:
            raise ResourceExhausted(f"cannot fill the shared memory ({error.strerror})", "OUT_OF_MEMORY") from None
        batch.header.shared_memory_offsets[:] = offsets
        await call.write(batch.SerializeToString())

    def note_batches_read(self, count: int) -> None:
        self._receipts += count
        self._changed.set()

    def withdraw(self) -> None:
        self._is_withdrawn = True
        self._changed.set()
        # A queued job still holds the descriptor's number, which a close would free for another's segment.
        if not self.is_in_use:
            self.segment.close()

    async def _receipt(self) -> None:
        while not self._receipts:
            if self._is_withdrawn:
                raise Cancelled("the client took back its shared memory during the reply")
            self._changed.clear()
            await self._changed.wait()
        self._receipts -= 1


class StreamOutlet(Outlet):
    """A segment of the server's, sent on in chunks. The worker is free while a slow client reads."""

    transport = "stream"

    def __init__(self, segment: Segment) -> None:
        super().__init__(segment)
        self._views: list[memoryview] = []

    async def deliver(self, batch: pb.ProcessResponse, call: Call, *, is_last: bool) -> None:
        await send_chunks(batch, self.take_tensors(batch), call)

    def take_tensors(self, batch: pb.ProcessResponse) -> list[memoryview]:
        """Only their own bytes: what lies between them is an earlier client's. The batch loses its offsets."""
        placed = zip(batch.header.shared_memory_offsets, sent_tensors(batch.header), strict=True)
        self.release_views()
        self._views = [self.segment.view(offset, tensor.stored_bytes) for offset, tensor in placed]
        batch.header.ClearField("shared_memory_offsets")
        return self._views

    def release_views(self) -> None:
        """A failed call's traceback would keep them, and with them a mapping and its descriptor."""
        for view in self._views:
            with suppress(BufferError):  # A thread is still copying it.
                view.release()


class StreamOutlets:
    def __init__(self, max_spare: int, max_spare_bytes: int) -> None:
        self._max_spare, self._max_bytes = max_spare, min(_MAX_SPARE_BYTES, max_spare_bytes // max_spare)
        self._spare: list[StreamOutlet] = []

    @contextmanager
    def use(self) -> Iterator[StreamOutlet]:
        outlet = self._spare.pop() if self._spare else StreamOutlet(Segment.create())
        is_done = False  # Until then, its worker may not have stopped writing.
        try:
            yield outlet
            is_done = True
        finally:
            outlet.release_views()
            if is_done and len(self._spare) < self._max_spare and outlet.segment.size_bytes <= self._max_bytes:
                self._spare.append(outlet)
            else:
                outlet.segment.discard()


async def send_chunks(batch: pb.ProcessResponse, tensors: Sequence[memoryview], call: Call) -> None:
    await call.write(pb.ProcessResponse(header=batch.header).SerializeToString())
    for data in tensors:
        for start in range(0, len(data), CHUNK_BYTES):
            await call.write(encode_chunk(data[start : start + CHUNK_BYTES]))
    await call.write(pb.ProcessResponse(trailer=batch.trailer).SerializeToString())


def _write_at(file: Segment, offsets: Sequence[int], tensors: Sequence[memoryview]) -> None:
    """Not through a mapping, in which a client's memory could fault and end the server."""
    try:
        for offset, data in zip(offsets, tensors, strict=True):
            written = 0
            while written < len(data):
                written += os.pwrite(file.fileno(), data[written:], offset + written)
    finally:
        file.close()
