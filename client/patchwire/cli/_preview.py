"""Draws what the model will see, from the tensors themselves."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from patchwire.recipes import Patches
from patchwire.results import Result

_SHEET_WIDTH, _TILE_HEIGHT = 2048, 1024
_MAX_TILES, _MAX_PAIR_COLUMNS = 64, 9
_GAP, _CAPTION_HEIGHT, _MIN_CELL_WIDTH = 6, 20, 120
_BACKGROUND, _INK, _GRID = (24, 24, 24), (235, 235, 235), (255, 220, 0)

_Tile = tuple[NDArray[np.uint8], str]


def preview(result: Result) -> Image.Image:
    if result.plan.patch_grid is not None:
        return _patches(result["vision_patches_bthwc"][:, 0], *result.plan.patch_grid)
    if "target_pixels" in result:
        return _sample(result)
    frames = result["frames"]
    if result.plan.kind == "image":
        return Image.fromarray(frames[0])
    tiles = [(frames[at], _caption(result, at)) for at in _spread(len(frames), _MAX_TILES)]
    return _sheet(tiles, columns=math.ceil(math.sqrt(len(tiles))))


def _patches(patches: NDArray[Any], rows: int, columns: int) -> Image.Image:
    size = patches.shape[1]
    pixels = np.empty((rows, size, columns, size, 3), np.uint8)
    for row, band in enumerate(patches.reshape(rows, columns, size, size, 3)):
        pixels[row] = _to_bytes(band.swapaxes(0, 1).astype(np.float32) * Patches.std + Patches.mean)
    if size > 2:
        for lines in (pixels[:, 0], pixels[:, :, :, 0]):
            lines[...] = lines // 2 + np.array(_GRID, np.uint8) // 2
    return Image.fromarray(pixels.reshape(rows * size, columns * size, 3))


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
    index, seconds = result["frame_indices"][position], result["timestamps_seconds"][position]
    return f"frame {index}" + ("" if math.isnan(seconds) else f", {seconds:.2f} s")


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
