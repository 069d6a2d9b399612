"""A name for what a recipe computes, which is the same in every process and release."""

import dataclasses
import hashlib
import json
from functools import lru_cache
from typing import Any

# These change no byte of a result, or only which of the recipe's own draws it is.
_IGNORED = {("FrameSampling", "seed"), ("Planes", "patch_size")}


@lru_cache(maxsize=64)
def fingerprint(recipe: object) -> str:
    text = json.dumps(_canonical(recipe), sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _canonical(value: Any) -> object:
    if not dataclasses.is_dataclass(value):
        return [*map(_canonical, value)] if isinstance(value, tuple) else _without_signed_zero(value)
    kind = type(value).__name__
    # A field at its default is left out, so that a release can add one without changing any fingerprint.
    fields = {
        field.name: _canonical(getattr(value, field.name))
        for field in dataclasses.fields(value)
        if getattr(value, field.name) != field.default and (kind, field.name) not in _IGNORED
    }
    return {kind: fields}


def _without_signed_zero(value: object) -> object:
    return value + 0.0 if isinstance(value, float) else value
