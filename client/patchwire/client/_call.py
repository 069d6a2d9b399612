"""One call's deadline, id and cancellation, and what its failure means."""

import math
import numbers
import os
import threading
import time
from dataclasses import dataclass, field
from typing import Any

import grpc
from google.rpc import status_pb2

from patchwire.errors import Cancelled, DeadlineExceeded, PatchwireError
from patchwire.internal import checks
from patchwire.wire import error_from_status
from patchwire.wire.messages import STATUS_DETAILS_KEY

_CANCELLED = "the call was cancelled"
_BROKEN_OFF = (grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN)


@dataclass(slots=True)
class Call:
    timeout: float | None = None
    request_id: str | None = None
    _started: float = field(default_factory=time.monotonic, init=False)
    _pid: int = field(default_factory=os.getpid, init=False)
    _rpc: Any = field(default=None, init=False)
    _is_cancelled: bool = field(default=False, init=False)
    _woken: threading.Event | None = field(default=None, init=False)
    _own_error: PatchwireError | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        if self.timeout is not None and (not isinstance(self.timeout, numbers.Real) or math.isnan(self.timeout)):
            raise checks.refuse("timeout", self.timeout, "it must be seconds or None", "INVALID_REQUEST")
        if not isinstance(self.request_id, str | None):
            raise checks.refuse("request_id", self.request_id, "it must be a string", "INVALID_REQUEST")

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def seconds_left(self) -> float | None:
        # gRPC takes a deadline centuries away for one in the past.
        if self.timeout is None or self.timeout > 1e9:
            return None
        return max(0.0, self.timeout - self.elapsed_seconds)

    def watch(self, rpc: Any) -> Any:
        """Lets `cancel` reach the RPC that the call is now waiting for."""
        self._rpc = rpc
        if self._is_cancelled:
            rpc.cancel()
        return rpc

    def stop_watching(self) -> bool:
        """True if no `cancel` can reach what was watched, now or later."""
        self._rpc = None
        return not self._is_cancelled

    def cancel(self, cause: PatchwireError | None = None) -> None:
        """Any thread may call this. `cause` is raised in place of CANCELLED."""
        self._own_error = self._own_error or cause
        self._is_cancelled = True
        if (woken := self._woken) is not None:
            woken.set()
        if (rpc := self._rpc) is not None:
            rpc.cancel()

    def free_rpc(self) -> None:
        """For the reading thread, after a failure or a cancel.

        gRPC frees a single-threaded stream, and so its connection, only once its last events are read, and has no
        public way to read them.
        """
        rpc, self._rpc = self._rpc, None
        if hasattr(rpc, "_consume_next_event") and self._pid == os.getpid():
            while rpc._state.due:
                rpc._consume_next_event()

    def pause(self, seconds: float) -> None:
        """Between two tries. A cancel ends it."""
        self._woken = threading.Event()
        if not self._is_cancelled:
            self._woken.wait(seconds)
        self.check()

    def check(self) -> None:
        """For work that runs in this process: raises what an RPC would have."""
        if self._is_cancelled:
            raise Cancelled(_CANCELLED, request_id=self.request_id or "")
        if self.seconds_left == 0:
            raise DeadlineExceeded(self._too_slow, request_id=self.request_id or "")

    @property
    def _too_slow(self) -> str:
        return f"the call took longer than its timeout of {self.timeout} s: raise it, or ask for less"

    def explain(self, failure: Any, address: str, is_closed: bool) -> PatchwireError:
        if self._own_error is not None:
            return self._own_error
        code = grpc.StatusCode.CANCELLED if isinstance(failure, grpc.FutureCancelledError) else failure.code()
        if code != grpc.StatusCode.CANCELLED or not self._is_cancelled:
            for key, value in failure.trailing_metadata() or ():
                if key == STATUS_DETAILS_KEY:
                    return error_from_status(status_pb2.Status.FromString(value))
        if code in _BROKEN_OFF and not self._is_cancelled and not is_closed:
            # patchwire's own errors have details, so this is a proxy's word for a server that it has lost.
            code = grpc.StatusCode.UNAVAILABLE
        match code:
            case grpc.StatusCode.CANCELLED:
                message = _CANCELLED
            case grpc.StatusCode.DEADLINE_EXCEEDED:
                message = self._too_slow
            case grpc.StatusCode.UNAVAILABLE:
                message = f"no patchwire server answers at {address}: check that it runs, with the same TLS"
                message += f" ({failure.details()})"
            case _:
                message = f"the call to {address} failed with {code.name}: {failure.details()}"
        error = error_from_status(status_pb2.Status(code=code.value[0], message=message))
        error.request_id = self.request_id or ""
        return error
