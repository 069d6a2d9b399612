"""Media as messages."""

import math
from typing import IO

from patchwire._source import Source
from patchwire.errors import InvalidArgument
from patchwire.v1 import preprocessing_pb2 as pb


def describe_media(message: pb.Media, source: Source) -> None:
    """Fills in all but the content."""
    message.name = source.name
    if source.pixel_shape or source.frame_bytes:
        message.pixel_shape[:], message.frame_bytes[:] = source.pixel_shape, source.frame_bytes


def media_from_message(message: pb.Media, apart: IO[bytes] | bytes | None) -> Source:
    """`apart` is the content, if that came outside the message."""
    content = apart or message.data
    size = len(content) if isinstance(content, bytes) else message.upload_bytes
    shape, lengths = tuple(message.pixel_shape), tuple(message.frame_bytes)
    if shape and (lengths or len(shape) not in (3, 4) or shape[-1] != 3 or math.prod(shape) != size):
        raise InvalidArgument(
            f"pixel_shape is {list(shape[:8])}, but it must be [H, W, 3] or [F, H, W, 3], "
            f"match the content's {size} bytes, and come without frame_bytes",
            "INVALID_MEDIA",
        )
    if lengths and sum(lengths) != size:
        raise InvalidArgument(
            f"frame_bytes adds up to {sum(lengths)}, but it must match the content's {size} bytes",
            "INVALID_MEDIA",
        )
    return Source(content, size, message.name[-300:], shape, lengths)
