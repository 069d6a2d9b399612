"""Media as the chain and the wire take it: bytes that can be read at any offset."""

import hashlib
import io
import threading
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING

from patchwire.errors import InvalidArgument

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_DIGEST_BLOCK_BYTES = 1 << 20
_SAMPLE_BYTES = 4096


@dataclass(frozen=True, slots=True)
class Source:
    content: bytes | memoryview | IO[bytes]
    """In memory, or a seekable file that is read only as far as needed."""
    size: int
    name: str = ""
    pixel_shape: tuple[int, ...] = ()
    """Set if the content is raw RGB: [H, W, 3] or [F, H, W, 3]."""
    frame_bytes: tuple[int, ...] = ()
    """Set if the content is a clip's frames as image files, end to end: the length of each."""
    _lock: threading.Lock = field(default_factory=threading.Lock, compare=False, repr=False)
    """The upload of a try that has failed may still be reading when the next one starts."""

    @classmethod
    def of(cls, data: bytes | memoryview, name: str = "") -> "Source":
        return cls(data, len(data), name)

    @property
    def label(self) -> str:
        """The subject of a sentence about this media."""
        return self.name or "the media"

    def read(self, offset: int = 0, length: int | None = None) -> bytes | memoryview:
        length = max(0, self.size - offset if length is None else min(length, self.size - offset))
        if isinstance(self.content, bytes | memoryview):
            return self.content[offset : offset + length]
        try:
            with self._lock:
                self.content.seek(offset)
                data = self.content.read(length)
                # An unbuffered file may give less than it has.
                while len(data) < length and (more := self.content.read(length - len(data))):
                    data += more
        except (OSError, ValueError) as error:
            raise InvalidArgument(f"cannot read {self.label}: {error}", "UNREADABLE_FILE") from None
        if len(data) < length:
            message = f"{self.label} shrank while it was read: send it once it is written"
            raise InvalidArgument(message, "UNREADABLE_FILE")
        return data

    def chunks(self, chunk_bytes: int) -> Iterator[bytes]:
        for offset in range(0, self.size, chunk_bytes):
            yield bytes(self.read(offset, chunk_bytes))

    def digest(self) -> bytes:
        """The SHA-256 of all that a result depends on: the content, and how it is to be read."""
        state = hashlib.sha256(f"{self.pixel_shape} {self.frame_bytes}\n".encode())
        for offset in range(0, self.size, _DIGEST_BLOCK_BYTES):
            state.update(self.read(offset, _DIGEST_BLOCK_BYTES))
        return state.digest()

    def routing_key(self) -> str:
        """Equal for equal content, and mostly different for other. It reads two small samples."""
        middle, end = (
            self.read(max(0, offset), _SAMPLE_BYTES) for offset in (self.size // 2, self.size - _SAMPLE_BYTES)
        )
        return f"{zlib.crc32(end, zlib.crc32(middle, self.size & 0xFFFFFFFF)):08x}"

    def open(self) -> IO[bytes]:
        """A reader with a position of its own."""
        if isinstance(self.content, bytes):
            return io.BytesIO(self.content)
        return io.BufferedReader(_Reader(self))


class _Reader(io.RawIOBase):
    def __init__(self, source: Source) -> None:
        self._source = source
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._source.size)[whence])
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        target = memoryview(buffer)
        data = self._source.read(self._position, len(target))
        target[: len(data)] = data
        self._position += len(data)
        return len(data)
