"""Media as messages."""

import math
from typing import IO

from patchwire._source import Source
from patchwire.errors import InvalidArgument
from patchwire.v1 import preprocessing_pb2 as pb


def media_to_message(source: Source, *, upload: bool) -> pb.Media:
    return pb.Media(
        data=None if upload else bytes(source.read()),
        upload_bytes=source.size if upload else None,
        name=source.name,
        pixel_shape=source.pixel_shape,
        frame_bytes=source.frame_bytes,
    )


def media_from_message(message: pb.Media, upload: IO[bytes] | None) -> Source:
    content = upload or message.data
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
