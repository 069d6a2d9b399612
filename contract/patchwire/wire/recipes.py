"""Recipes as messages."""

import inspect
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import lru_cache
from typing import Any

from google.protobuf.message import Message

from patchwire import recipes
from patchwire.errors import InvalidArgument
from patchwire.recipes._pairs import pair_recipe
from patchwire.recipes._recipe import preset
from patchwire.v1 import preprocessing_pb2, recipe_pb2
from patchwire.wire.messages import present, size_from_message, size_to_message

MAX_SMALL_BYTES = 4096
_MAX_RECIPE_BYTES = 4 << 20
_FIELDS: Mapping[type, str] = {
    recipes.Frames: "frames",
    recipes.Patches: "patches",
    recipes.Planes: "planes",
    recipes.MergedPatches: "merged_patches",
    recipes.Scale: "scale",
    recipes.Cover: "cover",
    recipes.Fit: "fit",
    recipes.Resize: "resize",
    recipes.ShortestEdge: "shortest_edge",
    recipes.SmartResize: "smart_resize",
    recipes.FrameSampling: "sampling",
    recipes.EngineSampling: "engine_sampling",
    recipes.Values: "values",
    recipes.Decode: "decode",
}
"""Each part's message has the fields of its class."""
_CLASSES = {name: kind for kind, name in _FIELDS.items()}


def recipe_to_message(recipe: recipes.Recipe) -> recipe_pb2.Recipe:
    parts = (recipe.layout, recipe.resize, recipe.sampling, recipe.decode)
    by_field: dict[str, Any] = {_FIELDS[type(part)]: _as_fields(part) for part in parts if part is not None}
    return recipe_pb2.Recipe(
        resampler=recipe.resampler,
        crop=recipe.crop and size_to_message(recipe.crop),
        max_tokens=recipe.max_tokens,
        video=None if recipe.video is None else recipe_to_message(recipe.video),
        **by_field,
    )


shared_recipe_message = lru_cache(maxsize=64)(recipe_to_message)
"""For callers that only copy the message into a request."""


def recipe_from_message(message: recipe_pb2.Recipe) -> recipes.Recipe:
    if message.WhichOneof("layout") is None:
        raise InvalidArgument("the recipe has no layout: set one, such as frames or patches", "INVALID_RECIPE")
    return recipes.Recipe(
        _part(message, message.WhichOneof("layout")),
        resize=_part(message, message.WhichOneof("resizing")),
        sampling=_part(message, message.WhichOneof("frame_choice")),
        resampler=message.resampler or "pillow",  # type: ignore[arg-type]
        decode=_part(message, "decode"),
        crop=size_from_message(message.crop) if message.HasField("crop") else None,
        max_tokens=message.max_tokens if message.HasField("max_tokens") else None,
        video=recipe_from_message(message.video) if message.HasField("video") else None,
    )


def requested_recipe(request: preprocessing_pb2.ProcessRequest | preprocessing_pb2.PlanRequest) -> recipes.Recipe:
    if request.HasField("recipe"):
        message = request.recipe.SerializeToString()
        return (_kept if len(message) <= MAX_SMALL_BYTES else _parsed)(message)
    if request.HasField("preset"):
        return preset(request.preset)  # Not recipes.resolve, which would open a path.
    presets = ", ".join(recipes.PRESETS)
    raise InvalidArgument(f"the request has no recipe: set recipe, or preset to one of {presets}", "INVALID_RECIPE")


def _parsed(message: bytes) -> recipes.Recipe:
    if len(message) > _MAX_RECIPE_BYTES:
        raise InvalidArgument(
            f"the recipe has {len(message):,} bytes, and at most {_MAX_RECIPE_BYTES:,} are read", "INVALID_RECIPE"
        )
    return recipe_from_message(recipe_pb2.Recipe.FromString(message))


_kept = lru_cache(maxsize=32)(_parsed)


def pair_recipe_to_message(recipe: recipes.Recipe) -> preprocessing_pb2.SampleRequest:
    message = shared_recipe_message(recipe)
    return preprocessing_pb2.SampleRequest(
        sampling=message.sampling if recipe.sampling else None,
        buckets=message.cover.buckets,
        resampler=message.resampler,
        decode=message.decode,
    )


def pair_recipe_from_message(message: preprocessing_pb2.SampleRequest) -> recipes.Recipe:
    return pair_recipe(
        _part(message, "sampling" if message.HasField("sampling") else None),
        [*map(size_from_message, message.buckets)] or None,
        message.resampler or "pillow",  # type: ignore[arg-type]
        _part(message, "decode"),
    )


def _as_fields(value: Any) -> Any:
    if isinstance(value, recipes.Size):
        return size_to_message(value)
    if is_dataclass(value):
        return {field.name: _as_fields(getattr(value, field.name)) for field in fields(value)}
    return [*map(_as_fields, value)] if isinstance(value, tuple) else value


def _part(parent: Message, name: str | None) -> Any:
    """A field that was left out takes its class's default. If that has none, the class refuses the zero."""
    if name is None:
        return None
    kind, message = _CLASSES[name], getattr(parent, name)
    required = [key for key, each in inspect.signature(kind).parameters.items() if each.default is each.empty]
    given = {key: getattr(message, key) for key in required} | present(message)
    if "values" in given:
        given["values"] = _part(message, "values")
    if "size" in given:
        given["size"] = size_from_message(message.size)
    if "buckets" in given:
        given["buckets"] = [*map(size_from_message, message.buckets)]
    return kind(**given)
