"""Qwen-VL's video frames as transformers, vLLM and SGLang each choose them, rounding and all."""

import math

import numpy as np

from patchwire.errors import InvalidArgument
from patchwire.recipes import EngineSampling

ASSUMED_RATE = 24.0
"""What transformers takes for frames that have no times."""

_VLLM_MAX_FPS, _VLLM_MAX_FRAMES = 30, 768
_TORCH_LANES = 8


def choose(sampling: EngineSampling, total: int, rate: float | None, depth: int, label: str) -> list[int]:
    """`rate` is the video's frames a second, and `depth` the frames in one of the model's time steps."""
    rule = sampling.rule
    if rate is None and not rule.startswith("transformers"):
        return list(range(total))  # The engines sample while they decode, and take ready frames as they are.
    if rate is None and rule == "transformers_qwen2" and sampling.num_frames is None:
        raise _unfit(f"{label} is frames with no times, so fps cannot sample it: use num_frames")
    count = _count(sampling, total, rate or ASSUMED_RATE, depth if rule == "transformers_qwen2" else 2)
    if rule.endswith("qwen3"):
        return [int(index) for index in np.linspace(0, total - 1, count).round()]
    if not 0 < count <= total:
        raise _unfit(f"the {rule} rule takes {max(count, depth)} frames, but {label} has {total}: send a longer video")
    if rule == "sglang":
        return [int(index) for index in np.linspace(0, total - 1, count, dtype=np.int64)]
    # Rounding can add a last index that is past the end, which vLLM moves back and transformers fails on.
    return sorted({min(index, total - 1) for index in _torch_arange(total, total / count)})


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


def _torch_arange(stop: int, step: float) -> list[int]:
    """`torch.arange(0, stop, step).int()` on x86, which rounds the start of each vector to float32 before it adds."""
    places = np.arange(math.ceil(stop / step))
    is_vectorized = places < len(places) - len(places) % (2 * _TORCH_LANES)
    lanes = places % _TORCH_LANES
    by_vector = ((places - lanes) * step).astype(np.float32).astype(np.float64) + lanes * step
    return [int(value) for value in np.where(is_vectorized, by_vector, places * step).astype(np.float32)]


def _unfit(message: str) -> InvalidArgument:
    return InvalidArgument(message, "FRAMES_OUT_OF_RANGE")
