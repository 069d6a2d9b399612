"""About how much memory a job will take, from its headers. The factors are measured peaks, rounded up."""

from patchwire.preprocessing._geometry import Placement, first_pass_size
from patchwire.recipes import Resampler, Size

PILLOW_BYTES_PER_PIXEL = 20
"""Four for its own image, and as many again for each conversion, mask and copy on the way to an array."""
VIDEO_BYTES_PER_PIXEL = 48
"""Sixteen reference frames of 10-bit 4:2:0."""

_BLUR_COPIES = 5
_WEIGHT_BYTES_PER_LINE = 100


def jpeg_bytes_per_pixel(is_turned: bool, is_progressive: bool) -> int:
    """A turned picture is copied once, and a progressive one keeps 16-bit coefficients until its last scan."""
    return 3 + 3 * is_turned + 6 * is_progressive


def of_pixels(size: Size, bytes_per_pixel: int = 3) -> int:
    return size.height * size.width * bytes_per_pixel


def of_resize(placement: Placement, resampler: Resampler) -> int:
    if not placement.steps:
        return 0
    copies = 1 if placement.kept.size == placement.output else _BLUR_COPIES
    lines = sum(placement.source) + sum(placement.kept.size)
    return (
        of_pixels(first_pass_size(placement, resampler))
        + copies * of_pixels(placement.output)
        + _WEIGHT_BYTES_PER_LINE * lines
    )
