"""Which frames to take from a video."""

import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field

import numpy as np
from numpy.typing import NDArray

from patchwire.errors import InvalidArgument
from patchwire.internal import checks
from patchwire.plan import Timeline

MODES = ("first", "center_clip", "random_clip", "uniform", "uniform_dup4")
ADDED = {"added": True}
"""Marks a field that the first release lacks. It is left out at its default, so that release reads the rest."""
CheckCount = Callable[[str, int], None]
"""Refuses more frames than the limit, by the name of what asks for them, before a list of them is made."""

_SAME_TIME_SECONDS = 1e-6
# Matroska and FLV round times to a millisecond, which must not move a tick onto the frame before.
_TICK_SLACK_SECONDS = 6e-4


@dataclass(frozen=True, slots=True)
class FrameSampling:
    """`start_seconds`, `end_seconds` and `fps` narrow the video; `mode` takes `num_frames` of what is left.

    With no `num_frames` all of it is taken. `indices` names the frames itself, and stands alone.
    """

    num_frames: int | None = None
    mode: str = "uniform"
    _: KW_ONLY
    window: int | None = None
    seed: int | None = field(default=None, metadata={"unhashed": True})
    fps: float | None = None
    indices: Sequence[int] | None = None
    start_seconds: float | None = None
    end_seconds: float | None = None
    keyframes: bool = field(default=False, metadata=ADDED)
    """A shortcut that changes the frames: each chosen one moves to the keyframe nearest in time."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "mode", checks.choice("mode", self.mode, MODES))
        object.__setattr__(self, "seed", checks.seed(self.seed))
        checks.switch("keyframes", self.keyframes)
        for name, check in (
            ("num_frames", checks.whole),
            ("window", checks.whole),
            ("fps", checks.positive),
            ("indices", _checked_indices),
            ("start_seconds", checks.finite),
            ("end_seconds", checks.finite),
        ):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, check(name, value))
        self._check_together()

    @property
    def is_random(self) -> bool:
        return self.mode in ("random_clip", "uniform_dup4")

    @property
    def is_timed(self) -> bool:
        return (self.fps, self.start_seconds, self.end_seconds) != (None, None, None)

    def _check_together(self) -> None:
        if self.indices is not None and (self.num_frames or self.is_timed or self.mode != "uniform"):
            raise InvalidArgument(
                "indices names the frames itself: leave out num_frames, mode, fps, start_seconds and end_seconds",
                "INVALID_RECIPE",
            )
        if self.mode == "uniform_dup4":
            require_4n_plus_1(self.num_frames, "uniform_dup4")
        elif self.window is not None:
            rule = f"only uniform_dup4 has a window and mode is {self.mode!r}: leave it out"
            raise checks.refuse("window", self.window, rule)
        start, end = self.start_seconds, self.end_seconds
        if start is not None and end is not None and end <= start:
            raise checks.refuse("end_seconds", end, f"it must be after start_seconds, which is {start}")


def choose(sampling: FrameSampling, video: Timeline, seed: int | None, check_count: CheckCount) -> list[int]:
    times, label = video.times, video.label
    if sampling.mode == "uniform_dup4":
        check_count("num_frames", sampling.num_frames or 0)
    if sampling.indices is not None:
        check_count("indices", len(sampling.indices))
        if (largest := max(sampling.indices)) >= len(times):
            raise out_of_range(f"indices has {largest}, but {label} has {len(times)} frames: use 0 to {len(times) - 1}")
        return list(sampling.indices)
    candidates = _within_time(sampling, video, check_count) if sampling.is_timed else np.arange(len(times))
    chosen: list[int] = candidates[_by_mode(sampling, len(candidates), seed)].tolist()
    return chosen


def nearest_keyframes(chosen: list[int], video: Timeline) -> list[int]:
    """The earlier one wins a tie."""
    if video.keyframes is None or not len(video.keyframes):
        return chosen
    following = np.searchsorted(video.keyframes, chosen)
    before, after = (video.keyframes.take(place, mode="clip") for place in (following - 1, following))
    back, ahead = (np.abs(video.times[each] - video.times[chosen]) for each in (before, after))
    moved: list[int] = np.where((after == chosen) | (ahead < back - _SAME_TIME_SECONDS), after, before).tolist()
    return moved


def _by_mode(sampling: FrameSampling, total: int, seed: int | None) -> list[int]:
    count = sampling.num_frames or total
    if sampling.mode == "uniform_dup4":
        return _orbit_views(count, sampling.window or count, total, seed)
    if total <= count:
        return list(range(total))
    if sampling.mode == "uniform":
        return _spread(count, total)
    spare = total - count
    start = {"first": 0, "center_clip": spare // 2}.get(sampling.mode)
    if start is None:
        start = random.Random(seed).randint(0, spare)
    return list(range(start, start + count))


def _orbit_views(count: int, window: int, total: int, seed: int | None) -> list[int]:
    view_count, length = count // 4 + 1, min(window, total)
    start = random.Random(seed).randint(0, total - length)
    if length < view_count:
        views = [min(view, length - 1) for view in range(view_count)]
    else:
        views = _spread(view_count, length)
    return [start + views[(position + 3) // 4] for position in range(count)]


def _spread(count: int, total: int) -> list[int]:
    if count == 1:
        return [total // 2]
    return [round(step * (total - 1) / (count - 1)) for step in range(count)]


def _within_time(sampling: FrameSampling, video: Timeline, check_count: CheckCount) -> NDArray[np.intp]:
    times, label = video.times, video.label
    if np.isnan(times).any():
        raise out_of_range(f"{label} is frames with no times: use num_frames or indices, not fps or seconds")
    start = -math.inf if sampling.start_seconds is None else sampling.start_seconds
    end = math.inf if sampling.end_seconds is None else sampling.end_seconds
    inside = np.flatnonzero((times >= start - _SAME_TIME_SECONDS) & (times < end - _SAME_TIME_SECONDS))
    if not inside.size:
        raise out_of_range(
            f"no frame of {label} lies from {start} s to before {end} s: "
            f"its frames run from {times.min():.3f} s to {times.max():.3f} s"
        )
    if sampling.fps is None:
        return inside

    # The last frame lasts as long as a typical one. Where joined clips restart the clock, it runs on.
    gaps = np.diff(times)
    typical = float(np.median(gaps[gaps > 0])) if (gaps > 0).any() else 0.0
    gaps = np.diff(times[inside])
    clock = np.concatenate([[0.0], np.cumsum(np.where(gaps < 0, typical, gaps))])
    duration = clock[-1] + min(typical, end - times[inside[-1]]) - 2 * _TICK_SLACK_SECONDS
    check_count(f"{label} at fps {sampling.fps}", math.ceil(min(duration * sampling.fps, 1e18)))
    ticks = np.arange(max(1, math.ceil(duration * sampling.fps))) / sampling.fps
    return inside[np.searchsorted(clock, ticks + _TICK_SLACK_SECONDS, side="right") - 1]


def out_of_range(message: str) -> InvalidArgument:
    return InvalidArgument(message, "FRAMES_OUT_OF_RANGE")


def require_4n_plus_1(num_frames: int | None, needed_by: str, name: str = "num_frames") -> None:
    if num_frames is None:
        raise checks.refuse(name, None, f"{needed_by} needs 4n+1 frames: use 5, 9, 13 or the like")
    if num_frames % 4 != 1:
        below = num_frames - (num_frames - 1) % 4
        raise checks.refuse(name, num_frames, f"{needed_by} needs 4n+1: use {below} or {below + 4}")


def _checked_indices(name: str, value: object) -> tuple[int, ...]:
    indices = list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else []
    if not indices:
        raise checks.refuse(name, value, "it must be a list of one or more frame numbers, such as [0, 8, 16]")
    return tuple(checks.whole("a frame index", index, low=0) for index in indices)
