"""Collates one field of several prompts, such as their token ids, into padded rows."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from patchwire.internal import arrays
from patchwire.preprocessing.batching._arguments import Device, as_list, as_names, invalid, padding, whole


def collate_rows(
    prompts: Sequence[Any],
    names: str | Iterable[str],
    default: object = None,
    *,
    pad_value: float = 0,
    device: Device = None,
) -> tuple[torch.Tensor, list[int]] | tuple[None, None]:
    """Gathers one field of each prompt, such as its token ids, into a tensor that is padded on the right.

    Args:
        prompts: The prompts of a batch.
        names: The field's name, or several. Each is tried in turn, on the prompt and then in its
            `additional_information`.
        default: Rows to use in place of all the prompts' own.
        pad_value: What fills the end of a shorter row.
        device: Where the tensor goes.

    Returns:
        The padded rows, in the first one's dtype, and their lengths. (None, None) if no prompt has the field.

    Raises:
        InvalidArgument: Only some prompts have the field, or the dtype cannot hold a row or `pad_value`.
    """
    field, rows = _find_rows(as_list("prompts", prompts), names, default)
    if not rows:
        return None, None
    # An empty list has no dtype of its own.
    dtype = next((row.dtype for row in rows if len(row)), rows[0].dtype)
    for index, row in enumerate(rows):
        if row.dtype != dtype and not dtype.is_floating_point and not _survives(row, dtype):
            raise invalid(f"{field} of prompt {index} has values that {dtype}, the first row's dtype, cannot hold")
    lengths = [len(row) for row in rows]
    return _padded(rows, max(lengths), padding(pad_value, dtype, field), dtype, device), lengths


def collate_mask(
    prompts: Sequence[Any],
    names: str | Iterable[str],
    default: object = None,
    *,
    lengths: Sequence[int] | torch.Tensor | None = None,
    width: int | None = None,
    device: Device = None,
) -> torch.Tensor | None:
    """Gathers the prompts' own masks, or makes a mask from their lengths.

    Args:
        prompts: The prompts of a batch.
        names: As for `collate_rows`.
        default: As for `collate_rows`.
        lengths: How many places of each row are true, where the prompts have no masks.
        width: The masks are padded or cut to this. By default it is that of the longest.
        device: Where the mask goes.

    Returns:
        bool [B, width]. None if the prompts have no masks, and `lengths` or `width` is missing.

    Raises:
        InvalidArgument: Only some prompts have the field, or `lengths` does not match the prompts.
    """
    prompts = as_list("prompts", prompts)
    field, rows = _find_rows(prompts, names, default)
    width = None if width is None else whole("width", width, low=0)
    if rows:
        # Each becomes boolean alone, since a neighbour's dtype could turn 0.5 or 256 into 0.
        masks = [row != 0 for row in rows]
        return _padded(masks, max(map(len, masks)) if width is None else width, False, torch.bool, device)
    if lengths is None or width is None:
        return None
    counts = [whole("each of lengths", length, low=0) for length in as_list("lengths", lengths)]
    if len(prompts) > 1 and len(counts) != len(prompts):
        raise invalid(f"lengths has {len(counts)} values for {field}, but there are {len(prompts)} prompts")
    if device is None and isinstance(lengths, torch.Tensor):
        device = lengths.device
    return leading_mask(torch.tensor(counts, dtype=torch.int64, device=device), width)


def leading_mask(lengths: torch.Tensor, width: int) -> torch.Tensor:
    return torch.arange(width, device=lengths.device) < lengths[:, None]


def _find_rows(prompts: list[Any], names: str | Iterable[str], default: object) -> tuple[str, list[torch.Tensor]]:
    """The field's name for messages, and its rows."""
    names = as_names("names", names)
    if not names:
        raise invalid("names is empty: give the name of the field to collate")
    field = " or ".join(names)
    if default is not None:
        rows = _as_rows(f"the default of {field}", default)
        if not rows or (len(prompts) > 1 and len(rows) != len(prompts)):
            raise invalid(f"the default of {field} has {len(rows)} rows for {len(prompts)} prompts: give one for each")
        return field, rows

    values = [_value_of(prompt, names) for prompt in prompts]
    missing = [index for index, value in enumerate(values) if value is None]
    if len(missing) == len(values):
        return field, []
    if missing:
        raise invalid(f"prompt {missing[0]} has no {field}, but others do: give it to every prompt or to none")
    rows = []
    for index, value in enumerate(values):
        found = _as_rows(f"{field} of prompt {index}", value)
        if len(found) != 1:
            raise invalid(f"{field} of prompt {index} has {len(found)} rows, but a prompt has one")
        rows += found
    return field, rows


def _value_of(prompt: object, names: list[str]) -> object:
    holders = (prompt, _field(prompt, "additional_information"))
    return next((value for name in names for holder in holders if (value := _field(holder, name)) is not None), None)


def _field(holder: object, name: str) -> object:
    if holder is None or isinstance(holder, str):
        return None
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)


def _as_rows(subject: str, value: object) -> list[torch.Tensor]:
    try:
        if isinstance(value, np.ndarray):
            # A copy, since torch takes neither read-only arrays nor negative strides.
            tensor = arrays.as_torch(arrays.as_stored(value).copy(), arrays.dtype_name(value))
        elif isinstance(value, list | tuple) and value and all(getattr(row, "ndim", 0) == 1 for row in value):
            tensor = torch.stack([_as_rows(subject, row)[0] for row in value])
        else:
            tensor = torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise invalid(f"{subject} is not a row of numbers, or rows of one length: {error}") from None
    if tensor.ndim not in (1, 2):
        raise invalid(f"{subject} has the shape {list(tensor.shape)}, but it must be 1-D or 2-D")
    if not tensor.numel() and isinstance(value, list | tuple):
        tensor = tensor.long()
    return list(torch.atleast_2d(tensor))  # type: ignore[no-untyped-call]


def _survives(row: torch.Tensor, dtype: torch.dtype) -> bool:
    return row.to(dtype).tolist() == row.tolist()


def _padded(rows: list[torch.Tensor], width: int, value: float, dtype: torch.dtype, device: Device) -> torch.Tensor:
    # Filled where the rows are, so that a batch from the CPU reaches its device in one transfer.
    padded = rows[0].new_full((len(rows), width), value, dtype=dtype)
    for index, row in enumerate(rows):
        padded[index, : len(row)] = row[:width]
    return padded if device is None else padded.to(device)
