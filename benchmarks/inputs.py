"""The benchmarks' media."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from patchwire.cli._generated import h264_720p, jpeg, photo_like


def photo(height: int = 1080, width: int = 1920) -> bytes:
    return jpeg(photo_like(height, width))


def clip(frames: int, seed: int = 0) -> Path:
    return kept(f"{frames}-frames-{seed}.mp4", partial(h264_720p, frames, seed))


def kept(name: str, make: Callable[[], bytes]) -> Path:
    """Encoding takes longer than the benchmark, so a clip is kept in the environment's folder."""
    path = Path(sys.prefix) / "benchmark-inputs" / name
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(make())
    return path
