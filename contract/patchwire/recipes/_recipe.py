"""A recipe is data for the one chain: decode, sample, resize, lay out."""

import enum
import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from types import MappingProxyType
from typing import ClassVar, Literal, get_args

from patchwire import _checks
from patchwire.recipes._resizing import Resizing, Scale, cap_without_growth
from patchwire.recipes._sampling import FrameSampling

Resampler = Literal["pillow", "pillow12"]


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
            _checks.switch(field.name, getattr(self, field.name))


@dataclass(frozen=True, slots=True)
class Frames:
    """Lays pictures out as `frames`, uint8 [F, H, W, 3]."""


@dataclass(frozen=True, slots=True)
class Patches:
    """Lays a picture out as Inkling's `vision_patches_bthwc`, bfloat16 [N, 2, P, P, 3]."""

    patch_size: int = 40

    mean: ClassVar[tuple[float, ...]] = (0.48145466, 0.4578275, 0.40821073)
    std: ClassVar[tuple[float, ...]] = (0.26862954, 0.2613026, 0.2757771)

    def __post_init__(self) -> None:
        object.__setattr__(self, "patch_size", _checks.whole("patch_size", self.patch_size))


@dataclass(frozen=True, slots=True)
class Recipe:
    """Build one with `inkling` or `frames`."""

    layout: Frames | Patches
    _: KW_ONLY
    resize: Resizing | None = None
    sampling: FrameSampling | None = None
    resampler: Resampler = "pillow"
    decode: Decode = Decode()

    def __post_init__(self) -> None:
        resampler = _checks.choice("resampler", self.resampler, get_args(Resampler))
        object.__setattr__(self, "resampler", resampler)
        for name, kind, rule in (
            ("layout", Frames | Patches, "Frames() or Patches(...)"),
            ("resize", Resizing | None, "Cover(...), Fit(...), Resize(...), Scale(...) or None"),
            ("sampling", FrameSampling | None, "FrameSampling(...) or None"),
            ("decode", Decode, "Decode(...)"),
        ):
            if not isinstance(getattr(self, name), kind):
                raise _checks.refuse(name, getattr(self, name), f"it must be {rule}")
        if isinstance(self.layout, Patches):
            if self.sampling is not None:
                raise _checks.refuse("sampling", self.sampling, "patches come from one picture: leave it out")
            if self.resize is not None and not (isinstance(self.resize, Scale) and self.resize.filter == "lanczos"):
                raise _checks.refuse("resize", self.resize, "patches take only a Scale by lanczos")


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
) -> Recipe:
    """Inkling's patches. `scale=None` keeps the size; `max_long_edge=None` lifts the cap on growth."""
    if isinstance(max_long_edge, _Cap):
        max_long_edge = 2048 if scale is not None and _checks.positive("scale", scale) > 1 else None
    if scale is None and max_long_edge is not None:
        raise cap_without_growth(max_long_edge, scale)
    return Recipe(
        Patches(patch_size),
        resize=None if scale is None else Scale(scale, max_long_edge),
        resampler=resampler,
        decode=Decode() if decode is None else decode,
    )


def frames(
    sampling: FrameSampling | None = None,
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
    return PRESETS[_checks.choice("the preset", name, PRESETS, "UNKNOWN_PRESET")]
