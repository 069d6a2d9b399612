"""Direct calls: Process over a shared segment's own socket, which costs a fraction of a gRPC call.

A segment takes them once a gRPC call has used it, since that call showed the client's credentials. The media lies
at the segment's start, and the socket carries one request and then its answer, each a frame (see
patchwire.wire.framing). A zero byte after an answer says that the server is hanging up.
"""

import enum

MAX_REQUEST_BYTES = 64 << 10
MAX_MEDIA_BYTES = 32 << 20

_LOOPBACK = ("127.0.0.1", "[::1]", "localhost")
_EVERY_HOST = ("0.0.0.0", "[::]")


class Frame(enum.IntEnum):
    RECEIPT = 0
    """This one byte alone: the client has read a batch of a gRPC call."""
    REQUEST = 1
    RESPONSE = 2
    STATUS = 3


def is_own_address(address: str, listened: list[str]) -> bool:
    """Whether a TCP address is surely the server's. Direct calls must not bypass a proxy or a balanced name."""
    host, _, port = address.rpartition(":")
    hosts = (*_LOOPBACK, *_EVERY_HOST) if host in _LOOPBACK + _EVERY_HOST else (host,)
    return any(f"{each}:{port}" in listened for each in hosts)
