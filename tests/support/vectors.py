"""The recorded answers, and the pictures that they were recorded from."""

import hashlib
import json
from pathlib import Path

import numpy as np


def load(name):
    return json.loads((Path(__file__).parent.parent / "vectors" / f"{name}.json").read_text())


def picture(height, width, k=0):
    y, x = np.ogrid[:height, :width]
    plane = (3 * x * x + 5 * y * y + 7 * x * y) // 64 + 31 * k
    return ((plane[..., None] + 97 * np.arange(3)) % 256).astype(np.uint8)


def digest(array):
    return {
        "shape": list(array.shape),
        "dtype": array.dtype.name,
        "sha256": hashlib.sha256(array.tobytes()).hexdigest(),
    }
