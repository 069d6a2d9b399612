"""Buffers for the steps between decode and output, kept because fresh pages cost more than a resize."""

import threading
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from patchwire.preprocessing.kernels.interface import Pixels
from patchwire.recipes import Size

_Use = Literal["decoded", "restored", "packed", "first_pass", "resized"]

_MAX_KEPT_BYTES = 64 << 20
_kept = threading.local()


def borrow(use: _Use, size: Size) -> Pixels:
    """Good until this thread next borrows for the same use, so never hold it across a yield."""
    return borrow_bytes(use, size.height * size.width * 3).reshape(*size, 3)


def borrow_bytes(use: _Use, length: int) -> NDArray[np.uint8]:
    buffer: Pixels | None = getattr(_kept, use, None)
    if buffer is None or buffer.size < length:
        buffer = np.empty(length, np.uint8)
        if length <= _MAX_KEPT_BYTES:
            setattr(_kept, use, buffer)
    return buffer[:length]


def release() -> None:
    vars(_kept).clear()
