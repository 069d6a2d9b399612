"""An object that stands in for a transformers image processor."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image
from transformers import BaseImageProcessor, BatchFeature

from patchwire import prompts
from patchwire.client import Client
from patchwire.engines._calls import process_all
from patchwire.internal import arrays
from patchwire.internal.inputs import Media
from patchwire.recipes import Decode, Dtype, Recipe, Resampler, Size
from patchwire.recipes.model_files import ModelFiles
from patchwire.recipes.pretrained import from_files, image_processor
from patchwire.recipes.recipe import plan_for
from patchwire.results import Result

__all__ = ["ImageProcessor"]

_OWN_DECODE = Decode(scale_16_bit=False)
_TRIAL_SIZE = Size(224, 224)


class ImageProcessor(BaseImageProcessor):
    """Use it alone, or as a processor's `image_processor`. Beside images it takes paths and encoded bytes."""

    def __init__(
        self,
        files: ModelFiles,
        client: Client | None,
        arguments: Mapping[str, Any],
        options: Mapping[str, Any],
        timeout: float | None,
    ) -> None:
        """Use `from_pretrained`."""
        self._files, self._client, self._timeout = files, client, timeout
        self._arguments, self._options = dict(arguments), dict(options)
        recipe, kind = from_files(files, options=options, **arguments), image_processor(files)
        self.model_input_names = [spec.name for spec in plan_for(replace(recipe, max_tokens=None), _TRIAL_SIZE).specs]
        self._kind, self._setting_names = kind.__name__, kind.own_settings()
        given = {key: value for key, value in {**files.image, **options}.items() if key in self._setting_names}
        config = kind.read(files, given).as_config()
        super().__init__(**{name: config.get(name) for name in self._setting_names})

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls,
        name_or_folder: str | os.PathLike[str],
        client: Client | None = None,
        *,
        resampler: Resampler = "torchvision",
        dtype: Dtype | None = None,
        max_tokens: int | None = None,
        decode: Decode = _OWN_DECODE,
        revision: str | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> "ImageProcessor":
        """The arguments are those of `recipes.from_pretrained`."""
        arguments = {"resampler": resampler, "dtype": dtype, "max_tokens": max_tokens, "decode": decode}
        return cls(ModelFiles.read(name_or_folder, revision), client, arguments, options, timeout)

    @property
    def recipe(self) -> Recipe:
        return self._recipe_for({})

    def preprocess(self, images: Any, return_tensors: str | None = None, **options: Any) -> BatchFeature:
        recipe, is_nested = self._recipe_for(options), isinstance(images, list | tuple) and any(map(_is_list, images))
        batch = [[*_each(prompt)] for prompt in images] if is_nested else [[*_each(images)]]
        prompts.recipe_for(recipe, sum(map(len, batch)))  # Refuses a batch with no picture.
        data: dict[str, Any] = dict(prompts.join(recipe, [self._process(prompt, recipe) for prompt in batch]))
        for name, array in data.items():
            data[name] = array = array if array.flags.writeable else array.copy()
            if return_tensors == "pt":
                data[name] = arrays.as_torch(arrays.as_stored(array), arrays.dtype_name(array))
        return BatchFeature(data, tensor_type=return_tensors)

    def fetch_images(self, images: Any) -> Any:
        """A processor calls this first, and from then on accepts only images."""
        if isinstance(images, list | tuple):
            return [self.fetch_images(each) for each in images]
        return images if _is_open(images) else _Unopened(images)

    def get_number_of_image_patches(
        self, height: int, width: int, images_kwargs: Mapping[str, Any] | None = None
    ) -> int:
        grid = plan_for(self._recipe_for(images_kwargs or {}), Size(height, width), label="the image").grid
        return grid.height * grid.width if grid else 0

    def to_dict(self) -> dict[str, Any]:
        """The model's own processor, so that what is saved loads without patchwire."""
        settings = {key: value for key, value in self._settings().items() if value is not None}
        return settings | {"image_processor_type": self._kind}

    def _process(self, pictures: list[Any], recipe: Recipe) -> list[Result]:
        recipe = prompts.recipe_for(recipe, len(pictures) or 1)
        # transformers turns upright what it opens itself, and takes an open image as it is.
        as_given = replace(recipe, decode=replace(recipe.decode, apply_orientation=False))
        results: dict[int, Result] = {}
        for is_open, followed in ((True, as_given), (False, recipe)):
            chosen = {at: _as_media(each) for at, each in enumerate(pictures) if _is_open(each) == is_open}
            found = process_all(self._client, [*chosen.values()], followed, self._timeout)
            results.update(zip(chosen, found, strict=True))
        return [results[at] for at in range(len(pictures))]

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._setting_names}

    def _merge_and_standardize_kwargs(self, **options: Any) -> dict[str, Any]:
        """Processors call this by its name in transformers."""
        return self._settings() | {key: value for key, value in options.items() if value is not None}

    def _recipe_for(self, options: Mapping[str, Any]) -> Recipe:
        """A setting can be changed by assigning to it, or for one call, as in transformers."""
        settings = self._merge_and_standardize_kwargs(**options)
        recipe = from_files(self._files, options=self._options, image_options=settings, **self._arguments)
        return replace(recipe, video=None)


class _Unopened(Image.Image):
    """A file in the guise of an image, which only patchwire will decode."""

    def __init__(self, media: Media) -> None:
        super().__init__()
        self.media = media


def _is_list(images: object) -> bool:
    return isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4


def _each(images: Any) -> Iterator[Any]:
    if _is_list(images):
        for each in images:
            yield from _each(each)
    else:
        yield images


def _is_open(picture: object) -> bool:
    return (isinstance(picture, Image.Image) and not isinstance(picture, _Unopened)) or arrays.is_dense(picture)


def _as_media(picture: Any) -> Media:
    if isinstance(picture, _Unopened):
        return picture.media
    if arrays.is_dense(picture):
        pixels = picture if isinstance(picture, np.ndarray) else picture.numpy(force=True)
        # transformers takes a first axis of 3 for the channels, even if the last is 3 too.
        return pixels.transpose(1, 2, 0) if pixels.ndim == 3 and len(pixels) == 3 else pixels
    is_untouched_jpeg = getattr(picture, "format", None) == "JPEG" and picture.tile and not picture.decoderconfig
    media: Media = picture.fp if is_untouched_jpeg and picture.fp else picture
    return media
