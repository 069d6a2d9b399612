"""Training samples for editing models: a source, its target and an optional reference, in one bucket."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from patchwire.errors import InvalidArgument
from patchwire.internal.inputs import Payload
from patchwire.preprocessing import _normalization, _sampling
from patchwire.preprocessing import kernels as _kernels
from patchwire.preprocessing._frames import FrameReader, choose_frames, draw, draw_at
from patchwire.preprocessing._geometry import Placement, nearest_bucket
from patchwire.preprocessing._layouts import as_one_tile, dense
from patchwire.preprocessing._planning import admit, placement_of
from patchwire.preprocessing.decode import probe
from patchwire.preprocessing.decode.frame_lists import StillClip
from patchwire.preprocessing.decode.kinds import Clip, Frame, Miscounted, Still
from patchwire.preprocessing.job import Job, Tensors
from patchwire.recipes import Cover, Fit, FrameSampling, Sampling, Size
from patchwire.recipes._pairs import clip_length
from patchwire.results import Plan, Result, TensorSpec

_STILL_CLIP_FRAMES = 5


@dataclass(frozen=True, slots=True)
class _Side:
    role: str
    clip: Clip
    placement: Placement


def run(source: Payload, target: Payload, reference: Payload | None, text: str, job: Job) -> Result:
    """The job's recipe is one from `pair_recipe`."""
    with job.timing("probe"):
        sides = _open(source, target, reference, job)
    while True:
        try:
            indices = _choose(sides[0].clip, sides[1].clip, job)
            planned = _plan(sides, indices, job)
            admit("the sample", [(side.clip, side.placement) for side in sides], planned.output_bytes, job)
            tensors = job.allocate(planned.tensors)
            _fill(tensors, sides, indices, job)
        except Miscounted:
            continue
        return Result(tensors, plan=_plan(sides, indices, job), timings=job.take_timings(), text=text)


def _open(source: Payload, target: Payload, reference: Payload | None, job: Job) -> list[_Side]:
    assert isinstance(job.recipe.resize, Cover)
    no_video = "a pair of videos needs sampling, such as FrameSampling(33)" if job.recipe.sampling is None else None
    pair = {"source": probe(source, job, no_video), "target": probe(target, job, no_video)}
    bucket = [nearest_bucket(job.recipe.resize.buckets, *(media.description.size for media in pair.values()))]
    sides = [_side(role, media, Cover(bucket), job) for role, media in pair.items()]
    if reference is not None:
        sides.append(_side("reference", probe(reference, job, "pass one frame of it"), Fit(bucket), job))
    return sides


def _side(role: str, media: Still | Clip, resizing: Cover | Fit, job: Job) -> _Side:
    placement = placement_of(media, replace(job.recipe, resize=resizing), job)
    return _Side(role, StillClip(media) if isinstance(media, Still) else media, placement)


def _choose(source: Clip, target: Clip, job: Job) -> list[int]:
    """The frames to store. A still clip stores one."""
    if job.recipe.sampling is None:
        return [0]
    job.limits.check_frames("the sample", _length(job.recipe.sampling))
    if len(source.times) != len(target.times):
        source.count()
        target.count()
    if len(source.times) != len(target.times):
        raise InvalidArgument(
            f"the frame counts differ: {source.label} has {len(source.times)} and {target.label} has "
            f"{len(target.times)}. Cut both to the same frames",
            "FRAME_COUNT_MISMATCH",
        )
    counted_before = len(source.times)
    indices = choose_frames(source, job)
    if len(source.times) != counted_before:
        raise Miscounted
    return indices + indices[-1:] * (_length(job.recipe.sampling) - len(indices))


def _length(sampling: Sampling | None) -> int:
    assert isinstance(sampling, FrameSampling | None)
    return _STILL_CLIP_FRAMES if sampling is None else clip_length(sampling) or 0


def _tensors(bucket: Size, sampling: Sampling | None, has_reference: bool) -> list[TensorSpec]:
    length = _length(sampling)
    stored = 1 if sampling is None else length
    tensors = [
        TensorSpec("target_pixels", "float32", (3, length, *bucket), (3, stored, *bucket)),
        TensorSpec("source_sequence", "uint8", (length, *bucket, 3), (stored, *bucket, 3)),
    ]
    if sampling is not None:
        tensors.append(dense("source_first_frame", "uint8", *bucket, 3))
        tensors.append(dense("source_sampled_frames", "uint8", len(_sampling.semantic_frames(length)), *bucket, 3))
    if has_reference:
        tensors.append(dense("reference_image", "uint8", *bucket, 3))
    return tensors


def _plan(sides: Sequence[_Side], indices: Sequence[int], job: Job) -> Plan:
    source, bucket, is_video = sides[0].clip, sides[0].placement.output, job.recipe.sampling is not None
    return Plan(
        tensors=tuple(_tensors(bucket, job.recipe.sampling, has_reference=len(sides) == 3)),
        kind="video" if is_video else "image",
        format=source.description.format,
        source_size=source.description.size,
        output_size=bucket,
        frame_count=len(source.times) if is_video else None,
        frame_indices=tuple(indices) if is_video else (),
        seed=job.seed,
        pixel_aspect_ratio=source.description.pixel_aspect_ratio,
        steps=tuple(
            f"{side.role}: {step}" for side in sides for step in (*side.clip.description.steps, *side.placement.steps)
        ),
        warnings=tuple(f"{side.role}: {warning}" for side in sides for warning in side.clip.description.warnings),
        normalized=True,
        fingerprint=job.fingerprint,
    )


def _fill(tensors: Tensors, sides: Sequence[_Side], indices: Sequence[int], job: Job) -> None:
    source, target, *references = sides
    sequence, planes = tensors["source_sequence"], tensors["target_pixels"]
    for frame, positions in _frames(source, indices, job):
        draw_at(sequence, positions, frame.pixels, source.placement, job)
    covered = np.empty_like(sequence[0])
    for frame, positions in _frames(target, indices, job):
        draw(covered, frame.pixels, target.placement, job)
        with job.timing("layout"):
            for position in positions:
                _kernels.selected().to_planes(covered, as_one_tile(planes[:, position]), _normalization.SIGNED_UNIT)
    for reference in references:
        for frame, _ in _frames(reference, [0], job):
            draw(tensors["reference_image"], frame.pixels, reference.placement, job)
    if job.recipe.sampling is not None:
        tensors["source_first_frame"][...] = sequence[0]
        tensors["source_sampled_frames"][...] = sequence[_sampling.semantic_frames(len(sequence))]


def _frames(side: _Side, indices: Sequence[int], job: Job) -> Iterator[tuple[Frame, list[int]]]:
    # The two counts must match, so each is proved even if only the first frames are taken.
    with closing(FrameReader(side.clip, indices, job, verify_count=True)) as reader:
        yield from reader.read(indices)
