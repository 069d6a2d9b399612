"""Puts the messages of a reply together into Results."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwire.errors import PatchwireError
from patchwire.internal import buffers
from patchwire.results import Result, TensorSpec
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.wire.messages import plan_from_message, sent_tensors
from patchwire.wire.transport import Segment, decode_chunk

Response = (
    pb.ProcessResponse | pb.ProcessUploadResponse | pb.SampleResponse | pb.SampleUploadResponse | pb.ReduceResponse
)
_DTYPES = ("bool", "uint8", "int32", "int64", "bfloat16", "float16", "float32", "float64")
LayOut = Callable[[pb.Layout, NDArray[np.uint8], TensorSpec], NDArray[Any]]
"""Makes a tensor, in memory of its own, from the views that were sent in its place."""


def read_results(responses: Iterable[Response]) -> Iterator[Result]:
    """One Result for each batch in a reply from the generated stub."""
    return assemble(responses, None)


def parse_response(message: bytes) -> pb.ProcessResponse | memoryview:
    chunk = decode_chunk(message)
    return pb.ProcessResponse.FromString(message) if chunk is None else chunk


def assemble(
    responses: Iterable[Response | memoryview], segment: Segment | None, lay_out: LayOut | None = None
) -> Iterator[Result]:
    batch = None
    for response in responses:
        if isinstance(response, memoryview):
            _started(batch).add(response)
            continue
        if response.HasField("header"):
            if batch is not None:
                raise malformed("has a header inside a batch")
            try:
                batch = _Batch(response.header, segment)
            except (ValueError, OverflowError, MemoryError) as error:
                raise malformed(f"has a header that cannot be used ({error})") from None
        if chunk := response.chunk:
            _started(batch).add(chunk)
        if response.HasField("trailer"):
            yield _started(batch).finish(response.trailer, lay_out)
            batch = None
    if batch is not None:
        raise malformed("ends inside a batch")


def only(results: Iterator[Result]) -> Result:
    batches = list(results)
    if len(batches) != 1:
        raise malformed(f"has {len(batches)} batches where one was asked for")
    return batches[0]


def malformed(fault: str) -> PatchwireError:
    return PatchwireError(f"the reply {fault}: check that the address is a patchwire server's", "MALFORMED_REPLY")


class _Batch:
    def __init__(self, header: pb.Header, segment: Segment | None) -> None:
        self._header = header
        self._plan = plan_from_message(header.plan)
        tensors, offsets = sent_tensors(header), header.shared_memory_offsets
        for tensor in (*tensors, *self._plan.tensors):
            axes = zip(tensor.stored_shape, tensor.shape, strict=True)
            if tensor.dtype not in _DTYPES or not all(stored in (1, length) for stored, length in axes):
                raise ValueError(f"{tensor.name!r} is {tensor.dtype!r} {list(tensor.shape)}")
        self._stored: dict[str, NDArray[Any]] = {}
        self._unfilled: deque[NDArray[np.uint8]] = deque()
        if not offsets:
            self._stored = {each.name: buffers.empty(each.stored_shape, each.stored_dtype) for each in tensors}
            self._unfilled.extend(array.reshape(-1).view(np.uint8) for array in self._stored.values() if array.size)
            return
        if segment is None:
            raise malformed("points into shared memory that was not offered")
        laid_out = {layout.sent.name for layout in header.layouts}
        for offset, tensor in zip(offsets, tensors, strict=True):
            shared = np.ndarray(tensor.stored_shape, tensor.stored_dtype, segment.view(offset, tensor.stored_bytes))
            # Views are read once, by `finish`, and so need no copy.
            self._stored[tensor.name] = shared if tensor.name in laid_out else _copy(shared)

    def add(self, chunk: bytes | memoryview) -> None:
        if not self._unfilled or len(chunk) > len(self._unfilled[0]):
            raise malformed("has more bytes than its header announced")
        target = self._unfilled.popleft()
        target[: len(chunk)] = np.frombuffer(chunk, np.uint8)
        if len(chunk) < len(target):
            self._unfilled.appendleft(target[len(chunk) :])

    def finish(self, trailer: pb.Trailer, lay_out: LayOut | None) -> Result:
        if self._unfilled:
            raise malformed("has fewer bytes than its header announced")
        stored = self._stored
        timings = dict(trailer.timings)
        if self._header.HasField("pixels") or (self._header.layouts and lay_out is None):
            raise malformed("has pixels in place of a tensor, as accept_pixels and accept_views allow")
        if lay_out and self._header.layouts:
            start, specs = time.perf_counter(), {spec.name: spec for spec in self._plan.tensors}
            for layout in self._header.layouts:
                name = layout.sent.name
                try:
                    stored[name] = lay_out(layout, stored[name], specs[name])
                except (ValueError, LookupError, ArithmeticError) as error:
                    raise malformed(f"has a layout that cannot be used ({error})") from None
            timings["layout_seconds"] = time.perf_counter() - start
        return Result(
            stored,
            plan=self._plan,
            timings=dict(sorted(timings.items())),
            transport="shared_memory" if self._header.shared_memory_offsets else "stream",
            request_id=self._header.request_id,
            text=self._header.text,
            cached=trailer.cached,
        )


def _copy(shared: NDArray[Any]) -> NDArray[Any]:
    own = buffers.empty(shared.shape, shared.dtype)
    own[...] = shared
    return own


def _started(batch: _Batch | None) -> _Batch:
    if batch is None:
        raise malformed("has data before its header")
    return batch
