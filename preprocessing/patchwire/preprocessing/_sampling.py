"""Chooses frames, apart from pixels."""

import math
import random

import numpy as np
from numpy.typing import NDArray

from patchwire.errors import InvalidArgument
from patchwire.preprocessing.job import Limits
from patchwire.recipes import FrameSampling, Sampling

Times = NDArray[np.float64]
"""When each frame of a video is shown, in seconds."""

_SAME_TIME_SECONDS = 1e-6
# Matroska and FLV round times to a millisecond, which must not move a tick onto the frame before.
_TICK_SLACK_SECONDS = 6e-4


def choose(sampling: FrameSampling | None, times: Times, seed: int | None, label: str, limits: Limits) -> list[int]:
    if sampling is None:
        return list(range(len(times)))
    if sampling.mode == "uniform_dup4":
        limits.check_frames("num_frames", sampling.num_frames or 0)
    if sampling.indices is not None:
        limits.check_frames("indices", len(sampling.indices))
        if (largest := max(sampling.indices)) >= len(times):
            raise _unfit(f"indices has {largest}, but {label} has {len(times)} frames: use 0 to {len(times) - 1}")
        return list(sampling.indices)
    candidates = _within_time(sampling, times, label, limits) if sampling.is_timed else np.arange(len(times))
    chosen: list[int] = candidates[_by_mode(sampling, len(candidates), seed)].tolist()
    return chosen


def needs_whole_timeline(sampling: Sampling | None) -> bool:
    """Whether frames found late in a video can change which early ones are chosen."""
    if not isinstance(sampling, FrameSampling):
        return sampling is not None
    return sampling.is_timed or (sampling.num_frames is not None and sampling.mode != "first")


def semantic_frames(length: int) -> list[int]:
    """The frames of a sample's source clip that its vision-language encoder sees."""
    seen = min(length, 161)
    count = 8 if seen >= 96 else 6 if seen >= 72 else 4
    return [int(position) for position in np.linspace(0, seen - 1, count)]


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


def _within_time(sampling: FrameSampling, times: Times, label: str, limits: Limits) -> NDArray[np.intp]:
    if np.isnan(times).any():
        raise _unfit(f"{label} is frames with no times: use num_frames or indices, not fps or seconds")
    start = -math.inf if sampling.start_seconds is None else sampling.start_seconds
    end = math.inf if sampling.end_seconds is None else sampling.end_seconds
    inside = np.flatnonzero((times >= start - _SAME_TIME_SECONDS) & (times < end - _SAME_TIME_SECONDS))
    if not inside.size:
        raise _unfit(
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
    limits.check_frames(f"{label} at fps {sampling.fps}", math.ceil(min(duration * sampling.fps, 1e18)))
    ticks = np.arange(max(1, math.ceil(duration * sampling.fps))) / sampling.fps
    return inside[np.searchsorted(clock, ticks + _TICK_SLACK_SECONDS, side="right") - 1]


def _unfit(message: str) -> InvalidArgument:
    return InvalidArgument(message, "FRAMES_OUT_OF_RANGE")
