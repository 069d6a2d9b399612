"""The one way a request flows: probe, plan, decode, resize, lay out."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace

from patchwire._source import Source
from patchwire.errors import InvalidArgument
from patchwire.preprocessing import _kernels, _patches, _resize, _sampling
from patchwire.preprocessing._decode import probe
from patchwire.preprocessing._decode.kinds import Clip, Miscounted, Still
from patchwire.preprocessing._frames import FrameReader, choose_frames, draw, draw_at
from patchwire.preprocessing._geometry import Placement
from patchwire.preprocessing._job import Job, Tensors
from patchwire.preprocessing._kernels.interface import Pixels
from patchwire.preprocessing._planning import (
    FRAME_INDICES,
    FRAMES,
    PATCHES,
    TIMESTAMPS,
    dense,
    placement_of,
    plan_output,
)
from patchwire.recipes import Patches
from patchwire.results import Plan, Result, TensorSpec

_MAX_EARLY_BYTES = 64 << 20


def plan(source: Source, job: Job) -> Plan:
    media, placement = _probe(source, job)
    if isinstance(media, Still):
        return plan_output(media, placement, job)
    indices = choose_frames(media, job)
    return plan_output(media, placement, job, indices, exact=media.is_counted)


def run(source: Source, job: Job, batch_frames: int = 0) -> Generator[Result, None, None]:
    """Gives one Result, or for a video and `batch_frames` above 0 one for each batch."""
    media, placement = _probe(source, job)
    if isinstance(media, Still):
        yield _run_still(media, placement, job)
    else:
        yield from _run_clip(media, placement, job, batch_frames)


def _probe(source: Source, job: Job) -> tuple[Still | Clip, Placement]:
    with job.timing("probe"):
        takes_one_picture = isinstance(job.recipe.layout, Patches)
        media = probe(source, job, "pass one frame, or use a frames recipe" if takes_one_picture else None)
        return media, placement_of(media, job.recipe.resize, job)


def _run_still(still: Still, placement: Placement, job: Job) -> Result:
    planned = plan_output(still, placement, job)
    job.limits.check_output(still.label, planned.output_bytes)
    layout = job.recipe.layout
    if isinstance(layout, Patches) and not job.stop_at_pixels:
        tensors = _cut_patches(still, placement, planned, job)
    else:
        spec = dense("pixels", "uint8", *placement.output, 3) if isinstance(layout, Patches) else planned.tensors[0]
        tensors = _draw_still(still, placement, spec, job)
    # A decode can find what the header did not show.
    planned = replace(planned, warnings=tuple(still.description.warnings))
    return Result(tensors, plan=planned, timings=job.take_timings())


def _cut_patches(still: Still, placement: Placement, planned: Plan, job: Job) -> Tensors:
    pixels, kernels = _decode(still, job), _kernels.selected()
    with job.timing("resize"):
        pixels = _resize.resized(pixels, placement, job.recipe.resampler, kernels)
    tensors = job.allocate(planned.tensors)
    with job.timing("layout"):
        _patches.cut_into(tensors[PATCHES], pixels, planned, kernels)
    return tensors


def _draw_still(still: Still, placement: Placement, spec: TensorSpec, job: Job) -> Tensors:
    # A large output waits for the decode, so that a header alone cannot claim much memory.
    is_direct = not placement.steps and spec.stored_bytes <= _MAX_EARLY_BYTES
    pixels = None if is_direct else _decode(still, job)
    tensors = job.allocate([spec])
    target = tensors[spec.name].reshape(*placement.output, 3)
    if pixels is None:
        pixels = _decode(still, job, target)
    if pixels is not target:
        draw(target, pixels, placement, job)
    return tensors


def _decode(still: Still, job: Job, into: Pixels | None = None) -> Pixels:
    with job.timing("decode"):
        pixels = still.decode(into)
    job.checkpoint()
    return pixels


def _run_clip(clip: Clip, placement: Placement, job: Job, batch_frames: int) -> Iterator[Result]:
    """Works from the packets' frame count, and starts over where the decode proves it wrong."""
    if batch_frames and _sampling.needs_whole_timeline(job.recipe.sampling):
        # A batch that has been sent cannot start over.
        with job.timing("probe"):
            clip.count()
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
        try:
            for result in _batches(clip, indices[done:], placement, job, batch_frames or len(indices)):
                sent_indices += result.plan.frame_indices
                sent_times += result[TIMESTAMPS].tolist()
                yield result
            return
        except Miscounted:
            continue


def _batches(clip: Clip, indices: list[int], placement: Placement, job: Job, size: int) -> Iterator[Result]:
    with closing(FrameReader(clip, indices, job, _sampling.needs_whole_timeline(job.recipe.sampling))) as reader:
        for start in range(0, len(indices), size):
            batch = indices[start : start + size]
            planned = plan_output(clip, placement, job, batch)
            job.limits.check_output(clip.label, planned.output_bytes)
            tensors = job.allocate(planned.tensors)
            tensors[FRAME_INDICES][:] = batch
            for frame, positions in reader.read(batch):
                draw_at(tensors[FRAMES], positions, frame.pixels, placement, job)
                tensors[TIMESTAMPS][positions] = frame.seconds
            yield Result(tensors, plan=plan_output(clip, placement, job, batch), timings=job.take_timings())
