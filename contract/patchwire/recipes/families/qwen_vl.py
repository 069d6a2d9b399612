"""Qwen-VL: flat patches in squares that each become one token, for images and for video."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, get_args

import numpy as np

from patchwire.internal import checks
from patchwire.plan import ASSUMED_RATE, Layout, Plan, Selection, Size, Source, unfit
from patchwire.recipes.engine_sampling import EngineSampling, rate_for
from patchwire.recipes.families.inkling import Patches
from patchwire.recipes.model_files import ModelFiles, Settings
from patchwire.recipes.processor import HALVES, FrameRule, Processor
from patchwire.recipes.recipe import Family, Recipe, Rules, Sampling
from patchwire.recipes.resizing import SmartResize, within_budget
from patchwire.recipes.sampling import FrameSampling
from patchwire.recipes.settings import Channels, Edges, PixelCount, unsupported
from patchwire.recipes.values import Values, check_values, table_of

Times = Literal["second_per_grid_ts", "timestamps"]

_MAX_ASPECT_RATIO = 200


@dataclass(frozen=True, slots=True)
class MergedPatches(Family):
    """Lays pictures out as Qwen-VL's flat patches, [N, 3 * T * P * P], in squares that each become one token."""

    values: Values = Values()
    patch_size: int = 14
    merge_size: int = 2
    temporal_patch_size: int = 2
    times: Times | None = None
    """The tensor that tells the model when a video's frames were."""

    needs_count: ClassVar = True

    def __post_init__(self) -> None:
        check_values(self.values)
        for name in ("patch_size", "merge_size", "temporal_patch_size"):
            object.__setattr__(self, name, checks.whole(name, getattr(self, name), high=1 << 14))
        if self.times is not None:
            object.__setattr__(self, "times", checks.choice("times", self.times, get_args(Times)))

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.patch_size * self.merge_size

    @property
    def frames_per_step(self) -> int:
        return self.temporal_patch_size

    def rules_for(self, recipe: Recipe) -> Rules:
        yield "resize", not isinstance(recipe.resize, SmartResize), "merged patches take only a SmartResize"

    def plan_with(self, recipe: Recipe, source: Source) -> Plan:
        assert isinstance(recipe.resize, SmartResize)
        video, side, depth = source.video, self.patch_size, self.temporal_patch_size
        view = source.resized(self._size(recipe, recipe.resize, source), recipe.resize.filter)
        table, grid = table_of(self.values, source.resampler), Size(*(length // side for length in view.size))
        patches = Layout([view], table, (-1, 3 * depth * side**2), "vrqdactyx", side, self.merge_size, depth)
        tokens, grid_thw = patches.shape[0] // self.merge_size**2, [[patches.steps, *grid]]
        if video is None:
            return Plan({"pixel_values": patches, "image_grid_thw": grid_thw}, tokens=tokens, grid=grid)
        times, warnings = self._times(recipe, video)
        tensors = {"pixel_values_videos": patches, "video_grid_thw": grid_thw, **times}
        return Plan(tensors, tokens=tokens, grid=grid, warnings=warnings)

    def _size(self, recipe: Recipe, rule: SmartResize, source: Source) -> Size:
        side, depth, frames = self.token_side, self.temporal_patch_size, source.video.sampled if source.video else 0
        size, count, rounded_count = source.size, 1, 1
        if rule.per == "clip" and frames:
            if frames < depth:
                message = f"gives {frames} frame, but this model takes {depth} or more: pass it as an image"
                raise unfit(f"{source.label} {message}")
            count, rounded_count = frames, round(frames / depth) * depth
            if min(size) < side:
                size = Size(*(int(length * (side / min(size))) for length in size))
        check_aspect_ratio(source, size)
        wanted = smart_size(size, side, rule.min_pixels, self._max_pixels(rule, frames), count, rounded_count)

        def tokens(size: Size) -> int:
            return max(1, -(-frames // depth)) * size.height * size.width // side**2

        def size_at(long_edge: int) -> Size:
            lengths = (max(1, length * long_edge // (max(source.size) * side)) * side for length in source.size)
            return Size(*map(min, lengths, wanted))

        return within_budget(wanted, recipe.max_tokens, tokens, size_at, source.label)

    def _max_pixels(self, rule: SmartResize, frames: int) -> int:
        if rule.max_video_tokens is None or not frames:
            return rule.max_pixels
        floor, cap = int(rule.min_pixels * 1.05), rule.max_video_tokens * self.token_side**2
        if rule.per == "clip":
            return max(min(cap, rule.max_pixels // frames), floor) * frames
        return max(min(rule.max_pixels, int(cap * 0.9) * self.temporal_patch_size // frames), floor)

    def _times(self, recipe: Recipe, video: Selection) -> tuple[dict[str, Any], list[str]]:
        if self.times is None:
            return {}, []
        # The models were trained on times made from one average rate, and not on the frames' own.
        rate, depth, warnings = rate_for(recipe.sampling, video.timeline), self.temporal_patch_size, []
        if rate is None:
            rate, warnings = ASSUMED_RATE, [f"the frames have no times, so they count as {ASSUMED_RATE:.0f} a second"]
        if self.times == "second_per_grid_ts":
            seconds = depth / (video.sampled / len(video.timeline.times) * rate)
            return {self.times: np.array([seconds], np.float32)}, warnings
        steps = np.pad(video.indices, (0, -len(video.indices) % depth), "edge").reshape(-1, depth) / rate
        return {self.times: (steps[:, 0] + steps[:, -1]) / 2}, warnings


def check_aspect_ratio(source: Source, size: Size) -> None:
    if max(size) / min(size) > _MAX_ASPECT_RATIO:
        rule = f"this model takes no shape beyond {_MAX_ASPECT_RATIO} to 1: crop it"
        raise unfit(f"{source.label} is {source.size}, but {rule}")


def smart_size(source: Size, side: int, least: int, most: int, count: int = 1, rounded_count: int = 1) -> Size:
    """Whole squares of `side`, near the picture's shape, with `least` to `most` pixels in `count` frames."""
    height, width = source
    size = Size(*(round(length / side) * side for length in source))
    if (pixels := rounded_count * size.height * size.width) > most:
        shrink = math.sqrt(count * height * width / most)
        return Size(*(max(1, math.floor(length / shrink / side)) * side for length in source))
    if pixels < least:
        growth = math.sqrt(least / (count * height * width))
        return Size(*(math.ceil(length * growth / side) * side for length in source))
    return size


@dataclass(frozen=True, kw_only=True)
class _Qwen(Processor):
    """Its recipe is made of MergedPatches, since stored fingerprints are of that form."""

    size: Edges
    min_pixels: PixelCount | None = None
    max_pixels: PixelCount | None = None
    patch_size: int = 14
    merge_size: int = 2
    temporal_patch_size: int = 2
    image_mean: Channels = Patches.mean
    image_std: Channels = Patches.std

    def check(self) -> None:
        if not self.do_resize:
            raise unsupported(f"{type(self).__name__} has do_resize=False")
        # The older spelling wins, as it does in transformers, which moves it into the newer.
        least, most = self.min_pixels or self.size.shortest_edge, self.max_pixels or self.size.longest_edge
        if least is None or most is None:
            raise unsupported(f"size is {self.size}, without both shortest_edge and longest_edge", "size")
        vars(self).update(size=Edges(shortest_edge=least, longest_edge=most), min_pixels=None, max_pixels=None)

    def _recipe(self, times: Times | None, rule: Settings, parts: Settings) -> Recipe:
        resize = SmartResize(self.size.shortest_edge or 0, self.size.longest_edge or 0, self.filter, **rule)
        layout = MergedPatches(self.values, self.patch_size, self.merge_size, self.temporal_patch_size, times)
        return Recipe(layout, resize=resize, **parts)


@dataclass(frozen=True, kw_only=True)
class Qwen2VLImageProcessor(_Qwen):
    models: ClassVar = "Qwen2-VL, Qwen2.5-VL, Qwen3-VL, Qwen3.5"
    model_types: ClassVar = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")

    size: Edges = Edges(shortest_edge=56 * 56, longest_edge=1280 * 28 * 28)

    @classmethod
    def video_processor_for(cls, files: ModelFiles) -> str:
        # transformers goes by the image processor's name before it looks at the model's type.
        is_third = files.model_type.startswith("qwen3") and files.video.get("image_processor_type") != cls.__name__
        return files.video.get("video_processor_type") or f"Qwen{3 if is_third else 2}VLVideoProcessor"

    def as_recipe(self, **parts: Any) -> Recipe:
        return self._recipe(None, {}, parts)


@dataclass(frozen=True, kw_only=True)
class Qwen2VLVideoProcessor(_Qwen):
    models: ClassVar = "Qwen2-VL, Qwen2.5-VL"
    is_for_video: ClassVar = True
    generation: ClassVar = "qwen2"

    size: Edges = Edges(shortest_edge=128 * 28 * 28, longest_edge=768 * 28 * 28)
    do_sample_frames: bool = False
    fps: float | None = None
    num_frames: int | None = None
    min_frames: int = 4
    max_frames: int = 768
    cap_pixels_per_frame: bool = False
    max_video_tokens: PixelCount = 128_000
    times: Times | None = None

    @classmethod
    def implied_by(cls, files: ModelFiles) -> Settings:
        named = files.processor.get("processor_class") or files.image.get("processor_class") or files.model_type
        model = str(named).lower().replace("_", "")
        if model.startswith("qwen25vl"):
            return {"times": "second_per_grid_ts"}
        return {"times": "timestamps"} if model.startswith("qwen3") else {}

    def sampling_for(self, rule: FrameRule, options: Mapping[str, Any]) -> Sampling:
        """The engines choose frames before the processor runs, so they go by `options` and not by the model's files."""
        settings = vars(self) if rule == "transformers" else options
        names = ("fps", "num_frames", "min_frames", "max_frames")
        given = {key: settings[key] for key in names if settings.get(key) is not None}
        asked = {key for key in ("fps", "num_frames") if options.get(key) is not None}
        if asked == {"num_frames"}:
            given.pop("fps", None)
        if rule == "transformers":
            if not self.do_sample_frames and not (asked and "do_sample_frames" not in options):
                return FrameSampling()
            if not given.keys() & {"fps", "num_frames"}:
                raise unsupported("do_sample_frames is set without fps or num_frames")
        return EngineSampling("sglang" if rule == "sglang" else f"{rule}_{self.generation}", **given)

    def as_recipe(self, **parts: Any) -> Recipe:
        cap = self.max_video_tokens if self.cap_pixels_per_frame else None
        rule = {"per": "clip" if self.generation == "qwen3" else "frame", "max_video_tokens": cap}
        sampling = parts.get("sampling") or self.sampling_for("transformers", {})
        return self._recipe(self.times, rule, parts | {"sampling": sampling})


@dataclass(frozen=True, kw_only=True)
class Qwen3VLVideoProcessor(Qwen2VLVideoProcessor):
    models: ClassVar = "Qwen3-VL, Qwen3.5"
    generation: ClassVar = "qwen3"

    size: Edges = Edges(shortest_edge=128 * 32 * 32, longest_edge=768 * 32 * 32)
    patch_size: int = 16
    image_mean: Channels = HALVES
    image_std: Channels = HALVES
    do_sample_frames: bool = True
    fps: float | None = 2
    max_video_tokens: PixelCount = 768

    def check(self) -> None:
        vars(self).update(min_pixels=None, max_pixels=None)  # Only the image processor has these.
        super().check()
