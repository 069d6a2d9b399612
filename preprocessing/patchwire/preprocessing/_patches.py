"""Fills a plan's patch tensor. The chain and the SDK both do it here, so they cannot disagree."""

import numpy as np
from numpy.typing import NDArray

from patchwire.preprocessing._kernels.interface import Kernels, Pixels
from patchwire.preprocessing._normalization import conversion
from patchwire.recipes import Patches
from patchwire.results import Plan


def cut_into(patches: NDArray[np.uint16], pixels: Pixels, plan: Plan, kernels: Kernels) -> None:
    assert plan.patch_grid is not None
    grid = patches.reshape(*plan.patch_grid, *patches.shape[2:])
    kernels.patchify(pixels, grid, conversion(Patches.mean, Patches.std))
