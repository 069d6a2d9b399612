"""Generated media that costs a decoder about what a camera's does."""

import io

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image

# Without these, x264's bytes vary with the number of cores, and with AVX-512 from run to run.
_REPEATABLE_X264 = {"threads": "2", "x264-params": "cpu-independent=1"}


def photo_like(height: int, width: int, seed: int = 0) -> NDArray[np.uint8]:
    """Detail at every scale, weaker as it gets finer, with hard-edged regions and a little grain."""
    random = np.random.default_rng(seed)

    def noise(cell: int, channels: int) -> NDArray[np.float32]:
        coarse = random.standard_normal((channels, height // cell + 2, width // cell + 2), np.float32)
        planes = [Image.fromarray(plane).resize((width, height), Image.Resampling.BICUBIC) for plane in coarse]
        return np.stack([np.asarray(plane) for plane in planes], axis=-1)

    colour = 30 * noise(400, 3) + 8 * noise(80, 3)
    regions = 40 * np.sign(noise(240, 1) + 0.2 * noise(40, 1))
    texture = sum(0.9 * cell**0.6 * noise(cell, 1) for cell in (64, 32, 16, 8, 4))
    grain = random.standard_normal((height, width, 1), np.float32)
    return np.asarray((120 + colour + regions + texture + 0.5 * grain).clip(0, 255), np.uint8)


def jpeg(pixels: NDArray[np.uint8]) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=90)
    return file.getvalue()


def h264_720p(frames: int, seed: int = 0, keyframe_every: int = 250) -> bytes:
    """A pan across a scene, with a second one moving in front. The rest is x264's defaults, with B-frames."""
    scene, figure = Image.fromarray(photo_like(1080, 1920, seed)), Image.fromarray(photo_like(240, 320, seed + 100))
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        options = _REPEATABLE_X264 | {"g": str(keyframe_every)}
        stream = container.add_stream("h264", 30, options, height=720, width=1280, pix_fmt="yuv420p")
        for index in range(frames):
            top, left = 180 + 170 * np.sin(index / 70), 320 + 310 * np.cos(index / 110)
            view = scene.resize((1280, 720), box=(left, top, left + 1280, top + 720))
            view.paste(figure, (int(480 + 450 * np.sin(index / 40)), int(240 + 200 * np.cos(index / 25))))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(view))))
        container.mux(stream.encode())
    return file.getvalue()


def looped(mp4: bytes, times: int) -> bytes:
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as output:
        for lap in range(times):
            with av.open(io.BytesIO(mp4), "r") as source:
                track = source.streams.video[0]
                stream = output.streams.video[0] if lap else output.add_stream_from_template(track)
                shift = lap * (track.duration or 0)
                for packet in source.demux(track):
                    if packet.pts is not None and packet.dts is not None:
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        output.mux(packet)
    return file.getvalue()
