"""The Triton kernel: each value is read once and written once. Importing this fails without Triton."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl

from patchwire.preprocessing.reduction.walk import TO_UNIT_RANGE, Walk

MAX_PROGRAMS = 2**31 - 1
"""The most that CUDA starts in one launch."""

_BLOCK = 1024  # With four warps, a thread reads 16 bytes of each 16-bit plane.


def reduce_into(target: torch.Tensor, video: torch.Tensor, value_range: str, nan_count: torch.Tensor | None) -> None:
    for grid, arguments in launches(target, video, value_range, nan_count):
        kernel[grid](**arguments)


def launches(
    target: torch.Tensor, video: torch.Tensor, value_range: str, nan_count: torch.Tensor | None
) -> Iterator[tuple[tuple[int], dict[str, Any]]]:
    """The grid and arguments of each launch. There is one, short of two billion programs."""
    walk = Walk.over(video.shape, video.stride())
    scale, offset = TO_UNIT_RANGE[value_range]
    run = walk.lengths[3]
    blocks = -(-run // _BLOCK)
    programs = math.prod(walk.lengths[:3]) * blocks
    for first_program in range(0, programs, MAX_PROGRAMS):
        arguments = {
            # Triton's interpreter converts bfloat16 by code of its own, and bits mean the same everywhere.
            "video": video.view(torch.int16) if video.dtype == torch.bfloat16 else video,
            "target": target,
            "nan_count": nan_count,
            "first_program": first_program,
            "blocks": blocks,
            "run": run,
            "middle_length": walk.lengths[1],
            "inner_length": walk.lengths[2],
            **dict(zip(("outer_stride", "middle_stride", "inner_stride", "pixel_stride"), walk.strides, strict=True)),
            "channel_stride": walk.channel_stride,
            "scale": scale,
            "offset": offset,
            "CHANNELS": walk.channels,
            "AS_WORDS": walk.channels == 3 and run % 4 == 0,
            "BLOCK": _BLOCK,
            "num_warps": 4,
            # Fused, the multiply by 255 and the add that rounds it would round once, and miss some ties.
            "enable_fp_fusion": False,
        }
        yield (min(MAX_PROGRAMS, programs - first_program),), arguments


@triton.jit(do_not_specialize=["first_program", "blocks", "middle_length", "inner_length"])
def kernel(
    video: tl.tensor,
    target: tl.tensor,
    nan_count: tl.tensor,
    first_program: tl.tensor,
    blocks: tl.tensor,
    run: tl.tensor,
    middle_length: tl.tensor,
    inner_length: tl.tensor,
    outer_stride: tl.tensor,
    middle_stride: tl.tensor,
    inner_stride: tl.tensor,
    pixel_stride: tl.tensor,
    channel_stride: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    CHANNELS: tl.constexpr,
    AS_WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes one block of pixels from one run of the innermost loop. Offsets have 64 bits."""
    program = tl.program_id(0).to(tl.int64) + first_program
    line = program // blocks
    start = program % blocks * BLOCK
    plane = line // inner_length
    video += plane // middle_length * outer_stride + plane % middle_length * middle_stride
    video += line % inner_length * inner_stride
    target += (line * run + start) * CHANNELS

    places = tl.arange(0, BLOCK)
    count = tl.minimum(run - start, BLOCK).to(tl.int32)
    inside = places < count
    addresses = video + (start + places) * pixel_stride
    nans = tl.zeros((BLOCK,), tl.int32)
    pixels = tl.zeros((BLOCK,), tl.int32)
    for channel in tl.static_range(CHANNELS):
        values = _widened(tl.load(addresses, inside, 0))
        addresses += channel_stride
        nans += (values != values).to(tl.int32)
        levels = _rounded(values * scale + offset)
        if AS_WORDS:
            pixels |= levels << 8 * channel
        else:
            tl.store(target + places * CHANNELS + channel, levels.to(tl.uint8), inside)
    if AS_WORDS:
        _store_as_words(target, pixels, count, BLOCK)

    if nan_count is not None:
        found = tl.sum(nans)
        tl.atomic_add(nan_count, found.to(nan_count.dtype.element_ty), found > 0, sem="relaxed")


@triton.jit
def _widened(values: tl.tensor) -> tl.tensor:
    if values.dtype == tl.int16:
        values = (values.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return values.to(tl.float32)


@triton.jit
def _rounded(values: tl.tensor) -> tl.tensor:
    # NaN fails the comparison too.
    levels = tl.minimum(tl.where(values > 0.0, values, 0.0), 1.0) * 255.0
    # From 2**23 on floats are whole numbers, so the sum is rounded, half to even, into the low bits.
    return (levels + 8388608.0).to(tl.int32, bitcast=True) & 0xFF


@triton.jit
def _store_as_words(target: tl.tensor, pixels: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Four 24-bit pixels make three words, so that a warp writes whole sectors and not every third byte."""
    even, odd = tl.split(tl.reshape(pixels, (BLOCK // 4, 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    front, middle, back = first | second << 24, second >> 8 | third << 16, third >> 16 | fourth << 8
    # A block's sides are powers of two, so each group has a fourth word, which is never stored.
    words = tl.reshape(tl.join(tl.join(front, back), tl.join(middle, back)), (BLOCK // 4, 4))
    groups, places = tl.arange(0, BLOCK // 4)[:, None], tl.arange(0, 4)[None, :]
    addresses = target.to(tl.pointer_type(tl.int32), bitcast=True) + groups * 3 + places
    tl.store(addresses, words, (groups * 4 < count) & (places < 3))
