"""What a worker does: runs the pipeline on one job after another."""

import gc
import io
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import IO, Any

from patchwire import recipes
from patchwire.errors import PatchwireError
from patchwire.internal import buffers
from patchwire.internal.inputs import Payload
from patchwire.preprocessing import pipeline, samples
from patchwire.preprocessing.job import Job, Limits, Work
from patchwire.server import heap, logs
from patchwire.server.quotas import lack_of_resources
from patchwire.server.worker._memory_cap import MemoryCap
from patchwire.server.worker._output import Mappings, Output
from patchwire.server.worker._parts import run_part
from patchwire.server.worker._reducer import Reducer
from patchwire.server.worker.link import Kind, Part, ServerLink
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.wire.messages import error_to_status, media_from_message, packing_from_message, plan_to_message
from patchwire.wire.recipes import pair_recipe_from_message, requested_recipe

_log = logging.getLogger(__name__)

_IDLE_SECONDS = 1.0
_MAX_READ_AT_ONCE_BYTES = 4 << 20
_REQUESTS: dict[Kind, Any] = {
    Kind.PLAN: pb.PlanRequest,
    Kind.PROCESS: pb.ProcessRequest,
    Kind.SAMPLE: pb.SampleRequest,
    Kind.REDUCE: pb.Reduction,
}


class _Upload(io.FileIO):
    """It has a position of its own. The descriptor's is shared with any worker whose job on it is being cancelled."""

    _position = start = 0
    """`start` is where its media lies in the file, which a batch's media share."""

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        assert whence == io.SEEK_SET
        self._position = offset
        return offset

    def read(self, size: int | None = -1, /) -> bytes:
        assert size is not None
        data = os.pread(self.fileno(), size, self.start + self._position)
        self._position += len(data)
        return data


class Worker:
    def __init__(self, link: ServerLink, limits: Limits, reducer: Reducer, cap: MemoryCap) -> None:
        self._link, self._limits, self._reducer, self._cap = link, limits, reducer, cap
        self._mappings = Mappings()

    def run(self) -> None:
        while True:
            if not self._link.wait_for_job(_IDLE_SECONDS):
                self._give_memory_back()
            self._answer(*self._link.next_job())

    def _answer(self, kind: Kind, request: bytes, segment_ids: list[int], fds: list[int]) -> None:
        part = Part.unpack(request) if kind == Kind.PART else None
        message: Any = part.request if part else _REQUESTS[kind].FromString(request)
        with ExitStack() as opened:
            segments = [self._mappings.get(each, fds.pop(0)) for each in segment_ids]
            output = Output(self._link, *segments) if segments else None
            uploads = iter([opened.enter_context(_Upload(fd)) for fd in fds])
            try:
                if output is None:
                    last = self._plan(message, uploads)
                elif part:
                    last = self._part(part, next(uploads), output)
                elif kind == Kind.SAMPLE:
                    last = self._sample(message, uploads, output)
                elif kind == Kind.REDUCE:
                    last = self._reduce(message, next(uploads), output)
                else:
                    last = self._process(message, uploads, output)
            except Exception as error:
                self._link.send(
                    Kind.ERROR, error_to_status(_as_reported(error, message.request_id)).SerializeToString()
                )
            else:
                self._link.send(Kind.LAST, last)
        self._mappings.trim()

    def _plan(self, request: pb.PlanRequest, uploads: Iterator[IO[bytes]]) -> bytes:
        plan = pipeline.plan(_source(request.media, uploads), self._job(request, requested_recipe(request)))
        return pb.PlanResponse(plan=plan_to_message(plan)).SerializeToString()

    def _process(self, request: pb.ProcessRequest, uploads: Iterator[IO[bytes]], output: Output) -> bytes:
        job = self._job(request, requested_recipe(request))
        job.allocate, job.route = output.allocate, partial(output.route, request)
        if length := request.media.segment_bytes:
            source = media_from_message(request.media, output.take_media(length))
        else:
            source = _source(request.media, uploads)
        results = pipeline.run(source, job, request.batch_frames)
        return output.send(results, request.request_id, is_batched=request.batch_frames > 0)

    def _part(self, part: Part, upload: "_Upload", output: Output) -> bytes:
        def open_source(media: pb.Media, offset: int) -> Payload:
            if 0 < media.upload_bytes <= _MAX_READ_AT_ONCE_BYTES:
                return media_from_message(media, os.pread(upload.fileno(), media.upload_bytes, offset))
            upload.start = offset
            return _source(media, iter([upload]))

        as_reported = partial(_as_reported, request_id=part.request.request_id)
        return run_part(part, self._link, output, self._job, open_source, as_reported)

    def _reduce(self, request: pb.Reduction, upload: IO[bytes], output: Output) -> bytes:
        packing = packing_from_message(request)
        self._link.admit(packing.largest_batch_bytes * (2 if packing.is_batched else 1), is_long=True)
        results = self._reducer.run(upload, packing, Work(allocate=output.allocate, checkpoint=self._link.checkpoint))
        return output.send(results, request.request_id, is_batched=packing.is_batched)

    def _sample(self, request: pb.SampleRequest, uploads: Iterator[IO[bytes]], output: Output) -> bytes:
        job = self._job(request, pair_recipe_from_message(request))
        job.allocate = output.allocate
        source, target = _source(request.source, uploads, "the source"), _source(request.target, uploads, "the target")
        reference = _source(request.reference, uploads, "the reference") if request.HasField("reference") else None
        return output.describe(samples.run(source, target, reference, request.text, job), request.request_id)

    def _job(
        self, request: pb.ProcessRequest | pb.PlanRequest | pb.SampleRequest | pb.BatchItem, recipe: recipes.Recipe
    ) -> Job:
        seed = request.seed if request.HasField("seed") else None
        link = self._link
        return Job(
            recipe,
            seed,
            self._limits,
            checkpoint=link.checkpoint,
            admit=link.admit,
            weigh=link.weigh,
            capped=lambda: self._cap.holding(link.admitted_bytes),
            threads=link.threads,
        )

    def _give_memory_back(self) -> None:
        self._mappings.clear()
        buffers.release_scratch()
        self._reducer.release()
        gc.collect()
        heap.return_freed_memory()


def _source(media: pb.Media, uploads: Iterator[IO[bytes]], name: str = "") -> Payload:
    media.name = media.name or name
    return media_from_message(media, next(uploads) if media.HasField("upload_bytes") else None)


def _as_reported(error: Exception, request_id: str) -> PatchwireError:
    if isinstance(error, PatchwireError):
        return error
    if (lack := lack_of_resources(error)) is not None:
        return lack
    _log.error("A job failed", exc_info=error, extra=logs.fields(request_id=request_id))
    return PatchwireError(f"the worker failed ({type(error).__name__}): the server's log has the details")
