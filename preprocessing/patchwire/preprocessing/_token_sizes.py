"""A recipe's size for a picture, with the rules that count tokens. Each is computed in its reference's order."""

import bisect
import math

from patchwire.errors import InvalidArgument
from patchwire.preprocessing import _layouts
from patchwire.preprocessing._geometry import Placement, place, with_long_edge
from patchwire.recipes import Layout, MergedPatches, Recipe, Size, SmartResize

_MAX_ASPECT_RATIO = 200


def place_for(recipe: Recipe, source: Size, frames: int, label: str) -> Placement:
    """Where the recipe puts a picture. An image has 0 frames."""
    layout, rule = recipe.layout, recipe.resize
    if isinstance(rule, SmartResize):
        assert isinstance(layout, MergedPatches)
        placement = Placement.whole(source, _smart_size(source, rule, layout, frames, label), rule.filter)
    else:
        placement = place(source, rule)
    if recipe.max_tokens is not None:
        size = _within_budget(source, placement.output, layout, frames, recipe.max_tokens, label)
        placement = Placement.whole(source, size, rule.filter if rule else "lanczos")
    return placement if recipe.crop is None else placement.cropped(recipe.crop)


def _smart_size(source: Size, rule: SmartResize, layout: MergedPatches, frames: int, label: str) -> Size:
    """Qwen-VL's size: whole tokens, near the picture's shape, and within the rule's pixels."""
    side, depth = layout.token_side, layout.temporal_patch_size
    height, width = source
    count = rounded_count = 1
    if rule.per == "clip" and frames:
        if frames < depth:
            raise _unfit(f"{label} gives {frames} frame, but this model takes {depth} or more: pass it as an image")
        count, rounded_count = frames, round(frames / depth) * depth
        if min(source) < side:
            height, width = (int(length * (side / min(source))) for length in source)
    if max(height, width) / min(height, width) > _MAX_ASPECT_RATIO:
        raise _unfit(f"{label} is {source}, but this model takes no shape beyond {_MAX_ASPECT_RATIO} to 1: crop it")

    size = Size(*(round(length / side) * side for length in (height, width)))
    pixels, max_pixels = rounded_count * size.height * size.width, _max_pixels(rule, layout, frames)
    if pixels > max_pixels:
        shrink = math.sqrt(count * height * width / max_pixels)
        return Size(*(max(1, math.floor(length / shrink / side)) * side for length in (height, width)))
    if pixels < rule.min_pixels:
        growth = math.sqrt(rule.min_pixels / (count * height * width))
        return Size(*(math.ceil(length * growth / side) * side for length in (height, width)))
    return size


def _within_budget(source: Size, wanted: Size, layout: Layout, frames: int, max_tokens: int, label: str) -> Size:
    """`wanted` if it fits, or else the largest size of the picture's shape that does."""

    def tokens(size: Size) -> int:
        return _layouts.tokens(layout, size, frames) or 0

    def size_at(long_edge: int) -> Size:
        if not isinstance(layout, MergedPatches):
            return with_long_edge(source, long_edge)
        side = layout.token_side
        lengths = (max(1, length * long_edge // (max(source) * side)) * side for length in source)
        return Size(*map(min, lengths, wanted))

    if tokens(wanted) <= max_tokens:
        return wanted
    fitting = bisect.bisect(range(1, 2 * max(wanted)), max_tokens, key=lambda edge: tokens(size_at(edge)))
    if not fitting:
        raise InvalidArgument(
            f"max_tokens is {max_tokens}, but {label} takes {tokens(size_at(1))} at the smallest size: "
            "raise it, or sample fewer frames",
            "TOKEN_BUDGET_TOO_SMALL",
        )
    return size_at(fitting)


def _max_pixels(rule: SmartResize, layout: MergedPatches, frames: int) -> int:
    if rule.max_video_tokens is None or not frames:
        return rule.max_pixels
    floor, cap = int(rule.min_pixels * 1.05), rule.max_video_tokens * layout.token_side**2
    if rule.per == "clip":
        return max(min(cap, rule.max_pixels // frames), floor) * frames
    return max(min(rule.max_pixels, int(cap * 0.9) * layout.temporal_patch_size // frames), floor)


def _unfit(message: str) -> InvalidArgument:
    return InvalidArgument(message, "UNSUPPORTED_SHAPE")
