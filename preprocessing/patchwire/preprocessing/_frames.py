"""Gets chosen frames out of a clip and into their places in an output."""

from collections.abc import Generator, Iterator, Sequence

from patchwire.errors import InvalidArgument
from patchwire.preprocessing import _engine_sampling, _layouts, _resize, _sampling, _scratch
from patchwire.preprocessing import kernels as _kernels
from patchwire.preprocessing._geometry import Placement
from patchwire.preprocessing.decode.kinds import Clip, Frame
from patchwire.preprocessing.job import Job
from patchwire.preprocessing.kernels.interface import Pixels
from patchwire.recipes import EngineSampling, Size


def choose_frames(clip: Clip, job: Job) -> list[int]:
    sampling = job.recipe.sampling
    try:
        if isinstance(sampling, EngineSampling):
            job.limits.check_frames("the sampling", sampling.num_frames or 0)
            depth = _layouts.frames_per_step(job.recipe.layout)
            return _engine_sampling.choose(sampling, len(clip.times), clip.rate_for(sampling), depth, clip.label)
        return _sampling.choose(sampling, clip.times, job.seed, clip.label, job.limits)
    except InvalidArgument as error:
        if clip.is_counted or error.reason == "LIMIT_EXCEEDED":
            raise
    clip.count()  # No choice of frames is refused on an estimate.
    return choose_frames(clip, job)


class FrameReader:
    """Reads the batches of `indices` in one pass over the clip, or one a batch if they go backwards."""

    def __init__(self, clip: Clip, indices: Sequence[int], job: Job, verify_count: bool) -> None:
        self._clip, self._job, self._verify_count = clip, job, verify_count
        self._ascending = sorted(indices) == list(indices)
        self._frames = self._start(indices)
        self._current: Frame | None = None

    def read(self, batch: Sequence[int]) -> Iterator[tuple[Frame, list[int]]]:
        """Each different frame once, with its positions in the batch."""
        positions: dict[int, list[int]] = {}
        for position, index in enumerate(batch):
            positions.setdefault(index, []).append(position)
        if not self._ascending:
            self.close()
            self._frames, self._current = self._start(batch), None
        for index in sorted(positions):
            self._job.checkpoint()
            if self._current is None or self._current.index != index:
                with self._job.timing("decode"):
                    self._current = next(self._frames)
            yield self._current, positions[index]

    def close(self) -> None:
        self._frames.close()

    def _start(self, indices: Sequence[int]) -> Generator[Frame, None, None]:
        return self._clip.read(sorted(set(indices)), self._verify_count)


def draw_at(frames: Pixels, positions: Sequence[int], pixels: Pixels, placement: Placement, job: Job) -> None:
    first, *repeats = positions
    draw(frames[first], pixels, placement, job)
    for repeat in repeats:
        frames[repeat] = frames[first]


def draw(target: Pixels, pixels: Pixels, placement: Placement, job: Job) -> None:
    with job.timing("resize"):
        pixels = _at_first_size(pixels, placement.source, job)
        _resize.resize_into(target, pixels, placement, job.recipe.resampler, _kernels.selected())


def placed(pixels: Pixels, placement: Placement, job: Job) -> Pixels:
    """What `draw` makes, with contiguous rows, in borrowed memory."""
    with job.timing("resize"):
        pixels = _at_first_size(pixels, placement.source, job)
        return _resize.resized(pixels, placement, job.recipe.resampler, _kernels.selected())


def _at_first_size(pixels: Pixels, size: Size, job: Job) -> Pixels:
    """A video can change size in mid-stream."""
    if (found := _resize.size_of(pixels)) == size:
        return pixels
    target = _scratch.borrow("restored", size)
    _resize.resize_into(
        target, pixels, Placement.whole(found, size, "bicubic"), job.recipe.resampler, _kernels.selected()
    )
    return target
