"""The fast way to decode a JPEG. Whatever it doubts is left to Pillow."""

import ctypes
import os
from functools import cache
from typing import Any

from patchwire.errors import FailedPrecondition
from patchwire.internal.inputs import Payload
from patchwire.preprocessing import _scratch
from patchwire.preprocessing.decode.truncation import unreadable
from patchwire.preprocessing.kernels.interface import Pixels, Ycbcr
from patchwire.recipes import Size

_RGB, _YCBCR, _SAMPLING_420 = 0, 1, 2  # TJPF_RGB, TJCS_YCbCr and TJSAMP_420
_MIN_SMOOTHED_WIDTH = 5  # In a narrower picture libjpeg only repeats the chroma.
_STOP_ON_WARNING = 8192  # TJFLAG_STOPONWARNING. The fast DCT and fast upsampling change bytes, and stay off.


def decoder_name() -> str:
    return "pillow" if _library() is None else "turbojpeg"


def decode(source: Payload, size: Size, into: Pixels | None = None) -> Pixels | None:
    library = _library()
    if library is None:
        return None
    data, target = source.read(), _scratch.borrow("decoded", size) if into is None else into
    try:
        # A file with two frame headers can show each library another size.
        if library.decode_header(data)[:2] != (size.width, size.height):
            return None
        library.decode(data, _RGB, flags=_STOP_ON_WARNING, dst=target)
    except OSError as error:
        # Cut short but closed with an end marker: Pillow would fill the rest with grey.
        if "premature end of data segment" in str(error) or "found marker 0xd9 instead of RST" in str(error):
            raise unreadable(source, "JPEG", error, truncated=True) from None
        return None
    return target


def decode_ycbcr(source: Payload, into: Ycbcr) -> bool:
    """False also for a faulty file, which `decode` then explains."""
    (height, width), library, data = into.size, _library(), bytes(source.read())
    if library is None or width < _MIN_SMOOTHED_WIDTH:
        return False
    try:
        if library.decode_header(data) != (width, height, _SAMPLING_420, _YCBCR):
            return False
    except OSError:
        return False
    # PyTurboJPEG's own call cannot write to given memory.
    handle, samples = library._TurboJPEG__init_decompress(), ctypes.c_ubyte.from_buffer(into.samples.data)
    try:
        start = ctypes.cast(data, ctypes.POINTER(ctypes.c_ubyte))  # type: ignore[arg-type]
        decompress = library._TurboJPEG__decompressToYUV2
        return not decompress(handle, start, len(data), samples, width, 1, height, _STOP_ON_WARNING)
    finally:
        library._TurboJPEG__destroy(handle)


@cache
def _library() -> Any:
    wanted = os.environ.get("PATCHWIRE_JPEG_DECODER", "").lower() or "auto"
    if wanted == "pillow":
        return None
    try:
        from turbojpeg import TurboJPEG

        class Strict(TurboJPEG):  # type: ignore[misc]
            # PyTurboJPEG reports a damaged file through `warnings`, which no thread can catch safely.
            def _TurboJPEG__report_error(self, handle: int) -> None:
                raise OSError(self._TurboJPEG__get_error_string(handle))

        return Strict()
    except (ImportError, OSError, RuntimeError, AttributeError, KeyError):
        if wanted == "turbojpeg":
            raise FailedPrecondition(
                "--jpeg-decoder (PATCHWIRE_JPEG_DECODER) is turbojpeg, but libturbojpeg did not load: "
                "install it (on Debian, apt-get install libturbojpeg0), or use auto",
                "TURBOJPEG_UNAVAILABLE",
            ) from None
        return None
