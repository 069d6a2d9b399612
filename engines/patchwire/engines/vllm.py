"""Ready Qwen-VL features for vLLM, in its own process or over HTTP.

vLLM normalises on the device by default, and would do so again to patches that are normalised already. So an
adapter takes media and never tensors, and takes its dtype from the engine and never from an argument.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from patchwire.client import Client
from patchwire.engines import _vllm_server
from patchwire.engines._calls import process_all
from patchwire.engines._qwen import Item, Prompt, QwenPrompts, Tokenizer, load_tokenizer, require_qwen
from patchwire.engines._vllm_server import Fields
from patchwire.errors import FailedPrecondition, InvalidArgument
from patchwire.internal import arrays
from patchwire.internal.inputs import Media
from patchwire.recipes import Decode, Recipe, Resampler
from patchwire.recipes.model_files import ModelFiles
from patchwire.recipes.pretrained import from_files
from patchwire.results import Result

__all__ = ["LLMAdapter", "ServerAdapter"]

_OWN_DECODE = Decode(scale_16_bit=False)
_SAMPLING_KEYS = ("fps", "min_frames", "max_frames")


class LLMAdapter:
    """For `vllm.LLM`, `AsyncLLM`, or anything else that has a `model_config`. Its settings are read from that."""

    def __init__(
        self,
        llm: Any,
        client: Client | None = None,
        *,
        resampler: Resampler = "torchvision",
        max_tokens: int | None = None,
        decode: Decode = _OWN_DECODE,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        config = getattr(llm, "model_config", llm)
        multimodal = config.get_multimodal_config()
        if multimodal.video_pruning_rate:
            raise InvalidArgument("the engine has a video_pruning_rate, which this adapter lacks", "UNSUPPORTED_MODEL")
        self._model_dtype = str(config.dtype).removeprefix("torch.")
        options = dict(multimodal.mm_processor_kwargs or {})
        for_images, for_videos = options.pop("images_kwargs", {}), options.pop("videos_kwargs", {})
        # Frames are chosen when the video is loaded, by those settings alone.
        loading = multimodal.media_io_kwargs.get("video", {})
        if "video_backend" in loading:
            raise InvalidArgument(
                "the engine has a video_backend, whose frames this adapter lacks", "UNSUPPORTED_MODEL"
            )
        sampling = {key: loading.get(key) for key in _SAMPLING_KEYS} | {"num_frames": None}
        recipe = from_files(
            ModelFiles.read(config.model, config.revision),
            resampler,
            dtype="uint8" if multimodal.mm_device_do_normalize else self._model_dtype,  # type: ignore[arg-type]
            max_tokens=max_tokens,
            frame_rule="vllm",
            decode=decode,
            options=options,
            image_options=for_images,
            video_options=for_videos | sampling,
        )
        self._recipe = require_qwen(recipe, config.model)
        self._prompts = QwenPrompts(
            recipe, tokenizer or load_tokenizer(config.tokenizer, config.tokenizer_revision), client
        )

    @property
    def recipe(self) -> Recipe:
        return self._recipe

    def engine_input(
        self,
        prompt: str | Sequence[int],
        images: Sequence[Media] = (),
        videos: Sequence[Media] = (),
        *,
        cache_salt: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """What `llm.generate` takes. The prompt has one placeholder for each image and video."""
        import torch
        from vllm.inputs import mm_input
        from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

        built = self._prompts.build(prompt, images, videos, timeout)
        kwargs = {kind: [*map(self._kwargs_item, items)] for kind, items in built.by_modality().items()}
        placeholders = {
            kind: [
                PlaceholderRange(span["offset"], span["length"], span["is_embed"] and torch.tensor(span["is_embed"]))
                for span in spans
            ]
            for kind, spans in _placeholders(built).items()
        }
        return mm_input(
            built.token_ids, MultiModalKwargsItems(kwargs), _hashes(built), placeholders, cache_salt=cache_salt
        )

    def _kwargs_item(self, item: Item) -> Any:
        from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalFieldElem, MultiModalKwargsItem

        elements: dict[str, Any] = {}
        for name, value in _fields(item.result, self._model_dtype).items():
            data: Any = value
            if isinstance(value, np.ndarray):
                data = arrays.as_torch(arrays.as_stored(value), arrays.dtype_name(value))
            config = MultiModalFieldConfig.batched(item.modality, keep_on_cpu=True)
            if not elements:
                config = MultiModalFieldConfig.flat(item.modality, [(slice(0, len(value)),)])
            elements[name] = MultiModalFieldElem(data=data, field=config.field)
        return MultiModalKwargsItem(elements)


class ServerAdapter:
    """For `POST /inference/v1/generate`. It needs neither vLLM nor torch.

    It has the server at `url` render one small picture, to learn the form that it wants, and to check that
    patchwire makes the same of it. `options` and `video_options` are as in `recipes.from_pretrained`.
    """

    def __init__(
        self,
        url: str,
        model: str | os.PathLike[str],
        client: Client | None = None,
        *,
        api_key: str | None = None,
        resampler: Resampler = "torchvision",
        max_tokens: int | None = None,
        decode: Decode = _OWN_DECODE,
        revision: str | None = None,
        tokenizer: Tokenizer | None = None,
        video_options: Mapping[str, Any] | None = None,
        timeout: float = 60.0,
        **options: Any,
    ) -> None:
        files, picture = ModelFiles.read(model, revision), _vllm_server.probe_picture()

        def recipe(dtype: Any, budget: int | None = None) -> Recipe:
            settings: dict[str, Any] = {"decode": decode, "options": options, "video_options": video_options}
            built = from_files(files, resampler, dtype=dtype, max_tokens=budget, frame_rule="vllm", **settings)
            return require_qwen(built, model)

        recipe(None)  # What is wrong with the arguments is said before the server is asked.
        rendered = _vllm_server.render(url, picture, api_key, timeout)
        dtype = rendered["pixel_values"]["data"][0]
        self._model_dtype = _saved_dtype(files) if dtype == "uint8" else dtype
        (ours,) = process_all(client, [picture], recipe(dtype), timeout)
        if _vllm_server.decode_item(_vllm_server.encode_item(_fields(ours, dtype))) != rendered:
            raise FailedPrecondition(
                f"{url} makes other features of a picture than this adapter would: name the model that it serves, "
                "and pass its --mm-processor-kwargs here too",
                "ENGINE_MISMATCH",
            )
        self._recipe = recipe(dtype, max_tokens)
        self._prompts = QwenPrompts(self._recipe, tokenizer or load_tokenizer(model, revision), client)

    @property
    def recipe(self) -> Recipe:
        return self._recipe

    def request(
        self,
        prompt: str | Sequence[int],
        images: Sequence[Media] = (),
        videos: Sequence[Media] = (),
        *,
        sampling_params: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """The JSON body to post. The prompt has one placeholder for each image and video."""
        built = self._prompts.build(prompt, images, videos, timeout)
        data = {
            kind: [_vllm_server.encode_item(_fields(item.result, self._model_dtype)) for item in items]
            for kind, items in built.by_modality().items()
        }
        features = {"mm_hashes": _hashes(built), "mm_placeholders": _placeholders(built), "kwargs_data": data}
        return {
            "token_ids": built.token_ids,
            "features": features if built.items else None,
            "sampling_params": dict(sampling_params or {}),
        }


def _fields(result: Result, model_dtype: str) -> Fields:
    """vLLM keeps an item's row of each small tensor, casts floats to the model's dtype, and lists timestamps."""
    (patches_name, patches), *others = result.items()
    fields: dict[str, Any] = {patches_name: patches}
    for name, value in others:
        row = value[0, ...]
        fields[name] = value.tolist() if name == "timestamps" else row.astype(model_dtype) if row.ndim == 0 else row
    return fields


def _hashes(prompt: Prompt) -> dict[str, list[str]]:
    return {kind: [item.key for item in items] for kind, items in prompt.by_modality().items()}


def _placeholders(prompt: Prompt) -> dict[str, list[dict[str, Any]]]:
    return {
        kind: [
            {
                "offset": item.offset,
                "length": len(item.is_embed),
                "is_embed": None if all(item.is_embed) else item.is_embed,
            }
            for item in items
        ]
        for kind, items in prompt.by_modality().items()
    }


def _saved_dtype(files: ModelFiles) -> str:
    """What vLLM's --dtype auto runs a half-precision model in."""
    return "float16" if "float16" in (files.model.get("dtype"), files.model.get("torch_dtype")) else "bfloat16"
