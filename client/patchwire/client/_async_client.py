"""The asyncio client.

It runs the blocking calls on threads. That keeps file reads and copies of many megabytes off the
event loop, and unlike grpc.aio it works from any loop and after a fork.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Generator, Iterable
from concurrent.futures import Future
from contextlib import aclosing
from typing import Self, TypeVar

from patchwire.client._base import BaseClient
from patchwire.client._call import Call
from patchwire.client._many import Many, Outcome, require_many
from patchwire.client._reduction import Reduction, Video
from patchwire.internal.inputs import Media
from patchwire.media import FloatRange
from patchwire.recipes import Decode, FrameSampling, RecipeLike, Resampler
from patchwire.recipes._pairs import Buckets, pair_recipe
from patchwire.results import Plan, Result, ServerInfo

_Value = TypeVar("_Value")


class AsyncClient(BaseClient):
    """Client's calls as coroutines and async generators. Cancelling a task cancels its call."""

    async def process(
        self,
        media: Media,
        recipe: RecipeLike,
        *,
        seed: int | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> Result:
        """The tensors that `recipe` makes of an image or a video."""
        call = Call(timeout, request_id)
        return await self._run(call, lambda: self._connection.process(media, recipe, seed, call))

    async def process_many(
        self,
        items: Iterable[Media] | AsyncIterable[Media],
        recipe: RecipeLike,
        *,
        max_in_flight: int | None = None,
        seed: int | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> AsyncGenerator[Outcome, None]:
        """Yields each item's Result or error, in order. `timeout` is for each item."""
        require_many(items)
        each = Call(timeout, request_id)
        many = Many(self._connection.process, self._threads, recipe, seed, each)
        window = await self._run(each, lambda: self._window(max_in_flight, timeout))
        try:
            async for media in _each_of(items):
                many.start(media)
                if len(many) == window:
                    yield await _take_oldest(many)
            while many:
                yield await _take_oldest(many)
        finally:
            many.cancel()

    async def stream(
        self,
        media: Media,
        recipe: RecipeLike,
        batch_frames: int = 16,
        *,
        seed: int | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> AsyncGenerator[Result, None]:
        """Yields a video's frames in batches while the rest still decodes. `timeout` is for the whole."""
        call = Call(timeout, request_id)
        async with aclosing(
            self._read(self._connection.stream(media, recipe, seed, batch_frames, call), call)
        ) as batches:
            async for batch in batches:
                yield batch

    async def plan(
        self,
        media: Media,
        recipe: RecipeLike,
        *,
        seed: int | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> Plan:
        """What `process` would give, from an image's header or a video's packets."""
        call = Call(timeout, request_id)
        return await self._run(call, lambda: self._connection.plan(media, recipe, seed, call))

    async def sample(
        self,
        source: Media,
        target: Media,
        *,
        reference: "Media | None" = None,
        text: str = "",
        sampling: FrameSampling | None = None,
        buckets: Buckets | None = None,
        resampler: Resampler = "pillow",
        decode: Decode | None = None,
        seed: int | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> Result:
        """A training sample from two images or, with `sampling`, from two videos."""
        recipe, call = pair_recipe(sampling, buckets, resampler, decode), Call(timeout, request_id)
        return await self._run(
            call, lambda: self._connection.sample((source, target, reference), text, recipe, seed, call)
        )

    async def reduce(
        self,
        video: Video,
        value_range: FloatRange | None = None,
        *,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> Result:
        """`frames`, uint8 [B, T, H, W, 3], from float video [B, 3, T, H, W].

        `value_range` is a VideoMedia's own, or else "negative_one_to_one". A tensor on a GPU is reduced there.
        """
        reduction, call = Reduction.whole(video, value_range), Call(timeout, request_id)
        return await self._run(call, lambda: self._connection.reduce(reduction, call))

    async def reduce_stream(
        self,
        video: Video,
        value_range: FloatRange | None = None,
        *,
        outputs_per_request: int = 1,
        batch_frames: int | None = 16,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> AsyncGenerator[Result, None]:
        """Yields a packed batch's frames request by request, and `plan.request_index` says whose they are.

        With `batch_frames=None` each request has one Result. `timeout` is for the whole.
        """
        reduction = Reduction.by_request(video, value_range, outputs_per_request, batch_frames)
        call = Call(timeout, request_id)
        async with aclosing(self._read(self._connection.reduce_stream(reduction, call), call)) as batches:
            async for batch in batches:
                yield batch

    async def info(self, *, timeout: float | None = None, request_id: str | None = None) -> ServerInfo:
        call = Call(timeout, request_id)
        return await self._run(call, lambda: self._connection.info(call))

    async def close(self) -> None:
        """Cancels the calls in flight, and stops the private server if this process started one."""
        await asyncio.to_thread(self._close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run(self, call: Call, work: Callable[[], _Value]) -> _Value:
        try:
            return await asyncio.wrap_future(self._threads.submit(work))
        except asyncio.CancelledError:
            call.cancel()
            raise

    async def _read(self, batches: Generator[Result, None, None], call: Call) -> AsyncGenerator[Result, None]:
        reading: Future[Result | None] = self._threads.submit(next, batches, None)
        try:
            while (batch := await asyncio.wrap_future(reading)) is not None:
                yield batch
                reading = self._threads.submit(next, batches, None)
        finally:
            call.cancel()
            # A generator cannot be closed while a thread is inside it.
            reading.add_done_callback(lambda _: batches.close())


async def _take_oldest(many: Many) -> Outcome:
    await asyncio.wrap_future(many.oldest)
    return many.take_oldest()


async def _each_of(items: Iterable[Media] | AsyncIterable[Media]) -> AsyncIterator[Media]:
    if isinstance(items, AsyncIterable):
        async for media in items:
            yield media
    else:
        for media in items:
            yield media
