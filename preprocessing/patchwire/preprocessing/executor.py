"""Runs any plan: checks it against the limits, says what it costs, and fills its tensors picture by picture."""

import math
from collections.abc import Sequence

from patchwire.plan import Plan, Tensors, lineage
from patchwire.preprocessing import kernels as _kernels
from patchwire.preprocessing import layouts
from patchwire.preprocessing.job import Job
from patchwire.preprocessing.kernels.interface import Pixels, Ycbcr
from patchwire.preprocessing.views import Renderer


class Executor:
    def __init__(self, plan: Plan, job: Job, label: str) -> None:
        self._job, self._renderer = job, Renderer(plan.views)
        self.plan = plan
        """It may be swapped for one that has the same views."""
        self.memory_bytes, largest, between = self._renderer.measure()
        """Beside the decoder's and the tensors'."""
        largest = max(largest, plan.size, key=math.prod)
        job.limits.check_pixels(f"{label}, once resized,", largest, "choose a smaller size or scale")
        job.limits.check_pixels(f"{label}, resized on one axis,", between, "choose a size nearer its shape")

    def put(self, tensors: Tensors, pixels: Pixels, positions: Sequence[int]) -> None:
        """Makes a picture's views and lays them out, at each of its `positions` among the frames."""
        job, renderer, first = self._job, self._renderer, self.plan.views[0]
        with job.timing("resize"):
            renderer.start(pixels, [first, *(view.parent for view in lineage(first))][-1])
        for name, layout in self.plan.layouts.items():
            targets = [layouts.places(layout, tensors[name], position) for position in positions]
            for view, *places in zip(layout.views, *targets, strict=True):
                if layout.is_pixels:
                    drawn, *repeats = (place[0, 0, 0, 0, :, 0].transpose(1, 2, 0) for place in places)
                    with job.timing("resize"):
                        renderer.draw(view, drawn)
                    for repeat in repeats:
                        repeat[...] = drawn
                    continue
                with job.timing("resize"):
                    picture = renderer.get(view)
                with job.timing("layout"):
                    for place in places:
                        layouts.write(place, picture, layout.table, _kernels.selected())

    def put_planes(self, tensors: Tensors, picture: Ycbcr) -> None:
        ((name, layout),) = self.plan.layouts.items()
        with self._job.timing("layout"):
            layouts.fill(layout, tensors[name], [picture], _kernels.selected())

    def finish(self, tensors: Tensors, plan: Plan) -> None:
        """Writes what no picture does. `plan` may have been made after the decode, from the frames' real times."""
        for name, layout in self.plan.layouts.items():
            layouts.clear_gaps(layout, tensors[name])
        for name, values in plan.constants.items():
            tensors[name][...] = values
