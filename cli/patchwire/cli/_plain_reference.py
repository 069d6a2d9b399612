"""What `verify` compares any recipe with: the usual few lines of Pillow, PyAV and NumPy.

It takes the sizes and the choice of frames from patchwire, and shares no code that touches a pixel.
"""

from pathlib import Path
from typing import Any

import av
import ml_dtypes
import numpy as np
import PIL
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from patchwire.internal import arrays, extras
from patchwire.preprocessing._geometry import Placement
from patchwire.preprocessing._token_sizes import place_for
from patchwire.recipes import Frames, MergedPatches, Patches, Planes, Recipe, Size, Values
from patchwire.results import Plan

_Array = NDArray[Any]


class PlainReference:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.name = f"Pillow {PIL.__version__}, PyAV {av.__version__} and NumPy"
        if "torchvision" in (recipe.resampler, recipe.video and recipe.video.resampler):
            extras.require("torch", "comparing with the torchvision resampler", "torch")
            self.name += ", with torch's resize"

    def __call__(self, path: Path, plan: Plan) -> dict[str, _Array]:
        recipe = self._recipe.video if self._recipe.video and plan.kind == "video" else self._recipe
        if plan.kind == "image":
            with Image.open(path) as image:
                pictures = [image.convert("RGB")]
        else:
            pictures = _frames(path, plan.frame_indices)
        placement = place_for(recipe, Size(pictures[0].height, pictures[0].width), len(plan.frame_indices), str(path))
        frames = np.stack([_placed(picture, placement, recipe) for picture in pictures])
        return {plan.tensors[0].name: arrays.as_stored(_laid_out(frames, recipe))}


def _frames(path: Path, indices: tuple[int, ...]) -> list[Image.Image]:
    wanted, found = set(indices), {}
    with path.open("rb") as file, av.open(file, "r") as container:
        for index, frame in enumerate(container.decode(video=0)):
            if index in wanted:
                found[index] = Image.fromarray(frame.to_ndarray(format="rgb24"))
            if len(found) == len(wanted):
                return [found[index] for index in indices]
    raise ValueError(f"PyAV finds no frame {max(wanted)}")


def _placed(picture: Image.Image, placement: Placement, recipe: Recipe) -> _Array:
    (height, width), kept, output = placement.resized, placement.kept, placement.output
    if recipe.resampler != "torchvision":
        pixels = np.asarray(picture.resize((width, height), Image.Resampling[placement.filter.upper()]))
    else:
        import torch

        batch = torch.from_numpy(np.array(picture))[None].permute(0, 3, 1, 2)
        resized = torch.nn.functional.interpolate(batch, (height, width), mode=placement.filter, antialias=True)
        pixels = resized[0].permute(1, 2, 0).numpy()
    pixels = pixels[kept.top : kept.top + kept.height, kept.left : kept.left + kept.width]
    if kept.size == output:
        return pixels
    spare = [(whole - side) for whole, side in zip(output, kept.size, strict=True)]
    extended = np.pad(pixels, [*((each // 2, each - each // 2) for each in spare), (0, 0)], "edge")
    backdrop = Image.fromarray(extended).filter(ImageFilter.GaussianBlur(max(4.0, 0.03 * max(output))))
    backdrop.paste(Image.fromarray(pixels), (spare[1] // 2, spare[0] // 2))
    return np.asarray(backdrop)


def _laid_out(frames: _Array, recipe: Recipe) -> _Array:
    count, height, width, _ = frames.shape
    match recipe.layout:
        case Frames():
            return frames
        case Patches(side):
            padding = ((0, -height % side), (0, side - width % side), (0, 0))
            values = np.pad(frames[0].astype(np.float32), padding, constant_values=-1) * np.float32(1 / 255)
            values = (values - np.array(Patches.mean, np.float32)) / np.array(Patches.std, np.float32)
            patches = values.reshape(-1, side, width // side + 1, side, 3).swapaxes(1, 2).astype(ml_dtypes.bfloat16)
            return np.reshape(patches, (-1, 1, side, side, 3))
        case Planes(values_wanted):
            return np.ascontiguousarray(_converted(frames, values_wanted, recipe).transpose(0, 3, 1, 2))
        case MergedPatches(values_wanted, side, merge, depth):
            steps = np.pad(_converted(frames, values_wanted, recipe), ((0, -count % depth), *[(0, 0)] * 3), "edge")
            cut = steps.reshape(-1, depth, height // side // merge, merge, side, width // side // merge, merge, side, 3)
            return cut.transpose(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(-1, 3 * depth * side * side)


def _converted(frames: _Array, values: Values, recipe: Recipe) -> _Array:
    if values.is_raw:
        return frames.astype(values.dtype)
    mean, std = (np.array(each, np.float32) for each in (values.mean or 0, values.std or 1))
    factor = values.rescale_factor or 1.0
    if recipe.resampler != "torchvision":
        floats = ((frames * factor).astype(np.float32) - mean) / std
    elif values.mean is None:
        floats = frames * np.float32(factor)
    else:
        floats = (frames.astype(np.float32) - mean * np.float32(1 / factor)) / (std * np.float32(1 / factor))
    return np.asarray(floats.astype(values.dtype))
