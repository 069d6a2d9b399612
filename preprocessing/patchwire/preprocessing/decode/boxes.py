"""Finds in MP4, MOV, AVIF, HEIC and JPEG 2000 the boxes that their libraries keep to themselves.

A box that is malformed is not found. Whether the file is sound is for the decoder to say.
"""

from collections.abc import Iterator
from typing import NamedTuple

from patchwire.internal.inputs import Payload

_MAX_BOXES = 10_000
_MAX_READ_BYTES = 1 << 20


class Box(NamedTuple):
    source: Payload
    start: int
    """Of its content."""
    end: int
    kind: bytes = b""

    @classmethod
    def whole(cls, source: Payload) -> "Box":
        return cls(source, 0, source.size)

    def read(self, most_bytes: int = _MAX_READ_BYTES) -> bytes:
        return bytes(self.source.read(self.start, min(self.end - self.start, most_bytes)))

    def children(self, skipped_bytes: int = 0) -> Iterator["Box"]:
        """`skipped_bytes` are this box's own fields, which come first."""
        start = self.start + skipped_bytes
        for _ in range(_MAX_BOXES):
            head = bytes(self.source.read(start, 16))
            length, head_bytes = int.from_bytes(head[:4]) or self.end - start, 8
            if length == 1:
                length, head_bytes = int.from_bytes(head[8:]), 16
            if length < head_bytes or start + head_bytes > self.end:
                return
            yield Box(self.source, start + head_bytes, min(start + length, self.end), head[4:8])
            start += length

    def find(self, *path: bytes, skipped_bytes: int = 0) -> "Box":
        """An empty box if there is none."""
        found = next((box for box in self.children(skipped_bytes) if box.kind == path[0]), Box(self.source, 0, 0))
        return found.find(*path[1:]) if path[1:] else found


def picture_properties(source: Payload) -> list[Box]:
    """Those of the primary picture of an AVIF or a HEIC. Its thumbnail and its gain map have their own."""
    meta = Box.whole(source).find(b"meta")
    primary = int.from_bytes(meta.find(b"pitm", skipped_bytes=4).read(8)[4:])
    table = meta.find(b"iprp", skipped_bytes=4)
    properties, links = [*table.find(b"ipco").children()], table.find(b"ipma").read().ljust(8, b"\0")
    item_bytes, link_bytes, at = 4 if links[0] else 2, 1 + (links[3] & 1), 8
    while (start := at + item_bytes + 1) <= len(links):
        item, at = int.from_bytes(links[at : start - 1]), start + links[start - 1] * link_bytes
        if item == primary:
            # The top bit marks a property as essential.
            numbers = (int.from_bytes(links[each : each + link_bytes]) for each in range(start, at, link_bytes))
            places = (number % (1 << 8 * link_bytes - 1) - 1 for number in numbers)
            return [properties[place] for place in places if 0 <= place < len(properties)]
    return []
