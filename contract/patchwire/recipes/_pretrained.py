"""Turns a model's processor settings into a recipe that gives the same tensors."""

import os
from collections.abc import Mapping
from typing import Any, Literal, get_args

from patchwire.errors import InvalidArgument
from patchwire.internal import checks
from patchwire.recipes._layouts import Dtype, MergedPatches, Planes, Times, Values
from patchwire.recipes._model_files import ModelFiles
from patchwire.recipes._processors import (
    QWEN3_VIDEO,
    QWEN_IMAGE,
    Processor,
    image_processor,
    unsupported,
    video_processor,
)
from patchwire.recipes._recipe import Decode, Recipe, Resampler
from patchwire.recipes._resizing import Filter, Resize, ShortestEdge, SmartResize
from patchwire.recipes._sampling import EngineSampling, FrameSampling, Sampling

FrameRule = Literal["transformers", "vllm", "sglang"]

_FILTERS: Mapping[int, Filter] = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # By Pillow's numbers.


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    resampler: Resampler = "torchvision",
    *,
    dtype: Dtype | None = None,
    max_tokens: int | None = None,
    frame_rule: FrameRule = "transformers",
    sampling: Sampling | None = None,
    decode: Decode | None = None,
    revision: str | None = None,
    video_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Recipe:
    """The recipe that gives what the model's own processor does, under the same names.

    `resampler` picks transformers' backend, and `frame_rule` whose choice of video frames is made. `options`
    override the model's settings as they do in transformers, and `video_options` those for video alone.
    """
    return from_files(
        ModelFiles.read(name_or_folder, revision),
        resampler,
        dtype=dtype,
        max_tokens=max_tokens,
        frame_rule=frame_rule,
        sampling=sampling,
        decode=decode,
        options=options,
        video_options=video_options,
    )


def from_files(
    files: ModelFiles,
    resampler: Resampler = "torchvision",
    *,
    dtype: Dtype | None = None,
    max_tokens: int | None = None,
    frame_rule: FrameRule = "transformers",
    sampling: Sampling | None = None,
    decode: Decode | None = None,
    options: Mapping[str, Any] | None = None,
    image_options: Mapping[str, Any] | None = None,
    video_options: Mapping[str, Any] | None = None,
) -> Recipe:
    for_image, for_video = ({**(options or {}), **(own or {})} for own in (image_options, video_options))
    shared: dict[str, Any] = {"max_tokens": max_tokens, "decode": Decode() if decode is None else decode}
    frame_rule = checks.choice("frame_rule", frame_rule, get_args(FrameRule))
    try:
        image = image_processor(files)
        if image.kind != QWEN_IMAGE:
            image = image.with_options(files.image | for_video | for_image)
            return _fixed_size(image, files, dtype, resampler=resampler, sampling=sampling, **shared)
        video = video_processor(files)
        image, video = (
            image.with_options(files.image | for_image, video),
            video.with_options(files.video | for_video, image),
        )
        if sampling is None:
            sampling = _frame_choice(video, frame_rule, for_video)
        # transformers has no Pillow backend for video.
        clips = _qwen(video, dtype, _times(files), resampler="torchvision", sampling=sampling, **shared)
        return _qwen(image, dtype, None, resampler=resampler, video=clips, **shared)
    except InvalidArgument as error:
        raise InvalidArgument(f"{files.name}: {error}", error.reason) from None


def _fixed_size(processor: Processor, files: ModelFiles, dtype: Dtype | None, **fields: Any) -> Recipe:
    settings, resize = processor.settings, None
    if processor.switch("do_resize"):
        resize = _resizing(settings["size"], processor.switch("default_to_square"), _filter(processor))
    crop = None
    if processor.switch("do_center_crop"):
        square = _resizing(settings["crop_size"], True, "bicubic", "crop_size")
        if not isinstance(square, Resize):
            raise unsupported(f"crop_size is {settings['crop_size']!r}", "crop")
        crop = square.size
    vision = files.model.get("vision_config")
    patch_size = (vision if isinstance(vision, dict) else files.model).get("patch_size")
    layout = Planes(_values(processor, dtype), patch_size if type(patch_size) is int else None)
    return Recipe(layout, resize=resize, crop=crop, **fields)


def _resizing(size: object, is_square: bool, filter: Filter, name: str = "size") -> Resize | ShortestEdge:
    given: Any = {key: each for key, each in size.items() if each is not None} if isinstance(size, dict) else size
    match given:
        case int():
            return Resize((given, given), filter) if is_square else ShortestEdge(given, filter)
        case [height, width]:
            return Resize((height, width), filter)
        case {"height": height, "width": width, **rest} if not rest:
            return Resize((height, width), filter)
        case {"shortest_edge": length, **rest} if not rest:
            return ShortestEdge(length, filter)
    raise unsupported(f"{name} is {size!r}", "rule for the size")


def _qwen(processor: Processor, dtype: Dtype | None, times: Times | None, **fields: Any) -> Recipe:
    settings = processor.settings
    if not processor.switch("do_resize"):
        raise unsupported(f"{processor.kind} has do_resize=False", "setting")
    size = settings["size"] if isinstance(settings["size"], dict) else {}
    # The older spelling wins, as it does in transformers.
    least, most = (
        size.get(newer) if settings.get(older) is None else settings[older]
        for older, newer in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge"))
    )
    if least is None or most is None:
        raise unsupported(f"size is {settings['size']!r}, without both shortest_edge and longest_edge", "size")
    is_capped = "cap_pixels_per_frame" in settings and processor.switch("cap_pixels_per_frame")
    resize = SmartResize(
        least,
        most,
        _filter(processor),
        per="clip" if processor.kind == QWEN3_VIDEO else "frame",
        max_video_tokens=settings["max_video_tokens"] if is_capped else None,
    )
    sizes = {name: settings[name] for name in ("patch_size", "merge_size", "temporal_patch_size")}
    return Recipe(MergedPatches(_values(processor, dtype), times=times, **sizes), resize=resize, **fields)


def _frame_choice(video: Processor, rule: FrameRule, options: Mapping[str, Any]) -> Sampling:
    """The engines choose frames before the processor runs, so they go by `options` and not by the model's files."""
    generation = "qwen3" if video.kind == QWEN3_VIDEO else "qwen2"
    settings = video.settings if rule == "transformers" else options
    given = {
        key: settings[key] for key in ("fps", "num_frames", "min_frames", "max_frames") if settings.get(key) is not None
    }
    asked = {key for key in ("fps", "num_frames") if options.get(key) is not None}
    if asked == {"num_frames"}:
        given.pop("fps", None)
    if rule == "transformers":
        is_implied = asked and "do_sample_frames" not in options
        if not is_implied and not video.switch("do_sample_frames"):
            return FrameSampling()
        if not given.keys() & {"fps", "num_frames"}:
            raise unsupported("do_sample_frames is set without fps or num_frames", "setting")
    return EngineSampling("sglang" if rule == "sglang" else f"{rule}_{generation}", **given)


def _times(files: ModelFiles) -> Times | None:
    family = (files.processor_class or str(files.model.get("model_type"))).lower().replace("_", "")
    return (
        "second_per_grid_ts" if family.startswith("qwen25vl") else "timestamps" if family.startswith("qwen3") else None
    )


def _filter(processor: Processor) -> Filter:
    number = processor.settings["resample"]
    if not isinstance(number, int) or number not in _FILTERS:
        raise unsupported(f"resample is {number!r} and not 1, 2 or 3 (Lanczos, bilinear or bicubic)", "filter")
    return _FILTERS[number]


def _values(processor: Processor, dtype: Dtype | None) -> Values:
    settings, rescales, normalizes = (
        processor.settings,
        processor.switch("do_rescale"),
        processor.switch("do_normalize"),
    )
    return Values(
        dtype or ("float32" if rescales or normalizes else "uint8"),
        rescale_factor=settings["rescale_factor"] if rescales else None,
        mean=settings["image_mean"] if normalizes else None,
        std=settings["image_std"] if normalizes else None,
    )
