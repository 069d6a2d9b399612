"""How bytes are cut into messages: frames on a stream socket, and chunks inside a gRPC call.

Direct calls and the link between the server and its workers use the same frames, each with kinds of its own.
"""

import struct
from collections.abc import Callable

HEADER = struct.Struct("<BI")
"""A frame's kind, from 1, and the length of its payload. A zero byte between frames is a signal with no header."""

CHUNK_BYTES = 1 << 20

_CHUNK_TAG = 0x12  # Field 2, length-delimited, in every message that has a chunk.


def pack(kind: int, payload: bytes = b"") -> bytes:
    return HEADER.pack(kind, len(payload)) + payload


def read_frame(recv_exactly: Callable[[int], bytes]) -> tuple[int, bytes]:
    """For a blocking reader whose peer sends no signals. It reads nothing past the frame."""
    kind, length = HEADER.unpack(recv_exactly(HEADER.size))
    return kind, recv_exactly(length) if length else b""


class FrameBuffer:
    """Takes bytes as they arrive and gives whole frames. Its length is that of the bytes not yet given."""

    def __init__(self, max_payload_bytes: int = 1 << 32) -> None:
        self._unread, self._max_payload_bytes = bytearray(), max_payload_bytes

    def __len__(self) -> int:
        return len(self._unread)

    def feed(self, data: bytes) -> None:
        self._unread += data

    def pop(self) -> tuple[int, bytes] | None:
        """The next frame's kind and payload, or None until it is whole. A signal is `(0, b"")`.

        Raises ValueError as soon as a header announces more than `max_payload_bytes`.
        """
        unread = self._unread
        if unread and not unread[0]:
            del unread[0]
            return 0, b""
        if len(unread) < HEADER.size:
            return None
        kind, length = HEADER.unpack_from(unread)
        if length > self._max_payload_bytes:
            raise ValueError(f"a frame has {length} bytes, but the most is {self._max_payload_bytes}")
        if len(unread) < (end := HEADER.size + length):
            return None
        payload = bytes(unread[HEADER.size : end])
        del unread[:end]
        return kind, payload


def encode_chunk(data: bytes | memoryview) -> bytes:
    """A message that holds only this chunk, made without protobuf's two copies of it."""
    prefix, length = bytearray([_CHUNK_TAG]), len(data)
    while length > 0x7F:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    prefix.append(length)
    return b"".join((prefix, data))


def decode_chunk(message: bytes) -> memoryview | None:
    """The chunk, or None if the message holds anything else and needs a real parse."""
    if not message or message[0] != _CHUNK_TAG:
        return None
    length = 0
    for place, byte in enumerate(message[1:6]):
        length |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            chunk = memoryview(message)[place + 2 :]
            return chunk if len(chunk) == length else None
    return None
