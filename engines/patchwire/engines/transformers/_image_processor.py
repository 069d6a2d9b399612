"""An object that stands in for a transformers image processor."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from transformers import BaseImageProcessor, BatchFeature

from patchwire import prompts
from patchwire.client import Client
from patchwire.engines._live_processors import PILLOW
from patchwire.engines.transformers import _features, _pictures
from patchwire.internal import checks
from patchwire.internal.inputs import open_media
from patchwire.recipes import Decode, Dtype, Recipe, Resampler, Size
from patchwire.recipes.model_files import ModelFiles
from patchwire.recipes.pretrained import from_files, image_processor
from patchwire.recipes.recipe import plan_for

_OWN_DECODE = Decode(scale_16_bit=False)
"""Stands for transformers' rules, which depend on how a picture is given."""
_TRIAL_SIZE = Size(224, 224)


class ImageProcessor(BaseImageProcessor):
    """Stands in for a transformers image processor, alone or as a processor's `image_processor`.

    Build it with `from_pretrained`. Beside images it takes paths and encoded bytes.
    """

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
        self._follows_transformers = arguments.get("decode") is _OWN_DECODE
        self.input_data_format = {**files.image, **options}.get("input_data_format")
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
        """Builds the stand-in for a model's image processor.

        Args:
            name_or_folder: The model's folder, or its name on the hub.
            client: The server to call. With none, the work is done in this process, and needs the [server] extra.
            resampler: As for `recipes.from_pretrained`.
            dtype: As for `recipes.from_pretrained`.
            max_tokens: As for `recipes.from_pretrained`.
            decode: How a file becomes RGB. By default, as in transformers.
            revision: A branch, tag or commit on the hub.
            timeout: In seconds, for each picture's call to the server.
            **options: Settings that override the model's, and transformers' `backend` and `use_fast`.

        Raises:
            InvalidArgument: The model is not found, or its processor or a setting has no exact equal.
        """
        use_fast, backend = options.pop("use_fast", None), options.pop("backend", None)
        if backend is not None:
            use_fast = checks.choice("backend", backend, ("torchvision", "pil")) == "torchvision"
        if use_fast is not None and not checks.switch("use_fast", use_fast) and resampler == "torchvision":
            resampler = PILLOW
        arguments = {"resampler": resampler, "dtype": dtype, "max_tokens": max_tokens, "decode": decode}
        return cls(ModelFiles.read(name_or_folder, revision), client, arguments, options, timeout)

    @property
    def recipe(self) -> Recipe:
        """The recipe for its settings as they are now."""
        return self._recipe_for({})

    def preprocess(self, images: Any, return_tensors: str | None = None, **options: Any) -> BatchFeature:
        """Processes images as the model's own processor does. Calling the object does the same.

        Args:
            images: One image, a list of them, or a list for each prompt.
            return_tensors: As in transformers, such as "pt" or "np".
            **options: Settings for this call alone.

        Returns:
            The tensors, under transformers' names.

        Raises:
            InvalidArgument: There is no image, a file is bad, or a setting has no exact equal.
        """
        batch = _pictures.by_prompt(self.fetch_images(images), recipe := self._recipe_for(options))
        prompts.recipe_for(recipe, sum(map(len, batch)))  # Refuses a batch with no picture.
        data_format = options.get("input_data_format") or self.input_data_format
        decode = None if self._follows_transformers else recipe.decode
        results = [_pictures.process(self._client, each, recipe, data_format, decode, self._timeout) for each in batch]
        data = {name: _features.as_tensor(each, return_tensors) for name, each in prompts.join(recipe, results).items()}
        return BatchFeature(data, tensor_type=return_tensors)

    def fetch_images(self, images: Any) -> Any:
        """Reads the files among `images` without decoding them, and gives the images back in the same nesting.

        A processor calls this first, and from then on accepts only images.
        """
        if isinstance(images, list | tuple):
            return [self.fetch_images(each) for each in images]
        if _pictures.is_open(images) or isinstance(images, _pictures.Encoded):
            return images
        with open_media(images) as file:
            return _pictures.Encoded(bytes(file.read()), file.name)

    def get_number_of_image_patches(
        self, height: int, width: int, images_kwargs: Mapping[str, Any] | None = None
    ) -> int:
        """Counts the patches of an image, with no pixels needed.

        Args:
            height: The image's, in pixels.
            width: Likewise.
            images_kwargs: Settings for this call alone.

        Returns:
            The count, or 0 if the model's layout has no grid of patches.
        """
        grid = plan_for(self._recipe_for(images_kwargs or {}), Size(height, width), label="the image").grid
        return grid.height * grid.width if grid else 0

    def to_dict(self) -> dict[str, Any]:
        """Gives the settings as the model's own processor would, so that what is saved loads without patchwire."""
        settings = {key: value for key, value in self._settings().items() if value is not None}
        settings |= {"input_data_format": self.input_data_format} if self.input_data_format else {}
        return settings | {"image_processor_type": self._kind}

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
