"""Lays pixels out in the caller, where it has the vector kernels.

That takes no longer than copying the finished tensor would, and up to eight times fewer bytes have to travel.
"""

from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from patchwire.internal import buffers
from patchwire.recipes import Recipe
from patchwire.results import Plan
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.wire.replies import LayOut

if TYPE_CHECKING:
    from patchwire.preprocessing.kernels.interface import Kernels


@cache
def vector_kernels() -> "Kernels | None":
    try:
        from patchwire.preprocessing.kernels.compiled import compiled_kernels
    except ImportError:
        return None
    best = compiled_kernels()[0]
    return None if best.name == "portable" else best


def accept_views(message: pb.ProcessRequest, recipe: Recipe) -> LayOut:
    """Tells the server what it may send in place of the tensor, and gives what makes the tensor of that."""
    message.accept_pixels = not message.recipe.HasField("frames") and vector_kernels() is not None
    message.accept_ycbcr = message.accept_pixels
    return partial(lay_out, recipe)


def lay_out(recipe: Recipe, name: str, pixels: NDArray[np.uint8], plan: Plan) -> NDArray[Any]:
    from patchwire.preprocessing import _layouts
    from patchwire.preprocessing.kernels.interface import Ycbcr

    spec, size, kernels = plan.tensors[0], plan.output_size, vector_kernels()
    assert kernels is not None
    tensor = buffers.empty(spec.stored_shape, spec.stored_dtype)
    if name == "ycbcr":
        _layouts.write_patches(tensor, Ycbcr(pixels, size), size, kernels)
        return tensor
    frames = pixels.reshape(-1, *size, 3)
    followed = recipe.video if recipe.video is not None and plan.kind == "video" else recipe
    for position, frame in enumerate(frames):
        _layouts.write(tensor, frame, position, len(frames), followed, kernels)
    return tensor
