"""Encodes the files that tests use, and decodes them the plain way."""

import contextlib
import functools
import io
import struct
import zlib
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from tests.support.vectors import picture


def encode(image, format="PNG", **options):
    file = io.BytesIO()
    if format == "PNG":
        options.setdefault("compress_level", 1)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file, format, **options)
    return file.getvalue()


def pillow_rgb(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def moving_frames(count, height=48, width=64):
    """Each differs from the rest, and is like enough to its neighbours for an encoder to predict it."""
    scene = picture(height + 64, width + 64)
    for index in range(count):
        top, left = abs(index % 126 - 63), abs(index * 3 % 122 - 61)
        frame = scene[top : top + height, left : left + width].copy()
        frame[:8, :8] = index % 256, index // 256 * 32 % 256, 0
        yield frame


def for_x265(options, frame_count):
    """With B-frames and under three frames, x265 takes the decoding times from memory that it has not set."""
    parts = ["log-level=none:pools=1", options.get("x265-params"), "bframes=0" * (frame_count < 3)]
    return options | {"x265-params": ":".join(filter(None, parts))}


def video(frames, codec="libx264", container="mp4", *, pix_fmt="yuv420p", options=None, ticks=None, **settings):
    """`ticks` are the frames' times in frame periods. `prepare(stream)` runs before the first frame."""
    file, rate = io.BytesIO(), settings.get("rate", 25)
    options = {"threads": "1", **(options or {})}  # By default the count follows the cores, and the bytes with it.
    if codec == "libx264":
        # With AVX-512 x264's bytes depend on what its memory held before, unless it is told to match other processors.
        options["x264-params"] = ":".join(filter(None, ["cpu-independent=1", options.get("x264-params")]))
    if codec == "libx265":
        options = for_x265(options, len(frames := list(frames)))
    with av.open(file, "w", format=container, container_options=settings.get("muxer", {})) as output:
        stream = output.add_stream(codec, rate=rate, options=options)
        for index, pixels in enumerate(frames):
            if index == 0:
                stream.height, stream.width, stream.pix_fmt = *pixels.shape[:2], pix_fmt
                settings.get("prepare", lambda _: None)(stream)
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = index if ticks is None else ticks[index], 1 / Fraction(rate)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def transparent_video(frames, codec, container, pix_fmt, **options):
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=10, options={"threads": "1", **options})
        stream.height, stream.width, stream.pix_fmt = *frames[0].shape[:2], pix_fmt
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgba")
            frame.pts, frame.time_base = index, Fraction(1, 10)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def lossless(frames):
    return video(frames, "ffv1", "matroska", pix_fmt="bgr0")


@functools.cache
def clip(count=30, height=48, width=64):
    return video(moving_frames(count, height, width), options={"g": "12", "bf": "2"})


@functools.cache
def endless_clip():
    """Few bytes, one keyframe and minutes of decoding: the same few packets over and over."""
    frames = (np.zeros((1088, 1920, 3), np.uint8) for _ in range(17))
    seed = video(frames, options={"preset": "ultrafast", "x264-params": "keyint=infinite:scenecut=0"})
    file = io.BytesIO()
    repeat(seed, 6000, file, first_only_once=True)
    return file.getvalue()


def repeat(data, times, file, first_only_once=False):
    """Makes a long MP4 at 25 frames a second out of a short one that has no B-frames."""
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", format="mp4") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        packets = [(bytes(packet), packet.is_keyframe) for packet in source.demux() if packet.size]
        for index, (payload, is_keyframe) in enumerate(packets + packets[first_only_once:] * (times - 1)):
            packet = av.Packet(payload)
            packet.pts = packet.dts = index
            packet.time_base, packet.stream, packet.is_keyframe = Fraction(1, 25), stream, is_keyframe
            output.mux(packet)


def decode_in_sequence(data, reuse_buffers=True):
    """The definition of a video's frames, and their times."""
    pixels, times, held = [], [], []
    with av.open(io.BytesIO(data)) as container:
        stream = container.streams.video[0]
        stream.thread_count = 1
        for packet in container.demux(stream):
            with contextlib.suppress(av.FFmpegError):
                for frame in packet.decode():
                    pixels.append(frame.to_ndarray(format="rgb24").copy())
                    times.append(frame.time)
                    held += [] if reuse_buffers else [frame]
    return pixels, times


def remux(data, container, edit=lambda packets: packets, **muxer):
    """Copies the packets that `edit` returns into another file, as cutting tools do."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", format=container, container_options=muxer) as output:
        stream = output.add_stream_from_template(source.streams.video[0], opaque=True)
        for packet in edit([packet for packet in source.demux(video=0) if packet.size]):
            packet.stream = stream
            output.mux(packet)
    return file.getvalue()


def png_header(height, width):
    data = bytearray(encode(picture(40, 50)))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


def any_side(random):
    """Leans on the sizes at which vector code changes course."""
    return int(
        random.choice(
            [1, random.integers(1, 13), random.choice([15, 16, 17, 31, 32, 33, 63, 64, 65]), random.integers(1, 300)]
        )
    )


def any_pixels(random, height, width):
    """Black and white noise drives the sums past both ends of a byte."""
    levels = np.arange(256) if random.random() < 0.5 else [0, 255]
    return random.choice(levels, (height, width, 3)).astype(np.uint8)


def awkward_pictures(folder):
    """Files that decoders disagree on: transparent, deep, turned and CMYK ones."""
    pixels, exif = np.random.default_rng(0).integers(0, 256, (40, 60, 4), np.uint8), Image.Exif()
    exif[0x0112] = 6
    clear = Image.fromarray(pixels)
    for name, image, options in [
        ("clear.png", clear, {}),
        ("keyed.png", clear.convert("P"), {}),
        ("grey.png", clear.convert("LA"), {"exif": exif}),
        ("deep.png", Image.fromarray(pixels[..., 0] * np.uint16(200)), {}),
        ("turned.jpg", clear.convert("RGB"), {"exif": exif}),
        ("cmyk.jpg", clear.convert("CMYK"), {}),
        ("turned.webp", clear, {"exif": exif}),
    ]:
        image.save(folder / name, **options)
        yield folder / name
