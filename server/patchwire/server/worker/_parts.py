"""A worker's part of a batch: items one after another, whose tensors lie end to end in the job's segment."""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial

from patchwire import batches
from patchwire.errors import PatchwireError
from patchwire.internal.inputs import Payload
from patchwire.preprocessing import pipeline
from patchwire.preprocessing.job import Job
from patchwire.recipes import Recipe
from patchwire.server.worker._output import Output
from patchwire.server.worker.link import PART_SECONDS, Kind, Part, ServerLink
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.wire.messages import failed_item
from patchwire.wire.recipes import requested_recipe, sampling_from_message

_MAX_HELD_BYTES = 8 << 20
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
    done: list[pb.ItemOutcome] = []
    timings: Counter[str] = Counter()
    media, source, video = -1, None, None
    for index, item in enumerate(request.items, part.first_index):
        if item.media != media:
            media, source, video = item.media, None, None
        if done and (output.held_bytes > _MAX_HELD_BYTES or time.monotonic() > end):
            if video is None:
                break
            link.send(Kind.BATCH, output.take_items(done, timings, request.request_id))
            link.wait_for_release(max_unreleased=0)
            done, timings, end = [], Counter(), time.monotonic() + PART_SECONDS
        link.checkpoint()
        job = None
        try:
            sampling = sampling_from_message(item.sampling) if item.HasField("sampling") else None
            job = make_job(item, batches.with_sampling(recipe, sampling))
            job.allocate, job.route, job.video = output.allocate, partial(output.route, offer), video
            job.admit = lambda memory_bytes, is_long: link.admit(memory_bytes + output.held_bytes, is_long)
            source = source or open_source(request.media[media], part.offsets[media])
            (result,) = pipeline.run(source, job)
        except Exception as failure:
            if (error := as_reported(failure)).code not in _ITEM_FAULTS:
                raise error from None
            done.append(failed_item(index, error))
            if not request.skip_errors:
                break
        else:
            done.append(pb.ItemOutcome(index=index, header=output.hold_item(result)))
            timings.update(result.timings)
        video = job.video if job else video
    return output.take_items(done, timings, request.request_id)
