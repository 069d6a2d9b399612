"""A recipe is data for the one chain: decode, sample, resize, lay out."""

import enum
import os
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from types import MappingProxyType
from typing import Literal, get_args

from patchwire.internal import checks
from patchwire.recipes._fingerprint import fingerprint
from patchwire.recipes._layouts import Frames, Layout, MergedPatches, Patches
from patchwire.recipes._resizing import (
    Resizing,
    Scale,
    ShortestEdge,
    Size,
    SmartResize,
    cap_without_growth,
    checked_size,
)
from patchwire.recipes._sampling import Sampling

Resampler = Literal["pillow", "pillow12", "torchvision"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Decode:
    """How a file becomes 8-bit RGB. With the first four switches off, an image is Pillow's `convert("RGB")`."""

    apply_orientation: bool = True
    composite_transparency: bool = True
    scale_16_bit: bool = True
    convert_icc: bool = False
    trust_index: bool = True
    """Off, a video is decoded from start to end, which finds damage in frames that are not sampled."""

    def __post_init__(self) -> None:
        for field in fields(self):
            checks.switch(field.name, getattr(self, field.name))


@dataclass(frozen=True, slots=True)
class Recipe:
    """Build one with `inkling`, `frames` or `from_pretrained`."""

    layout: Layout
    _: KW_ONLY
    resize: Resizing | None = None
    sampling: Sampling | None = None
    resampler: Resampler = "pillow"
    decode: Decode = Decode()
    crop: Size | None = None
    """Keeps this much of the centre, after the resize."""
    max_tokens: int | None = None
    """What would make more is resized to the largest size that does not."""
    video: "Recipe | None" = None
    """What is followed in this one's place if the media is a video."""

    def __post_init__(self) -> None:
        resampler = checks.choice("resampler", self.resampler, get_args(Resampler))
        object.__setattr__(self, "resampler", resampler)
        for name, kind, rule in (
            ("layout", Layout, "Frames(), Patches(...), Planes(...) or MergedPatches(...)"),
            ("resize", Resizing | None, "Cover(...), Fit(...), Resize(...), Scale(...), ShortestEdge(...) or None"),
            ("sampling", Sampling | None, "FrameSampling(...), EngineSampling(...) or None"),
            ("decode", Decode, "Decode(...)"),
            ("video", Recipe | None, "a Recipe or None"),
        ):
            if not isinstance(getattr(self, name), kind):
                raise checks.refuse(name, getattr(self, name), f"it must be {rule}")
        if self.crop is not None:
            object.__setattr__(self, "crop", checked_size("crop", self.crop))
        if self.max_tokens is not None:
            object.__setattr__(self, "max_tokens", checks.whole("max_tokens", self.max_tokens))
        for name, is_wrong, rule in self._rules():
            if is_wrong and getattr(self, name) is not None:
                raise checks.refuse(name, getattr(self, name), rule)
        if isinstance(self.layout, MergedPatches) and not isinstance(self.resize, SmartResize):
            raise checks.refuse("resize", self.resize, "merged patches take only a SmartResize")

    @property
    def fingerprint(self) -> str:
        """Equal for recipes that compute the same, in any process or release. The seed is no part of it."""
        return fingerprint(self)

    def _rules(self) -> Iterator[tuple[str, bool, str]]:
        """For each field that is set: whether it is at odds with the others, and why."""
        layout, resize, video = self.layout, self.resize, self.video
        is_inkling, is_qwen = isinstance(layout, Patches), isinstance(layout, MergedPatches)
        yield "sampling", is_inkling, "patches come from one picture: leave it out"
        is_lanczos = isinstance(resize, Scale) and resize.filter == "lanczos"
        yield "resize", is_inkling and not is_lanczos, "patches take only a Scale by lanczos"
        yield "resize", isinstance(resize, SmartResize) and not is_qwen, "only merged patches take a SmartResize"
        yield "max_tokens", not is_inkling and not is_qwen, "only the size of patches can follow a budget: leave it out"
        least = (resize.length,) * 2 if isinstance(resize, ShortestEdge) else getattr(resize, "size", (0, 0))
        sticks_out = any(side > most for side, most in zip(self.crop or (), least, strict=False))
        yield "crop", sticks_out, "it must lie within a Resize or a ShortestEdge, since a crop never pads"
        is_sound = video is not None and video.video is None and video.sampling and video.decode == self.decode
        yield "video", not is_sound, "it must have a sampling, this recipe's decode, and no video of its own"


RecipeLike = Recipe | str | os.PathLike[str]
"""A recipe, a preset's name, or the path of a TOML or JSON file."""


class _Cap(enum.Enum):
    BY_SCALE = "2048 if scale > 1, else None"


def inkling(
    patch_size: int = 40,
    scale: float | None = 2.0,
    max_long_edge: int | _Cap | None = _Cap.BY_SCALE,
    *,
    resampler: Resampler = "pillow",
    decode: Decode | None = None,
    max_tokens: int | None = None,
) -> Recipe:
    """Inkling's patches. `scale=None` keeps the size; `max_long_edge=None` lifts the cap on growth."""
    if isinstance(max_long_edge, _Cap):
        max_long_edge = 2048 if scale is not None and checks.positive("scale", scale) > 1 else None
    if scale is None and max_long_edge is not None:
        raise cap_without_growth(max_long_edge, scale)
    return Recipe(
        Patches(patch_size),
        resize=None if scale is None else Scale(scale, max_long_edge),
        resampler=resampler,
        decode=Decode() if decode is None else decode,
        max_tokens=max_tokens,
    )


def frames(
    sampling: Sampling | None = None,
    resize: Resizing | None = None,
    *,
    resampler: Resampler = "pillow",
    decode: Decode | None = None,
) -> Recipe:
    """uint8 frames; for a video also `frame_indices` and `timestamps_seconds`."""
    return Recipe(
        Frames(),
        resize=resize,
        sampling=sampling,
        resampler=resampler,
        decode=Decode() if decode is None else decode,
    )


PRESETS: Mapping[str, Recipe] = MappingProxyType({"inkling": inkling(), "frames": frames()})


def preset(name: str) -> Recipe:
    return PRESETS[checks.choice("the preset", name, PRESETS, "UNKNOWN_PRESET")]
