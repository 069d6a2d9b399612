"""Finds a model's processor settings among its JSON files, in a folder or on the hub."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from patchwire.errors import InvalidArgument, Unavailable
from patchwire.internal import checks, extras

Settings = dict[str, Any]

_IMAGE_FILE, _VIDEO_FILE = "preprocessor_config.json", "video_preprocessor_config.json"
_NESTED_FILE, _MODEL_FILE = "processor_config.json", "config.json"


@dataclass(frozen=True, slots=True)
class ModelFiles:
    name: str
    image: Settings
    video: Settings
    """The image processor's, where the model has none for video."""
    model: Settings
    """config.json, or empty."""
    processor: Settings
    """processor_config.json, or empty."""

    @classmethod
    def of(cls, config: Settings) -> "ModelFiles":
        """A model that is known by one processor's settings alone."""
        return cls("the processor's config", config, config, {}, {})

    @property
    def model_type(self) -> str:
        return str(self.model.get("model_type"))

    def find(self, path: str) -> Any:
        """The value at a path such as "vision_config.patch_size", in the processor's file or else the model's."""
        for value in (self.processor, self.model):
            for key in path.split("."):
                value = value.get(key) if isinstance(value, dict) else None  # type: ignore[assignment]
            if value is not None:
                return value
        return None

    @classmethod
    def read(cls, name_or_folder: str | os.PathLike[str], revision: str | None = None) -> "ModelFiles":
        if not isinstance(name_or_folder, str | os.PathLike):
            raise checks.refuse("the model", name_or_folder, "it must be a name on the hub, or a folder")
        name = os.fsdecode(name_or_folder)
        find = _finder(name, revision)

        @cache
        def read(file: str) -> Settings | None:
            return _parsed(path) if (path := find(file)) else None

        # Newer releases of transformers nest both processors in one file, and prefer that.
        nested = read(_NESTED_FILE) or {}
        image = _nested(nested, "image_processor", name) or read(_IMAGE_FILE)
        if image is None:
            message = f"{name} has no {_IMAGE_FILE}, and no image processor in a {_NESTED_FILE}: name a vision model"
            raise InvalidArgument(message, "MODEL_NOT_FOUND")
        video = _nested(nested, "video_processor", name) or read(_VIDEO_FILE) or image
        return cls(name, image, video, read(_MODEL_FILE) or {}, nested)


def _finder(name: str, revision: str | None) -> Callable[[str], Path | None]:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (never raises)
    if name and os.path.isdir(path):  # noqa: PTH112
        return lambda file: path / file if (path / file).exists() else None
    if os.path.exists(path) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):  # noqa: PTH110
        rule = "it must be a folder that exists, or a name on the hub such as Qwen/Qwen2-VL-2B-Instruct"
        raise InvalidArgument(f"the model is {name!r}, but {rule}", "MODEL_NOT_FOUND")
    extras.require("hub", f"reading {name} from the hub", "huggingface_hub")
    return lambda file: _download(name, file, revision)


def _download(name: str, file: str, revision: str | None) -> Path | None:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except errors.LocalEntryNotFoundError as error:
        if getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
            return None  # A mirror's answer for a missing file lacks the header that says so.
        # With no hub, what an earlier load cached is taken for the whole model, as transformers does.
        if any(
            isinstance(try_to_load_from_cache(name, each, revision=revision), str)
            for each in (_IMAGE_FILE, _NESTED_FILE)
        ):
            return None
        message = f"{name} is no folder, and the hub did not give it ({_cause(error)}): check the name and the network"
        raise Unavailable(message, "HUB_UNAVAILABLE") from None
    except errors.EntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        message = f"{name} is no folder, and the hub refused it ({_cause(error)}): check the name, or set HF_TOKEN"
        raise InvalidArgument(message, "MODEL_NOT_FOUND") from None


def _cause(error: Exception) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0][:200]


def _parsed(path: Path) -> Settings:
    try:
        return parsed_config(path.read_bytes(), str(path))
    except OSError as error:
        raise InvalidArgument(f"cannot read {path} as JSON: {error}", "INVALID_RECIPE") from None


def parsed_config(text: str | bytes, name: str) -> Settings:
    try:
        # As bytes, since json reads a byte order mark only in those.
        settings = json.loads(text.encode() if isinstance(text, str) else text)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"cannot read {name} as JSON: {error}", "INVALID_RECIPE") from None
    if not isinstance(settings, dict):
        raise InvalidArgument(f"{name} holds {type(settings).__name__}, but it must hold an object", "INVALID_RECIPE")
    return settings


def _nested(settings: Settings, key: str, name: str) -> Settings | None:
    if not isinstance(part := settings.get(key), dict | None):
        raise checks.refuse(f"{key} in the {_NESTED_FILE} of {name}", part, "it must be an object")
    return part
