"""Makes room for a plan's tensors, and puts pictures into them."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from patchwire.preprocessing import _layouts, _side_tensors
from patchwire.preprocessing import kernels as _kernels
from patchwire.preprocessing._frames import draw_at, placed
from patchwire.preprocessing._geometry import Placement
from patchwire.preprocessing.job import Job, Tensors
from patchwire.preprocessing.kernels.interface import Pixels
from patchwire.recipes import Frames
from patchwire.results import Plan


def wants_pixels(job: Job) -> bool:
    return job.stop_at_pixels or isinstance(job.recipe.layout, Frames)


def allocate(planned: Plan, job: Job) -> tuple[Tensors, NDArray[Any]]:
    """All the tensors, and the main one. If that is pixels, it is [F, H, W, 3]."""
    first, *others = planned.tensors
    if job.stop_at_pixels and not isinstance(job.recipe.layout, Frames):
        frames = (len(planned.frame_indices),) if planned.frame_indices else ()
        first = _layouts.dense("pixels", "uint8", *frames, *planned.output_size, 3)
    tensors = job.allocate([first, *others])
    _side_tensors.fill_grid(tensors, job.recipe.layout, planned)
    main = tensors[first.name]
    return tensors, main.reshape(-1, *planned.output_size, 3) if wants_pixels(job) else main


def put(
    main: NDArray[Any], pixels: Pixels, positions: Sequence[int], count: int, placement: Placement, job: Job
) -> None:
    """Resizes a picture and lays it out, at each of its `positions` among `count`."""
    if wants_pixels(job):
        draw_at(main, positions, pixels, placement, job)
        return
    pixels = placed(pixels, placement, job)
    with job.timing("layout"):
        for position in positions:
            _layouts.write(main, pixels, position, count, job.recipe, _kernels.selected())
