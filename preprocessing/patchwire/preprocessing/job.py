"""What the pipeline needs to know about one request, besides its media."""

import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from patchwire.errors import InvalidArgument
from patchwire.internal import buffers
from patchwire.plan import Plan, Size, Tensors, TensorSpec
from patchwire.recipes import FrameSampling, Recipe


@dataclass(frozen=True, slots=True)
class Limits:
    """Bounds on what one request may ask for, checked before anything large is allocated."""

    max_input_bytes: int = 8 << 30
    max_pixels: int = 256_000_000
    max_frames: int = 1_000_000
    max_output_bytes: int = 4 << 30

    def check_input(self, subject: str, size_bytes: int) -> None:
        self._check("max_input_bytes", size_bytes, f"{subject} has {size_bytes:,} bytes", "send a smaller file")

    def check_pixels(self, subject: str, size: Size, remedy: str = "send a smaller picture") -> None:
        self._check("max_pixels", size.height * size.width, f"{subject} is {size} pixels", remedy)

    def check_frames(self, subject: str, count: int) -> None:
        if count > self.max_frames:
            self._check("max_frames", count, f"{subject} has at least {count:,} frames", "cut it, or sample fewer")

    def check_output(self, subject: str, size_bytes: int) -> None:
        remedy = "sample fewer frames, resize them, or stream them in batches"
        self._check("max_output_bytes", size_bytes, f"{subject} would give {size_bytes:,} bytes", remedy)

    def _check(self, name: str, value: int, fact: str, remedy: str) -> None:
        if value > (limit := getattr(self, name)):
            flag = "--" + name.replace("_", "-")
            raise InvalidArgument(
                f"{fact}, but {name} is {limit:,}: {remedy}, or raise the server's {flag}", "LIMIT_EXCEEDED"
            )


def allocate_on_heap(tensors: Sequence[TensorSpec]) -> Tensors:
    return {tensor.name: buffers.empty(tensor.stored_shape, tensor.stored_dtype) for tensor in tensors}


@dataclass(slots=True, kw_only=True)
class Work:
    """Where any request's output goes, how it is stopped, and the time that it has taken."""

    allocate: Callable[[Sequence[TensorSpec]], Tensors] = allocate_on_heap
    """Gives the memory that a batch is written to. It is asked again if the batch starts over."""
    checkpoint: Callable[[], None] = lambda: None
    """Called often during long work. It raises to stop the job."""
    admit: Callable[[int, bool], None] = lambda memory_bytes, is_long: None
    """Told the most memory that the job will have at once, and whether it reads a video, before it does either."""
    _timings: dict[str, float] = field(default_factory=dict, init=False)

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            key = f"{stage}_seconds"
            self._timings[key] = self._timings.get(key, 0.0) + time.perf_counter() - start

    def take_timings(self) -> dict[str, float]:
        """The time spent since the batch before."""
        timings, self._timings = self._timings, {}
        return timings


@dataclass(slots=True)
class Job(Work):
    recipe: Recipe
    seed: int | None = None
    """Overrides the recipe's. If frames are drawn at random and neither is given, one is picked."""
    limits: Limits = field(default_factory=Limits)
    route: Callable[[Plan, bool], Plan] = lambda plan, has_planes: plan
    """The transport's say in which plan is run, such as one of raw views for the caller to lay out."""
    fingerprint: str = field(init=False)
    """That of the recipe which was asked for, whichever part of it is followed."""

    def __post_init__(self) -> None:
        self.fingerprint = self.recipe.fingerprint
        self.follow(self.recipe)

    def follow(self, recipe: Recipe) -> None:
        self.recipe, sampling = recipe, recipe.sampling
        if self.seed is None and isinstance(sampling, FrameSampling):
            self.seed = sampling.seed
            if self.seed is None and sampling.is_random:
                self.seed = secrets.randbits(32)
