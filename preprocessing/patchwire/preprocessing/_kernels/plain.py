"""The kernels in Pillow and NumPy: what runs without the C extension, and the oracle for its tests."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from patchwire.preprocessing._kernels.interface import Conversion, Pass, Pixels

_PADDING = 256
_STRIP_PIXELS = 1 << 24


class PlainKernels:
    name = "plain"

    def reads(self, step: Pass) -> tuple[int, int]:
        return 0, step.old_size

    def resize(self, source: Pixels, target: Pixels, step: Pass) -> None:
        # One axis a call, so the order of passes is the recipe's whatever Pillow's version.
        # Pillow makes the lines that a crop drops too, so strips bound what that takes.
        across = 1 - step.axis
        thickness = max(1, _STRIP_PIXELS // step.new_size)
        for start in range(0, source.shape[across], thickness):
            strip = (slice(None),) * across + (slice(start, start + thickness),)
            image = Image.fromarray(source[strip])
            size = (step.new_size, image.height) if step.axis else (image.width, step.new_size)
            resized = np.asarray(image.resize(size, Image.Resampling[step.filter.upper()]))
            target[strip] = resized[step.along(step.start, step.length)]

    def patchify(self, source: Pixels, patches: NDArray[np.uint16], conversion: Conversion) -> None:
        _, columns, patch_size, _, _ = patches.shape
        band = np.empty((patch_size, columns * patch_size, 3), np.uint16)
        for row, target in enumerate(patches):
            pixels = source[row * patch_size : (row + 1) * patch_size]
            for channel, table in enumerate(conversion.table):
                band[..., channel] = table[_PADDING]
                band[: len(pixels), : pixels.shape[1], channel] = table.take(pixels[..., channel])
            target[...] = band.reshape(patch_size, columns, patch_size, 3).swapaxes(0, 1)

    def to_planes(self, source: Pixels, planes: NDArray[np.float32], table: NDArray[np.float32]) -> None:
        planes[...] = table.take(source.transpose(2, 0, 1))

    def copy(self, source: Pixels, target: Pixels) -> None:
        target[...] = source
