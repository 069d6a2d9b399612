"""Files that both engines are given."""

import itertools
import os
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image

from tests.support import media, vectors


def images():
    exif = Image.Exif()
    exif[0x0112] = 6
    pixels = vectors.picture(217, 333)
    yield media.encode(pixels, "JPEG")
    yield media.encode(pixels, "JPEG", exif=exif)
    yield media.encode(np.dstack([pixels, pixels[..., 0]]))
    yield media.encode(pixels[..., 0].astype(np.uint16) * 2)
    yield media.encode(vectors.picture(9, 14))
    if "PATCHWIRE_CORPUS" in os.environ:
        yield from (path.read_bytes() for path in sorted(Path(os.environ["PATCHWIRE_CORPUS"]).glob("photos/compact*")))


def videos(height=48, width=64):
    """Lengths and rates at which the rules round differently, and one whose rate varies."""
    for count, rate in ((3, 25), (90, 25), (45, 30), (301, Fraction(30000, 1001)), (130, 10), (700, 24)):
        yield media.video(media.moving_frames(count, height, width), rate=rate, options={"preset": "ultrafast"})
    ticks = list(itertools.accumulate([1, 1, 2, 5] * 20))
    yield media.video(media.moving_frames(80, height, width), ticks=ticks)
    yield media.video(media.moving_frames(77, height, width), container="matroska", rate=Fraction(24000, 1001))


def transparent_video():
    frames = [np.dstack([frame, frame[..., 0]]) for frame in media.moving_frames(8)]
    return media.transparent_video(frames, "libvpx-vp9", "webm", "yuva420p")
