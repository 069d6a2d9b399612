"""One process's link with one address: the RPCs, as plain blocking calls."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import grpc

from patchwire.client._call import Call
from patchwire.client._channel import open_channel
from patchwire.client._direct_calls import DirectCalls
from patchwire.client._fork_gate import gate
from patchwire.client._lender import Lender, leaves_segment_quiet
from patchwire.client._methods import SERVICE, Method, start_upload
from patchwire.client._options import Options
from patchwire.client._reduction import Reduction
from patchwire.client.transport import _views
from patchwire.errors import FailedPrecondition, PatchwireError
from patchwire.internal import checks
from patchwire.internal.inputs import Payload
from patchwire.recipes import Recipe
from patchwire.recipes._pairs import checked_text
from patchwire.results import Plan, Result, ServerInfo
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.wire import plan_from_message
from patchwire.wire.messages import info_from_message, packing_to_message
from patchwire.wire.recipes import pair_recipe_to_message, shared_recipe_message
from patchwire.wire.replies import LayOut, assemble, only, parse_response


class Connection:
    """Each method makes one try."""

    def __init__(self, address: str, options: Options) -> None:
        self._address, self._transport, self._skips_cache = address, options.transport, not options.cache
        self._metadata = () if options.token is None else (("authorization", f"Bearer {options.token}"),)
        self._channel = channel = open_channel(address, options.tls)
        self._lender = Lender(address)
        self._is_closed = False
        self._direct_calls = DirectCalls(self._lender)
        self._process = Method.for_tensors(channel, "Process", pb.ProcessUploadRequest)
        self._sample = Method.for_tensors(channel, "Sample", pb.SampleUploadRequest)
        self._plan = Method.for_plans(channel)
        self._reduce = channel.stream_stream(f"{SERVICE}/Reduce", None, parse_response)
        self._info = channel.unary_unary(f"{SERVICE}/Info", None, pb.InfoResponse.FromString)

    def process(self, source: Payload, recipe: Recipe, seed: int | None, call: Call) -> Result:
        request, lay_out = self._process_request(recipe, seed, 0, call), partial(_views.lay_out, recipe)
        with gate:
            if (result := self._direct_calls.process(request, source, call, lay_out)) is not None:
                return result
            start = partial(self._process.start, request, {"media": source}, call, self._metadata)
            return only(self._results(start, request, call, lay_out=lay_out))

    def stream(
        self, source: Payload, recipe: Recipe, seed: int | None, batch_frames: int, call: Call
    ) -> Generator[Result, None, None]:
        request, lay_out = self._process_request(recipe, seed, batch_frames, call), partial(_views.lay_out, recipe)
        start = partial(self._process.start, request, {"media": source}, call, self._metadata)
        return gate.each(self._results(start, request, call, is_batched=True, lay_out=lay_out))

    def sample(self, sources: Mapping[str, Payload], text: str, recipe: Recipe, seed: int | None, call: Call) -> Result:
        request = pair_recipe_to_message(recipe)
        request.MergeFrom(pb.SampleRequest(text=checked_text(text), seed=checks.seed(seed), request_id=call.request_id))
        with gate:
            return only(
                self._results(partial(self._sample.start, request, sources, call, self._metadata), request, call)
            )

    def reduce(self, reduction: Reduction, call: Call) -> Generator[Result, None, None]:
        request = packing_to_message(reduction.packing)
        request.request_id = call.request_id or ""

        def start() -> Any:
            first = pb.ReduceRequest(request=request)
            return start_upload(self._reduce, first, reduction.chunks(), call, self._metadata)

        return gate.each(self._results(start, request, call, is_batched=reduction.packing.is_batched))

    def plan(self, source: Payload, recipe: Recipe, seed: int | None, call: Call) -> Plan:
        request = pb.PlanRequest(**_common_fields(recipe, seed, call))
        with self._failing_clearly(call), gate:
            return plan_from_message(self._plan.start(request, {"media": source}, call, self._metadata).result().plan)

    def info(self, call: Call) -> ServerInfo:
        with gate:
            return info_from_message(self._ask_for_info(call))

    def close(self) -> None:
        self._is_closed = True
        self._channel.close()
        self._direct_calls.cancel()
        self._lender.close()

    def leave_to_parent(self) -> None:
        """For a forked child. The channel stays open, since closing it would hang up on the parent too."""
        self._lender.close()

    def _ask_for_info(self, call: Call) -> pb.InfoResponse:
        request = pb.InfoRequest(request_id=call.request_id).SerializeToString()
        with self._failing_clearly(call):
            info: pb.InfoResponse = self._info(request, timeout=call.seconds_left, metadata=self._metadata)
        return info

    def _process_request(self, recipe: Recipe, seed: int | None, batch_frames: int, call: Call) -> pb.ProcessRequest:
        fields = _common_fields(recipe, seed, call)
        request = pb.ProcessRequest(batch_frames=batch_frames, skip_cache=self._skips_cache, **fields)
        request.accept_pixels = not request.recipe.HasField("frames") and _views.vector_kernels() is not None
        request.accept_ycbcr = request.accept_pixels
        return request

    def _results(
        self,
        start: Callable[[], Any],
        request: pb.ProcessRequest | pb.SampleRequest | pb.Reduction,
        call: Call,
        *,
        is_batched: bool = False,
        lay_out: LayOut | None = None,
    ) -> Generator[Result, None, None]:
        """`start` sends `request`, once that has its offer of shared memory."""
        offer = request.shared_memory
        loan = None
        if self._transport != "stream":
            offer.required = self._transport == "shared_memory"
            loan = self._lender.lend(lambda: self._ask_for_info(call), call, required=offer.required)
        is_reusable = False
        try:
            if loan is not None:
                offer.token = loan.token
            with self._failing_clearly(call):
                for result in assemble(start(), loan.segment if loan else None, lay_out):
                    if loan is not None and result.transport == "shared_memory":
                        loan.note_batch_read(is_batched)
                    result.timings["total_seconds"] = call.elapsed_seconds
                    yield result
            is_reusable = True
        except PatchwireError as error:
            is_reusable = not is_batched and leaves_segment_quiet(error)
            raise
        finally:
            if loan is not None:
                self._lender.take_back(loan, is_reusable)

    @contextmanager
    def _failing_clearly(self, call: Call) -> Iterator[None]:
        try:
            yield
        except (grpc.RpcError, grpc.FutureCancelledError) as failure:
            call.free_rpc()
            raise call.explain(failure, self._address, self._is_closed) from None
        except BaseException as error:
            call.cancel()  # Ctrl-C, or a stream that its reader dropped.
            if isinstance(error, GeneratorExit | PatchwireError):  # After an interrupt, gRPC has freed its queue.
                call.free_rpc()
            if self._is_closed and isinstance(error, ValueError):
                raise closed_error() from None
            raise


def closed_error() -> FailedPrecondition:
    return FailedPrecondition("the client is closed: make a new one", "CLIENT_CLOSED")


def _common_fields(recipe: Recipe, seed: int | None, call: Call) -> dict[str, Any]:
    message = shared_recipe_message(recipe)
    return {"recipe": message, "seed": checks.seed(seed), "request_id": call.request_id}
