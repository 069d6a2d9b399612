"""The one way a request flows: open the source, plan, be admitted, decode, make views, lay out."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np

from patchwire import results
from patchwire.errors import InvalidArgument
from patchwire.internal import buffers
from patchwire.internal.inputs import Payload
from patchwire.plan import Plan, Planes420, Resized, Selection, Size, Source, Tensors, lineage, steps_of
from patchwire.preprocessing import kernels as _kernels
from patchwire.preprocessing.decode import formats
from patchwire.preprocessing.decode.frame_lists import FileFrames, PillowImage, RawFrames, RawImage
from patchwire.preprocessing.decode.image.animation import Animation
from patchwire.preprocessing.decode.image.delays import stated_png_frames
from patchwire.preprocessing.decode.image.file import ImageFile
from patchwire.preprocessing.decode.source import Clip, FrameReader, Replan, Still
from patchwire.preprocessing.executor import Executor
from patchwire.preprocessing.job import Job
from patchwire.preprocessing.kernels.interface import Ycbcr
from patchwire.preprocessing.views import Renderer
from patchwire.recipes import RandomResizedCrop, Recipe
from patchwire.recipes import recipe as recipes
from patchwire.recipes.augmentation import Draw
from patchwire.results import Result

if TYPE_CHECKING:  # It loads PyAV, which costs a process that has only pictures 20 MB.
    from patchwire.preprocessing.waveforms import Soundtrack

_TO_KEYFRAMES = "moved each frame to the nearest keyframe"
_MAX_EARLY_BYTES = 64 << 20
"""A larger output waits for the decode, so that a header alone cannot claim much memory."""
_MAX_KEPT_PLANS = 32
_MAX_SMALL_PIXELS = 1 << 21
_CROP_BYTES_PER_PIXEL, _CROP_BYTES_PER_LINE = 12, 200
"""For a turned box, a first pass, a resize and a flip, and for weights."""

_kept_plans: dict[tuple[Recipe, Size], Plan] = {}
"""Small ones, for pictures. Planning takes a tenth of the time that a thumbnail does."""


def plan(payload: Payload, job: Job) -> results.Plan:
    if job.recipe.layout.is_for_sound:
        from patchwire.preprocessing import waveforms

        return waveforms.plan(payload, job)
    media = _open(payload, job)
    indices = choose_frames(media, job) if isinstance(media, Clip) else []
    planned = _plan(media, job, indices, indices)
    Executor(planned, job, media.label)  # For its checks.
    if isinstance(media, Still):
        return _summary(media, planned, job, indices)
    with _soundtrack(payload, media, indices, job) as sound:
        planned = sound.added_to(planned, 0, len(indices))
        return sound.described(_summary(media, planned, job, indices, exact=media.is_counted), 0)


def run(payload: Payload, job: Job, batch_frames: int = 0) -> Generator[Result, None, None]:
    """Gives one Result, or for a video and `batch_frames` above 0 one for each batch."""
    if job.recipe.layout.is_for_sound:
        from patchwire.preprocessing import waveforms

        yield from waveforms.run(payload, job, batch_frames)
        return
    media = _open(payload, job)
    if isinstance(media, Clip):
        yield from _run_clip(payload, media, job, batch_frames)
        return
    yield _prepare_still(media, job)()


def prepare(payload: Payload, job: Job) -> Callable[[], Result] | None:
    """For a JPEG, does what needs neither pixels nor admission, and gives the rest of `run`.

    A decode empties the processor's caches, so this is faster for many files in a row than between their decodes.
    """
    if job.recipe.layout.is_for_sound or payload.pixel_shape or payload.frame_bytes:
        return None
    if formats.image_format(payload) != "JPEG":
        return None
    return _prepare_still(cast(Still, _open(payload, job)), job)


def open_source(payload: Payload, job: Job, instead_of_video: str | None) -> Still | Clip:
    """With `instead_of_video`, only an image will do, and that is the advice for a video."""
    with job.timing("probe"):
        media = _identify(payload, job, animate=not instead_of_video and recipes.samples_frames(job.recipe))
        if isinstance(media, Clip):
            with closing(media.open()) as steps:
                for memory_bytes in steps:
                    job.admit(memory_bytes, True)
            if instead_of_video:
                message = f"{payload.label} is a video, but an image is needed here: {instead_of_video}"
                raise InvalidArgument(message, "WRONG_MEDIA_KIND")
            job.limits.check_frames(payload.label, len(media.times))
    job.limits.check_pixels(payload.label, media.description.size)
    return media


def choose_frames(clip: Clip, job: Job) -> list[int]:
    with suppress(ValueError):  # From an earlier try, or an earlier window.
        clip.description.steps.remove(_TO_KEYFRAMES)
    if getattr(job.recipe.sampling, "keyframes", False) and clip.keyframes is not None:
        clip.count()
        clip.description.steps.insert(0, _TO_KEYFRAMES)
    try:
        return recipes.choose_frames(job.recipe, clip, job.seed, job.limits.check_frames)
    except InvalidArgument as error:
        if clip.is_counted or error.reason == "LIMIT_EXCEEDED":
            raise
    clip.count()  # No choice of frames is refused on an estimate.
    return choose_frames(clip, job)


def draft(still: Still, planned: Plan) -> None:
    """Where a plan only resizes the source, it can start from a decode of twice the largest of those sizes."""
    firsts = [next(reversed([*lineage(view)]), view) for view in planned.views]
    if all(isinstance(view, Resized) for view in firsts):
        least = Size(*(2 * max(view.size[axis] for view in firsts) for axis in (0, 1)))
        firsts[0].parent.size = still.draft(least)  # type: ignore[attr-defined]


def _identify(source: Payload, job: Job, animate: bool) -> Still | Clip:
    """A Clip is not yet open. Without `animate`, an animation is its first picture."""
    if not source.size:
        raise InvalidArgument(f"{source.label} is empty (0 bytes): send an image or a video", "EMPTY_MEDIA")
    if source.image is not None:
        return PillowImage(source, job)
    if source.pixel_shape:
        job.limits.check_frames(source.label, source.pixel_shape[0] if len(source.pixel_shape) == 4 else 1)
        return RawImage(source) if len(source.pixel_shape) == 3 else RawFrames(source)
    if source.frame_bytes:
        return FileFrames(source, job)
    if image_format := formats.image_format(source):
        if animate and image_format == "PNG":  # Its reader starts with a walk over every chunk.
            job.limits.check_frames(source.label, stated_png_frames(source))
        image = ImageFile(source, image_format, job)
        return Animation(image, job) if animate and image.is_animated() else image
    formats.refuse_if_known(source)
    # PyAV costs an image-only process a tenth of a second and 20 MB.
    from patchwire.preprocessing.decode.video.clip import Video

    return Video(source, job)


def _open(payload: Payload, job: Job) -> Still | Clip:
    recipe = job.recipe
    advice = None if recipes.takes_video(recipe) else f"pass one frame, or {recipe.layout.instead_of_video}"
    media = job.video or open_source(payload, job, advice)
    if isinstance(media, Clip):
        job.video = media
        job.follow(recipes.for_video(recipe))
    return media


def _plan(
    media: Still | Clip,
    job: Job,
    batch: Sequence[int] = (),
    chosen: Sequence[int] = (),
    seconds: Sequence[float] | None = None,
) -> Plan:
    size = media.description.size
    if isinstance(media, Clip):
        times = media.times[list(batch)] if seconds is None else np.array(seconds)
        selection = Selection(media, batch, times, len(chosen), chosen)
        return recipes.plan_for(job.recipe, size, selection, media.label, job.seed)
    if (planned := _kept_plans.get(key := (job.recipe, size))) is None:
        planned = recipes.plan_for(job.recipe, size, label=media.label, seed=job.seed)
        if job.recipe.decode.draft:
            draft(media, planned)
        elif recipes.augments(job.recipe):
            return planned
        elif len(planned.views) <= 64 and sum(each.nbytes for each in planned.constants.values()) <= 256 << 10:
            if len(_kept_plans) >= _MAX_KEPT_PLANS:
                _kept_plans.clear()
            _kept_plans[key] = planned
    return planned


def _admit(media: Still | Clip, planned: Plan, job: Job, slots: int = 1) -> Executor:
    """The last step before anything large is allocated. A stream has two `slots` for its batches."""
    executor = Executor(planned, job, media.label)
    job.limits.check_output(media.label, planned.output_bytes)
    job.weigh(media.decode_bytes + (executor.memory_bytes + planned.output_bytes) // 8)  # Kernels outrun decoders.
    job.admit(media.decode_bytes + executor.memory_bytes + slots * planned.output_bytes, False)
    executor.plan = job.route(planned, isinstance(media, Still) and _takes_planes(media, planned))
    executor.ask_for_threads()
    return executor


def _summary(
    media: Still | Clip,
    planned: Plan,
    job: Job,
    batch: Sequence[int],
    exact: bool = True,
    crop: tuple[Draw | None, Sequence[str]] = (None, ()),
) -> results.Plan:
    """`crop` is the draw and the steps of one that is made before the plan."""
    description, (drawn, crop_steps) = media.description, crop
    return results.Plan(
        tensors=tuple(planned.specs),
        kind="video" if isinstance(media, Clip) else "image",
        format=description.format,
        source_size=description.size,
        output_size=planned.size,
        exact=exact,
        num_tokens=planned.tokens,
        patch_grid=planned.grid,
        frame_count=len(media.times) if isinstance(media, Clip) and (media.is_counted or not exact) else None,
        frame_indices=tuple(batch),
        seed=job.seed,
        box=(drawn or planned).box,
        flipped=(drawn or planned).is_flipped,
        pixel_aspect_ratio=description.pixel_aspect_ratio,
        steps=(*description.steps, *crop_steps, *planned.remember("steps", lambda: steps_of(planned.views))),
        warnings=(*description.warnings, *planned.warnings),
        normalized=next(iter(planned.layouts.values())).table.is_normalized,
        fingerprint=job.fingerprint,
        **(media.facts() if isinstance(media, Clip) else {}),
    )


def _prepare_still(still: Still, job: Job) -> Callable[[], Result]:
    attempt: Callable[[], Result] = partial(_run_still, still, job)
    if isinstance(rule := job.recipe.resize, RandomResizedCrop) and not job.recipe.decode.draft:
        bound = Size(*map(max, still.description.size, rule.size))
        if math.prod(bound) <= min(_MAX_SMALL_PIXELS, job.limits.max_pixels):
            attempt = _prepare_small_crop(still, bound, job)

    def finish() -> Result:
        try:
            return attempt()
        except Replan:
            pass
        return _prepare_still(still, job)()

    return finish


def _run_still(still: Still, job: Job) -> Result:
    planned = _plan(still, job)
    executor = _admit(still, planned, job)
    tensors = _fill_from_planes(still, executor, job) or _fill_from_rgb(still, executor, job)
    executor.finish(tensors, planned)
    # Last, since a decode can find what the header did not show.
    return Result(tensors, plan=_summary(still, planned, job, ()), timings=job.take_timings())


def _prepare_small_crop(still: Still, bound: Size, job: Job) -> Callable[[], Result]:
    """A plan for each draw would cost a small picture half of what its decode does. So the crop is made first, with
    no step larger than `bound`, and what follows has a plan that is kept."""
    recipe, description = job.recipe, still.description
    view, drawn = recipes.augmented(recipe, source := Source(description.size, recipe.resampler), job.seed)
    planned = recipes.plan_after_crop(recipe, view.size)
    executor, renderer = Executor(planned, job, still.label), Renderer([view], job.threads)
    job.limits.check_output(still.label, planned.output_bytes)
    later_bytes = executor.memory_bytes + planned.output_bytes
    crop_bytes = _CROP_BYTES_PER_PIXEL * math.prod(bound) + _CROP_BYTES_PER_LINE * sum(bound)
    summarise = partial(_summary, still, planned, job, (), crop=(drawn, steps_of([view])))
    summary, said = summarise(), description.steps + description.warnings

    def run() -> Result:
        job.weigh(still.decode_bytes + later_bytes // 8)
        job.admit(still.decode_bytes + crop_bytes + later_bytes, False)
        executor.plan = job.route(planned, False)
        with job.timing("decode"):
            pixels = still.decode()
        job.checkpoint()
        into = executor.place_of_source(tensors := job.allocate(executor.plan.specs))
        crop = buffers.borrow_pixels("random crop", view.size) if into is None else into
        with job.timing("resize"):
            renderer.start(pixels, source)
            renderer.draw(view, crop)
        if into is None:
            executor.put(tensors, crop, [0])
        executor.finish(tensors, planned)
        has_news = description.steps + description.warnings != said
        return Result(tensors, plan=summarise() if has_news else summary, timings=job.take_timings())

    return run


def _takes_planes(still: Still, planned: Plan) -> bool:
    """A resize needs the whole picture in RGB, but patches can be cut from each row as it is converted."""
    if not still.may_have_ycbcr or (layout := planned.unchanged) is None or layout.table.line is None:
        return False
    return math.prod(Planes420(still.description.size).shape) <= _MAX_EARLY_BYTES


def _fill_from_planes(still: Still, executor: Executor, job: Job) -> Tensors | None:
    size, planned = still.description.size, executor.plan
    if not planned.layouts:
        tensors = job.allocate(planned.specs)
        samples = tensors[planned.specs[0].name]
    elif _takes_planes(still, planned) and _kernels.selected().is_vector:
        tensors, samples = {}, buffers.borrow("decoded", Planes420(size).shape)
    else:
        return None
    with job.timing("decode"):
        still.decode_ycbcr(picture := Ycbcr(samples, size))
    job.checkpoint()
    if not tensors:
        executor.put_planes(tensors := job.allocate(planned.specs), picture)
    return tensors


def _fill_from_rgb(still: Still, executor: Executor, job: Job) -> Tensors:
    planned, tensors, into = executor.plan, {}, None
    if (layout := planned.unchanged) and layout.is_pixels and planned.output_bytes <= _MAX_EARLY_BYTES:
        into = executor.place_of_source(tensors := job.allocate(planned.specs))
    with job.timing("decode"):
        pixels = still.decode(into)
    job.checkpoint()
    tensors = tensors or job.allocate(planned.specs)
    if pixels is not into:
        executor.put(tensors, pixels, [0])
    return tensors


class _NoSoundtrack:
    """Stands in for a `Soundtrack` where the recipe asks for none."""

    def added_to(self, planned: Plan, position: int, count: int) -> Plan:
        return planned

    def admit(self, held_bytes: int) -> None:
        pass

    def fill(self, tensors: Tensors, position: int) -> None:
        pass

    def described(self, summary: results.Plan, position: int) -> results.Plan:
        return summary


def _soundtrack(
    payload: Payload, clip: Clip, indices: Sequence[int], job: Job
) -> "AbstractContextManager[Soundtrack | _NoSoundtrack]":
    if job.recipe.audio is None:
        return nullcontext(_NoSoundtrack())
    from patchwire.preprocessing import waveforms

    return waveforms.soundtrack(payload, clip, indices, job)


def _run_clip(payload: Payload, clip: Clip, job: Job, batch_frames: int) -> Iterator[Result]:
    """Works from the packets' frame count, and starts over where the decode proves it wrong."""
    if job.recipe.audio or (batch_frames and recipes.needs_count(job.recipe)):
        with job.timing("probe"):
            clip.count()  # A batch that has been sent cannot start over, and a waveform is cut by exact times.
    depth = job.recipe.layout.frames_per_step
    sent_indices: list[int] = []
    sent_times: list[float] = []
    while True:
        indices = choose_frames(clip, job)
        done = len(sent_indices)
        if indices[:done] != sent_indices or not np.array_equal(clip.times[sent_indices], sent_times, equal_nan=True):
            raise InvalidArgument(
                f"{clip.label} is damaged in a way that its index hides, so the batches sent so far hold the "
                "wrong frames: use process, or Decode(trust_index=False)",
                "CORRUPT_MEDIA",
            )
        size = max(depth, batch_frames - batch_frames % depth) if batch_frames else len(indices)
        with suppress(Replan), _soundtrack(payload, clip, indices, job) as sound:
            for result, seconds in _batches(clip, indices, done, size, job, sound):
                sent_indices += result.plan.frame_indices
                sent_times += seconds
                yield result
            return


def _batches(
    clip: Clip, indices: list[int], done: int, size: int, job: Job, sound: "Soundtrack | _NoSoundtrack"
) -> Iterator[tuple[Result, list[float]]]:
    """Each batch after the first `done` frames, with the times of its frames."""
    with closing(FrameReader(clip, indices[done:], job, recipes.needs_count(job.recipe))) as reader:
        for start in range(done, len(indices), size):
            batch = indices[start : start + size]
            if max(batch) >= len(clip.times):  # An earlier batch's decode has shown that the video is shorter.
                raise Replan
            planned = sound.added_to(_plan(clip, job, batch, indices), start, len(batch))
            slots = 1 + (size < len(indices))
            executor = _admit(clip, planned, job, slots)
            sound.admit(clip.decode_bytes + executor.memory_bytes + slots * planned.output_bytes)
            tensors, seconds = job.allocate(executor.plan.specs), [math.nan] * len(batch)
            for frame, positions in reader.read(batch):
                executor.put(tensors, frame.pixels, positions)
                for position in positions:
                    seconds[position] = frame.seconds
            planned = sound.added_to(_plan(clip, job, batch, indices, seconds), start, len(batch))
            executor.finish(tensors, planned)
            sound.fill(tensors, start)
            summary = sound.described(_summary(clip, planned, job, batch), start)
            yield Result(tensors, plan=summary, timings=job.take_timings()), seconds
