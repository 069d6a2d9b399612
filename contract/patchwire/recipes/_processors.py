"""transformers' processors as data: their defaults, and which of their settings are understood."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from patchwire.errors import InvalidArgument
from patchwire.internal import checks
from patchwire.recipes._layouts import Patches
from patchwire.recipes._model_files import ModelFiles, Settings

QWEN_IMAGE, QWEN2_VIDEO, QWEN3_VIDEO = "Qwen2VLImageProcessor", "Qwen2VLVideoProcessor", "Qwen3VLVideoProcessor"

_ANY: Settings = {
    "do_resize": True,
    "resample": 3,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": Patches.mean,
    "image_std": Patches.std,
}
_HALVES: Settings = {"image_mean": 0.5, "image_std": 0.5}
_SQUARE = {"height": 224, "width": 224}
_FIXED = _ANY | {"size": _SQUARE, "default_to_square": False, "do_center_crop": False, "crop_size": None}
_CROPPED = _FIXED | {"size": {"shortest_edge": 224}, "do_center_crop": True, "crop_size": _SQUARE}
_QWEN = _ANY | {"patch_size": 14, "merge_size": 2, "temporal_patch_size": 2}
_QWEN2 = _QWEN | {"min_pixels": None, "max_pixels": None}
_VIDEO: Settings = {"num_frames": None, "min_frames": 4, "max_frames": 768, "cap_pixels_per_frame": False}

_IMAGE_DEFAULTS: Mapping[str, Settings] = {
    "BitImageProcessor": _CROPPED,
    "CLIPImageProcessor": _CROPPED,
    QWEN_IMAGE: _QWEN2 | {"size": {"shortest_edge": 56 * 56, "longest_edge": 1280 * 28 * 28}},
    "SiglipImageProcessor": _FIXED | _HALVES,
    "ViTImageProcessor": _FIXED | _HALVES | {"resample": 2, "default_to_square": True},
}
_VIDEO_DEFAULTS: Mapping[str, Settings] = {
    QWEN2_VIDEO: {
        **_QWEN2,
        **_VIDEO,
        "size": {"shortest_edge": 128 * 28 * 28, "longest_edge": 768 * 28 * 28},
        "do_sample_frames": False,
        "fps": None,
        "max_video_tokens": 128_000,
    },
    QWEN3_VIDEO: {
        **_QWEN,
        **_VIDEO,
        **_HALVES,
        "patch_size": 16,
        "size": {"shortest_edge": 128 * 32 * 32, "longest_edge": 768 * 32 * 32},
        "do_sample_frames": True,
        "fps": 2,
        "max_video_tokens": 768,
    },
}
_BY_MODEL_TYPE = {
    "bit": "BitImageProcessor",
    "dinov2": "BitImageProcessor",
    "clip": "CLIPImageProcessor",
    "siglip": "SiglipImageProcessor",
    "vit": "ViTImageProcessor",
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), QWEN_IMAGE),
}
# Names and bookkeeping, and switches for what patchwire has no need of.
_WITHOUT_EFFECT = {
    *("image_processor_type", "video_processor_type", "feature_extractor_type", "processor_class", "auto_map"),
    *("transformers_version", "image_seq_length", "model_valid_processing_keys", "max_image_size"),
    *("do_convert_rgb", "default_to_square", "device", "disable_grouping", "input_data_format"),
    *("return_tensors", "return_metadata", "crop_size", "pad_size"),
}


@dataclass(frozen=True, slots=True)
class Processor:
    kind: str
    settings: Settings
    """Every setting that it has, by its default if the model's files give none."""

    def with_options(self, options: Mapping[str, Any], others: "Processor | None" = None) -> "Processor":
        """None stands for the default. What only the model's other processor has is left to that."""
        defaults = {**_IMAGE_DEFAULTS, **_VIDEO_DEFAULTS}[self.kind]
        settings = dict(self.settings)
        for key, value in options.items():
            if key in defaults:
                settings[key] = defaults[key] if value is None else value
            elif not _is_harmless(key, value) and not (others and key in others.settings):
                raise unsupported(f"{self.kind} has {key}={value!r}{checks.suggest(key, defaults)}", "setting")
        return Processor(self.kind, settings)

    def switch(self, key: str) -> bool:
        return checks.switch(key, self.settings[key])


def image_processor(files: ModelFiles) -> Processor:
    """With only its defaults."""
    _refuse_own_code(files.image, "AutoImageProcessor", "AutoFeatureExtractor")
    named = files.image.get("image_processor_type") or files.image.get("feature_extractor_type")
    model_type = str(files.model.get("model_type"))
    kind = _plain_name(named or files.model.get("image_processor_type") or _BY_MODEL_TYPE.get(model_type))
    if kind not in _IMAGE_DEFAULTS:
        found = f"its image processor is {kind}" if kind else f"it names no image processor for its type, {model_type}"
        way_out = "use recipes.inkling()" if kind == "InklingImageProcessor" else f"it has {', '.join(_IMAGE_DEFAULTS)}"
        raise InvalidArgument(f"{found}, which patchwire does not read: {way_out}", "UNSUPPORTED_MODEL")
    return Processor(kind, _IMAGE_DEFAULTS[kind])


def video_processor(files: ModelFiles) -> Processor:
    """For a Qwen model, with only its defaults."""
    _refuse_own_code(files.video, "AutoVideoProcessor")
    by_type = QWEN3_VIDEO if str(files.model.get("model_type")).startswith("qwen3") else QWEN2_VIDEO
    # transformers goes by the image processor's name before it looks at the model's type.
    by_image = QWEN2_VIDEO if files.video.get("image_processor_type") == QWEN_IMAGE else by_type
    kind = _plain_name(files.video.get("video_processor_type") or by_image)
    if kind not in _VIDEO_DEFAULTS:
        message = f"its video processor is {kind}, which patchwire does not read: it has {', '.join(_VIDEO_DEFAULTS)}"
        raise InvalidArgument(message, "UNSUPPORTED_MODEL")
    return Processor(kind, _VIDEO_DEFAULTS[kind])


def unsupported(fact: str, what: str) -> InvalidArgument:
    message = f"{fact}, and patchwire has no exact equal of that {what}: override it, or use the model's own processor"
    return InvalidArgument(message, "UNSUPPORTED_MODEL")


def _plain_name(name: object) -> str:
    return re.sub("(Fast|Pil)$", "", str(name or "")).replace("FeatureExtractor", "ImageProcessor")


def _is_harmless(key: str, value: object) -> bool:
    is_off = value is None or (value is False and key.startswith(("do_", "use_")))
    return is_off or key in _WITHOUT_EFFECT or key.startswith("_") or (key, value) == ("data_format", "channels_first")


def _refuse_own_code(settings: Settings, *auto_classes: str) -> None:
    code = settings.get("auto_map")
    for name in auto_classes:
        if isinstance(code, dict) and name in code:
            message = f"its processor is code of its own ({code[name]}), which patchwire cannot be equal to"
            raise InvalidArgument(message, "UNSUPPORTED_MODEL")
