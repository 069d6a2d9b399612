"""Small sound files of every format, and seeded ways to damage them."""

import functools
import io
import os

import pillow_heif
from PIL import Image, ImageCms

from tests.support import media
from tests.support.vectors import picture

ROUNDS = int(os.environ.get("PARSING_ROUNDS", "300"))
SEED = int(os.environ.get("PARSING_SEED", "0"))

PICTURES = [
    "JPEG",
    "PNG",
    "WebP",
    "AVIF",
    "BMP",
    "TIFF",
    "moving GIF",
    "moving PNG",
    "keyed PNG",
    "progressive JPEG",
    "HEIC",
]
VIDEOS = [
    ("libx264", "mp4"),
    ("libx264", "mpegts"),
    ("libx264", "flv"),
    ("libx264", "h264"),
    ("libx265", "matroska"),
    ("libx265", "hevc"),
    ("mpeg4", "avi"),
    ("mpeg4", "asf"),
    ("mpeg2video", "mpegts"),
    ("libvpx", "webm"),
    ("libvpx-vp9", "webm"),
    ("libsvtav1", "mp4"),
]
NAMES = PICTURES + [f"{codec} in {container}" for codec, container in VIDEOS]


def seeds(count):
    """Each PARSING_SEED has seeds of its own."""
    return range(SEED * 10**7, SEED * 10**7 + count)


def mutated(data, draw):
    data = bytearray(data)
    for _ in range(draw.choice([1, 1, 2, 6])):
        at = draw.randrange(min(len(data), draw.choice([40, 300, len(data)])) or 1)
        patch = draw.choice([draw.randbytes(1), draw.randbytes(4), b"\xff" * 4, bytes(4), b"\x7f\xff\xff\xff"])
        data[at : at + draw.choice([len(patch), len(patch), 0, 9])] = patch
    return bytes(data[: draw.randrange(len(data) or 1)] if draw.random() < 0.2 else data)


@functools.cache
def files():
    """By their NAMES."""
    exif, image, heic = Image.Exif(), Image.fromarray(picture(40, 48)), io.BytesIO()
    exif[0x0112] = 6
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    found = {name: media.encode(image, name, exif=exif.tobytes()) for name in ("JPEG", "PNG", "WebP", "AVIF")}
    found |= {name: media.encode(image, name) for name in ("BMP", "TIFF")}
    found |= {
        f"moving {name}": media.encode(image, name, save_all=True, append_images=[image.rotate(90)])
        for name in ("GIF", "PNG")
    }
    found["keyed PNG"] = media.encode(image, transparency=(1, 2, 3))
    found["progressive JPEG"] = media.encode(image, "JPEG", progressive=True, icc_profile=profile)
    pillow_heif.from_pillow(image).save(heic, enc_params={"preset": "ultrafast"})
    found["HEIC"] = heic.getvalue()
    for codec, container in VIDEOS:
        found[f"{codec} in {container}"] = media.video(media.moving_frames(6, 64, 64), codec, container)
    assert [*found] == NAMES
    return found
