"""The blocking client."""

from collections.abc import Generator, Iterable
from typing import Self

from patchwire.client._base import BaseClient
from patchwire.client._call import Call
from patchwire.client._many import Many, Outcome, require_many
from patchwire.client._reduction import Reduction, Video
from patchwire.internal.inputs import Media
from patchwire.media import FloatRange
from patchwire.recipes import Decode, FrameSampling, RecipeLike, Resampler
from patchwire.recipes._pairs import Buckets, pair_recipe
from patchwire.results import Plan, Result, ServerInfo


class Client(BaseClient):
    """Calls a patchwire server. It is safe across threads and after a fork, and it pickles.

    Every failure is a PatchwireError. `timeout` is in seconds, and `seed` overrides the recipe's.
    """

    def process(
        self,
        media: Media,
        recipe: RecipeLike,
        *,
        seed: int | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> Result:
        """The tensors that `recipe` makes of an image or a video."""
        return self._connection.process(media, recipe, seed, Call(timeout, request_id))

    def process_many(
        self,
        items: Iterable[Media],
        recipe: RecipeLike,
        *,
        max_in_flight: int | None = None,
        seed: int | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> Generator[Outcome, None, None]:
        """Yields each item's Result or error, in order. `timeout` is for each item."""
        require_many(items)
        many = Many(self._connection.process, self._threads, recipe, seed, Call(timeout, request_id))
        return self._in_order(many, items, self._window(max_in_flight, timeout))

    def stream(
        self,
        media: Media,
        recipe: RecipeLike,
        batch_frames: int = 16,
        *,
        seed: int | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> Generator[Result, None, None]:
        """Yields a video's frames in batches while the rest still decodes. `timeout` is for the whole."""
        call = Call(timeout, request_id)
        yield from self._connection.stream(media, recipe, seed, batch_frames, call)

    def plan(
        self,
        media: Media,
        recipe: RecipeLike,
        *,
        seed: int | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> Plan:
        """What `process` would give, from an image's header or a video's packets."""
        return self._connection.plan(media, recipe, seed, Call(timeout, request_id))

    def sample(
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
        return self._connection.sample((source, target, reference), text, recipe, seed, call)

    def reduce(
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
        return self._connection.reduce(Reduction.whole(video, value_range), Call(timeout, request_id))

    def reduce_stream(
        self,
        video: Video,
        value_range: FloatRange | None = None,
        *,
        outputs_per_request: int = 1,
        batch_frames: int | None = 16,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> Generator[Result, None, None]:
        """Yields a packed batch's frames request by request, and `plan.request_index` says whose they are.

        With `batch_frames=None` each request has one Result. `timeout` is for the whole.
        """
        reduction = Reduction.by_request(video, value_range, outputs_per_request, batch_frames)
        yield from self._connection.reduce_stream(reduction, Call(timeout, request_id))

    def info(self, *, timeout: float | None = None, request_id: str | None = None) -> ServerInfo:
        return self._connection.info(Call(timeout, request_id))

    def close(self) -> None:
        """Cancels the calls in flight, and stops the private server if this process started one."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _in_order(self, many: Many, items: Iterable[Media], window: int) -> Generator[Outcome, None, None]:
        # A method, so that the generator keeps the client, and with it a private server, alive.
        try:
            for media in items:
                many.start(media)
                if len(many) == window:
                    yield many.take_oldest()
            while many:
                yield many.take_oldest()
        finally:
            many.cancel()
