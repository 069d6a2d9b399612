"""Media in HDR and wide gamuts, made from sRGB colours by the formulas and the matrices that the standards print."""

import io
import struct
import zlib

import av
import numpy as np

from tests.support import media

PQ, HLG, SRGB = 16, 18, 13
BT2020, DISPLAY_P3 = 9, 12
FROM_SRGB = {
    BT2020: np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]),
    DISPLAY_P3: np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]]),
}
SRGB_CORNERS = ((0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141))
P3_CORNERS = ((0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841))
PATCHES = np.uint8([[(170, 40, 40), (40, 160, 60)], [(40, 70, 170), (118, 118, 118)]])
"""All are below the knee of the tone curve."""


def chart(height=64, width=96):
    return PATCHES.repeat(height // 2, 0).repeat(width // 2, 1)


def error(frame, expected=PATCHES):
    """The largest at the middles of the chart's patches."""
    height, width = frame.shape[:2]
    return np.abs(frame[height // 4 :: height // 2, width // 4 :: width // 2].astype(int) - expected).max()


def pq(nits):
    power = (np.asarray(nits) / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def signal(pixels, transfer, primaries=BT2020):
    """From 0 to 1, with sRGB's white at 203 nits."""
    unit = pixels / 255
    light = np.where(unit < 0.04045, unit / 12.92, ((unit + 0.055) / 1.055) ** 2.4) @ FROM_SRGB[primaries].T
    if transfer == PQ:
        return pq(203 * light)
    if transfer == HLG:
        shown = light * 0.203
        scene = shown * (shown @ [0.2627, 0.678, 0.0593]).clip(1e-9)[..., None] ** (1 / 1.2 - 1)
        logarithm = 0.17883277 * np.log((12 * scene - 0.28466892).clip(1e-9)) + 0.55991073
        return np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithm)
    return np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def samples(unit, bits):
    return np.rint(unit * ((1 << bits) - 1)).astype(np.uint16 if bits > 8 else np.uint8)


def video(units, codec="ffv1", container="matroska", pix_fmt="yuv420p10le", options=None, matrix=BT2020, **tags):
    """`units` are frames of RGB from 0 to 1. Without a `colorspace` among the tags, the matrix is not named."""
    file, is_full = io.BytesIO(), tags.get("color_range") == 2
    options = {"threads": "1", **(options or {})}
    if codec == "libx265":
        options = media.for_x265(options, len(units := list(units)))
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=25, options=options)
        for unit in units:
            if not stream.codec_context.is_open:
                stream.height, stream.width, stream.pix_fmt = *unit.shape[:2], pix_fmt
                for name, value in tags.items():
                    setattr(stream.codec_context, name, value)
            frame = av.VideoFrame.from_ndarray(samples(unit, 16), "rgb48le")
            frame = frame.reformat(format=pix_fmt, dst_colorspace=matrix, dst_color_range=1 + is_full)
            frame.colorspace = tags.get("colorspace", 2)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def profile(corners, code_points=None):
    """An ICC profile with these primaries and sRGB's curve."""

    def fixed(numbers):
        return struct.pack(f">{len(numbers)}i", *(round(65536 * each) for each in numbers))

    white = fixed((0.9642, 1, 0.8249))
    curve = b"para\0\0\0\0\0\3\0\0" + fixed((2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045))
    tags = {b"wtpt": b"XYZ \0\0\0\0" + white}
    for name, corner in zip((b"r", b"g", b"b"), corners, strict=True):
        tags |= {name + b"XYZ": b"XYZ \0\0\0\0" + fixed(corner), name + b"TRC": curve}
    if code_points:
        tags[b"cicp"] = b"cicp\0\0\0\0" + bytes((*code_points, 0, 1))
    table, start = len(tags).to_bytes(4), 132 + 12 * len(tags)
    for name, data in tags.items():
        table, start = table + struct.pack(">4s2I", name, start, len(data)), start + len(data)
    head = struct.pack(">I4x4s12s12x4s28x12s48x", start, b"\4\x40\0\0", b"mntrRGB XYZ ", b"acsp", white)
    return head + table + b"".join(tags.values())


def chunk(kind, data, is_sound=True):
    return len(data).to_bytes(4) + kind + data + (zlib.crc32(kind + data) ^ (not is_sound)).to_bytes(4)


def with_chunk(png, added, is_late=False):
    at = len(png) - 12 if is_late else png.index(b"IDAT") - 4
    return png[:at] + added + png[at:]


def still(format, unit, transfer, primaries=BT2020):
    """`unit` may have alpha."""
    import imagecodecs
    import pillow_heif

    if format == "AVIF":
        tags = {"primaries": primaries, "transfer": transfer, "matrix": BT2020, "pixelformat": "yuv420"}
        return imagecodecs.avif_encode(samples(unit, 10), 90, speed=10, bitspersample=10, numthreads=1, **tags)
    if format == "HEIC":
        tags = {"color_primaries": primaries, "transfer_characteristics": transfer, "matrix_coefficients": BT2020}
        heif = pillow_heif.from_bytes("RGBA"[: unit.shape[2]] + ";16", unit.shape[1::-1], samples(unit, 16).tobytes())
        heif.save(file := io.BytesIO(), quality=90, enc_params={"preset": "ultrafast"}, **tags)
        return file.getvalue()
    png = imagecodecs.png_encode(samples(unit, 8 if format == "PNG8" else 16), 1)
    return with_chunk(png, chunk(b"cICP", bytes((primaries, transfer, 0, 1))))
