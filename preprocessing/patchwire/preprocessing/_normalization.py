"""What each byte becomes in a float tensor. Every step is rounded where its reference rounds it."""

from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwire.preprocessing.kernels.interface import Conversion
from patchwire.recipes import Resampler, Values

_ZERO_PADDING = ((0, 0), (0, 1))

SIGNED_UNIT = np.pad(np.tile((np.arange(256, dtype=np.float32) / 255 - 0.5) / 0.5, (3, 1)), _ZERO_PADDING)
"""From -1 to 1, each step in float32."""


@cache
def conversion(mean: tuple[float, ...], std: tuple[float, ...]) -> Conversion:
    """Inkling's `(v * (1/255) - mean) / std`, each step in float32, then bfloat16. Padding is the byte -1."""
    values = np.array([*range(256), -1], np.float32) * np.float32(1 / 255)
    means, deviations = np.array(mean, np.float32), np.array(std, np.float32)
    line = np.array([1 / 255 / deviations.astype(float), -means.astype(float) / deviations], np.float32)
    return Conversion(_bfloat16_bits((values - means[:, None]) / deviations[:, None]), line)


@lru_cache(maxsize=16)
def table(values: Values, resampler: Resampler) -> NDArray[Any]:
    """[3, 257], in the order of operations of the transformers backend that `resampler` belongs to."""
    if values.dtype == "uint8":
        return np.pad(np.tile(np.arange(256, dtype=np.uint8), (3, 1)), _ZERO_PADDING)
    with np.errstate(all="ignore"):
        floats = np.pad(_in_float32(values, resampler == "torchvision"), _ZERO_PADDING)
        return _bfloat16_bits(floats) if values.dtype == "bfloat16" else floats.astype(values.dtype)


def _in_float32(values: Values, is_torchvision: bool) -> NDArray[np.float32]:
    levels, factor = np.tile(np.arange(256, dtype=np.float32), (3, 1)), values.rescale_factor
    if factor is not None and not is_torchvision:
        levels = (levels.astype(np.float64) * factor).astype(np.float32)
    elif factor is not None and values.mean is None:
        levels *= np.float32(factor)
    if values.mean is None:
        return levels
    constants = np.array([values.mean, values.std], np.float32)[:, :, None]
    if factor is not None and is_torchvision:
        constants *= np.float32(1 / factor)  # It rescales these in place of the picture.
    return np.asarray((levels - constants[0]) / constants[1])


def _bfloat16_bits(values: NDArray[Any]) -> NDArray[np.uint16]:
    """From float32 to the nearest, half to even."""
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
