"""The server's handle on one worker process."""

import asyncio
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

from google.rpc import status_pb2

from patchwire.errors import FailedPrecondition
from patchwire.server.settings import WorkerSettings
from patchwire.server.worker import sandbox
from patchwire.server.worker.link import SEGMENT_IDS, Kind
from patchwire.wire import error_from_status
from patchwire.wire.transport import HEADER, FrameBuffer

_SEND_BUFFER_BYTES = 4 << 20


class WorkerProcess(asyncio.Protocol):
    """A fresh interpreter, not a fork: it shares no gRPC state, and no parent can be lost under it."""

    def __init__(self, process: "subprocess.Popen[bytes]", descriptors: socket.socket) -> None:
        self.pid, self._process, self._descriptors = process.pid, process, descriptors
        self.abilities = b""
        """An InfoResponse, with what it found at its start."""
        self._transport: asyncio.Transport
        self._unread = FrameBuffer()
        self.hung_up = asyncio.Event()
        self.inbox: asyncio.Queue[tuple[Kind, bytes] | None] = asyncio.Queue()
        self.is_gone = self.left_input_unread = False

    @classmethod
    async def start(cls, settings: WorkerSettings) -> "WorkerProcess":
        """Returns once it is ready for a job."""
        messages, their_messages = socket.socketpair()
        descriptors, their_descriptors = socket.socketpair(type=socket.SOCK_DGRAM)
        with suppress(OSError):
            messages.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        with their_messages, their_descriptors:
            fds = [their_messages.fileno(), their_descriptors.fileno()]
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "patchwire.server.worker", *map(str, fds), settings.to_json()],
                pass_fds=fds,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=sandbox.environment(settings.sandbox) | {"OPENBLAS_NUM_THREADS": "1"},
            )
        worker = cls(process, descriptors)
        worker._transport, _ = await asyncio.get_running_loop().create_unix_connection(lambda: worker, sock=messages)
        try:
            kind, payload = await worker.inbox.get() or (None, b"")
            if kind == Kind.ERROR:
                raise error_from_status(status_pb2.Status.FromString(payload))
            if kind != Kind.READY:
                raise FailedPrecondition("a worker ended while starting: see the log above", "WORKER_DID_NOT_START")
        except BaseException:
            await worker.close()
            raise
        worker.abilities = payload
        return worker

    def send(self, kind: Kind, payload: bytes = b"", segment_ids: Sequence[int] = (), fds: Sequence[int] = ()) -> None:
        """Never waits, so a cancelled call cannot leave half a message behind."""
        if self._transport.is_closing():  # It can end between a job's getting it and that job's turn to run.
            self.left_input_unread = True
            return
        try:
            if kind < Kind.RELEASE:
                socket.send_fds(self._descriptors, [SEGMENT_IDS.pack(*(*segment_ids, 0, 0)[:2])], fds)
        except ConnectionError:
            self.left_input_unread = True
        self._transport.writelines((HEADER.pack(kind, len(payload)), payload))

    def data_received(self, data: bytes) -> None:
        self._unread.feed(data)
        while frame := self._unread.pop():
            self.inbox.put_nowait((Kind(frame[0]), frame[1]))

    def connection_lost(self, error: Exception | None) -> None:
        # A socket closed with input still in it gives a reset instead of an end.
        self.left_input_unread |= isinstance(error, ConnectionError)
        self.is_gone = True
        self.inbox.put_nowait(None)
        self.hung_up.set()

    def kill(self) -> None:
        self.is_gone = True
        self._process.kill()

    async def close(self) -> int:
        """Gives the exit status: minus the signal's number if one ended it."""
        self._transport.abort()
        self._descriptors.close()
        self.kill()
        return await asyncio.to_thread(self._process.wait)
