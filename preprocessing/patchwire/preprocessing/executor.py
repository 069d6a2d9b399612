"""Runs any plan: checks it against the limits, says what it costs, and fills its tensors picture by picture."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from numpy.typing import NDArray

from patchwire.errors import InvalidArgument
from patchwire.plan import Plan, Size, Table, Tensors, lineage
from patchwire.preprocessing import kernels as _kernels
from patchwire.preprocessing import layouts
from patchwire.preprocessing.job import Job
from patchwire.preprocessing.kernels.interface import Pixels, Ycbcr
from patchwire.preprocessing.views import Renderer

_MAX_SIDE = (1 << 31) - 1  # Pillow's too.


class Executor:
    def __init__(self, plan: Plan, job: Job, label: str) -> None:
        self._job, self._renderer = job, Renderer(plan.views, job.threads)
        self.plan = plan
        """It may be swapped for one that has the same views."""
        self.memory_bytes = plan.remember(("memory", job.limits.max_pixels), lambda: self._checked_memory(label))
        """Beside the decoder's and the tensors'."""

    def _checked_memory(self, label: str) -> int:
        plan, limits = self.plan, self._job.limits
        memory_bytes, largest, between = self._renderer.measure()
        largest = max(largest, plan.size, key=math.prod)
        limits.check_pixels(f"{label}, once resized,", largest, "choose a smaller size or scale")
        limits.check_pixels(f"{label}, resized on one axis,", between, "choose a size nearer its shape")
        # Only what a crop keeps is made, so the limit on pixels does not bound this.
        longest = max((each.size for view in plan.views for each in lineage(view)), key=max, default=Size(0, 0))
        if max(longest) > _MAX_SIDE:
            fact = f"{label} would be resized to {longest} before its crop, but no side can pass {_MAX_SIDE:,}"
            raise InvalidArgument(f"{fact}: crop it to a shape nearer a square", "LIMIT_EXCEEDED")
        return memory_bytes

    def ask_for_threads(self) -> None:
        """Before the decode, so that a server has answered by the time that there are pixels."""
        if self._job.threads.most > 1:
            self._job.threads.ask_for_bands(self.plan.remember("largest step", self._largest_step_bytes))

    def _largest_step_bytes(self) -> int:
        laid = (each for each in self.plan.layouts.items() if not each[1].is_pixels)
        laid_bytes = sum(layout.spec(name).stored_bytes // max(1, layout.frames) for name, layout in laid)
        return max(laid_bytes, self._renderer.resized_bytes())

    def put(self, tensors: Tensors, pixels: Pixels, positions: Sequence[int]) -> None:
        """Makes a picture's views and lays them out, at each of its `positions` among the frames."""
        job, renderer, first = self._job, self._renderer, self.plan.views[0]
        with job.timing("resize"):
            renderer.start(pixels, [first, *(view.parent for view in lineage(first))][-1])
        for name, layout in self.plan.layouts.items():
            targets = [layouts.places(layout, tensors[name], position) for position in positions]
            writes: list[tuple[NDArray[Any], Pixels]] = []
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
                writes += [(place, picture) for place in places]
                if not job.threads.spare or not renderer.keeps(view):
                    self._write(writes, layout.table)
            if writes:
                self._write(writes, layout.table)

    def _write(self, writes: list[tuple[NDArray[Any], Pixels]], table: Table) -> None:
        """Empties `writes`. Threads share many by the tile, and few by the band."""
        threads, kernels = self._job.threads, _kernels.selected()
        with self._job.timing("layout"):
            if threads.spare and (count := threads.bands(sum(place.nbytes for place, _ in writes))) > 1:
                bands = (band for each in writes for band in layouts.bands(*each, table, -(-count // len(writes))))
                threads.share((partial(layouts.write, *band, table, kernels) for band in bands), count)
            else:
                for place, picture in writes:
                    layouts.write(place, picture, table, kernels)
        writes.clear()

    def place_of_source(self, tensors: Tensors) -> Pixels | None:
        """Where the source's pixels belong, if the plan takes them as they are. Writing there needs no `put`."""
        if (layout := self.plan.unchanged) is None or not layout.is_pixels:
            return None
        return tensors[next(iter(self.plan.layouts))].reshape(*layout.views[0].size, 3)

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
