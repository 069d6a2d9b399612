"""Turns what a probe found into a Plan, within the limits."""

from collections.abc import Iterable, Sequence

from patchwire.preprocessing import _footprint, _layouts, _side_tensors
from patchwire.preprocessing._geometry import Placement, first_pass_size
from patchwire.preprocessing._token_sizes import place_for
from patchwire.preprocessing.decode.kinds import Clip, Still
from patchwire.preprocessing.job import Job
from patchwire.recipes import Recipe
from patchwire.results import Plan


def placement_of(media: Still | Clip, recipe: Recipe, job: Job, frames: int = 0) -> Placement:
    """A model's size for a video can depend on how many `frames` are taken."""
    placement = place_for(recipe, media.description.size, frames, media.label)
    job.limits.check_pixels(f"{media.label}, once resized,", placement.output, "choose a smaller size or scale")
    between = first_pass_size(placement, recipe.resampler)
    job.limits.check_pixels(f"{media.label}, resized on one axis,", between, "choose a size nearer its shape")
    return placement


def admit(
    subject: str, parts: Iterable[tuple[Still | Clip, Placement]], output_bytes: int, job: Job, slots: int = 1
) -> None:
    """The last step before anything large is allocated. A stream has two `slots` for its batches."""
    job.limits.check_output(subject, output_bytes)
    # Pictures are decoded and resized one at a time.
    working = max(
        media.decode_bytes + _footprint.of_resize(placement, job.recipe.resampler) for media, placement in parts
    )
    job.admitted_bytes = working + slots * output_bytes
    job.reserve(job.admitted_bytes, False)


def plan_output(
    media: Still | Clip, placement: Placement, job: Job, indices: Sequence[int] = (), *, exact: bool = True
) -> Plan:
    description, layout, size, frames = media.description, job.recipe.layout, placement.output, len(indices)
    return Plan(
        tensors=(_layouts.main_tensor(layout, size, frames), *_side_tensors.specs(layout, frames)),
        kind="video" if isinstance(media, Clip) else "image",
        format=description.format,
        source_size=description.size,
        output_size=size,
        exact=exact,
        num_tokens=_layouts.tokens(layout, size, frames),
        patch_grid=_layouts.grid(layout, size),
        frame_count=len(media.times) if isinstance(media, Clip) and (media.is_counted or not exact) else None,
        frame_indices=tuple(indices),
        seed=job.seed,
        pixel_aspect_ratio=description.pixel_aspect_ratio,
        steps=(*description.steps, *placement.steps),
        warnings=tuple(description.warnings),
        normalized=_layouts.is_normalized(layout),
        fingerprint=job.fingerprint,
    )
