"""Carries out a Placement on pixels."""

import numpy as np
from PIL import Image, ImageFilter

from patchwire.preprocessing import _scratch
from patchwire.preprocessing._geometry import Placement, is_vertical_first
from patchwire.preprocessing.kernels.interface import Kernels, Pass, Pixels
from patchwire.recipes import Resampler, Size


def resize_into(target: Pixels, pixels: Pixels, placement: Placement, resampler: Resampler, kernels: Kernels) -> None:
    kept, output = placement.kept, placement.output
    top, left = (output.height - kept.height) // 2, (output.width - kept.width) // 2
    sharp = target[top : top + kept.height, left : left + kept.width]
    _resample(sharp, pixels, placement, resampler, kernels)
    if kept.size != output:
        _surround(target, sharp.copy(), top, left)


def resized(pixels: Pixels, placement: Placement, resampler: Resampler, kernels: Kernels) -> Pixels:
    """The placed picture with contiguous rows, in borrowed memory."""
    if not placement.steps:
        return _packed(pixels, kernels)
    target = _scratch.borrow("resized", placement.output)
    resize_into(target, pixels, placement, resampler, kernels)
    return target


def size_of(pixels: Pixels) -> Size:
    return Size(pixels.shape[0], pixels.shape[1])


def _resample(target: Pixels, pixels: Pixels, placement: Placement, resampler: Resampler, kernels: Kernels) -> None:
    """Computes only the lines that the crop keeps, from only the lines that they read."""
    old, new, kept = placement.source, placement.resized, placement.kept
    passes = []
    for axis in (0, 1) if is_vertical_first(resampler, old, new) else (1, 0):
        step = Pass(
            axis, placement.filter, old[axis], new[axis], kept[axis], kept.size[axis], resampler == "torchvision"
        )
        if step.old_size == step.new_size:
            pixels = pixels[step.along(step.start, step.length)]
        else:
            pixels = pixels[step.along(*kernels.reads(step))]
            passes.append(step)
    if not passes:
        kernels.copy(pixels, target)
        return

    pixels = _packed(pixels, kernels)
    if len(passes) == 2:
        height, width = size_of(pixels)
        between = _scratch.borrow(
            "first_pass", Size(height, kept.width) if passes[0].axis else Size(kept.height, width)
        )
        kernels.resize(pixels, between, passes[0])
        pixels = between
    kernels.resize(pixels, target, passes[-1])


def _packed(pixels: Pixels, kernels: Kernels) -> Pixels:
    if pixels.strides[1] == 3:
        return pixels
    packed = _scratch.borrow("packed", size_of(pixels))
    kernels.copy(pixels, packed)
    return packed


def _surround(target: Pixels, sharp: Pixels, top: int, left: int) -> None:
    bottom, right = top + sharp.shape[0], left + sharp.shape[1]
    height, width = size_of(target)
    extended = np.pad(sharp, ((top, height - bottom), (left, width - right), (0, 0)), mode="edge")
    blur = ImageFilter.GaussianBlur(max(4.0, 0.03 * max(height, width)))
    target[...] = np.asarray(Image.fromarray(extended).filter(blur))
    target[top:bottom, left:right] = sharp
