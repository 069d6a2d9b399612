"""Chooses how a device reduces: by the fused kernel once that has proved itself there, or else by torch."""

import warnings
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

import torch

from patchwire.preprocessing.reduction import eager
from patchwire.preprocessing.reduction.walk import TO_UNIT_RANGE

ReduceInto = Callable[[torch.Tensor, torch.Tensor, str, torch.Tensor | None], None]

_proved: dict[tuple[torch.device, torch.dtype], ReduceInto] = {}


def reduce_into(target: torch.Tensor, video: torch.Tensor, value_range: str, nan_count: torch.Tensor | None) -> None:
    if not video.numel():
        return
    if video.device.type != "cuda":
        eager.reduce_into(target, video, value_range, nan_count)
        return
    with torch.cuda.device(video.device):  # Triton launches on the current device, wherever the tensors are.
        # The proof reads its results back, which a CUDA graph cannot record.
        must_wait = (video.device, video.dtype) not in _proved and torch.cuda.is_current_stream_capturing()
        (eager.reduce_into if must_wait else best(video.device, video.dtype))(target, video, value_range, nan_count)


def best(device: torch.device, dtype: torch.dtype) -> ReduceInto:
    if (device, dtype) not in _proved:
        _proved[device, dtype] = _proved_kernel(device, dtype) if _has_triton() else eager.reduce_into
    return _proved[device, dtype]


def is_out_of_memory(error: Exception) -> bool:
    # Only torch's allocator raises OutOfMemoryError. The driver and Triton raise a RuntimeError that says so.
    return isinstance(error, torch.cuda.OutOfMemoryError) or "out of memory" in str(error)


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


def _proved_kernel(device: torch.device, dtype: torch.dtype) -> ReduceInto:
    try:
        from patchwire.preprocessing.reduction import fused

        if _agrees_with_torch(fused.reduce_into, _hard_values(dtype), device):
            return fused.reduce_into
        fault = "gives other bytes than torch"
    except Exception as error:
        if is_out_of_memory(error):
            raise  # That says nothing about the kernel, so the next call tries again.
        fault = f"cannot run ({type(error).__name__}: {error})"
    warnings.warn(
        f"patchwire's Triton kernel {fault} for {dtype} on {device}, so slower torch operations reduce video there",
        RuntimeWarning,
        stacklevel=2,
    )
    return eager.reduce_into


def _hard_values(dtype: torch.dtype) -> torch.Tensor:
    """A video with the values next to each rounding tie of both ranges, and those outside any range."""
    ties = (torch.arange(256, dtype=torch.float64, device="cpu") + 0.5) / 255
    bits = torch.cat([ties, ties * 2 - 1]).to(dtype).view(torch.int32 if dtype == torch.float32 else torch.int16)
    values = torch.stack([bits - 1, bits, bits + 1]).view(dtype)
    values[:, -1] = values.new_tensor([torch.nan, torch.inf, -torch.inf])
    return values.reshape(1, 3, 1, 1, -1)


def _agrees_with_torch(kernel: ReduceInto, video: torch.Tensor, device: torch.device) -> bool:
    def answer(reduce: ReduceInto, video: torch.Tensor, value_range: str) -> tuple[list[int], int]:
        target = video.new_empty((1, 1, 1, video.shape[-1], 3), dtype=torch.uint8)
        nan_count = video.new_zeros((), dtype=torch.int64)
        reduce(target, video, value_range, nan_count)
        return target.tolist(), int(nan_count)

    # An odd width takes the kernel's other way of writing.
    return all(
        answer(kernel, video.to(device)[..., start:], each) == answer(eager.reduce_into, video[..., start:], each)
        for start in (0, 1)
        for each in TO_UNIT_RANGE
    )
