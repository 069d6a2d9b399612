"""What torch tensors and NumPy arrays have in common, without importing torch."""

import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

import numpy as np
from numpy.typing import NDArray

from patchwire.errors import InvalidArgument

if TYPE_CHECKING:
    import torch

Tensor: TypeAlias = "torch.Tensor | NDArray[Any]"

FLOAT_DTYPES = ("bfloat16", "float16", "float32")


def is_torch(value: object) -> "TypeGuard[torch.Tensor]":
    # A caller that holds a tensor has imported torch already.
    module = sys.modules.get("torch")
    return module is not None and isinstance(value, module.Tensor)


def is_dense(value: object) -> bool:
    """Whether it is an array, or a tensor that is neither sparse nor nested."""
    if is_torch(value):
        return str(value.layout) == "torch.strided" and not value.is_nested
    return isinstance(value, np.ndarray)


def is_on_cpu(tensor: Tensor) -> bool:
    return isinstance(tensor, np.ndarray) or tensor.device.type == "cpu"


def is_contiguous(tensor: Tensor) -> bool:
    return tensor.flags.c_contiguous if isinstance(tensor, np.ndarray) else tensor.is_contiguous()


def dtype_name(tensor: Tensor) -> str:
    """An array in the other byte order gets a name such as ">f4", which no check accepts."""
    return str(tensor.dtype).removeprefix("torch.")


def stored_dtype(name: str) -> np.dtype[Any]:
    """bfloat16 is held as its bits, since importing ml_dtypes would double a server's start-up time."""
    return np.dtype("uint16" if name == "bfloat16" else name)


def as_stored(tensor: Tensor) -> NDArray[Any]:
    """A NumPy view of a tensor on the CPU, with bfloat16 as its bits."""
    is_bfloat16 = dtype_name(tensor) == "bfloat16"
    if not isinstance(tensor, np.ndarray):
        plain = tensor.detach().resolve_neg()
        tensor = (plain.view(sys.modules["torch"].int16) if is_bfloat16 else plain).numpy()
    return np.asarray(tensor.view(np.uint16) if is_bfloat16 else tensor)


def as_torch(stored: NDArray[Any], dtype: str) -> "torch.Tensor":
    """The reverse of `as_stored`."""
    import torch

    if dtype == "bfloat16":
        return torch.from_numpy(stored.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(stored)


def joined(parts: Sequence[NDArray[Any]], axis: int = 0, padding: float | None = None) -> NDArray[Any]:
    """End to end on `axis`. With `padding`, the other axes grow at their ends to the longest.

    What only repeats itself in every part, such as a mask of ones, stays a view with stride 0.
    """
    first = parts[0]
    if len(parts) == 1:
        return first
    shape = [max(lengths) for lengths in zip(*(part.shape for part in parts), strict=True)]
    shape[axis] = sum(part.shape[axis] for part in parts)
    others = [at for at in range(first.ndim) if at != axis % first.ndim]
    is_even = all(part.shape[at] == shape[at] for part in parts for at in others)
    if not is_even and padding is None:
        shapes = " and ".join(map(str, [*dict.fromkeys(part.shape for part in parts)][:2]))
        message = f"the pictures differ in size ({shapes}), and this recipe does not pad them: pass them alone"
        raise InvalidArgument(message, "INVALID_BATCH")
    if axis == 0 and is_even and (block := _block_of(parts)) is not None:
        return block.reshape(shape)
    if is_even:
        repeated = [at for at in others if shape[at] > 1 and not any(part.strides[at] for part in parts)]
        once = tuple(slice(1 if at in repeated else None) for at in range(first.ndim))
        whole = np.concatenate([part[once] for part in parts], axis)
        return np.broadcast_to(whole, shape) if repeated else whole
    whole, start = np.full(shape, padding, first.dtype), 0
    for part in parts:
        box = [*map(slice, part.shape)]
        box[axis] = slice(start, start := start + part.shape[axis])
        whole[tuple(box)] = part
    return whole


def _block_of(parts: Sequence[NDArray[Any]]) -> NDArray[Any] | None:
    """The memory that they fill, if they lie in order in one array."""
    base, dtype = parts[0].base, parts[0].dtype
    if not isinstance(base, np.ndarray) or not base.flags.c_contiguous or not base.size:
        return None
    origin = end = base.ctypes.data
    for part in parts:
        if part.base is not base or part.dtype != dtype or not part.flags.c_contiguous or part.ctypes.data != end:
            return None
        end += part.nbytes
    return base.reshape(-1).view(np.uint8)[: end - origin].view(dtype)


def owns_storage(tensor: Tensor) -> bool:
    """Whether it is contiguous, and the memory that it keeps alive holds nothing else."""
    return is_contiguous(tensor) and _storage_bytes(tensor) == tensor.nbytes


def owned(tensor: Tensor) -> Tensor:
    """Detached, and copied only if it does not own its storage yet."""
    if isinstance(tensor, np.ndarray):
        return tensor if owns_storage(tensor) else tensor.copy()
    if tensor.requires_grad:
        tensor = tensor.detach()
    return tensor if owns_storage(tensor) else tensor.new_empty(tensor.shape).copy_(tensor)


def slices(shape: Sequence[int], max_size: int) -> Iterator[tuple[slice, ...]]:
    """Cuts a shape into parts of at most `max_size` places, each of them one run in row-major order."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= max_size)
    step = max_size // max(1, math.prod(shape[axis + 1 :]))
    rest = (slice(None),) * (len(shape) - axis - 1)
    for *outer, start in itertools.product(*map(range, shape[:axis]), range(0, shape[axis], step)):
        yield (*(slice(index, index + 1) for index in outer), slice(start, start + step), *rest)


def _storage_bytes(holder: object) -> int | None:
    if is_torch(holder):
        return holder.untyped_storage().nbytes()
    if isinstance(holder, np.ndarray):
        return holder.nbytes if holder.base is None else _storage_bytes(holder.base)
    if isinstance(holder, memoryview):
        return _storage_bytes(holder.obj)
    return len(holder) if isinstance(holder, bytes | bytearray) else None
