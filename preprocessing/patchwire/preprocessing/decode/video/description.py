"""What a video's first frame says about all of them."""

import math
import struct

import av

from patchwire.internal.inputs import Payload
from patchwire.preprocessing.decode.source import UPRIGHT, Description, Orientation
from patchwire.preprocessing.decode.video.display import Display
from patchwire.preprocessing.decode.video.track import Track
from patchwire.recipes import Decode, Size


def describe(source: Payload, track: Track, frame: av.VideoFrame, rules: Decode) -> tuple[Description, Display]:
    description = Description(f"{track.codec_name} in {track.container_name}", Size(frame.height, frame.width))
    description.steps.append(f"converted {frame.format.name} to 8-bit RGB")
    orientation = _orientation(frame, description) if rules.apply_orientation else UPRIGHT
    return description, Display(source, track, frame, orientation, rules, description)


def _orientation(frame: av.VideoFrame, description: Description) -> Orientation:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return UPRIGHT
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
    degrees = round(math.degrees(math.atan2(b, a)))
    if degrees % 90:
        description.warn(f"the video asks for a turn of {degrees}°, and got the nearest quarter turn")
    return Orientation.from_matrix(a, b, c, d)
