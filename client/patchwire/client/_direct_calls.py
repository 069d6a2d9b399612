"""Process calls that go over a segment's socket, and not over gRPC. patchwire.wire.transport has the terms."""

from patchwire.client._call import Call
from patchwire.client._lender import Lender, leaves_segment_quiet
from patchwire.client._loan import Loan
from patchwire.errors import PatchwireError
from patchwire.internal.inputs import Payload
from patchwire.results import Result
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.wire.messages import describe_media
from patchwire.wire.replies import LayOut, assemble, only
from patchwire.wire.transport import MAX_MEDIA_BYTES, MAX_REQUEST_BYTES


class DirectCalls:
    def __init__(self, lender: Lender) -> None:
        self._lender = lender
        self._running: dict[Loan, Call] = {}

    def process(self, request: pb.ProcessRequest, source: Payload, call: Call, lay_out: LayOut) -> Result | None:
        """None if gRPC is to take the call."""
        if not 0 < source.size <= MAX_MEDIA_BYTES or (loan := self._lender.lend_for_a_direct_call()) is None:
            return None
        is_reusable, self._running[loan] = False, call
        try:
            describe_media(request.media, source)
            request.media.segment_bytes = source.size
            if len(message := request.SerializeToString()) > MAX_REQUEST_BYTES:
                is_reusable = True
                return None
            loan.segment.view(0, source.size)[:] = source.read()
            if (response := call.watch(loan).call_directly(message, call)) is None:
                return None
            result, is_reusable = only(assemble([response], loan.segment, lay_out)), True
            result.timings["total_seconds"] = call.elapsed_seconds
            return result
        except PatchwireError as error:
            is_reusable = leaves_segment_quiet(error)
            raise
        except OSError:  # There is no memory to map the segment.
            return None
        finally:
            del self._running[loan]
            self._lender.take_back(loan, call.stop_watching() and is_reusable)

    def cancel(self) -> None:
        for call in self._running.copy().values():
            call.cancel()
