"""Draws what the model will see, from the tensors themselves."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from patchwire.recipes import Layout, MergedPatches, Patches, Planes, Recipe, Values
from patchwire.results import Result

_SHEET_WIDTH, _TILE_HEIGHT = 2048, 1024
_MAX_TILES, _MAX_PAIR_COLUMNS = 64, 9
_GAP, _CAPTION_HEIGHT, _MIN_CELL_WIDTH = 6, 20, 120
_BACKGROUND, _INK, _GRID = (24, 24, 24), (235, 235, 235), (255, 220, 0)

_Tile = tuple[NDArray[np.uint8], str]


def preview(result: Result, recipe: Recipe) -> Image.Image:
    if "target_pixels" in result:
        return _sample(result)
    plan = result.plan
    layout = (recipe.video if recipe.video and plan.kind == "video" else recipe).layout
    shown = _spread(len(plan.frame_indices), _MAX_TILES) or [0]
    pictures = [_picture(result, layout, position) for position in shown]
    if plan.kind == "image":
        return Image.fromarray(pictures[0])
    tiles = [(picture, _caption(result, position)) for picture, position in zip(pictures, shown, strict=True)]
    return _sheet(tiles, columns=math.ceil(math.sqrt(len(tiles))))


def _picture(result: Result, layout: Layout, position: int) -> NDArray[np.uint8]:
    """One of the pictures in the result's first tensor, under the grid of its tokens."""
    tensor, (rows, columns) = next(iter(result.values())), result.plan.patch_grid or (0, 0)
    match layout:
        case Patches(side):
            bands = tensor[:, 0].reshape(rows, columns, side, side, 3).swapaxes(1, 2)
            values = Values(rescale_factor=1 / 255, mean=Patches.mean, std=Patches.std)
            return _with_grid(np.array([_restored(band, values) for band in bands]).reshape(rows * side, -1, 3), side)
        case MergedPatches(values, side, merge, depth):
            step = tensor.reshape(-1, rows // merge, columns // merge, merge, merge, 3, depth, side, side)
            patches = step[position // depth, ..., position % depth, :, :].transpose(0, 2, 5, 1, 3, 6, 4)
            return _with_grid(_restored(patches.reshape(rows * side, columns * side, 3), values), layout.token_side)
        case Planes(values):
            return _restored(tensor[position].transpose(1, 2, 0), values)
    return np.asarray(tensor[position])


def _restored(pixels: NDArray[Any], values: Values) -> NDArray[np.uint8]:
    levels = pixels.astype(np.float32)
    if not values.is_raw:
        levels = (levels * np.array(values.std or 1) + np.array(values.mean or 0)) / (values.rescale_factor or 1)
    return _to_bytes(levels / 255)


def _with_grid(pixels: NDArray[np.uint8], side: int) -> NDArray[np.uint8]:
    if side > 2:
        for lines in (pixels[::side], pixels[:, ::side]):
            lines[...] = lines // 2 + np.array(_GRID, np.uint8) // 2
    return pixels


def _sample(result: Result) -> Image.Image:
    """A video pair has its source above its target, and the reference below."""
    indices = result.plan.frame_indices
    shown = _spread(len(indices), _MAX_PAIR_COLUMNS) or [0]
    frame_of = {at: f", frame {indices[at]}" if indices else "" for at in shown}
    tiles = [(result["source_sequence"][at], f"source{frame_of[at]}") for at in shown]
    for at in shown:
        tiles.append((_to_bytes(result["target_pixels"][:, at].transpose(1, 2, 0) / 2 + 0.5), f"target{frame_of[at]}"))
    if "reference_image" in result:
        tiles.append((result["reference_image"], "reference"))
    return _sheet(tiles, columns=len(shown) if indices else len(tiles))


def _caption(result: Result, position: int) -> str:
    seconds = result["timestamps_seconds"][position] if "timestamps_seconds" in result else math.nan
    return f"frame {result.plan.frame_indices[position]}" + ("" if math.isnan(seconds) else f", {seconds:.2f} s")


def _sheet(tiles: Sequence[_Tile], columns: int) -> Image.Image:
    height, width = tiles[0][0].shape[:2]
    scale = min(1.0, _SHEET_WIDTH / columns / width, _TILE_HEIGHT / height)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    step_x, step_y = max(size[0], _MIN_CELL_WIDTH) + _GAP, size[1] + _CAPTION_HEIGHT + _GAP
    rows = math.ceil(len(tiles) / columns)
    sheet = Image.new("RGB", (columns * step_x + _GAP, rows * step_y + _GAP), _BACKGROUND)
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for position, (pixels, caption) in enumerate(tiles):
        left, top = _GAP + position % columns * step_x, _GAP + position // columns * step_y
        sheet.paste(Image.fromarray(pixels).resize(size), (left, top))
        pen.text((left, top + size[1] + 3), caption, _INK, font)
    return sheet


def _spread(total: int, most: int) -> list[int]:
    return [round(position) for position in np.linspace(0, total - 1, min(total, most))]


def _to_bytes(fractions: NDArray[Any]) -> NDArray[np.uint8]:
    return np.asarray(np.rint(fractions.clip(0, 1) * 255), np.uint8)
