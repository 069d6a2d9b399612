"""The bilinear resize of `torchvision.transforms.functional`, which works in float32 where its v2 stays in bytes.

Each step rounds as torch's x86 builds do, since a sum that is a hair from a half would otherwise become another byte.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from patchwire.preprocessing.kernels.interface import Blends, Pixels


@lru_cache(maxsize=8)
def bilinear(old_size: int, new_size: int, start: int, length: int) -> Blends:
    """For `length` lines of the new size, from `start`."""
    scale = np.float32(old_size) / np.float32(new_size)
    support = max(scale, np.float32(1))
    centres = (float(scale) * (np.arange(start, start + length) + 0.5)).astype(np.float32)
    first, end = (((centres + side).astype(float) + 0.5).astype(int).clip(0, old_size) for side in (-support, support))
    lines = first[:, None] + np.arange((end - first).max())
    distances = ((lines.astype(np.float32) - centres[:, None]).astype(float) + 0.5) * float(np.float32(1) / support)
    weights = np.maximum(1 - abs(distances.astype(np.float32)), 0) * (lines < end[:, None])
    return Blends(np.stack([first, end - first], 1).astype(np.int32), weights / weights.cumsum(1)[:, -1:])


def resize(source: Pixels, target: Pixels, rows: Blends, columns: Blends) -> None:
    across = _blended(source.swapaxes(0, 1), columns).swapaxes(0, 1)
    target[...] = np.rint(_blended(across, rows))


def _blended(lines: NDArray[np.uint8 | np.float32], blends: Blends) -> NDArray[np.float32]:
    sums = np.zeros((len(blends.spans), *lines.shape[1:]), np.float32)
    for line, (first, count), weights in zip(sums, blends.spans, blends.weights, strict=True):
        for tap in range(count):
            # After the first tap, torch multiplies four at a time, and does the rest by fused multiply-add.
            product = np.multiply(lines[first + tap], weights[tap], dtype=np.float64)
            line[...] = line + (product if tap > (count - 1) // 4 * 4 else product.astype(np.float32))
    return sums
