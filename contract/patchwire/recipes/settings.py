"""The kinds of setting in a `preprocessor_config.json`. A field's annotation says how its value is checked."""

import types
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from functools import partial
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from patchwire.errors import InvalidArgument
from patchwire.internal import checks
from patchwire.plan import Filter, Size
from patchwire.recipes.recipe import UNHASHED
from patchwire.recipes.resizing import checked_size

_Default = TypeVar("_Default")

FILTERS: Mapping[int, Filter] = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # By Pillow's numbers.
_MAX_WHOLE = 1 << 20


@dataclass(frozen=True, slots=True)
class Edges:
    """transformers' `size`. Which of these are set picks the rule."""

    height: int | None = None
    width: int | None = None
    shortest_edge: int | None = None
    longest_edge: int | None = None
    max_height: int | None = None
    max_width: int | None = None

    def __repr__(self) -> str:
        return repr(as_json(self))

    def exact(self, name: str = "size") -> Size:
        if self.height is None or self.width is None:
            raise unsupported(f"{name} is {self}, without both height and width", "size")
        return Size(self.height, self.width)


def unsupported(fact: str, what: str = "setting") -> InvalidArgument:
    message = f"{fact}, and patchwire has no exact equal of that {what}: override it, or use the model's own processor"
    return InvalidArgument(message, "UNSUPPORTED_MODEL")


def from_model(default: _Default, *paths: str) -> _Default:
    """A field that only serves to count tokens, read from the first of `paths` that `ModelFiles.find` finds."""
    return field(default=default, metadata=UNHASHED | {"paths": paths})


def _filter_number(name: str, value: Any) -> int:
    if not isinstance(value, int | float) or value not in FILTERS:
        raise unsupported(f"{name} is {value!r} and not 1, 2 or 3 (Lanczos, bilinear or bicubic)", "filter")
    return int(value)


def _channels(name: str, value: object) -> tuple[float, ...]:
    return tuple(checks.finite(name, each) for each in checks.channels(name, value))


def _colour(name: str, value: object) -> tuple[int, ...]:
    return tuple(checks.whole(name, each, 0, 255) for each in checks.channels(name, value))


Resample = Annotated[int, _filter_number]
Count = Annotated[int, partial(checks.whole, low=0, high=_MAX_WHOLE)]
"""Unlike a plain int, it may be 0."""
TileCount = Annotated[int, partial(checks.whole, high=256)]
"""Small, since the search for a grid grows faster than it does."""
PixelCount = Annotated[int, partial(checks.whole, high=1 << 48)]
Channels = Annotated[tuple[float, ...], _channels]
Rgb = Annotated[tuple[int, int, int], _colour]


def checked(name: str, annotation: Any, value: object, is_square: bool = True) -> Any:
    """The value in its one hashable form. An int and a float must be above 0. `is_square` says what a bare size is."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, types.UnionType):
        return None if value is None else checked(name, arguments[0], value, is_square)
    if origin is Annotated:
        return arguments[1](name, value)
    if origin is Literal:
        if isinstance(arguments[0], str):
            return checks.choice(name, value, arguments)
        if value not in arguments:
            raise unsupported(f"{name} is {value!r} and not {' or '.join(map(repr, arguments))}")
        return arguments[arguments.index(value)]
    if origin is tuple:
        if not isinstance(value, list | tuple) or not 0 < len(value) <= 4096:
            raise checks.refuse(name, value, "it must be a list of 1 to 4096 items")
        return tuple(checked(f"an item of {name}", arguments[0], each) for each in value)
    if annotation is Edges:
        return _edges(name, value, is_square)
    whole = partial(checks.whole, high=_MAX_WHOLE)
    plain: dict[object, Any] = {bool: checks.switch, int: whole, float: checks.positive, Size: checked_size}
    return plain[annotation](name, value)


def as_json(value: Any) -> Any:
    """As transformers would save it, less what is None."""
    if is_dataclass(value):
        found = {each.name: getattr(value, each.name) for each in fields(value)}
        return {name: as_json(each) for name, each in found.items() if each is not None}
    return [*map(as_json, value)] if isinstance(value, tuple) else value


def _edges(name: str, value: Any, is_square: bool) -> Edges:
    if is_dataclass(value):  # Ours, or transformers' SizeDict.
        value = as_json(value)
    elif isinstance(value, int | float):
        value = {"height": value, "width": value} if is_square else {"shortest_edge": value}
    elif isinstance(value, list | tuple) and len(value) == 2:
        value = {"height": value[0], "width": value[1]}
    given = {key: each for key, each in value.items() if each is not None} if isinstance(value, Mapping) else {}
    if not given or not given.keys() <= {each.name for each in fields(Edges)}:
        raise unsupported(f"{name} is {value!r}", "rule for the size")
    return Edges(**{key: checks.whole(f"the {key} of {name}", each, high=1 << 48) for key, each in given.items()})
