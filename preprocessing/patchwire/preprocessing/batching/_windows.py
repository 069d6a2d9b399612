"""Draws the steps in which a diffusion rollout adds noise."""

from collections.abc import Sequence
from typing import Any

import torch

from patchwire.preprocessing.batching._arguments import Device, as_list, invalid, refuse, whole


def sde_windows(
    size: int | None,
    step_range: Sequence[int],
    num_timesteps: int,
    batch_size: int,
    generator: torch.Generator | Sequence[torch.Generator | None] | None = None,
    *,
    device: Device = None,
) -> list[tuple[int, int]]:
    """Draws the window of denoising steps in which each row of a batch is sampled stochastically.

    Args:
        size: The steps in a window. With None, every row gets (0, num_timesteps - 1).
        step_range: (low, high), which the windows lie within.
        num_timesteps: The steps of the whole schedule.
        batch_size: The number of rows.
        generator: A list gives each row the draw that it would get alone. One generator, or none, gives one draw for
            all.
        device: Where a draw with no generator is made.

    Returns:
        Each row's (start, start + size).

    Raises:
        InvalidArgument: The window does not fit in the range, or there is not one generator for each row. No generator
            has then advanced.
    """
    num_timesteps, batch_size = whole("num_timesteps", num_timesteps), whole("batch_size", batch_size, low=0)
    if size is None:
        return [(0, num_timesteps - 1)] * batch_size
    size = whole("size", size)
    bounds = as_list("step_range", step_range)
    if len(bounds) != 2:
        raise refuse("step_range", step_range, "it must be (low, high)")
    low, high = (whole("each end of step_range", bound, low=0) for bound in bounds)
    if high - low < size:
        raise refuse("size", size, f"step_range ({low}, {high}) has no room for it: widen that, or lower size")

    # Everything is checked before the first draw, so that a refusal advances no generator.
    is_per_row = isinstance(generator, list | tuple)
    generators: list[Any] = list(generator) if isinstance(generator, list | tuple) else [generator]
    if is_per_row and len(generators) != batch_size:
        raise invalid(f"generator is a list of {len(generators)}, but batch_size is {batch_size}: give one a row")
    if not all(each is None or isinstance(each, torch.Generator) for each in generators):
        raise refuse("generator", generator, "it must be a torch.Generator, a list of them, or None")

    starts = [
        int(torch.randint(low, high - size + 1, (1,), generator=each, device=device if each is None else each.device))
        for each in generators
    ]
    return [(start, start + size) for start in starts] * (1 if is_per_row else batch_size)
