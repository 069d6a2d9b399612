"""What a video's first frame says about all of them."""

import math
import struct

import av

from patchwire.preprocessing.decode.source import UPRIGHT, Description, Orientation
from patchwire.preprocessing.decode.video.track import Track
from patchwire.recipes import Decode, Size

_HDR_TRANSFERS = {16: "PQ", 18: "HLG"}
_WIDE_PRIMARIES = {8: "film", 9: "BT.2020", 10: "XYZ", 11: "DCI-P3", 12: "Display P3"}


def describe(track: Track, frame: av.VideoFrame, rules: Decode) -> tuple[Description, Orientation]:
    description = Description(f"{track.codec_name} in {track.container_name}", Size(frame.height, frame.width))
    description.steps.append(f"converted {frame.format.name} to 8-bit RGB")
    if transfer := _HDR_TRANSFERS.get(frame.color_trc):
        description.warn(f"the video is HDR ({transfer}) and is not tone-mapped, so its colours will look flat")
    elif primaries := _WIDE_PRIMARIES.get(frame.color_primaries):
        description.warn(f"the video has a wide gamut ({primaries}) and is not converted, so it will look pale")

    orientation = _orientation(frame, description) if rules.apply_orientation else UPRIGHT
    description.size = orientation.size(description.size)
    description.steps += orientation.steps
    ratio = track.stream.sample_aspect_ratio or 1
    description.pixel_aspect_ratio = float(1 / ratio if orientation.swap_axes else ratio)
    return description, orientation


def _orientation(frame: av.VideoFrame, description: Description) -> Orientation:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return UPRIGHT
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
    degrees = round(math.degrees(math.atan2(b, a)))
    if degrees % 90:
        description.warn(f"the video asks for a turn of {degrees}°, and got the nearest quarter turn")
    return Orientation.from_matrix(a, b, c, d)
