"""Cuts patches in the caller, where it has the vector kernel.

That takes no longer than copying finished patches would, and only half the bytes have to travel.
"""

from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from patchwire.results import Plan

if TYPE_CHECKING:
    from patchwire.preprocessing._kernels.interface import Kernels


@cache
def vector_kernels() -> "Kernels | None":
    try:
        from patchwire.preprocessing._kernels.compiled import compiled_kernels
    except ImportError:
        return None
    best = compiled_kernels()[0]
    return None if best.name == "portable" else best


def cut_patches(pixels: NDArray[np.uint8], plan: Plan) -> dict[str, NDArray[np.uint16]]:
    from patchwire.preprocessing._patches import cut_into

    (tensor,), kernels = plan.tensors, vector_kernels()
    assert kernels is not None
    patches = np.empty(tensor.stored_shape, np.uint16)
    cut_into(patches, pixels, plan, kernels)
    return {tensor.name: patches}
