"""What each byte becomes in a float tensor."""

from functools import cache

import numpy as np

from patchwire.preprocessing._kernels.interface import Conversion

SIGNED_UNIT = ((np.arange(256, dtype=np.float32) / 255 - 0.5) / 0.5).astype(np.float32)
"""From -1 to 1, each step in float32."""


@cache
def conversion(mean: tuple[float, ...], std: tuple[float, ...]) -> Conversion:
    """`(v * (1/255) - mean) / std`, each step in float32, then bfloat16. Padding is the byte -1."""
    values = np.array([*range(256), -1], np.float32) * np.float32(1 / 255)
    means, deviations = np.array(mean, np.float32), np.array(std, np.float32)
    bits = ((values - means[:, None]) / deviations[:, None]).view(np.uint32)
    table = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # To the nearest bfloat16, half to even.
    line = np.array([1 / 255 / deviations.astype(float), -means.astype(float) / deviations], np.float32)
    return Conversion(table.astype(np.uint16), line)
