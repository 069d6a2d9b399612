"""GLM: Qwen-VL's merged patches, with sizes of its own."""

import bisect
import math
from dataclasses import dataclass
from typing import ClassVar

from patchwire.plan import Size, Source, View
from patchwire.recipes.families._grids import MergedGrid, PixelBudget, rounded_up
from patchwire.recipes.settings import Count, Edges


@dataclass(frozen=True, kw_only=True)
class Glm4vImageProcessor(PixelBudget):
    """The budget counts every frame of every patch, so an image spends it `temporal_patch_size` times."""

    models: ClassVar = "GLM-4.1V, GLM-4.5V"
    model_types: ClassVar[tuple[str, ...]] = ("glm4v", "glm4v_moe")

    size: Edges = Edges(shortest_edge=112 * 112, longest_edge=15_000 * 28 * 28)

    def resize(self, source: Source) -> View:
        size, depth = source.size, self.temporal_patch_size
        if min(size) < self.token_side:
            size = Size(*(int(length * (self.token_side / min(size))) for length in size))
        frames = source.video.sampled if source.video else 1
        return source.resized(self.size_for(source, size, -(-frames // depth) * depth), self.filter)


@dataclass(frozen=True, kw_only=True)
class Glm46VImageProcessor(Glm4vImageProcessor):
    models: ClassVar = "GLM-4.6V, GLM-OCR"
    model_types: ClassVar = ("glm46v",)


@dataclass(frozen=True, kw_only=True)
class Glm5NextImageProcessor(MergedGrid):
    """Keeps the picture's shape, on a black canvas of whole tokens."""

    models: ClassVar = "GLM-5 Next"
    model_types: ClassVar = ("glm5_next",)
    ignored: ClassVar = (*MergedGrid.ignored, "size")

    patch_expand_factor: int = 1
    min_image_tokens: Count = 16
    max_image_tokens: int = 8000

    def resize(self, source: Source) -> View:
        # The Pillow twin takes patch_expand_factor, and leaves it unused.
        side = self.token_side * (self.patch_expand_factor if source.resampler == "torchvision" else 1)
        canvas = self._canvas(source.size, side)
        scale = min(room / length for room, length in zip(canvas, source.size, strict=True))
        if math.prod(source.size) >= self.min_image_tokens * side**2:
            scale = min(scale, 1)
        size = Size(*(max(1, math.floor(length * scale)) for length in source.size))
        return source.resized(size, self.filter).padded(canvas)

    def _canvas(self, size: Size, side: int) -> Size:
        least, most = self.min_image_tokens * side**2, self.max_image_tokens * side**2
        canvas = rounded_up(size, side)
        if math.prod(canvas) < least:
            growth = math.sqrt(least / math.prod(size))
            canvas = rounded_up(Size(*(math.ceil(length * growth) for length in size)), side)
        if math.prod(canvas) <= most:
            return canvas

        def at(height: int) -> Size:
            return rounded_up(Size(height, max(1, size.width * height // size.height)), side)

        tallest = bisect.bisect(range(1, size.height + 1), most, key=lambda height: math.prod(at(height)))
        return at(tallest) if tallest else Size(side, side)
