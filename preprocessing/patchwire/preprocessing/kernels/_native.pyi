from typing import Any

from numpy.typing import NDArray

def best_level() -> int:
    """0 for the portable loops, 1 for AVX2."""

def weights(
    filter: int, old_size: int, new_size: int, start: int, length: int, is_narrow: bool = False, /
) -> tuple[object, int, int]:
    """Weights for a run of outputs on one axis, and the start and length of the source run they read."""

def resize(source: NDArray[Any], target: NDArray[Any], axis: int, weights: object, level: int, /) -> None: ...
def patchify(
    source: NDArray[Any] | tuple[NDArray[Any], tuple[int, int]],
    patches: NDArray[Any],
    table: bytes,
    line: bytes,
    level: int,
    /,
) -> None: ...
def to_planes(source: NDArray[Any], tiles: NDArray[Any], table: bytes, level: int, /) -> None: ...
def reduce(values: NDArray[Any], target: NDArray[Any], type: int, scale: float, offset: float, level: int, /) -> int:
    """Gives the number of NaNs."""

def copy(source: NDArray[Any], target: NDArray[Any], /) -> None: ...
