"""Qwen-VL's video frames as transformers, vLLM and SGLang each choose them, rounding and all."""

import math
from dataclasses import KW_ONLY, dataclass

import numpy as np

from patchwire.internal import checks
from patchwire.plan import ASSUMED_RATE, Timeline
from patchwire.recipes.sampling import out_of_range

RULES = ("transformers_qwen2", "transformers_qwen3", "vllm_qwen2", "vllm_qwen3", "sglang")

_VLLM_MAX_FPS, _VLLM_MAX_FRAMES = 30, 768
_TORCH_LANES = 8


@dataclass(frozen=True, slots=True)
class EngineSampling:
    """Takes the frames that transformers, vLLM or SGLang would for a Qwen model. Each has a rule of its own.

    Args:
        rule: "transformers_qwen2", "transformers_qwen3", "vllm_qwen2", "vllm_qwen3" or "sglang".
        fps: The frames to take for each second. It is 2, unless `num_frames` is given.
        num_frames: A fixed count in place of a rate. vLLM's rules take none.
        min_frames: The least that a rate gives, if the video has so many.
        max_frames: The most that a rate gives.

    Raises:
        InvalidArgument: The rule is unknown, a value is out of range, or `num_frames` comes with `fps` or a rule of
            vLLM's.
    """

    rule: str
    _: KW_ONLY
    fps: float | None = None
    num_frames: int | None = None
    min_frames: int = 4
    max_frames: int = 768

    def __post_init__(self) -> None:
        object.__setattr__(self, "rule", checks.choice("rule", self.rule, RULES))
        for name in ("min_frames", "max_frames", *(() if self.num_frames is None else ("num_frames",))):
            object.__setattr__(self, name, checks.whole(name, getattr(self, name), high=1 << 24))
        if self.num_frames is None:
            object.__setattr__(self, "fps", checks.positive("fps", 2 if self.fps is None else self.fps))
        elif self.fps is not None or self.rule.startswith("vllm"):
            rule = "vLLM goes by fps alone" if self.fps is None else "fps is given too: leave one out"
            raise checks.refuse("num_frames", self.num_frames, rule)


def rate_for(sampling: object, video: Timeline) -> float | None:
    """Frames a second. vLLM reads the header's."""
    reads_header = isinstance(sampling, EngineSampling) and sampling.rule.startswith("vllm")
    return (video.header_rate or video.rate) if reads_header else video.rate


def choose(sampling: EngineSampling, video: Timeline, depth: int) -> list[int]:
    """`depth` is the frames in one of the model's time steps."""
    total, rate, label = len(video.times), rate_for(sampling, video), video.label
    rule = sampling.rule
    if rate is None and not rule.startswith("transformers"):
        return list(range(total))  # The engines sample while they decode, and take ready frames as they are.
    if rate is None and rule == "transformers_qwen2" and sampling.num_frames is None:
        raise out_of_range(f"{label} is frames with no times, so fps cannot sample it: use num_frames")
    count = _count(sampling, total, rate or ASSUMED_RATE, depth if rule == "transformers_qwen2" else 2)
    if rule.endswith("qwen3"):
        return [int(index) for index in np.linspace(0, total - 1, count).round()]
    if not 0 < count <= total:
        raise out_of_range(
            f"the {rule} rule takes {max(count, depth)} frames, but {label} has {total}: send a longer video"
        )
    if rule == "sglang":
        return [int(index) for index in np.linspace(0, total - 1, count, dtype=np.int64)]
    # Rounding can add a last index that is past the end, which vLLM moves back and transformers fails on.
    return sorted({min(index, total - 1) for index in torch_arange(total, total / count)})


def _count(sampling: EngineSampling, total: int, rate: float, multiple: int) -> int:
    rule, fps, least, most = sampling.rule, sampling.fps or 0, sampling.min_frames, sampling.max_frames
    if sampling.num_frames is not None:
        return sampling.num_frames if rule.endswith("qwen3") else round(sampling.num_frames / multiple) * multiple
    if rule.startswith("vllm"):
        fps, most = min(fps, _VLLM_MAX_FPS), min(most, _VLLM_MAX_FRAMES)
    elif rule == "sglang":
        least += least % multiple
    count = int(min(max(total / rate * fps, least), most, total))
    return count if rule.endswith("qwen3") else count - count % multiple


def torch_arange(stop: int, step: float, start: float = 0) -> list[int]:
    """`torch.arange(start, stop, step).int()` on x86, which rounds each vector's first to float32 and then adds."""
    places = np.arange(math.ceil((stop - start) / step))
    is_vectorized = places < len(places) - len(places) % (2 * _TORCH_LANES)
    lanes = places % _TORCH_LANES
    by_vector = (start + (places - lanes) * step).astype(np.float32).astype(np.float64) + lanes * step
    return [int(value) for value in np.where(is_vectorized, by_vector, start + places * step).astype(np.float32)]
