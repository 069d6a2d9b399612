"""Checks of the arguments that the batching functions share."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from patchwire.errors import InvalidArgument
from patchwire.internal import checks

Device = str | int | torch.device | None

_REASON = "INVALID_BATCH"


def invalid(message: str) -> InvalidArgument:
    return InvalidArgument(message, _REASON)


def refuse(name: str, value: object, rule: str) -> InvalidArgument:
    return checks.refuse(name, value, rule, _REASON)


def whole(name: str, value: object, low: int = 1) -> int:
    is_scalar = isinstance(value, torch.Tensor) and value.ndim == 0
    return checks.whole(name, value.item() if is_scalar else value, low, reason=_REASON)  # type: ignore[attr-defined]


def as_list(name: str, value: object) -> list[Any]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0:
        raise refuse(name, value, "it must be a list")
    return list(value)


def as_names(name: str, value: str | Iterable[str]) -> list[str]:
    """One string is one name, and not its letters."""
    names = [value] if isinstance(value, str) else as_list(name, value)
    if not all(isinstance(each, str) for each in names):
        raise refuse(name, value, "it must hold the names of fields")
    return names


def padding(pad_value: float, dtype: torch.dtype, subject: str) -> float:
    """torch would cut 0.5 to 0, and wrap -1 to 255, without a word."""
    try:
        if dtype.is_floating_point:
            return float(torch.full((), pad_value, dtype=dtype))
        if torch.full((), pad_value, dtype=dtype).item() == pad_value:
            return pad_value
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise refuse("pad_value", pad_value, f"{subject} is {dtype}, which cannot hold it")
