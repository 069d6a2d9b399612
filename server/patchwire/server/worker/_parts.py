"""A worker's part of a batch: items one after another, whose tensors lie end to end in the job's segment."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial

from patchwire import batches
from patchwire.errors import Cancelled, PatchwireError
from patchwire.internal.inputs import Payload
from patchwire.preprocessing import pipeline
from patchwire.preprocessing.job import Job
from patchwire.recipes import Recipe
from patchwire.results import Result
from patchwire.server.worker._output import Output
from patchwire.server.worker.link import PART_SECONDS, Kind, Part, ServerLink
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.wire.recipes import requested_recipe, sampling_from_message

_MAX_HELD_BYTES = 8 << 20
_MAX_PREPARED_BYTES = 1 << 20
_ITEM_FAULTS = ("INVALID_ARGUMENT", "INTERNAL")


def run_part(
    part: Part,
    link: ServerLink,
    output: Output,
    make_job: Callable[[pb.BatchItem, Recipe], Job],
    open_source: Callable[[pb.Media, int], Payload],
    as_reported: Callable[[Exception], PatchwireError],
) -> bytes:
    """Gives the last reply. Items of one video are never left, since that would lose its index."""
    request, recipe, end = part.request, requested_recipe(part.request), time.monotonic() + PART_SECONDS
    offer = pb.ProcessRequest(accept_views=request.accept_views)
    route = partial(output.route, offer)

    def admit(memory_bytes: int, is_long: bool) -> None:
        link.admit(memory_bytes + output.held_bytes, is_long)

    def job_for(item: pb.BatchItem) -> Job:
        sampling = sampling_from_message(item.sampling) if item.HasField("sampling") else None
        job = make_job(item, batches.with_sampling(recipe, sampling))
        job.allocate, job.route, job.admit = output.allocate, route, admit
        return job

    def prepare(item: pb.BatchItem) -> Callable[[], Result] | None:
        if (own := request.media[item.media]).upload_bytes > _MAX_PREPARED_BYTES:
            return None
        try:
            return pipeline.prepare(open_source(own, part.offsets[item.media]), job_for(item))
        except Cancelled:
            raise
        except Exception:  # It comes again in the item's turn.
            return None

    is_of_files = len(request.media) == len(request.items)  # So there are few, and little to read.
    prepared = deque(map(prepare, request.items) if is_of_files else ())
    media, source, video = -1, None, None
    for index, item in enumerate(request.items, part.first_index):
        if item.media != media:
            media, source, video = item.media, None, None
        if index > part.first_index and (output.held_bytes > _MAX_HELD_BYTES or time.monotonic() > end):
            if video is None:
                break
            link.send(Kind.BATCH, output.take_items(request))
            link.wait_for_release(max_unreleased=0)
            end = time.monotonic() + PART_SECONDS
        link.checkpoint()
        job = None
        try:
            if prepared and (finish := prepared.popleft()):
                result = finish()
            else:
                (job := job_for(item)).video = video
                source = source or open_source(request.media[media], part.offsets[media])
                (result,) = pipeline.run(source, job)
        except Exception as failure:
            if (error := as_reported(failure)).code not in _ITEM_FAULTS:
                raise error from None
            output.hold_item(index, error)
            if not request.skip_errors:
                break
        else:
            output.hold_item(index, result)
        video = job.video if job else video
    return output.take_items(request)
