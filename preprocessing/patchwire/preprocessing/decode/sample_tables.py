"""What opening an MP4 costs. FFmpeg indexes every sample that the header claims, whether or not the file has it."""

from collections.abc import Callable, Iterator

from patchwire.internal.inputs import Payload

_ENTRY_BYTES = 80
"""An edit list makes FFmpeg hold its index twice."""
_PARENTS = {b"moov", b"trak", b"mdia", b"minf", b"stbl", b"moof", b"traf"}
_MAX_DEPTH = 10
_PCM_SAMPLES_AN_ENTRY = 1024


def index_bytes(source: Payload, checkpoint: Callable[[], None]) -> int:
    def number(offset: int, length: int = 4) -> int:
        return int.from_bytes(source.read(offset, length))

    entries, is_sound, is_pcm = 0, False, False
    for kind, start in _boxes(source, 0, source.size, _MAX_DEPTH):
        checkpoint()
        if kind == b"trak":
            is_sound = is_pcm = False
        elif kind == b"hdlr":
            is_sound |= source.read(start + 8, 4) == b"soun"
        elif kind == b"stts":  # One run of samples that each last one tick.
            is_pcm = is_sound and (number(start + 4), number(start + 12)) == (1, 1)
        elif kind in (b"stsz", b"stz2"):
            entries += number(start + 8) // (_PCM_SAMPLES_AN_ENTRY if is_pcm else 1)
        elif kind == b"trun":
            entries += number(start + 4)
    return _ENTRY_BYTES * entries


def _boxes(source: Payload, start: int, end: int, depth: int) -> Iterator[tuple[bytes, int]]:
    """Each one's kind and where its content starts, a parent before its children."""
    while depth and start + 8 <= end:
        head = bytes(source.read(start, 16))
        length, kind, head_bytes = int.from_bytes(head[:4]) or end - start, head[4:8], 8
        if head[:4] == b"\0\0\0\1":
            length, head_bytes = int.from_bytes(head[8:]), 16
        if length < head_bytes:
            return
        yield kind, start + head_bytes
        if kind in _PARENTS:
            yield from _boxes(source, start + head_bytes, min(end, start + length), depth - 1)
        start += length
