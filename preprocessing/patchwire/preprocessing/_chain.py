"""The one way a request flows: probe, plan, decode, resize, lay out."""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwire._source import Source
from patchwire.errors import InvalidArgument
from patchwire.preprocessing import _kernels, _layouts, _sampling, _scratch, _side_tensors
from patchwire.preprocessing._decode import probe
from patchwire.preprocessing._decode.kinds import Clip, Miscounted, Still
from patchwire.preprocessing._frames import FrameReader, choose_frames, draw_at, placed
from patchwire.preprocessing._geometry import Placement
from patchwire.preprocessing._job import Job, Tensors
from patchwire.preprocessing._kernels.interface import Pixels
from patchwire.preprocessing._kernels.ycbcr import Ycbcr
from patchwire.preprocessing._planning import admit, placement_of, plan_output
from patchwire.recipes import Frames, MergedPatches, Patches, Planes
from patchwire.results import Plan, Result

_MAX_EARLY_BYTES = 64 << 20
"""A larger output waits for the decode, so that a header alone cannot claim much memory."""


def plan(source: Source, job: Job) -> Plan:
    media = _probe(source, job)
    indices = [] if isinstance(media, Still) else choose_frames(media, job)
    placement = placement_of(media, job.recipe, job, len(indices))
    return plan_output(media, placement, job, indices, exact=isinstance(media, Still) or media.is_counted)


def run(source: Source, job: Job, batch_frames: int = 0) -> Generator[Result, None, None]:
    """Gives one Result, or for a video and `batch_frames` above 0 one for each batch."""
    media = _probe(source, job)
    if isinstance(media, Still):
        yield _run_still(media, job)
    else:
        yield from _run_clip(media, job, batch_frames)


def _probe(source: Source, job: Job) -> Still | Clip:
    recipe = job.recipe
    takes_video = isinstance(recipe.layout, Frames) or recipe.video or recipe.sampling
    advice = "give the recipe a sampling" if isinstance(recipe.layout, Planes) else "use a recipe for video"
    with job.timing("probe"):
        media = probe(source, job, None if takes_video else f"pass one frame, or {advice}")
    if isinstance(media, Clip) and recipe.video is not None:
        job.follow(recipe.video)
    return media


def _run_still(still: Still, job: Job) -> Result:
    placement = placement_of(still, job.recipe, job)
    planned = plan_output(still, placement, job)
    admit(still.label, [(still, placement)], planned.output_bytes, job)
    tensors = _from_ycbcr(still, planned, job) if _takes_ycbcr(still, placement, job) else None
    tensors = tensors or _from_rgb(still, placement, planned, job)
    # A decode can find what the header did not show.
    if (warnings := tuple(still.description.warnings)) != planned.warnings:
        planned = replace(planned, warnings=warnings)
    return Result(tensors, plan=planned, timings=job.take_timings())


def _takes_ycbcr(still: Still, placement: Placement, job: Job) -> bool:
    """A resize needs the whole picture in RGB, but patches can be cut from each row as it is converted."""
    if not still.may_have_ycbcr or not isinstance(job.recipe.layout, Patches) or placement.steps:
        return False
    is_wanted = job.stop_at_ycbcr if job.stop_at_pixels else _kernels.selected().name == "avx2"
    return is_wanted and math.prod(Ycbcr.shape_for(placement.source)) <= _MAX_EARLY_BYTES


def _from_ycbcr(still: Still, planned: Plan, job: Job) -> Tensors | None:
    size, shape = planned.output_size, Ycbcr.shape_for(planned.output_size)
    if job.stop_at_pixels:
        samples = job.allocate([_layouts.dense("ycbcr", "uint8", *shape)])["ycbcr"]
    else:
        samples = _scratch.borrow_bytes("decoded", math.prod(shape)).reshape(shape)
    with job.timing("decode"):
        if not still.decode_ycbcr(picture := Ycbcr(samples, size)):
            return None
    job.checkpoint()
    if job.stop_at_pixels:
        return {"ycbcr": samples}
    tensors, main = _allocate(planned, job)
    with job.timing("layout"):
        _layouts.write_patches(main, picture, size, _kernels.selected())
    return tensors


def _from_rgb(still: Still, placement: Placement, planned: Plan, job: Job) -> Tensors:
    is_direct = _wants_pixels(job) and not placement.steps and planned.output_bytes <= _MAX_EARLY_BYTES
    pixels = None if is_direct else _decode(still, job)
    tensors, main = _allocate(planned, job)
    picture = main[0]
    if pixels is None:
        pixels = _decode(still, job, picture)
    if pixels is not picture:
        _put(main, pixels, [0], 1, placement, job)
    return tensors


def _decode(still: Still, job: Job, into: Pixels | None = None) -> Pixels:
    with job.timing("decode"):
        pixels = still.decode(into)
    job.checkpoint()
    return pixels


def _run_clip(clip: Clip, job: Job, batch_frames: int) -> Iterator[Result]:
    """Works from the packets' frame count, and starts over where the decode proves it wrong."""
    if batch_frames and _needs_count(job):
        # A batch that has been sent cannot start over.
        with job.timing("probe"):
            clip.count()
    depth = _layouts.frames_per_step(job.recipe.layout)
    sent_indices: list[int] = []
    sent_times: list[float] = []
    while True:
        indices = choose_frames(clip, job)
        done = len(sent_indices)
        if indices[:done] != sent_indices or clip.times[sent_indices].tolist() != sent_times:
            raise InvalidArgument(
                f"{clip.label} is damaged in a way that its index hides, so the batches sent so far hold the "
                "wrong frames: use process, or Decode(trust_index=False)",
                "CORRUPT_MEDIA",
            )
        size = max(depth, batch_frames - batch_frames % depth) if batch_frames else len(indices)
        try:
            for result, seconds in _batches(clip, indices, done, size, job):
                sent_indices += result.plan.frame_indices
                sent_times += seconds
                yield result
            return
        except Miscounted:
            continue


def _batches(clip: Clip, indices: list[int], done: int, size: int, job: Job) -> Iterator[tuple[Result, list[float]]]:
    """Each batch after the first `done` frames, with the times of its frames."""
    placement = placement_of(clip, job.recipe, job, len(indices))
    with closing(FrameReader(clip, indices[done:], job, _needs_count(job))) as reader:
        for start in range(done, len(indices), size):
            batch = indices[start : start + size]
            planned = plan_output(clip, placement, job, batch)
            admit(clip.label, [(clip, placement)], planned.output_bytes, job, slots=1 + (size < len(indices)))
            (tensors, main), seconds = _allocate(planned, job), np.empty(len(batch))
            for frame, positions in reader.read(batch):
                _put(main, frame.pixels, positions, len(batch), placement, job)
                seconds[positions] = frame.seconds
            _side_tensors.fill_times(tensors, job.recipe, clip, batch, seconds.tolist(), len(indices))
            planned = plan_output(clip, placement, job, batch)
            yield Result(tensors, plan=planned, timings=job.take_timings()), seconds.tolist()


def _needs_count(job: Job) -> bool:
    """Whether frames found late in a video can change what is made of early ones."""
    return isinstance(job.recipe.layout, MergedPatches) or _sampling.needs_whole_timeline(job.recipe.sampling)


def _wants_pixels(job: Job) -> bool:
    return job.stop_at_pixels or isinstance(job.recipe.layout, Frames)


def _allocate(planned: Plan, job: Job) -> tuple[Tensors, NDArray[Any]]:
    """All the tensors, and the main one. If that is pixels, it is [F, H, W, 3]."""
    first, *others = planned.tensors
    if job.stop_at_pixels and not isinstance(job.recipe.layout, Frames):
        frames = (len(planned.frame_indices),) if planned.frame_indices else ()
        first = _layouts.dense("pixels", "uint8", *frames, *planned.output_size, 3)
    tensors = job.allocate([first, *others])
    _side_tensors.fill_grid(tensors, job.recipe.layout, planned)
    main = tensors[first.name]
    return tensors, main.reshape(-1, *planned.output_size, 3) if _wants_pixels(job) else main


def _put(
    main: NDArray[Any], pixels: Pixels, positions: Sequence[int], count: int, placement: Placement, job: Job
) -> None:
    """Resizes a picture and lays it out, at each of its `positions` among `count`."""
    if _wants_pixels(job):
        draw_at(main, positions, pixels, placement, job)
        return
    pixels = placed(pixels, placement, job)
    with job.timing("layout"):
        for position in positions:
            _layouts.write(main, pixels, position, count, job.recipe, _kernels.selected())
