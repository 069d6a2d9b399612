"""Receives media that comes in chunks, into files that have no name and so are never left behind."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from typing import IO, Any

from patchwire.errors import InvalidArgument, ResourceExhausted
from patchwire.preprocessing._limits import Limits
from patchwire.v1 import preprocessing_pb2 as pb


async def first_request(messages: AsyncIterator[Any]) -> Any:
    message = await anext(messages, None)
    if message is None or not message.HasField("request"):
        raise _invalid("an upload must start with its request, and then send the chunks")
    return message.request


@asynccontextmanager
async def receive(
    media: Sequence[pb.Media], messages: AsyncIterator[Any] | None, limits: Limits
) -> AsyncIterator[list[int]]:
    """Gives a descriptor for each of `media` that is uploaded. Their chunks come in that order."""
    for each in media:
        if not each.HasField("upload_bytes"):
            limits.check_input(each.name or "the media", len(each.data))
        elif messages is None:
            raise _invalid("upload_bytes is set, but this call takes no chunks: set data, or use an upload call")
    if messages is None:
        yield []
        return
    sizes = [(each.name or "the media", each.upload_bytes) for each in media if each.HasField("upload_bytes")]
    async with spool(sizes, messages, limits) as fds:
        yield fds


@asynccontextmanager
async def spool(
    sizes: Sequence[tuple[str, int]], messages: AsyncIterator[Any], limits: Limits
) -> AsyncIterator[list[int]]:
    """Gives a descriptor for each upload, from its name and its length in bytes."""
    for name, size in sizes:
        limits.check_input(name, size)
    with ExitStack() as opened:
        fds = []
        for _, size in sizes:
            try:
                file = opened.enter_context(tempfile.TemporaryFile())
                await _fill(file, size, messages)
            except OSError as error:
                message = f"the server cannot spool the upload ({error.strerror}): try again, or free its TMPDIR"
                raise ResourceExhausted(message, "SPOOL_FAILED") from None
            fds.append(file.fileno())
        async for extra in messages:
            if extra.chunk or extra.HasField("request"):
                raise _invalid("the upload goes on past the length that its request gives: correct one or the other")
        yield fds


async def _fill(file: IO[bytes], size: int, messages: AsyncIterator[Any]) -> None:
    received = 0
    while received < size:
        message = await anext(messages, None)
        if message is None:
            raise _invalid(f"the upload ended after {received:,} of {size:,} bytes: send the whole media")
        chunk = message.chunk
        received += len(chunk)
        if received > size or message.HasField("request"):
            raise _invalid(f"the upload must go on with chunks of {size:,} bytes in all, as its request says")
        # A busy disk must not hold up the event loop.
        await asyncio.to_thread(file.write, chunk)
    await asyncio.to_thread(file.flush)


def _invalid(message: str) -> InvalidArgument:
    return InvalidArgument(message, "INVALID_UPLOAD")
