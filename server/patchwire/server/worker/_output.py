"""Where a worker writes tensors: straight into the job's segment."""

import os
import time
from collections.abc import Generator, Sequence
from contextlib import closing

import numpy as np

from patchwire.errors import ResourceExhausted
from patchwire.preprocessing.job import Tensors
from patchwire.results import Result, TensorSpec
from patchwire.server.worker.link import Kind, ServerLink
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.wire.messages import plan_to_message, tensor_to_message
from patchwire.wire.transport import MAX_KEPT_BYTES, Segment, aligned_offsets

_MAX_MAPPINGS = 64
_STALE_SECONDS = 2.0


class Mappings:
    """The segments of recent jobs. Mapping one again would cost as much as a decode."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[Segment, float]] = {}

    def get(self, segment_id: int, fd: int) -> Segment:
        """Takes over `fd`."""
        if segment_id in self._by_id:
            os.close(fd)
            segment, _ = self._by_id.pop(segment_id)
        else:
            segment = Segment(fd)
        self._by_id[segment_id] = segment, time.monotonic()
        return segment

    def trim(self) -> None:
        """Lets go of the oldest, whose clients may have left."""
        total_bytes = sum(segment.mapped_bytes for segment, _ in self._by_id.values())
        for segment_id, (segment, used_at) in list(self._by_id.items()):
            is_stale = time.monotonic() - used_at > _STALE_SECONDS
            if not is_stale and total_bytes <= MAX_KEPT_BYTES and len(self._by_id) <= _MAX_MAPPINGS:
                return
            total_bytes -= segment.mapped_bytes
            del self._by_id[segment_id]
            segment.close()

    def clear(self) -> None:
        while self._by_id:
            self._by_id.popitem()[1][0].close()


class Output:
    """Batches take turns in two slots, so that one is made while the other is read."""

    def __init__(self, segment: Segment, link: ServerLink) -> None:
        self._segment, self._link = segment, link
        self._batches_sent = 0
        self._start = self._slot_bytes = 0
        self._offsets: list[int] = []

    def take_media(self, length: int) -> bytes:
        """A direct call's, copied so that no decoder sees it change. It stays in place, for a job that starts over."""
        _, self._start = aligned_offsets([length])
        return bytes(self._view(0, length))

    def allocate(self, tensors: Sequence[TensorSpec]) -> Tensors:
        self._link.wait_for_release(max_unreleased=1)
        *starts, length = aligned_offsets(tensor.stored_bytes for tensor in tensors)
        if not self._batches_sent:
            self._slot_bytes = length  # No later batch is larger than the first.
        base = self._start + self._batches_sent % 2 * self._slot_bytes
        slot = self._view(base, length)
        self._first_tensor = tensors[0]
        self._offsets = [base + start for start in starts]
        return {
            tensor.name: np.ndarray(tensor.stored_shape, tensor.stored_dtype, slot, start)
            for tensor, start in zip(tensors, starts, strict=True)
        }

    def describe(self, result: Result, request_id: str) -> bytes:
        header = pb.Header(
            plan=plan_to_message(result.plan),
            request_id=request_id,
            shared_memory_offsets=self._offsets,
            text=result.text,
        )
        if self._first_tensor != result.plan.tensors[0]:
            header.pixels.CopyFrom(tensor_to_message(self._first_tensor))
        return pb.ProcessResponse(header=header, trailer=pb.Trailer(timings=result.timings)).SerializeToString()

    def send(self, results: Generator[Result, None, None], request_id: str, *, is_batched: bool) -> bytes:
        """Gives the job's last message: its one result, or nothing once every batch has been sent."""
        with closing(results):
            if not is_batched:
                return self.describe(next(results), request_id)
            for result in results:
                self._link.send(Kind.BATCH, self.describe(result, request_id))
                self._batches_sent += 1
        return b""

    def _view(self, offset: int, length: int) -> memoryview:
        try:
            return self._segment.view(offset, length)
        except OSError as error:
            message = f"cannot map {length:,} bytes for the output ({error.strerror}): try again, or ask for less"
            raise ResourceExhausted(message, "OUT_OF_MEMORY") from None
