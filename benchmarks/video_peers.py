"""The usual ways to sample frames and to build a training sample, on one thread unless they are given more."""

from collections.abc import Iterable
from pathlib import Path

import av
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageFilter
from torchcodec.decoders import VideoDecoder
from torchvision.transforms import functional, v2

BILINEAR = Image.Resampling.BILINEAR
BUCKET = 352, 624


def uniform(count: int, total: int) -> list[int]:
    return [round(step * (total - 1) / (count - 1)) for step in range(count)]


def torchcodec_frames(path: Path, count: int, threads: int = 1) -> NDArray[np.uint8]:
    decoder = VideoDecoder(path, seek_mode="exact", dimension_order="NHWC", num_ffmpeg_threads=threads)
    return decoder.get_frames_at(uniform(count, len(decoder))).data.numpy()


def torchcodec_at(path: Path, indices: Iterable[int]) -> NDArray[np.uint8]:
    return VideoDecoder(path, dimension_order="NHWC").get_frames_at(list(indices)).data.numpy()


def torchvision_resized(path: Path, size: tuple[int, int]) -> NDArray[np.uint8]:
    """Decoded by Pillow, and resized on as many threads as torch has."""
    pixels = v2.functional.pil_to_tensor(Image.open(path))
    return v2.functional.resize(pixels[None], list(size)).permute(0, 2, 3, 1).numpy()


def pyav_covered(path: Path, count: int) -> list[Image.Image]:
    """Decodes every frame, believes the header's count, and converts only the wanted ones."""
    with av.open(path) as container:
        stream = container.streams.video[0]
        stream.thread_count = 1
        wanted = set(uniform(count, stream.frames))
        frames = (frame for index, frame in enumerate(container.decode(stream)) if index in wanted)
        return [_cover(Image.fromarray(frame.to_ndarray(format="rgb24"))) for frame in frames]


def pyav_sample(source: Path, target: Path, reference: Path, count: int) -> dict[str, NDArray]:
    sequence = np.stack(pyav_covered(source, count))
    tensors = [functional.normalize(functional.to_tensor(frame), 0.5, 0.5) for frame in pyav_covered(target, count)]
    return {
        "target_pixels": torch.stack(tensors, dim=1).numpy(),
        "source_sequence": sequence,
        "source_first_frame": sequence[0],
        "source_sampled_frames": sequence[np.linspace(0, count - 1, 6).astype(int)],
        "reference_image": fit(reference),
    }


def _cover(image: Image.Image) -> Image.Image:
    """For a picture wider than the bucket."""
    height, width = BUCKET
    resized = image.resize((int(image.width * height / image.height), height), BILINEAR)
    left = round((resized.width - width) / 2)
    return resized.crop((left, 0, left + width, height))


def fit(path: Path) -> NDArray[np.uint8]:
    """For a picture taller than the bucket."""
    image = Image.open(path).convert("RGB")
    height, width = BUCKET
    sharp = image.resize((round(image.width * (height / image.height)), height), BILINEAR)
    left = (width - sharp.width) // 2
    extended = Image.fromarray(np.pad(sharp, ((0, 0), (left, width - sharp.width - left), (0, 0)), mode="edge"))
    blurred = extended.filter(ImageFilter.GaussianBlur(0.03 * width))
    blurred.paste(sharp, (left, 0))
    return np.asarray(blurred)
