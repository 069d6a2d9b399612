"""Receives media that comes in chunks, into files that have no name and so are never left behind."""

import asyncio
import hashlib
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from typing import IO, Any

from patchwire.errors import InvalidArgument, ResourceExhausted
from patchwire.preprocessing.job import Limits
from patchwire.server._calls import Call
from patchwire.server._pool import Pool
from patchwire.v1 import preprocessing_pb2 as pb


async def first_request(call: Call) -> Any:
    message = await call.read()
    if message is None or not message.HasField("request"):
        raise _invalid("an upload must start with its request, and then send the chunks")
    call.identify(message.request)
    return message.request


class Uploads:
    """Calls with an upload have a bound of their own, which is applied before their first chunk is read."""

    def __init__(self, pool: Pool, limits: Limits) -> None:
        self._pool, self._limits = pool, limits
        self._count = 0

    def sizes(self, media: Sequence[pb.Media], call: Call) -> list[int]:
        """Checks each of `media`, and gives the lengths of those that are uploaded, in the order of their chunks."""
        for each in media:
            if each.HasField("upload_bytes") and not call.is_upload:
                raise _invalid("upload_bytes is set, but this call takes no chunks: set data, or use an upload call")
            if each.HasField("segment_bytes") and not call.is_direct:
                raise _invalid("segment_bytes is set, but this is not a direct call: set data")
            size = each.upload_bytes or each.segment_bytes or len(each.data)
            self._limits.check_input(each.name or "the media", size)
        return [each.upload_bytes for each in media if each.HasField("upload_bytes")]

    @asynccontextmanager
    async def receive(
        self, sizes: Sequence[int], call: Call, digest: "hashlib._Hash | None" = None
    ) -> AsyncIterator[list[int]]:
        """Gives a descriptor for each upload, and feeds its bytes to `digest`."""
        if not call.is_upload:
            yield []
            return
        if self._count >= (most := self._pool.size + self._pool.capacity.max_queue):
            raise self._pool.queue.refusal(f"{most} uploads are under way, by --max-queue", is_long=True)
        self._count += 1
        try:
            with ExitStack() as opened:
                fds = [await _spool(size, call, digest, opened) for size in sizes]
                while (extra := await call.read()) is not None:
                    if extra.chunk or extra.HasField("request"):
                        raise _invalid("the upload goes on past the length that its request gives: correct one of them")
                yield fds
        finally:
            self._count -= 1


async def _spool(size: int, call: Call, digest: "hashlib._Hash | None", opened: ExitStack) -> int:
    try:
        file, received = opened.enter_context(tempfile.TemporaryFile()), 0  # noqa: SIM115
        while received < size:
            message = await call.read()
            if message is None:
                raise _invalid(f"the upload ended after {received:,} of {size:,} bytes: send the whole media")
            chunk = message.chunk
            received += len(chunk)
            if received > size or message.HasField("request"):
                raise _invalid(f"the upload must go on with chunks of {size:,} bytes in all, as its request says")
            # A busy disk must not hold up the event loop.
            await asyncio.to_thread(_append, file, chunk, digest)
    except OSError as error:
        text = f"the server cannot spool the upload ({error.strerror}): try again, or free its TMPDIR"
        raise ResourceExhausted(text, "SPOOL_FAILED") from None
    return file.fileno()


def _append(file: IO[bytes], chunk: bytes, digest: "hashlib._Hash | None") -> None:
    file.write(chunk)
    file.flush()
    if digest is not None:
        digest.update(chunk)


def _invalid(message: str) -> InvalidArgument:
    return InvalidArgument(message, "INVALID_UPLOAD")
