"""What every reduction kernel works from: the arithmetic's constants, and the order to read a video in."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

TO_UNIT_RANGE: Mapping[str, tuple[float, float]] = {"negative_one_to_one": (0.5, 0.5), "zero_to_one": (1.0, 0.0)}
"""A scale and an offset. Multiplying by 1 and adding 0 changes no value."""


class Walk(NamedTuple):
    """Four nested loops over pixels, in the output's order, and one over each pixel's channels."""

    lengths: tuple[int, ...]
    strides: tuple[int, ...]
    channels: int
    channel_stride: int

    @classmethod
    def over(cls, shape: Sequence[int], strides: Sequence[int]) -> "Walk":
        """Joins the axes of a [B, C, F, H, W] that follow on in memory, so that the innermost loop is long."""
        pixels = [(shape[axis], strides[axis]) for axis in (0, 2, 3, 4)]
        channels = (shape[1], strides[1])
        loops, with_channels = _joined(pixels), _joined([*pixels, channels])
        if len(with_channels) <= len(loops):
            # The channels are interleaved already, so each value can be taken for a pixel of one channel.
            loops, channels = with_channels, (1, 0)
        lengths, steps = zip(*[(1, 0)] * (4 - len(loops)), *loops, strict=True)
        return cls(lengths, steps, *channels)


def _joined(axes: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for length, stride in axes:
        if joined and joined[-1][1] == length * stride:
            joined[-1] = (joined[-1][0] * length, stride)
        elif length != 1:
            joined.append((length, stride))
    return joined
