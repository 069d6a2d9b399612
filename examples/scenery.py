"""Draws a picture and a clip, so that the examples need no files."""

import io

import av
import numpy as np
from PIL import Image, ImageDraw

# Without these, x264's bytes vary with the number of cores, and with AVX-512 from run to run.
REPEATABLE_X264 = {"threads": "1", "x264-params": "cpu-independent=1"}


def landscape(height: int, width: int, time_of_day: float = 0.35) -> Image.Image:
    """Hills under a sun that crosses the sky as `time_of_day` goes from 0 to 1."""
    down = np.linspace(0, 1, height)[:, None, None]
    sky = (1 - down) * np.array([40, 90, 170]) + down * np.array([255, 200, 150])
    image = Image.fromarray(sky.astype(np.uint8)).resize((width, height))
    pen = ImageDraw.Draw(image)
    sun = width * (0.1 + 0.8 * time_of_day), height * (0.55 - 0.35 * np.sin(np.pi * time_of_day))
    pen.circle(sun, height / 12, (255, 240, 190))
    across = np.linspace(0, 1, 200)
    for depth, colour in enumerate([(105, 125, 150), (70, 110, 100), (40, 80, 55)]):
        ridge = 0.6 + 0.11 * depth + 0.05 * np.sin(7 * across + 2 * depth) + 0.02 * np.sin(23 * across + depth)
        pen.polygon([(0, height), *zip(across * width, ridge * height, strict=True), (width, height)], colour)
    return image


def jpeg(height: int = 1080, width: int = 1920) -> bytes:
    file = io.BytesIO()
    landscape(height, width).save(file, "JPEG", quality=90)
    return file.getvalue()


def mp4(frames: int = 60, height: int = 360, width: int = 640, grey: bool = False) -> bytes:
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", 30, REPEATABLE_X264, height=height, width=width, pix_fmt="yuv420p")
        for index in range(frames):
            picture = landscape(height, width, index / frames).convert("L" if grey else "RGB")
            container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode())
    return file.getvalue()
