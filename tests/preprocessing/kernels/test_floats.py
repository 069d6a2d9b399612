"""The resize in floats, in every table of kernels, beside torchvision's."""

import platform

import numpy as np
import pytest

from patchwire.preprocessing import kernels as _kernels
from patchwire.preprocessing.kernels import floats

KERNELS = _kernels.available()


def cases():
    random = np.random.default_rng(13)
    # Halving and its like put many sums on a half exactly.
    sizes = [(90, 120, 45, 60), (84, 84, 56, 28), (40, 700, 40, 9), (1, 1, 5, 7), (5, 7, 1, 2), (270, 480, 140, 252)]
    for height, width, *new in [*sizes, *random.integers(2, 90, (40, 4)).tolist()]:
        yield random.integers(0, 256, (height, width, 3), np.uint8), new


def resized(kernels, pixels, size, top=0, left=0):
    target = np.empty((size[0] - top, size[1] - left, 3), np.uint8)
    kernels.resize_floats(pixels, target, *map(floats.bilinear, pixels.shape, size, (top, left), target.shape))
    return target


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="torch fuses other steps there")
def test_the_plain_kernel_equals_the_first_api_of_torchvision():
    import torch
    from torchvision.transforms.functional import resize

    for pixels, size in cases():
        theirs = resize(torch.from_numpy(pixels)[None].permute(0, 3, 1, 2), size)[0].permute(1, 2, 0)
        assert np.array_equal(resized(KERNELS["plain"], pixels, size), theirs), (pixels.shape, size)


@pytest.mark.parametrize("name", sorted(KERNELS.keys() - {"plain"}))
def test_each_table_equals_the_plain_one_whole_and_in_part(name):
    for pixels, size in cases():
        expected, (top, left) = resized(KERNELS["plain"], pixels, size), (side // 3 for side in size)
        assert np.array_equal(resized(KERNELS[name], pixels, size), expected), (pixels.shape, size)
        assert np.array_equal(resized(KERNELS[name], pixels, size, top, left), expected[top:, left:])


def test_weights_for_a_larger_picture_are_refused():
    source, target = np.zeros((8, 8, 3), np.uint8), np.zeros((4, 4, 3), np.uint8)
    with pytest.raises(ValueError, match="do not match the weights"):
        KERNELS["portable"].resize_floats(source, target, floats.bilinear(9, 4, 0, 4), floats.bilinear(8, 4, 0, 4))
