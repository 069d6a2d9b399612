"""Sizes and offsets, apart from pixels. Each is computed in double precision, in the references' order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from patchwire.recipes import Cover, Filter, Fit, Resampler, Resize, Scale, ShortestEdge, Size

_BEYOND_ANY_LIMIT = 1e15  # Keeps an absurd scale finite, so that the pixel limit can name it.


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    @property
    def size(self) -> Size:
        return Size(self.height, self.width)


@dataclass(frozen=True, slots=True)
class Placement:
    """Resize `source` to `resized`, keep the part `kept`, and centre that in `output`."""

    source: Size
    resized: Size
    kept: Box
    output: Size
    filter: Filter

    @classmethod
    def whole(cls, source: Size, resized: Size, filter: Filter, output: Size | None = None) -> "Placement":
        return cls(source, resized, Box(0, 0, *resized), output or resized, filter)

    def cropped(self, size: Size) -> "Placement":
        top, left = ((side - kept) // 2 for side, kept in zip(self.resized, size, strict=True))
        return Placement(self.source, self.resized, Box(top, left, *size), size, self.filter)

    @property
    def steps(self) -> tuple[str, ...]:
        steps = []
        if self.resized != self.source:
            steps.append(f"resized to {self.resized} ({self.filter})")
        if self.kept.size != self.resized:
            steps.append(f"cropped to {self.kept.size} at row {self.kept.top}, column {self.kept.left}")
        if self.output != self.kept.size:
            steps.append(f"centred in {self.output} on its blurred edges")
        return tuple(steps)


def place(source: Size, resizing: Scale | Resize | ShortestEdge | Cover | Fit | None) -> Placement:
    match resizing:
        case None:
            return Placement.whole(source, source, "bilinear")
        case Scale():
            return Placement.whole(source, scaled_size(source, resizing), resizing.filter)
        case Resize():
            return Placement.whole(source, resizing.size, resizing.filter)
        case ShortestEdge(length):
            size = Size(*(int(length * side / min(source)) for side in source))
            return Placement.whole(source, size, resizing.filter)
        case Cover():
            return _cover(source, nearest_bucket(resizing.buckets, source), resizing.filter)
        case Fit():
            return _fit(source, nearest_bucket(resizing.buckets, source), resizing.filter)


def scaled_size(source: Size, rule: Scale) -> Size:
    long_edge = max(source)
    target = min(long_edge * rule.scale, _BEYOND_ANY_LIMIT)
    if rule.max_long_edge is not None:
        target = min(target, max(rule.max_long_edge, long_edge))
    return with_long_edge(source, target)


def with_long_edge(source: Size, length: float) -> Size:
    return Size(*(max(1, math.floor(side * (length / max(source)) + 0.5)) for side in source))


def nearest_bucket(buckets: Sequence[Size], *pictures: Size) -> Size:
    ratio = sum(picture.width / picture.height for picture in pictures) / len(pictures)
    return min(buckets, key=lambda bucket: abs(bucket.width / bucket.height - ratio))


def patch_grid(size: Size, patch_size: int) -> Size:
    # Inkling expects a last column of padding even if the width is a multiple of the patch size.
    return Size(-(-size.height // patch_size), size.width // patch_size + 1)


def is_vertical_first(resampler: Resampler, old: Size, new: Size) -> bool:
    """The order of the two passes changes the bytes, since each rounds to 8 bits."""
    lost_rows, lost_columns = old.height - new.height, old.width - new.width
    if resampler == "torchvision":
        return False
    if resampler == "pillow12":
        return lost_rows > 0 and old.height > 100 * old.width
    return lost_rows > 0 and lost_rows > 2 * lost_columns


def first_pass_size(placement: Placement, resampler: Resampler) -> Size:
    """About what lies between the two passes, which can be far larger than the picture before or after."""
    old, new, kept = placement.source, placement.resized, placement.kept.size
    read = Size(*(math.ceil(length * part / whole) for length, part, whole in zip(old, kept, new, strict=True)))
    return Size(kept.height, read.width) if is_vertical_first(resampler, old, new) else Size(read.height, kept.width)


def _cover(source: Size, bucket: Size, filter: Filter) -> Placement:
    if bucket.height / source.height > bucket.width / source.width:
        resized = Size(bucket.height, int(source.width * bucket.height / source.height))
    else:
        resized = Size(int(source.height * bucket.width / source.width), bucket.width)
    top, left = (round((side - kept) / 2) for side, kept in zip(resized, bucket, strict=True))
    return Placement(source, resized, Box(top, left, *bucket), bucket, filter)


def _fit(source: Size, bucket: Size, filter: Filter) -> Placement:
    scale = min(bucket.width / source.width, bucket.height / source.height)
    return Placement.whole(source, Size(*(max(1, round(side * scale)) for side in source)), filter, bucket)
