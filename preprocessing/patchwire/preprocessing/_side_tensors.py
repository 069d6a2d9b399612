"""The small tensors beside the main one: which frames it holds, when they were, and its grid."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from patchwire.preprocessing import _layouts
from patchwire.preprocessing._engine_sampling import ASSUMED_RATE
from patchwire.preprocessing._layouts import dense
from patchwire.preprocessing.job import Tensors
from patchwire.recipes import Frames, Layout, MergedPatches, Recipe
from patchwire.results import Plan, TensorSpec

if TYPE_CHECKING:  # The SDK lists these tensors too, and has no decoders.
    from patchwire.preprocessing.decode.kinds import Clip


def specs(layout: Layout, frames: int) -> list[TensorSpec]:
    """An image has 0 frames."""
    if isinstance(layout, Frames) and frames:
        return [dense("frame_indices", "int64", frames), dense("timestamps_seconds", "float64", frames)]
    if not isinstance(layout, MergedPatches):
        return []
    found = [dense("video_grid_thw" if frames else "image_grid_thw", "int64", 1, 3)]
    if frames and layout.times == "second_per_grid_ts":
        found.append(dense(layout.times, "float32", 1))
    elif frames and layout.times == "timestamps":
        found.append(dense(layout.times, "float64", _layouts.time_steps(layout, frames)))
    return found


def fill_grid(tensors: Tensors, layout: Layout, plan: Plan) -> None:
    if isinstance(layout, MergedPatches):
        assert plan.patch_grid is not None
        tensors[plan.tensors[1].name][0] = _layouts.time_steps(layout, len(plan.frame_indices)), *plan.patch_grid


def fill_times(
    tensors: Tensors, recipe: Recipe, clip: "Clip", batch: Sequence[int], seconds: Sequence[float], sampled: int
) -> None:
    """`sampled` counts the frames of all the request's batches."""
    layout = recipe.layout
    if isinstance(layout, Frames):
        tensors["frame_indices"][:], tensors["timestamps_seconds"][:] = batch, seconds
    if not isinstance(layout, MergedPatches) or layout.times is None:
        return
    # The models were trained on times made from one average rate, and not on the frames' own.
    rate, depth = clip.rate_for(recipe.sampling), layout.temporal_patch_size
    if rate is None:
        clip.description.warn(f"the frames have no times, so they count as {ASSUMED_RATE:.0f} a second")
        rate = ASSUMED_RATE
    if layout.times == "second_per_grid_ts":
        tensors[layout.times][0] = depth / (sampled / len(clip.times) * rate)
    else:
        steps = np.pad(batch, (0, -len(batch) % depth), "edge").reshape(-1, depth) / rate
        tensors[layout.times][:] = (steps[:, 0] + steps[:, -1]) / 2
