"""The loops over pixels. Every implementation gives the same bytes."""

import os
from functools import cache

from patchwire.errors import FailedPrecondition
from patchwire.preprocessing.kernels.interface import Kernels


def available() -> dict[str, Kernels]:
    """What can run here, by name, fastest first."""
    from patchwire.preprocessing.kernels.plain import PlainKernels

    try:
        from patchwire.preprocessing.kernels.compiled import compiled_kernels
    except ImportError:
        return {"plain": PlainKernels()}
    compiled: dict[str, Kernels] = {kernels.name: kernels for kernels in compiled_kernels()}
    return compiled | {"plain": PlainKernels()}


@cache
def selected() -> Kernels:
    choices = available()
    wanted = os.environ.get("PATCHWIRE_KERNELS", "").lower() or "auto"
    if wanted == "auto":
        return next(iter(choices.values()))
    if wanted not in choices:
        raise FailedPrecondition(
            f"--kernels (PATCHWIRE_KERNELS) is {wanted!r}, but this install can run auto, {', '.join(choices)}",
            "KERNELS_UNAVAILABLE",
        )
    return choices[wanted]
