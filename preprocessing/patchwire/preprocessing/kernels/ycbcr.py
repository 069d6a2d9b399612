"""A JPEG's 4:2:0 planes: half the bytes of its RGB, which follows from them exactly."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from patchwire.recipes import Size

_MATRIX = np.array([[0, -22554, 116130], [91881, -46802, 0]], np.int32)
"""From Cb and Cr to red, green and blue, with libjpeg's 16 fraction bits."""


class Ycbcr(NamedTuple):
    samples: NDArray[np.uint8]
    """Y, with both sides rounded up to even, and then Cb and Cr at half that height and width."""
    size: Size

    @staticmethod
    def shape_for(size: Size) -> tuple[int, int]:
        return 3 * -(-size.height // 2), 2 * -(-size.width // 2)

    def to_rgb(self) -> NDArray[np.uint8]:
        """What the C kernel is held to."""
        rows = len(self.samples) // 3
        chroma = self.samples[2 * rows :].reshape(2, rows, -1).astype(np.int32) - 128
        for axis in (1, 2):
            places = np.arange(2 * chroma.shape[axis])
            following = places // 2 + np.where(places % 2, 1, -1)
            chroma = 3 * chroma.take(places // 2, axis) + chroma.take(following, axis, mode="clip")
        chroma = (chroma + 8 - places % 2) >> 4
        rgb = self.samples[: 2 * rows, :, None] + ((np.moveaxis(chroma, 0, -1) @ _MATRIX + (1 << 15)) >> 16)
        return np.asarray(rgb[: self.size.height, : self.size.width].clip(0, 255), np.uint8)
