"""What Pillow's PNG reader leaves out or gets only by decoding."""

import struct
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin

from patchwire.internal.inputs import Payload

_BIT_DEPTH_OFFSET = 24
_ORIENTATION_KEYWORDS = (b"Raw profile type exif\0", b"XML:com.adobe.xmp\0", b"exif\0")


def bit_depth(source: Payload) -> int:
    return source.read(_BIT_DEPTH_OFFSET, 1)[0]


def read_late_metadata(source: Payload, image: Image.Image) -> None:
    """Adds to `image.info` the EXIF and XMP that follow the pixels, without decoding those."""
    with source.open() as file:
        reader = PngImagePlugin.PngStream(file)
        for kind, offset, length in _chunks(source):
            is_text = kind in (b"tEXt", b"zTXt", b"iTXt")
            if kind == b"eXIf" or (is_text and bytes(source.read(offset, 32)).startswith(_ORIENTATION_KEYWORDS)):
                file.seek(offset)
                reader.call(kind, offset, length)
        image.info.update(reader.im_info)


def keyed_pixels(source: Payload, image: Image.Image) -> NDArray[np.bool_] | None:
    """Where a grey or RGB picture has its transparent colour, compared at the file's own bit depth."""
    if "transparency" not in image.info or image.mode == "P":
        return None
    offset = next(offset for kind, offset, _ in _chunks(source) if kind == b"tRNS")
    depth = bit_depth(source)
    key = np.frombuffer(source.read(offset, 6 if image.mode == "RGB" else 2), ">u2") & ((1 << depth) - 1)
    samples = np.asarray(image.convert("L") if image.mode == "1" else image)
    if depth < 8:
        key = key * (255 // ((1 << depth) - 1))
    elif depth == 16 and image.mode == "RGB":
        samples = samples.astype(np.uint16) << 8 | _low_bytes(source, image.tell())
    keyed: NDArray[np.bool_] = (np.atleast_3d(samples) == key).all(axis=2)
    return keyed


def _low_bytes(source: Payload, frame: int) -> NDArray[np.uint8]:
    # Pillow keeps the high byte of 16-bit colour. Told that the order is the other, it keeps the low one.
    image = PngImagePlugin.PngImageFile(source.open())
    assert image.png is not None
    image.png.im_rawmode = "RGB;16L"
    image.tile = [tile._replace(args="RGB;16L") for tile in image.tile]
    image.seek(frame)
    return np.asarray(image)


def _chunks(source: Payload) -> Iterator[tuple[bytes, int, int]]:
    """Each chunk's kind, and the offset and length of its data."""
    offset, kind = 8, b""
    while offset + 8 <= source.size and kind != b"IEND":
        length, kind = struct.unpack(">I4s", source.read(offset, 8))
        yield kind, offset + 8, length
        offset += length + 12
