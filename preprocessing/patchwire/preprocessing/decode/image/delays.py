"""How long each frame of an animation is shown, in milliseconds, from its headers alone."""

import struct
from collections.abc import Generator

from patchwire.internal.inputs import Payload
from patchwire.preprocessing.decode.boxes import Box

Delays = Generator[tuple[float, int], None, bool]
"""Each delay with the number of frames in a row that have it. It returns whether the file ended as it should."""

_EXTENSION, _IMAGE, _TRAILER, _GRAPHIC_CONTROL = 0x21, 0x2C, 0x3B, 0xF9
_LONGEST_RUN = 4096


def read(source: Payload, format: str) -> Delays:
    reader = {"GIF": _gif, "PNG": _png, "WebP": _webp, "AVIF": _avif}.get(format)
    try:
        return reader is not None and (yield from reader(source))
    except (IndexError, struct.error):
        return False


def _gif(source: Payload) -> Delays:
    data = source.read()
    at, delay, last, run = 13 + _palette_bytes(data[10]), 0, 0, 0
    try:
        while (kind := data[at]) != _TRAILER:
            if kind == _IMAGE:
                at += 11 if data[at + 9] < 0x80 else 11 + _palette_bytes(data[at + 9])
            elif kind == _EXTENSION:
                if data[at + 1] == _GRAPHIC_CONTROL:
                    delay = data[at + 4] + 256 * data[at + 5]
                at += 2
            else:
                at += 1  # Decoders pass over a stray byte.
                continue
            while length := data[at]:
                at += 1 + length
            at += 1
            if kind == _IMAGE:
                if delay != last or run == _LONGEST_RUN:
                    yield 10 * last, run
                    run = 0
                last, run, delay = delay, run + 1, 0
    except IndexError:
        kind = _IMAGE
    yield 10 * last, run
    return kind == _TRAILER


def _palette_bytes(flags: int) -> int:
    return 6 << (flags & 7) if flags & 0x80 else 0


def _png(source: Payload) -> Delays:
    data, at, stated, found = source.read(), 8, 0, 0
    while (header := struct.unpack_from(">I4s", data, at))[1] != b"IEND":
        if header[1] == b"acTL":
            (stated,) = struct.unpack_from(">I", data, at + 8)
        elif header[1] == b"fcTL":
            numerator, denominator = struct.unpack_from(">2H", data, at + 28)
            found += 1
            yield numerator / (denominator or 100) * 1000, 1
        at += 12 + header[0]
    return found == stated


def _webp(source: Payload) -> Delays:
    data, at = source.read(), 12
    end = 8 + int.from_bytes(data[4:8], "little")
    while at < end:
        kind, length = struct.unpack_from("<4sI", data, at)
        if kind == b"ANMF":
            yield int.from_bytes(data[at + 20 : at + 23], "little"), 1
        at += 8 + length + length % 2
    return at == end <= len(data)


def _avif(source: Payload) -> Delays:
    for track in Box.whole(source).find(b"moov").children():
        if track.kind == b"trak" and track.find(b"mdia", b"hdlr").read(12)[8:] in (b"pict", b"vide"):
            header = track.find(b"mdia", b"mdhd").read(24)
            (ticks_a_second,) = struct.unpack_from(">I", header, 20 if header[0] else 12)
            table = track.find(b"mdia", b"minf", b"stbl", b"stts")
            for count, ticks in struct.iter_unpack(">2I", table.read(source.size)[8:]):
                yield round(1000 * (ticks / (ticks_a_second or 1))), count
            return True
    return False
