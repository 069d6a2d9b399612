"""Confines a decoding worker, so that a file which takes over a decoder gains little. It needs no privileges."""

import ctypes
import os
import re
import sys

from patchwire.errors import FailedPrecondition
from patchwire.server.worker import _landlock, _seccomp

_PR_SET_NO_NEW_PRIVS = 38
_NEEDS = {
    "seccomp": "seccomp, which needs Linux on x86-64 or 64-bit Arm",
    "landlock": "Landlock, which needs Linux 5.13 or later with landlock in its lsm= list, and a container "
    "runtime that allows its calls",
}
_KEPT_VARIABLES = re.compile(
    r"PATH|HOME|TMPDIR|LANG|TZ|GLIBC_TUNABLES|PATCHWIRE_(KERNELS|\w+_DECODER)|(NIX_)?PYTHON\w*|__PYVENV_LAUNCHER__"
    r"|(LC|LD|DYLD|MALLOC|OMP|MKL|NPY|NUMPY|PILLOW|LIBHEIF|PROTOCOL_BUFFERS|ASAN)_\w+"
)


def environment(mode: str) -> dict[str, str]:
    """For a new worker. The server's variables may hold credentials, which no kernel can hide from their heir."""
    return {name: value for name, value in os.environ.items() if mode == "off" or _KEPT_VARIABLES.fullmatch(name)}


def confine(mode: str) -> str:
    """Gives what is now in force: "seccomp+landlock", one of the two, or "off".

    Raises FailedPrecondition if `mode` is "required" and either is missing.
    """
    in_force = []
    if mode != "off" and sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        has_landlock = _landlock.restrict(libc)  # First, since the filter forbids its calls.
        in_force = ["seccomp"] * _seccomp.restrict(libc, os.uname().machine) + ["landlock"] * has_landlock
    found = "+".join(in_force) or "off"
    if mode == "required" and (lacking := missing(found)):
        message = f"--sandbox is required, but this system lacks {lacking}: provide that, or use --sandbox auto"
        raise FailedPrecondition(message, "SANDBOX_UNAVAILABLE")
    return found


def missing(in_force: str) -> str:
    """What a whole sandbox would need besides, in words."""
    return "; and ".join(needs for name, needs in _NEEDS.items() if name not in in_force)
