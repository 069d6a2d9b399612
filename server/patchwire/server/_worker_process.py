"""The server's handle on one worker process."""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

from patchwire.server._link import NOTICES, PREFIX, Kind
from patchwire.server._settings import WorkerSettings

_SEND_BUFFER_BYTES = 4 << 20


class WorkerProcess:
    """A fresh interpreter, not a fork: it shares no gRPC state, and no parent can be lost under it."""

    def __init__(self, process: "subprocess.Popen[bytes]", descriptors: socket.socket) -> None:
        self._process, self._descriptors = process, descriptors
        self._reader: asyncio.StreamReader
        self._writer: asyncio.StreamWriter
        self.inbox: asyncio.Queue[tuple[Kind, bytes] | None] = asyncio.Queue()
        """Its messages, then None once it is gone."""
        self.is_gone = False
        self.left_input_unread = False

    @classmethod
    async def start(cls, settings: WorkerSettings) -> "WorkerProcess":
        messages, their_messages = socket.socketpair()
        descriptors, their_descriptors = socket.socketpair(type=socket.SOCK_DGRAM)
        with suppress(OSError):
            messages.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        with their_messages, their_descriptors:
            fds = [their_messages.fileno(), their_descriptors.fileno()]
            process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "patchwire.server._worker",
                    *map(str, fds),
                    settings.to_json(),
                ],
                pass_fds=fds,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            )
        worker = cls(process, descriptors)
        worker._reader, worker._writer = await asyncio.open_unix_connection(sock=messages)
        return worker

    @property
    def pid(self) -> int:
        return self._process.pid

    def send(self, kind: Kind, payload: bytes = b"", segment_id: int = 0, fds: Sequence[int] = ()) -> None:
        """Never waits, so a cancelled call cannot leave half a message behind."""
        if self._writer.is_closing():  # It can end between a job's getting it and that job's turn to run.
            self.left_input_unread = True
            return
        try:
            if kind not in NOTICES:
                socket.send_fds(self._descriptors, [b"\0"], fds)
        except ConnectionError:
            self.left_input_unread = True
        self._writer.writelines((PREFIX.pack(kind, segment_id, len(payload)), payload))

    async def receive(self) -> tuple[Kind, bytes] | None:
        try:
            kind, _, length = PREFIX.unpack(await self._reader.readexactly(PREFIX.size))
            return Kind(kind), await self._reader.readexactly(length)
        except ConnectionError:
            # A socket closed with input still in it gives a reset instead of an end.
            self.left_input_unread = True
        except asyncio.IncompleteReadError:
            pass
        return None

    def kill(self) -> None:
        self.is_gone = True
        self._process.kill()

    async def close(self) -> int:
        """Gives the exit status: minus the signal's number if one ended it."""
        self.inbox.put_nowait(None)
        self._writer.close()
        self._descriptors.close()
        self.kill()
        return await asyncio.to_thread(self._process.wait)
