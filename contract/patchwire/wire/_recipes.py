"""Recipes as messages."""

from dataclasses import asdict
from functools import lru_cache
from typing import Any

from patchwire import recipes
from patchwire.errors import InvalidArgument
from patchwire.recipes._pairs import pair_recipe
from patchwire.v1 import preprocessing_pb2, recipe_pb2
from patchwire.wire._fields import present, size_from_message, size_to_message


def recipe_to_message(recipe: recipes.Recipe) -> recipe_pb2.Recipe:
    fields: dict[str, Any] = {
        "resampler": recipe.resampler,
        "decode": asdict(recipe.decode),
        "sampling": recipe.sampling and asdict(recipe.sampling),
        "patches" if isinstance(recipe.layout, recipes.Patches) else "frames": asdict(recipe.layout),
    }
    match resize := recipe.resize:
        case recipes.Scale():
            fields["scale"] = asdict(resize)
        case recipes.Resize():
            fields["resize"] = recipe_pb2.Resize(size=size_to_message(resize.size), filter=resize.filter)
        case recipes.Cover() | recipes.Fit():
            buckets = recipe_pb2.Buckets(buckets=map(size_to_message, resize.buckets), filter=resize.filter)
            fields["cover" if isinstance(resize, recipes.Cover) else "fit"] = buckets
    return recipe_pb2.Recipe(**fields)


shared_recipe_message = lru_cache(maxsize=64)(recipe_to_message)
"""For callers that only copy the message into a request."""


def recipe_from_message(message: recipe_pb2.Recipe) -> recipes.Recipe:
    layout: recipes.Frames | recipes.Patches
    if message.HasField("patches"):
        layout = recipes.Patches(**present(message.patches))
    elif message.HasField("frames"):
        layout = recipes.Frames()
    else:
        raise InvalidArgument("the recipe has no layout: set its frames or its patches", "INVALID_RECIPE")
    return recipes.Recipe(
        layout,
        resize=_resizing(message),
        **_shared_fields(message),
    )


def pair_recipe_to_message(recipe: recipes.Recipe) -> preprocessing_pb2.SampleRequest:
    message = shared_recipe_message(recipe)
    return preprocessing_pb2.SampleRequest(
        sampling=message.sampling if recipe.sampling else None,
        buckets=message.cover.buckets,
        resampler=message.resampler,
        decode=message.decode,
    )


def pair_recipe_from_message(message: preprocessing_pb2.SampleRequest) -> recipes.Recipe:
    return pair_recipe(buckets=[*map(size_from_message, message.buckets)] or None, **_shared_fields(message))


def _shared_fields(message: recipe_pb2.Recipe | preprocessing_pb2.SampleRequest) -> dict[str, Any]:
    return {
        "sampling": recipes.FrameSampling(**present(message.sampling)) if message.HasField("sampling") else None,
        "resampler": message.resampler or "pillow",
        "decode": recipes.Decode(**present(message.decode)),
    }


def _resizing(message: recipe_pb2.Recipe) -> recipes.Resizing | None:
    kind = message.WhichOneof("resizing")
    if kind is None:
        return None
    part = getattr(message, kind)
    fields = present(part)
    if kind == "scale":
        return recipes.Scale(**fields | {"scale": part.scale})
    if kind == "resize":
        fields["size"] = size_from_message(part.size)
        return recipes.Resize(**fields)
    fields["buckets"] = [size_from_message(bucket) for bucket in part.buckets]
    return recipes.Cover(**fields) if kind == "cover" else recipes.Fit(**fields)
