"""A worker's end of its link with the server. The process exits when the server has gone."""

import select
import socket
import time

from patchwire.errors import Cancelled
from patchwire.server._link import MAX_DESCRIPTORS, NEED, NOTICES, PREFIX, Kind
from patchwire.server._memory import Need
from patchwire.server._settings import WorkerSettings


class ServerLink:
    def __init__(self, messages: socket.socket, descriptors: socket.socket, settings: WorkerSettings) -> None:
        self._messages, self._descriptors, self._settings = messages, descriptors, settings
        self._granted, self._next_heartbeat = Need(), 0.0
        self._poll = select.poll()
        self._poll.register(messages, select.POLLIN)
        self._unreleased_batches = 0

    def wait_for_job(self, seconds: float) -> bool:
        while self._poll.poll(seconds * 1000):
            if self._read(1, socket.MSG_PEEK)[0] not in NOTICES:
                return True
            self._receive()  # Too late for the job that it was about.
        return False

    def next_job(self) -> tuple[Kind, bytes, int, list[int]]:
        while (message := self._receive())[0] in NOTICES:
            pass
        self._unreleased_batches, self._granted = 0, Need()
        self._next_heartbeat = time.monotonic() + self._settings.heartbeat_seconds
        _, fds, _, _ = socket.recv_fds(self._descriptors, 1, MAX_DESCRIPTORS)
        return *message, fds

    def send(self, kind: Kind, payload: bytes) -> None:
        self._unreleased_batches += kind == Kind.BATCH
        try:
            self._messages.sendall(PREFIX.pack(kind, 0, len(payload)) + payload)
        except OSError:
            raise SystemExit from None

    def reserve(self, memory_bytes: int, is_long: bool) -> None:
        """Returns once the job may go on. If it has to wait, the server cancels it and starts it over later."""
        asked = min(memory_bytes, 2**63) if memory_bytes > self._settings.allowance_bytes else 0
        if (need := self._granted.covering(Need(asked, is_long))) != self._granted:
            self.send(Kind.NEED, NEED.pack(*need))
            while self._take_notice() != Kind.GRANT:
                pass
            self._granted = need

    def checkpoint(self) -> None:
        """Shows the server that the job is not hung, and raises if it was cancelled."""
        if (now := time.monotonic()) > self._next_heartbeat:
            self._next_heartbeat = now + self._settings.heartbeat_seconds
            self.send(Kind.ALIVE, b"")
        while self._poll.poll(0):
            self._take_notice()

    def wait_for_release(self, max_unreleased: int) -> None:
        while self._unreleased_batches > max_unreleased:
            self._take_notice()

    def _take_notice(self) -> Kind:
        if (kind := self._receive()[0]) == Kind.CANCEL:
            raise Cancelled("the call was cancelled")
        self._unreleased_batches -= kind == Kind.RELEASE
        return kind

    def _receive(self) -> tuple[Kind, bytes, int]:
        kind, segment_id, length = PREFIX.unpack(self._read(PREFIX.size))
        return Kind(kind), self._read(length), segment_id

    def _read(self, length: int, flags: int = socket.MSG_WAITALL) -> bytes:
        data = b""
        while len(data) < length:
            try:
                part = self._messages.recv(length - len(data), flags)
            except OSError:
                part = b""
            if not part:
                raise SystemExit
            data += part
        return data
