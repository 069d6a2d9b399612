"""The chain for one picture."""

import math
from dataclasses import replace

from patchwire.preprocessing import _layouts, _scratch
from patchwire.preprocessing import kernels as _kernels
from patchwire.preprocessing._geometry import Placement
from patchwire.preprocessing._outputs import allocate, put, wants_pixels
from patchwire.preprocessing._planning import admit, placement_of, plan_output
from patchwire.preprocessing.decode.kinds import Still
from patchwire.preprocessing.job import Job, Tensors
from patchwire.preprocessing.kernels.interface import Pixels, Ycbcr
from patchwire.recipes import Patches
from patchwire.results import Plan, Result

_MAX_EARLY_BYTES = 64 << 20
"""A larger output waits for the decode, so that a header alone cannot claim much memory."""


def run_still(still: Still, job: Job) -> Result:
    placement = placement_of(still, job.recipe, job)
    planned = plan_output(still, placement, job)
    admit(still.label, [(still, placement)], planned.output_bytes, job)
    tensors = _from_ycbcr(still, planned, job) if _takes_ycbcr(still, placement, job) else None
    tensors = tensors or _from_rgb(still, placement, planned, job)
    # A decode can find what the header did not show.
    if (warnings := tuple(still.description.warnings)) != planned.warnings:
        planned = replace(planned, warnings=warnings)
    return Result(tensors, plan=planned, timings=job.take_timings())


def _takes_ycbcr(still: Still, placement: Placement, job: Job) -> bool:
    """A resize needs the whole picture in RGB, but patches can be cut from each row as it is converted."""
    if not still.may_have_ycbcr or not isinstance(job.recipe.layout, Patches) or placement.steps:
        return False
    is_wanted = job.stop_at_ycbcr if job.stop_at_pixels else _kernels.selected().name == "avx2"
    return is_wanted and math.prod(Ycbcr.shape_for(placement.source)) <= _MAX_EARLY_BYTES


def _from_ycbcr(still: Still, planned: Plan, job: Job) -> Tensors | None:
    size, shape = planned.output_size, Ycbcr.shape_for(planned.output_size)
    if job.stop_at_pixels:
        samples = job.allocate([_layouts.dense("ycbcr", "uint8", *shape)])["ycbcr"]
    else:
        samples = _scratch.borrow_bytes("decoded", math.prod(shape)).reshape(shape)
    with job.timing("decode"):
        if not still.decode_ycbcr(picture := Ycbcr(samples, size)):
            return None
    job.checkpoint()
    if job.stop_at_pixels:
        return {"ycbcr": samples}
    tensors, main = allocate(planned, job)
    with job.timing("layout"):
        _layouts.write_patches(main, picture, size, _kernels.selected())
    return tensors


def _from_rgb(still: Still, placement: Placement, planned: Plan, job: Job) -> Tensors:
    is_direct = wants_pixels(job) and not placement.steps and planned.output_bytes <= _MAX_EARLY_BYTES
    pixels = None if is_direct else _decode(still, job)
    tensors, main = allocate(planned, job)
    picture = main[0]
    if pixels is None:
        pixels = _decode(still, job, picture)
    if pixels is not picture:
        put(main, pixels, [0], 1, placement, job)
    return tensors


def _decode(still: Still, job: Job, into: Pixels | None = None) -> Pixels:
    with job.timing("decode"):
        pixels = still.decode(into)
    job.checkpoint()
    return pixels
