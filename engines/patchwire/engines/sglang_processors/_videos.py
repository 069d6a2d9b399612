"""For each family, the frames that SGLang takes of a video and what it tells the processor of them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.utils import video_decoder
from transformers.video_utils import VideoMetadata

from patchwire.engines._sglang_video import split_video_config
from patchwire.engines.sglang_processors._stand_ins import EncodedVideo, recipe_of
from patchwire.errors import InvalidArgument
from patchwire.recipes import Decode, Dtype, FrameSampling, Recipe
from patchwire.recipes.settings import unsupported

_SAMPLED_ALREADY = {"do_sample_frames": False, "fps": None, "num_frames": None}
_QWEN_HAS_TIMES = {"qwen2_vl": False, "qwen2_5_vl": False}
_QWEN_HAS_TIMES |= dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), True)


class Videos:
    """By default SGLang's own code chooses the frames, from the video's index."""

    recipe: Recipe
    options: dict[str, Any]
    """What SGLang passes to the video processor."""

    def __init__(self, processor: Any, decode: Decode, dtype: Dtype | None, **before: Any) -> None:
        self._part, self._config = processor._processor.video_processor, processor.video_config
        self.options = {key: value for key, value in self._config.items() if key not in self._used_first()}
        if self.options.get("do_sample_frames"):
            raise unsupported("do_sample_frames has the processor choose again among SGLang's frames")
        self.recipe = recipe_of(self._part, self.options | _SAMPLED_ALREADY, decode, dtype, **before)

    def configs(self, request: Any) -> list[Mapping[str, Any]]:
        """The settings for each video of a request."""
        return [{}] * len(request.video_data or ())

    def recipe_for(self, video: EncodedVideo, config: Mapping[str, Any]) -> Recipe:
        """It may read the file's index. Where it sets `video.obstacle`, the recipe only serves to name a fault."""
        try:
            with video_decoder.VideoDecoderWrapper(video.source) as index:
                count, rate = len(index), index.avg_fps
        except (RuntimeError, ValueError):
            count = rate = 0
        if not rate or not (indices := self._choose(count, rate, config)):
            video.obstacle = "it finds no frames to take in the video"
        elif "max_tokens_per_frame" in config:
            video.obstacle = "with max_tokens_per_frame it resizes the frames itself first"
        else:
            video.metadata = VideoMetadata(count, rate, frames_indices=indices)
            return replace(self.recipe, sampling=FrameSampling(indices=indices))
        return replace(self.recipe, sampling=FrameSampling(indices=[0, 0]))

    def metadata(self, video: EncodedVideo) -> VideoMetadata:
        return video.metadata

    def _used_first(self) -> set[str]:
        """The settings that SGLang keeps from the processor."""
        return set()

    def _choose(self, count: int, rate: float, config: Mapping[str, Any]) -> list[int]:
        raise NotImplementedError


class _Gemma4(Videos):
    def _choose(self, count: int, rate: float, config: Mapping[str, Any]) -> list[int]:
        return torch.arange(0, count, max(1, count / self._part.num_frames)).int().tolist()


class _Glm(Videos):
    def __init__(self, processor: Any, decode: Decode, dtype: Dtype | None) -> None:
        from sglang.srt.multimodal.processors import glm4v

        super().__init__(processor, decode, dtype)
        self._theirs, self._defaults = glm4v, glm4v.glm_processor_video_config(self._part) | self._config
        if "_presize_budget" in self._defaults:
            raise unsupported("SGLang resizes their frames to max_image_tokens first")

    def configs(self, request: Any) -> list[Mapping[str, Any]]:
        _, given = self._theirs.split_glm_video_items(request.video_data)
        return list(self._theirs._merge_glm_video_configs(self._defaults, given))

    def _used_first(self) -> set[str]:
        return {"fps", "max_frames", "max_tokens_per_frame"}

    def _choose(self, count: int, rate: float, config: Mapping[str, Any]) -> list[int]:
        indices = self._theirs._hf_sample_frame_indices(self._part, count, rate, count / rate, config)
        if indices is None:
            limits = {"target_fps": config.get("fps"), "max_frame_count": config.get("max_frames")}
            indices = self._theirs.glm_sample_frame_indices(count, rate, count / rate, **limits)
        return list(indices)


class _Qwen(Videos):
    """The server chooses the frames by SGLang's rule, and makes its first resize."""

    def __init__(self, processor: Any, decode: Decode, dtype: Dtype | None) -> None:
        before, self._after = split_video_config(processor.video_config)
        self._has_times = _QWEN_HAS_TIMES[processor.hf_config.model_type]
        super().__init__(processor, decode, dtype, times="timestamps", **before)
        if self._part.do_sample_frames and not self._has_times:
            raise unsupported("do_sample_frames has the processor choose again among SGLang's frames")

    def recipe_for(self, video: EncodedVideo, config: Mapping[str, Any]) -> Recipe:
        return self.recipe

    def metadata(self, video: EncodedVideo) -> VideoMetadata:
        if not self._has_times:  # SGLang tells these processors nothing of the frame rate.
            return VideoMetadata(len(video.result.plan.frame_indices))
        # At one frame a second, an index is a time.
        times = video.result["timestamps"].repeat(self._part.temporal_patch_size).tolist()
        return VideoMetadata(len(times), 1.0, frames_indices=times)

    def _used_first(self) -> set[str]:
        return set(self._config) - set(self._after)


def videos_for(processor: Any, decode: Decode, dtype: Dtype | None) -> Videos:
    kinds: dict[str, type[Videos]] = {"Gemma4SGLangProcessor": _Gemma4, "Glm4vImageProcessor": _Glm}
    if processor.hf_config.model_type in _QWEN_HAS_TIMES:
        kinds["QwenVLImageProcessor"] = _Qwen
    if (name := type(processor).__name__) not in kinds:
        raise InvalidArgument(f"patchwire has no equal of what its {name} does with them", "UNSUPPORTED_MODEL")
    if video_decoder._BACKEND != "torchcodec":
        raise unsupported(f"SGLang decodes them with {video_decoder._BACKEND}", "decoder")
    return kinds[name](processor, decode, dtype)
