"""Each layout's main tensor: its shape, its tokens, and how a picture goes into it.

The chain and the SDK both fill it here, so they cannot disagree.
"""

from typing import Any

from numpy.typing import NDArray

from patchwire.preprocessing import _normalization
from patchwire.preprocessing._geometry import patch_grid
from patchwire.preprocessing.kernels.interface import Kernels, Pixels, Ycbcr
from patchwire.recipes import Frames, Layout, MergedPatches, Patches, Planes, Recipe, Size
from patchwire.results import TensorSpec


def dense(name: str, dtype: str, *shape: int) -> TensorSpec:
    return TensorSpec(name, dtype, shape, shape)


def grid(layout: Layout, size: Size) -> Size | None:
    """Rows and columns of patches."""
    if isinstance(layout, Patches):
        return patch_grid(size, layout.patch_size)
    if isinstance(layout, Frames) or layout.patch_size is None:
        return None
    return Size(size.height // layout.patch_size, size.width // layout.patch_size)


def time_steps(layout: Layout, frames: int) -> int:
    """How many times the grid is repeated. An image has 0 frames."""
    return max(1, -(-frames // frames_per_step(layout)))


def frames_per_step(layout: Layout) -> int:
    return layout.temporal_patch_size if isinstance(layout, MergedPatches) else 1


def tokens(layout: Layout, size: Size, frames: int) -> int | None:
    patches = _patches(layout, size, frames)
    return patches // layout.merge_size**2 if patches and isinstance(layout, MergedPatches) else patches


def is_normalized(layout: Layout) -> bool:
    return isinstance(layout, Patches) or (not isinstance(layout, Frames) and not layout.values.is_raw)


def main_tensor(layout: Layout, size: Size, frames: int) -> TensorSpec:
    patches = _patches(layout, size, frames) or 0
    match layout:
        case Frames():
            return dense("frames", "uint8", frames or 1, *size, 3)
        case Patches(side):
            return TensorSpec(
                "vision_patches_bthwc", "bfloat16", (patches, 2, side, side, 3), (patches, 1, side, side, 3)
            )
        case Planes():
            return dense("pixel_values", layout.values.dtype, frames or 1, 3, *size)
        case MergedPatches():
            length = 3 * layout.temporal_patch_size * layout.patch_size**2
            return dense("pixel_values_videos" if frames else "pixel_values", layout.values.dtype, patches, length)


def write(tensor: NDArray[Any], pixels: Pixels, position: int, count: int, recipe: Recipe, kernels: Kernels) -> None:
    """Puts the picture at `position`, of `count`, into the main tensor. Frames need no laying out."""
    layout, size = recipe.layout, Size(*pixels.shape[:2])
    assert not isinstance(layout, Frames)
    if isinstance(layout, Patches):
        write_patches(tensor, pixels, size, kernels)
        return
    table = _normalization.table(layout.values, recipe.resampler)
    if isinstance(layout, Planes):
        kernels.to_planes(pixels, as_one_tile(tensor[position]), table)
        return
    merge, side, depth = layout.merge_size, layout.patch_size, layout.temporal_patch_size
    rows, columns = (length // layout.token_side for length in size)
    step, place = divmod(position, depth)
    tiles = tensor.reshape(-1, rows, columns, merge, merge, 3, depth, side, side)[step]
    # The last frame fills what is left of its step.
    kernels.to_planes(pixels, tiles[..., place : depth if position == count - 1 else place + 1, :, :], table)


def write_patches(tensor: NDArray[Any], picture: Pixels | Ycbcr, size: Size, kernels: Kernels) -> None:
    patches = tensor.reshape(*patch_grid(size, tensor.shape[2]), *tensor.shape[2:])
    kernels.patchify(picture, patches, _normalization.conversion(Patches.mean, Patches.std))


def as_one_tile(planes: NDArray[Any]) -> NDArray[Any]:
    """[3, H, W] in the form that `Kernels.to_planes` takes."""
    return planes[None, None, None, None, :, None]


def _patches(layout: Layout, size: Size, frames: int) -> int | None:
    cells = grid(layout, size)
    return cells and time_steps(layout, frames) * cells.height * cells.width
