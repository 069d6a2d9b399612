"""The pictures that transformers takes, as media for patchwire, each decoded by transformers' rule for its kind."""

import base64
import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image
from transformers import image_utils
from transformers.utils.import_utils import is_torchvision_available

from patchwire import prompts
from patchwire.client import Client
from patchwire.engines._calls import process_each
from patchwire.internal import arrays
from patchwire.internal.inputs import Payload
from patchwire.recipes import Decode, Recipe
from patchwire.results import Result

_FILE_DECODE = Decode(composite_transparency=False, scale_16_bit=False)
"""transformers turns upright what it opens itself, and drops its alpha."""
_IMAGE_DECODE = Decode(apply_orientation=False, scale_16_bit=False)
"""An open image it takes as it is, on white."""

_PNG_BIT_DEPTH = slice(24, 25)


class Encoded(Image.Image):
    """A file in the guise of an image, since a processor accepts nothing else. Only patchwire will decode it."""

    def __init__(self, data: bytes, name: str = "") -> None:
        super().__init__()
        self.data, self.name, self.is_decoded_otherwise = data, name, False
        """Whether transformers' decoder for tensors is known to give other pixels than Pillow."""
        # Pillow has many ways to refuse a file, and patchwire will name the cause.
        with suppress(Exception), Image.open(io.BytesIO(data)) as image:
            turn = image.getexif().get(0x0112, 1) if image.format != "PNG" or "exif" in image.info else 1
            self._size, self._mode = image.size[:: -1 if turn in range(5, 9) else 1], "RGB"  # type: ignore[assignment]
            is_deep = image.format == "PNG" and data[_PNG_BIT_DEPTH] == b"\x10"
            is_animated = image.format in ("GIF", "WEBP", "AVIF") and getattr(image, "is_animated", False)
            self.is_decoded_otherwise = is_deep or is_animated or (image.format == "WEBP" and turn != 1)

    def as_text(self) -> str:
        """In a form that transformers opens."""
        return base64.b64encode(self.data).decode()


def by_prompt(images: Any, recipe: Recipe) -> list[list[Any]]:
    """A list of lists has a list for each prompt, and a flat list is one prompt's.

    A processor that makes less of each of several pictures takes a flat list for a prompt each.
    """
    is_nested = isinstance(images, list | tuple) and any(map(_is_list, images))
    if is_nested or (isinstance(images, list | tuple) and prompts.recipe_for(recipe, 2) is not recipe):
        return [[*each_of(prompt)] for prompt in images]
    return [[*each_of(images)]]


def is_open(picture: object) -> bool:
    return (isinstance(picture, Image.Image) and not isinstance(picture, Encoded)) or arrays.is_dense(picture)


def process(
    client: Client | None,
    pictures: Sequence[Any],
    recipe: Recipe,
    data_format: str | None = None,
    decode: Decode | None = None,
    timeout: float | None = None,
) -> list[Result]:
    """One prompt's open images, arrays and Encoded files. `decode` replaces transformers' rules."""
    recipe = prompts.recipe_for(recipe, len(pictures) or 1)
    if decode is None and recipe.resampler == "torchvision" and is_torchvision_available():
        pictures = [*map(_decoded_if_otherwise, pictures)]
    for_images = replace(recipe, decode=replace(decode or _IMAGE_DECODE, apply_orientation=False))
    for_files = replace(recipe, decode=decode or _FILE_DECODE)
    recipes = [for_images if is_open(each) else for_files for each in pictures]
    return process_each(client, [_as_media(each, data_format) for each in pictures], recipes, timeout)


def channels_last(pixels: Any, data_format: str | None) -> Any:
    """Left to itself, transformers takes a first axis of 1, 3 or 4 for the channels, even if the last is 3."""
    is_first = pixels.shape[0] in (1, 3, 4) if data_format is None else data_format == "channels_first"
    return pixels.transpose(1, 2, 0) if pixels.ndim == 3 and is_first else pixels


def _decoded_if_otherwise(picture: Any) -> Any:
    if isinstance(picture, Encoded) and picture.is_decoded_otherwise:
        pixels = image_utils.load_image_as_tensor(picture.as_text())
        return Image.fromarray(pixels.permute(1, 2, 0).numpy()) if pixels.ndim == 3 else picture
    return picture


def _as_media(picture: Any, data_format: str | None) -> Any:
    if isinstance(picture, Encoded):
        return Payload.of(picture.data, picture.name)
    if arrays.is_dense(picture):
        pixels = picture if isinstance(picture, np.ndarray) else picture.numpy(force=True)
        turned = channels_last(pixels, data_format)
        return turned if turned.shape[-1] == 3 else pixels
    is_untouched_jpeg = getattr(picture, "format", None) == "JPEG" and picture.tile and not picture.decoderconfig
    return picture.fp if is_untouched_jpeg and picture.fp else picture


def _is_list(images: object) -> bool:
    return isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4


def each_of(images: Any) -> Iterator[Any]:
    if _is_list(images):
        for each in images:
            yield from each_of(each)
    else:
        yield images
