"""Ready features for SGLang's `Engine.generate`. `sglang_processors` is the way in for Inkling."""

import os
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from patchwire import recipes
from patchwire.client import Client
from patchwire.engines._qwen import QwenPrompts, Tokenizer, load_tokenizer, require_qwen
from patchwire.errors import InvalidArgument
from patchwire.internal.inputs import Media
from patchwire.recipes import Decode, Recipe, Resampler
from patchwire.results import Result

__all__ = ["QwenAdapter", "inkling_item", "inkling_recipe"]

_OWN_DECODE = Decode(composite_transparency=False, scale_16_bit=False)


class QwenAdapter:
    """`options` are those of `recipes.from_pretrained`. Video frames are chosen by SGLang's rule."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        client: Client | None = None,
        *,
        decode: Decode = _OWN_DECODE,
        tokenizer: Tokenizer | None = None,
        **options: Any,
    ) -> None:
        options.setdefault("frame_rule", "sglang")
        self._recipe = require_qwen(recipes.from_pretrained(model, decode=decode, **options), model)
        if self._recipe.layout.values.dtype == "uint8":  # type: ignore[attr-defined]
            raise InvalidArgument("dtype is 'uint8', but SGLang does not normalise: use a float type", "INVALID_RECIPE")
        self._prompts = QwenPrompts(self._recipe, tokenizer or load_tokenizer(model, options.get("revision")), client)

    @property
    def recipe(self) -> Recipe:
        return self._recipe

    def request(
        self,
        prompt: str | Sequence[int],
        images: Sequence[Media] = (),
        videos: Sequence[Media] = (),
        *,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """Arguments for `engine.generate`. The prompt has one placeholder for each image and video."""
        built = self._prompts.build(prompt, images, videos, timeout)
        tensors: dict[str, list[torch.Tensor]] = {}
        for item in built.items:
            for name, tensor in item.result.to_torch().items():
                tensors.setdefault(name, []).append(tensor)
        tensors.pop("timestamps", None)  # They are in the prompt's text.
        request: dict[str, Any] = {"input_ids": built.token_ids}
        if built.items:
            # SGLang takes positions from the first item alone, so the images and videos share one.
            joined = {name: parts[0] if len(parts) == 1 else torch.cat(parts) for name, parts in tensors.items()}
            request["image_data" if images else "video_data"] = [{"format": "processor_output", **joined}]
        return request


def inkling_recipe(patch_size: int = 40) -> Recipe:
    """The recipe that equals SGLang's Python processor for Inkling, with the Pillow that is installed."""
    try:
        resampler: Resampler = "pillow12" if int(version("pillow").partition(".")[0]) < 13 else "pillow"
    except PackageNotFoundError:
        resampler = "pillow12"  # SGLang 1.0 requires a Pillow before 13.
    convert_alone = Decode(apply_orientation=False, composite_transparency=False, scale_16_bit=False)
    return recipes.inkling(patch_size, resampler=resampler, decode=convert_alone)


def inkling_item(result: Result) -> dict[str, Any]:
    """One image's entry in `image_data`, for an engine that has loaded `sglang_processors`."""
    if "vision_patches_bthwc" not in result:
        raise InvalidArgument(f"{result!r} has no Inkling patches: use inkling_recipe()", "INVALID_REQUEST")
    return {"format": "processor_output", **result.to_torch()}
