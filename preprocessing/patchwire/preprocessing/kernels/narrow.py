"""One pass of torchvision's resize of a uint8 tensor, in NumPy: Pillow's filters, with weights of 16 bits.

With 22 bits it is Pillow's own, for a crop of a line so long that Pillow could not hold the whole of it.
"""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from patchwire.preprocessing.kernels.interface import Pass, Pixels

_RADII = {"bilinear": 1.0, "bicubic": 2.0, "lanczos": 3.0}
_LEAST_BITS, _MOST_BITS = 14, 22
_BLOCK_TAPS = 1 << 16

_Floats = NDArray[np.float64]


def reads(step: Pass) -> tuple[int, int]:
    (first,), _ = _shares(step, step.start, 1)
    (last,), shares = _shares(step, step.start + step.length - 1, 1)
    return int(first), min(step.old_size, int(last) + shares.shape[1]) - int(first)


def resize(source: Pixels, target: Pixels, step: Pass) -> None:
    lines, outputs, bits = np.moveaxis(source, step.axis, 0), np.moveaxis(target, step.axis, 0), _bits(step)
    firsts, shares = _shares(step, step.start, step.length)
    weights = np.trunc(shares * (1 << bits) + np.copysign(0.5, shares)).astype(np.int32)
    for output, first, taps in zip(outputs, firsts - firsts[0], weights, strict=True):
        read = lines[first : first + len(taps)]
        sums = np.einsum("t,tpc->pc", taps[: len(read)], read, dtype=np.int32)
        output[...] = ((sums + (1 << (bits - 1))) >> bits).clip(0, 255)


@lru_cache(maxsize=16)
def _bits(step: Pass) -> int:
    """As many as let the axis's largest weight fit in 16, whatever a crop will keep."""
    bits, block = _MOST_BITS, max(1, _BLOCK_TAPS * min(step.new_size, step.old_size) // step.old_size)
    for start in range(0, step.new_size if step.is_narrow else 0, block):
        largest = _shares(step, start, min(block, step.new_size - start))[1].max()
        while 0.5 + largest * (1 << bits) >= 1 << 15:
            bits -= 1
        if bits == _LEAST_BITS:  # No share reaches 2.
            break
    return bits


def _shares(step: Pass, start: int, length: int) -> tuple[NDArray[np.int64], _Floats]:
    """Each output's first source line, and the shares of the lines from there."""
    # Pillow holds the source's extent as a float.
    scale = (step.old_size if step.is_narrow else float(np.float32(step.old_size))) / step.new_size
    stretch = max(scale, 1.0)
    radius = _RADII[step.filter] * stretch
    centres = (np.arange(start, start + length)[:, None] + 0.5) * scale
    firsts = np.maximum(centres - radius + 0.5, 0).astype(np.int64)
    lines = firsts + np.arange(2 * math.ceil(radius) + 1)
    inside = lines < np.minimum((centres + radius + 0.5).astype(np.int64), step.old_size)
    responses = np.where(inside, _response(step.filter, np.abs((lines - centres + 0.5) * (1 / stretch))), 0)
    # A running sum adds in order, where `sum` would add in pairs.
    return firsts[:, 0], responses / responses.cumsum(1)[:, -1:]


def _response(filter: str, distance: _Floats) -> _Floats:
    if filter == "bilinear":
        return np.maximum(1 - distance, 0)
    if filter == "lanczos":
        return np.where(distance < 3, np.sinc(distance) * np.sinc(distance / 3), 0)
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * -0.5
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))
