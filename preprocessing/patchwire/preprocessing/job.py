"""What the pipeline needs to know about one request, besides its media."""

import os
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING

from patchwire.errors import InvalidArgument
from patchwire.internal import buffers
from patchwire.plan import Plan, Size, Tensors, TensorSpec
from patchwire.recipes import FrameSampling, Recipe
from patchwire.recipes.recipe import draws_a_seed

if TYPE_CHECKING:
    from patchwire.preprocessing.decode.source import Clip

MAX_THREADS = 64
_BAND_BYTES = 1 << 20
"""Less than this is read and written in about the time that a thread takes to wake."""


@dataclass(frozen=True, slots=True)
class Limits:
    """Bounds on what one request may ask for, checked before anything large is allocated."""

    max_input_bytes: int = 8 << 30
    max_pixels: int = 256_000_000
    max_frames: int = 1_000_000
    max_output_bytes: int = 4 << 30
    max_jpeg_scans: int = 100
    max_audio_seconds: int = 86_400
    max_tracks: int = 256

    def check_input(self, subject: str, size_bytes: int) -> None:
        self._check("max_input_bytes", size_bytes, f"{subject} has {size_bytes:,} bytes", "send a smaller file")

    def check_pixels(self, subject: str, size: Size, remedy: str = "send a smaller picture") -> None:
        if (pixels := size.height * size.width) > self.max_pixels:
            self._check("max_pixels", pixels, f"{subject} is {size} pixels", remedy)

    def check_frames(self, subject: str, count: int) -> None:
        if count > self.max_frames:
            self._check("max_frames", count, f"{subject} has at least {count:,} frames", "cut it, or sample fewer")

    def check_scans(self, subject: str, count: int) -> None:
        if count > self.max_jpeg_scans:
            self._check("max_jpeg_scans", count, f"{subject} has at least {count:,} JPEG scans", "save it again")

    def check_tracks(self, subject: str, count: int | None) -> None:
        """None where FFmpeg has stopped at the limit, which it does not tell apart from a lack of memory."""
        fact = f"{subject} has more than {self.max_tracks:,} tracks" + (
            "" if count is not None else " or a header too large to read"
        )
        self._check(
            "max_tracks", self.max_tracks + 1 if count is None else count, fact, "keep only those that you need"
        )

    def check_sound(self, subject: str, seconds: float) -> None:
        if seconds > self.max_audio_seconds:
            fact = f"the sound of {subject} runs for at least {seconds:,.1f} s"
            self._check("max_audio_seconds", self.max_audio_seconds + 1, fact, "cut it, or end the time range sooner")

    def check_output(
        self, subject: str, size_bytes: int, remedy: str = "sample fewer frames, resize them, or stream them in batches"
    ) -> None:
        if size_bytes > self.max_output_bytes:
            self._check("max_output_bytes", size_bytes, f"{subject} would give {size_bytes:,} bytes", remedy)

    def _check(self, name: str, value: int, fact: str, remedy: str) -> None:
        if value > (limit := getattr(self, name)):
            flag = "--" + name.replace("_", "-")
            raise InvalidArgument(
                f"{fact}, but {name} is {limit:,}: {remedy}, or raise the server's {flag}", "LIMIT_EXCEEDED"
            )


def allocate_on_heap(tensors: Sequence[TensorSpec]) -> Tensors:
    return {tensor.name: buffers.empty(tensor.stored_shape, tensor.stored_dtype) for tensor in tensors}


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_THREADS, "patchwire")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


@dataclass(slots=True)
class Threads:
    """Those that a job may use beside its own. Only the job's own calls these methods."""

    most: int = 1
    """With its own."""
    spare: int = 0
    """How many it may use now. A server changes this while the job runs."""
    ask: Callable[[int, int], None] = lambda count, memory_bytes: None
    """Told how many spare threads the job could use, and the memory for each. It does not wait for them."""
    _started: list[Future[None]] = field(default_factory=list, init=False)

    @property
    def idle(self) -> int:
        self._started = [future for future in self._started if not future.done()]
        return self.spare - len(self._started)

    def start(self, task: Callable[[], None]) -> Future[None]:
        self._started.append(_pool().submit(task))
        return self._started[-1]

    def ask_for_bands(self, work_bytes: int) -> None:
        self.ask(work_bytes // _BAND_BYTES - 1, 0)

    def bands(self, work_bytes: int) -> int:
        """How many parts to make of work that reads and writes so much."""
        return max(1, min(self.idle + 1, work_bytes // _BAND_BYTES)) if self.spare else 1

    def share(self, tasks: Iterable[Callable[[], None]], count: int) -> None:
        """Runs them on up to `count` threads. This one takes those that the others are too late for."""
        waiting = deque(tasks)

        def work() -> None:
            while True:
                try:
                    task = waiting.popleft()
                except IndexError:
                    return
                task()

        helpers = [self.start(work) for _ in range(min(count, len(waiting)) - 1)]
        try:
            work()
        finally:
            wait(helpers := [helper for helper in helpers if not helper.cancel()])
        for helper in helpers:
            helper.result()


@dataclass(slots=True, kw_only=True)
class Work:
    """Where any request's output goes, how it is stopped, and the time that it has taken."""

    allocate: Callable[[Sequence[TensorSpec]], Tensors] = allocate_on_heap
    """Gives the memory that a batch is written to. It is asked again if the batch starts over."""
    checkpoint: Callable[[], None] = lambda: None
    """Called often during long work. It raises to stop the job."""
    admit: Callable[[int, bool], None] = lambda memory_bytes, is_long: None
    """Told the most memory that the job will have at once, and whether it reads a video, before it does either."""
    weigh: Callable[[int], None] = lambda work_bytes: None
    """Told before `admit` about how much work a picture is, as the bytes that a decoder would write in that time."""
    capped: Callable[[], AbstractContextManager[None]] = nullcontext
    """Around a step of FFmpeg's whose memory no header tells. A server lets it have about what was admitted."""
    threads: Threads = field(default_factory=Threads)
    _timings: dict[str, float] = field(default_factory=dict, init=False)

    def timing(self, stage: str) -> "_Timing":
        return _Timing(self._timings, f"{stage}_seconds")

    def take_timings(self) -> dict[str, float]:
        """The time spent since the batch before."""
        timings, self._timings = self._timings, {}
        return timings


@dataclass(slots=True)
class _Timing:
    """A class, since a generator's context manager takes several times as long."""

    totals: dict[str, float]
    key: str
    start: float = 0.0

    def __enter__(self) -> None:
        self.start = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.totals[self.key] = self.totals.get(self.key, 0.0) + time.perf_counter() - self.start


@dataclass(slots=True)
class Job(Work):
    recipe: Recipe
    seed: int | None = None
    """Overrides the recipe's. If anything is drawn at random and neither is given, one is picked."""
    limits: Limits = field(default_factory=Limits)
    route: Callable[[Plan, bool], Plan] = lambda plan, has_planes: plan
    """The transport's say in which plan is run, such as one of raw views for the caller to lay out."""
    video: "Clip | None" = None
    """Set once it is opened. Another job for the same media and decode may start with it, and so with its index."""
    fingerprint: str = field(init=False)
    """That of the recipe which was asked for, whichever part of it is followed."""

    def __post_init__(self) -> None:
        self.fingerprint = self.recipe.fingerprint
        self.follow(self.recipe)

    def follow(self, recipe: Recipe) -> None:
        self.recipe, sampling = recipe, recipe.sampling
        if self.seed is None and isinstance(sampling, FrameSampling):
            self.seed = sampling.seed
        if self.seed is None and draws_a_seed(recipe):
            self.seed = secrets.randbits(32)
