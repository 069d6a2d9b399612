"""What the server and a worker say to each other.

Messages go over a stream socket, each a prefix and a serialized protobuf. A job's descriptors (its
output segment, then its uploads) go ahead of it over a datagram socket. Output never passes through either.
"""

import enum
import struct

PREFIX = struct.Struct("<BQI")
"""The kind, the id of the job's output segment or 0, and the payload's length."""

NEED = struct.Struct("<Q?")
"""The payload of Kind.NEED: bytes of memory, and whether the job is long."""

MAX_DESCRIPTORS = 8


class Kind(enum.IntEnum):
    # To a worker.
    PROCESS = enum.auto()
    PLAN = enum.auto()
    SAMPLE = enum.auto()
    REDUCE = enum.auto()
    RELEASE = enum.auto()
    """The oldest batch has been read, so its memory may be written again."""
    GRANT = enum.auto()
    CANCEL = enum.auto()

    # From a worker.
    READY = enum.auto()
    ALIVE = enum.auto()
    NEED = enum.auto()
    """The worker waits for GRANT or CANCEL."""
    BATCH = enum.auto()
    LAST = enum.auto()
    ERROR = enum.auto()


ENDINGS = (Kind.LAST, Kind.ERROR)
NOTICES = (Kind.RELEASE, Kind.GRANT, Kind.CANCEL)
"""Whatever else goes to a worker is a job."""
