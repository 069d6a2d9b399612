"""What the server and a worker say to each other.

Messages go over a stream socket, each a prefix and a serialized protobuf. A job's descriptors (its
output segment, then its uploads) go ahead of it over a datagram socket. Output never passes through either.
"""

import enum
import struct

PREFIX = struct.Struct("<BQI")
"""The kind, the id of the job's output segment or 0, and the payload's length."""

MAX_DESCRIPTORS = 8


class Kind(enum.IntEnum):
    # To a worker.
    PROCESS = enum.auto()
    PLAN = enum.auto()
    SAMPLE = enum.auto()
    REDUCE = enum.auto()
    RELEASE = enum.auto()
    """The oldest batch has been read, so its memory may be written again."""
    CANCEL = enum.auto()

    # From a worker. LAST and ERROR end a job.
    READY = enum.auto()
    BATCH = enum.auto()
    LAST = enum.auto()
    ERROR = enum.auto()


NOTICES = (Kind.RELEASE, Kind.CANCEL)
"""Whatever else goes to a worker is a job."""
