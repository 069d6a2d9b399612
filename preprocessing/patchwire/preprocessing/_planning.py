"""Turns what a probe found into a Plan, within the limits."""

from collections.abc import Sequence

from patchwire.preprocessing._decode.kinds import Clip, Still
from patchwire.preprocessing._geometry import Placement, patch_grid, place
from patchwire.preprocessing._job import Job
from patchwire.recipes import Patches, Resizing
from patchwire.results import Plan, TensorSpec

PATCHES = "vision_patches_bthwc"
FRAMES = "frames"
FRAME_INDICES = "frame_indices"
TIMESTAMPS = "timestamps_seconds"


def placement_of(media: Still | Clip, resizing: Resizing | None, job: Job) -> Placement:
    placement = place(media.description.size, resizing)
    job.limits.check_pixels(f"{media.label}, once resized,", placement.output, "choose a smaller size or scale")
    return placement


def plan_output(
    media: Still | Clip, placement: Placement, job: Job, indices: Sequence[int] = (), *, exact: bool = True
) -> Plan:
    description, layout, size = media.description, job.recipe.layout, placement.output
    grid = None
    if isinstance(layout, Patches):
        grid = patch_grid(size, layout.patch_size)
        tokens, patch = grid.height * grid.width, (layout.patch_size, layout.patch_size, 3)
        tensors = [TensorSpec(PATCHES, "bfloat16", (tokens, 2, *patch), (tokens, 1, *patch))]
    else:
        tensors = [dense(FRAMES, "uint8", len(indices) or 1, *size, 3)]
    if isinstance(media, Clip):
        tensors += [dense(FRAME_INDICES, "int64", len(indices)), dense(TIMESTAMPS, "float64", len(indices))]
    return Plan(
        tensors=tuple(tensors),
        kind="video" if isinstance(media, Clip) else "image",
        format=description.format,
        source_size=description.size,
        output_size=size,
        exact=exact,
        num_tokens=grid and grid.height * grid.width,
        patch_grid=grid,
        frame_count=len(media.times) if isinstance(media, Clip) and (media.is_counted or not exact) else None,
        frame_indices=tuple(indices),
        seed=job.seed,
        pixel_aspect_ratio=description.pixel_aspect_ratio,
        steps=(*description.steps, *placement.steps),
        warnings=tuple(description.warnings),
    )


def dense(name: str, dtype: str, *shape: int) -> TensorSpec:
    return TensorSpec(name, dtype, shape, shape)
