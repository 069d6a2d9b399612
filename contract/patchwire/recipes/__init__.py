"""Recipes say what to make of an image or a video. They are frozen, and checked when built."""

from patchwire.recipes._files import from_dict, load, resolve, save, to_dict
from patchwire.recipes._recipe import (
    PRESETS,
    Decode,
    Frames,
    Patches,
    Recipe,
    RecipeLike,
    Resampler,
    frames,
    inkling,
)
from patchwire.recipes._resizing import (
    IMAGE_BUCKETS,
    VIDEO_BUCKETS,
    Cover,
    Filter,
    Fit,
    Resize,
    Resizing,
    Scale,
    Size,
)
from patchwire.recipes._sampling import FrameSampling

__all__ = [
    "IMAGE_BUCKETS",
    "PRESETS",
    "VIDEO_BUCKETS",
    "Cover",
    "Decode",
    "Filter",
    "Fit",
    "FrameSampling",
    "Frames",
    "Patches",
    "Recipe",
    "RecipeLike",
    "Resampler",
    "Resize",
    "Resizing",
    "Scale",
    "Size",
    "frames",
    "from_dict",
    "inkling",
    "load",
    "resolve",
    "save",
    "to_dict",
]
