"""Generated media that costs a decoder about what a camera's does."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image


def photo_like(height: int, width: int, seed: int = 0) -> NDArray[np.uint8]:
    """Detail at every scale, weaker as it gets finer, with hard-edged regions and a little grain."""
    random = np.random.default_rng(seed)

    def noise(cell: int, channels: int) -> NDArray[np.float32]:
        coarse = random.standard_normal((channels, height // cell + 2, width // cell + 2), np.float32)
        planes = [Image.fromarray(plane).resize((width, height), Image.Resampling.BICUBIC) for plane in coarse]
        return np.stack([np.asarray(plane) for plane in planes], axis=-1)

    colour = 30 * noise(400, 3) + 8 * noise(80, 3)
    regions = 40 * np.sign(noise(240, 1) + 0.2 * noise(40, 1))
    texture = sum(0.9 * cell**0.6 * noise(cell, 1) for cell in (64, 32, 16, 8, 4))
    grain = random.standard_normal((height, width, 1), np.float32)
    return (120 + colour + regions + texture + 0.5 * grain).clip(0, 255).astype(np.uint8)


def jpeg_1080p() -> bytes:
    file = io.BytesIO()
    Image.fromarray(photo_like(1080, 1920)).save(file, "JPEG", quality=90)
    return file.getvalue()
