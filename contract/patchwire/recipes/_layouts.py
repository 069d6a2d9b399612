"""How a resized picture is arranged in a tensor, and what its bytes become."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Literal, get_args

from patchwire.internal import checks

Dtype = Literal["float32", "float16", "bfloat16", "uint8"]
Times = Literal["second_per_grid_ts", "timestamps"]


@dataclass(frozen=True, slots=True)
class Values:
    """`(byte * rescale_factor - mean) / std` in float32, then `dtype`. A step that is None is left out.

    uint8 keeps the bytes raw, for an engine that does these steps itself.
    """

    dtype: Dtype = "float32"
    _: KW_ONLY
    rescale_factor: float | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", checks.choice("dtype", self.dtype, get_args(Dtype)))
        if self.rescale_factor is not None:
            object.__setattr__(self, "rescale_factor", checks.positive("rescale_factor", self.rescale_factor))
        if self.mean is not None or self.std is not None:
            object.__setattr__(self, "mean", tuple(checks.finite("mean", each) for each in _rgb("mean", self.mean)))
            object.__setattr__(self, "std", tuple(checks.positive("std", each) for each in _rgb("std", self.std)))

    @property
    def is_raw(self) -> bool:
        return self.dtype == "uint8" or (self.rescale_factor is None and self.mean is None)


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
        object.__setattr__(self, "patch_size", checks.whole("patch_size", self.patch_size))


@dataclass(frozen=True, slots=True)
class Planes:
    """Lays pictures out as `pixel_values`, [F, 3, H, W], for CLIP, SigLIP, ViT and DINOv2."""

    values: Values = Values()
    patch_size: int | None = None
    """The model's, which only serves to count tokens."""

    def __post_init__(self) -> None:
        _check_values(self.values)
        if self.patch_size is not None:
            object.__setattr__(self, "patch_size", checks.whole("patch_size", self.patch_size))


@dataclass(frozen=True, slots=True)
class MergedPatches:
    """Lays pictures out as Qwen-VL's flat patches, [N, 3 * T * P * P], in squares that each become one token."""

    values: Values = Values()
    patch_size: int = 14
    merge_size: int = 2
    temporal_patch_size: int = 2
    times: Times | None = None
    """The tensor that tells the model when a video's frames were."""

    def __post_init__(self) -> None:
        _check_values(self.values)
        for name in ("patch_size", "merge_size", "temporal_patch_size"):
            object.__setattr__(self, name, checks.whole(name, getattr(self, name), high=1 << 14))
        if self.times is not None:
            object.__setattr__(self, "times", checks.choice("times", self.times, get_args(Times)))

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.patch_size * self.merge_size


Layout = Frames | Patches | Planes | MergedPatches


def _rgb(name: str, value: object) -> list[object]:
    is_list = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    channels: list[object] = list(value) if is_list else [value] * 3  # type: ignore[call-overload]
    if value is None or len(channels) != 3:
        raise checks.refuse(name, value, "mean and std go together, each as one number or three")
    return channels


def _check_values(values: object) -> None:
    if not isinstance(values, Values):
        raise checks.refuse("values", values, "it must be Values(...)")
