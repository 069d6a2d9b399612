"""Recipes say what to make of an image or a video. They are frozen, and checked when built."""

from patchwire.recipes._files import from_dict, load, resolve, save, to_dict
from patchwire.recipes._layouts import Dtype, Frames, Layout, MergedPatches, Patches, Planes, Values
from patchwire.recipes._pretrained import FrameRule, from_pretrained
from patchwire.recipes._recipe import PRESETS, Decode, Recipe, RecipeLike, Resampler, frames, inkling
from patchwire.recipes._resizing import (
    IMAGE_BUCKETS,
    VIDEO_BUCKETS,
    Cover,
    Filter,
    Fit,
    Resize,
    Resizing,
    Scale,
    ShortestEdge,
    Size,
    SmartResize,
)
from patchwire.recipes._sampling import EngineSampling, FrameSampling, Sampling

__all__ = [
    "IMAGE_BUCKETS",
    "PRESETS",
    "VIDEO_BUCKETS",
    "Cover",
    "Decode",
    "Dtype",
    "EngineSampling",
    "Filter",
    "Fit",
    "FrameRule",
    "FrameSampling",
    "Frames",
    "Layout",
    "MergedPatches",
    "Patches",
    "Planes",
    "Recipe",
    "RecipeLike",
    "Resampler",
    "Resize",
    "Resizing",
    "Sampling",
    "Scale",
    "ShortestEdge",
    "Size",
    "SmartResize",
    "Values",
    "frames",
    "from_dict",
    "from_pretrained",
    "inkling",
    "load",
    "resolve",
    "save",
    "to_dict",
]
