"""Small sound files of every format, and seeded ways to damage them."""

import functools
import io

import pillow_heif
from PIL import Image, ImageCms

from tests.support import media
from tests.support.vectors import picture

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


@functools.cache
def files():
    """By a name such as "PNG" or "libx264 in mp4"."""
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
    return found
