"""The chain for a video: its chosen frames, batch by batch."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from patchwire.errors import InvalidArgument
from patchwire.preprocessing import _layouts, _sampling, _side_tensors
from patchwire.preprocessing._frames import FrameReader, choose_frames
from patchwire.preprocessing._outputs import allocate, put
from patchwire.preprocessing._planning import admit, placement_of, plan_output
from patchwire.preprocessing.decode.kinds import Clip, Miscounted
from patchwire.preprocessing.job import Job
from patchwire.recipes import MergedPatches
from patchwire.results import Result


def run_clip(clip: Clip, job: Job, batch_frames: int) -> Iterator[Result]:
    """Works from the packets' frame count, and starts over where the decode proves it wrong."""
    if batch_frames and _needs_count(job):
        # A batch that has been sent cannot start over.
        with job.timing("probe"):
            clip.count()
    depth = _layouts.frames_per_step(job.recipe.layout)
    sent_indices: list[int] = []
    sent_times: list[float] = []
    while True:
        indices = choose_frames(clip, job)
        done = len(sent_indices)
        if indices[:done] != sent_indices or clip.times[sent_indices].tolist() != sent_times:
            raise InvalidArgument(
                f"{clip.label} is damaged in a way that its index hides, so the batches sent so far hold the "
                "wrong frames: use process, or Decode(trust_index=False)",
                "CORRUPT_MEDIA",
            )
        size = max(depth, batch_frames - batch_frames % depth) if batch_frames else len(indices)
        try:
            for result, seconds in _batches(clip, indices, done, size, job):
                sent_indices += result.plan.frame_indices
                sent_times += seconds
                yield result
            return
        except Miscounted:
            continue


def _batches(clip: Clip, indices: list[int], done: int, size: int, job: Job) -> Iterator[tuple[Result, list[float]]]:
    """Each batch after the first `done` frames, with the times of its frames."""
    placement = placement_of(clip, job.recipe, job, len(indices))
    with closing(FrameReader(clip, indices[done:], job, _needs_count(job))) as reader:
        for start in range(done, len(indices), size):
            batch = indices[start : start + size]
            planned = plan_output(clip, placement, job, batch)
            admit(clip.label, [(clip, placement)], planned.output_bytes, job, slots=1 + (size < len(indices)))
            (tensors, main), seconds = allocate(planned, job), np.empty(len(batch))
            for frame, positions in reader.read(batch):
                put(main, frame.pixels, positions, len(batch), placement, job)
                seconds[positions] = frame.seconds
            _side_tensors.fill_times(tensors, job.recipe, clip, batch, seconds.tolist(), len(indices))
            planned = plan_output(clip, placement, job, batch)
            yield Result(tensors, plan=planned, timings=job.take_timings()), seconds.tolist()


def _needs_count(job: Job) -> bool:
    """Whether frames found late in a video can change what is made of early ones."""
    return isinstance(job.recipe.layout, MergedPatches) or _sampling.needs_whole_timeline(job.recipe.sampling)
