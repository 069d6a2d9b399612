"""Training samples for editing models: a source, its target and an optional reference, in one bucket."""

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress

import numpy as np

from patchwire import results
from patchwire.errors import InvalidArgument
from patchwire.internal.inputs import Payload
from patchwire.plan import LEVELS, Box, Layout, Plan, Size, Source, Table, TensorSpec, View, steps_of
from patchwire.preprocessing.decode.frame_lists import StillClip
from patchwire.preprocessing.decode.source import Clip, FrameReader, Replan, Still
from patchwire.preprocessing.executor import Executor
from patchwire.preprocessing.job import Job
from patchwire.preprocessing.pipeline import choose_frames, draft, open_source
from patchwire.recipes import Cover, Fit, FrameSampling
from patchwire.recipes.augmentation import RandomCropping, cropped, draw, resized_crop
from patchwire.recipes.pairs import clip_length
from patchwire.recipes.resizing import nearest_bucket, resized
from patchwire.results import Result

_STILL_CLIP_FRAMES = 5
_SIGNED_UNIT = Table.of((LEVELS / 255 - 0.5) / 0.5, "float32")


def run(source: Payload, target: Payload, reference: Payload | None, text: str, job: Job) -> Result:
    """The job's recipe is one from `pair_recipe`."""
    no_video = "a pair of videos needs sampling, such as FrameSampling(33)" if job.recipe.sampling is None else None
    media = {"source": open_source(source, job, no_video), "target": open_source(target, job, no_video)}
    if reference is not None:
        media["reference"] = open_source(reference, job, "pass one frame of it")
    clips = {role: StillClip(each) if isinstance(each, Still) else each for role, each in media.items()}
    while True:
        with suppress(Replan):
            return _make(clips, text, job)


def semantic_frames(length: int) -> list[int]:
    """The frames of a sample's source clip that its vision-language encoder sees."""
    seen = min(length, 161)
    count = 8 if seen >= 96 else 6 if seen >= 72 else 4
    return [int(position) for position in np.linspace(0, seen - 1, count)]


def _make(clips: Mapping[str, Clip], text: str, job: Job) -> Result:
    sampling = job.recipe.sampling
    assert isinstance(sampling, FrameSampling | None)
    length = _STILL_CLIP_FRAMES if sampling is None else clip_length(sampling) or 0
    indices = [0] if sampling is None else _choose(clips["source"], clips["target"], length, job)
    plans = _plans(clips, len(indices), length, job)
    bucket = plans["source"].size
    for role, clip in clips.items():
        if job.recipe.decode.draft and isinstance(clip, StillClip):
            draft(clip.still, plans[role])
    executors = {role: Executor(plans[role], job, clip.label) for role, clip in clips.items()}

    seen = semantic_frames(length)
    copied = {"source_first_frame": (*bucket, 3), "source_sampled_frames": (len(seen), *bucket, 3)} if sampling else {}
    specs = [*plans["target"].specs, *plans["source"].specs]
    specs += [TensorSpec(name, "uint8", shape, shape) for name, shape in copied.items()]
    specs += plans["reference"].specs if "reference" in plans else []
    job.limits.check_output("the sample", output_bytes := sum(spec.stored_bytes for spec in specs))
    job.weigh(sum(clip.decode_bytes for clip in clips.values()))
    # Pictures are decoded and resized one at a time.
    job.admit(output_bytes + max(clips[role].decode_bytes + executors[role].memory_bytes for role in clips), False)
    for executor in executors.values():
        executor.ask_for_threads()

    tensors = job.allocate(specs)
    for role, clip in clips.items():
        taken = [0] if role == "reference" else indices
        # The two counts must match, so each is proved even if only the first frames are taken.
        with closing(FrameReader(clip, taken, job, verify_count=True)) as reader:
            for frame, positions in reader.read(taken):
                executors[role].put(tensors, frame.pixels, positions)
    for name, chosen in zip(copied, ([0], seen), strict=False):
        tensors[name][...] = tensors["source_sequence"][chosen]
    summary = _summary(clips, plans, specs, indices if sampling else (), job)
    return Result(tensors, plan=summary, timings=job.take_timings(), text=text)


def _choose(source: Clip, target: Clip, length: int, job: Job) -> list[int]:
    job.limits.check_frames("the sample", length)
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
        raise Replan
    return indices + indices[-1:] * (length - len(indices))


def _plans(clips: Mapping[str, Clip], stored: int, length: int, job: Job) -> dict[str, Plan]:
    """A pair of images stores one frame, and shows it `length` times."""
    rule, resampler = job.recipe.resize, job.recipe.resampler
    source, target = (
        Source(clips[role].description.size, resampler, stored, label=clips[role].label)
        for role in ("source", "target")
    )
    drawn = draw(source, rule, job.recipe.flip, job.seed or 0)
    if drawn.box and isinstance(rule, RandomCropping):
        bucket, before = rule.size, cropped(source, rule, drawn.box)
        if target.size == source.size:
            after = cropped(target, rule, drawn.box)
        else:
            after = resized_crop(target, _same_part(drawn.box, drawn.within, target.size), bucket, rule.filter)
    else:
        assert isinstance(rule, Cover)
        bucket = nearest_bucket(rule.buckets, source.size, target.size)
        before, after = resized(source, Cover([bucket])), resized(target, Cover([bucket]))
    if drawn.is_flipped:
        before, after = before.flipped(), after.flipped()

    sequence = Layout.pixels([before])
    sequence.repeat = 0, length
    pixels = Layout([after], _SIGNED_UNIT, (3, -1, *bucket), "cvyx", repeat=(1, length))
    plans = {"source": Plan({"source_sequence": sequence}), "target": Plan({"target_pixels": pixels})}
    plans["source"].box, plans["source"].is_flipped = drawn.box, drawn.is_flipped
    if "reference" in clips:
        fitted = resized(View(clips["reference"].description.size, resampler), Fit([bucket]))
        plans["reference"] = Plan({"reference_image": Layout.pixels([fitted], (*bucket, 3))})
    return plans


def _same_part(box: Box, source: Size, target: Size) -> Box:
    """The box in a target of another size, whose middle is taken to show what the source does."""
    scale = min(target.height / source.height, target.width / source.width)
    starts, lengths = [], []
    for start, length, old, new in zip(box[:2], box.size, source, target, strict=True):
        lengths.append(min(new, max(1, round(length * scale))))
        starts.append(min(new - lengths[-1], round((new - old * scale) / 2 + start * scale)))
    return Box(*starts, *lengths)


def _summary(
    clips: Mapping[str, Clip], plans: Mapping[str, Plan], specs: Sequence[TensorSpec], indices: Sequence[int], job: Job
) -> results.Plan:
    source, steps = clips["source"], {role: steps_of(plan.views) for role, plan in plans.items()}
    return results.Plan(
        tensors=tuple(specs),
        kind="video" if indices else "image",
        format=source.description.format,
        source_size=source.description.size,
        output_size=plans["source"].size,
        frame_count=len(source.times) if indices else None,
        frame_indices=tuple(indices),
        seed=job.seed,
        box=plans["source"].box,
        flipped=plans["source"].is_flipped,
        pixel_aspect_ratio=source.description.pixel_aspect_ratio,
        steps=tuple(f"{role}: {step}" for role, clip in clips.items() for step in clip.description.steps + steps[role]),
        warnings=tuple(f"{role}: {each}" for role, clip in clips.items() for each in clip.description.warnings),
        normalized=True,
        fingerprint=job.fingerprint,
        **(source.facts() if indices else {}),
    )
