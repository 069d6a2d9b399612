"""Reads just enough of a packet to know, without a decode, what part it plays.

An inspector raises Unpredictable for whatever could break the rule of one frame a packet, or could
make a frame depend on packets before its entry point.
"""

import enum
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple


class Unpredictable(Exception):
    """Only a decode from start to end can tell what this stream holds."""


class Role(enum.IntEnum):
    ENTRY = 0
    """Frames shown from here on depend on nothing before it."""
    REFERENCE = 1
    DISPOSABLE = 2
    """No frame of its temporal layer, or of a lower one, depends on it."""


class Part(NamedTuple):
    role: Role
    temporal_layer: int = 0


Inspector = Callable[[memoryview, bool], Part]
"""Takes each packet in turn, with the container's keyframe flag."""

_START_CODE = re.compile(b"\0\0\x01")


def inspector(decoder_name: str, extradata: bytes) -> Inspector:
    match decoder_name:
        case "h264":
            return _H264(extradata)
        case "hevc":
            return _Hevc(extradata)
        case "mpeg1video" | "mpeg2video":
            return _Mpeg2(extradata)
        case "mpeg4":
            return _Mpeg4(extradata)
        case "vp8":
            return _vp8
        case "vp9":
            return _vp9
        case "libdav1d":
            return _Av1(b"")
        case "mjpeg":
            return _Intra(b"\xff\xd8")
        case "png":
            return _Intra(b"\x89PNG")
        case "prores":
            return _Intra(b"....icpf")
        case "ffv1" | "huffyuv" | "ffvhuff" | "utvideo" | "rawvideo":
            return _Intra(b"")
    raise Unpredictable


def _require(holds: object) -> None:
    if not holds:
        raise Unpredictable


def _entry_if(is_entry: object) -> Part:
    return Part(Role.ENTRY if is_entry else Role.REFERENCE)


class _Intra:
    def __init__(self, signature: bytes) -> None:
        self._signature = re.compile(signature, re.DOTALL)

    def __call__(self, packet: memoryview, is_keyframe: bool) -> Part:
        _require(self._signature.match(packet))
        return _entry_if(is_keyframe)


class _WithParameters:
    """For codecs whose parameter sets outlast a keyframe: these must never change."""

    def __init__(self, extradata: bytes) -> None:
        self._extradata = extradata
        self._known: list[bytes] | None = None

    def _check_parameters(self, units: list[memoryview]) -> None:
        parameters = [bytes(unit).rstrip(b"\0") for unit in units]
        if self._known is None:
            self._known = parameters or [self._extradata]
        _require(all(any(each in known for known in self._known) for each in parameters))


def _start_code_units(packet: memoryview) -> Iterator[memoryview]:
    starts = [match.end() for match in _START_CODE.finditer(packet)]
    _require(starts and not any(packet[: starts[0] - 1]))
    for start, following in zip(starts, [*starts[1:], len(packet) + 3], strict=True):
        yield packet[start : following - 3]


def _nal_units(packet: memoryview, length_bytes: int) -> Iterator[memoryview]:
    if not length_bytes:
        yield from _start_code_units(packet)
        return
    while packet:
        end = length_bytes + int.from_bytes(packet[:length_bytes])
        _require(length_bytes < end <= len(packet))
        yield packet[length_bytes:end]
        packet = packet[end:]


class _H264(_WithParameters):
    def __call__(self, packet: memoryview, is_keyframe: bool) -> Part:
        length_bytes = (self._extradata[4] & 3) + 1 if self._extradata[:1] == b"\x01" else 0
        slices, parameters, recovers = [], [], False
        for unit in _nal_units(packet, length_bytes):
            _require(unit[0] < 0x80)
            match unit[0] & 0x1F:
                case 1 | 5:
                    slices.append(unit)
                case 6:
                    recovers |= is_keyframe and _recovers_at_once(unit)
                case 7 | 8:
                    parameters.append(unit)
        self._check_parameters(parameters)
        # A picture's first slice starts at macroblock 0, which is written as a single 1.
        _require(sum(unit[1] >> 7 for unit in slices) == 1)
        if slices[0][0] & 0x1F == 5 or recovers:
            return Part(Role.ENTRY)
        return Part(Role.REFERENCE if slices[0][0] & 0x60 else Role.DISPOSABLE)


def _recovers_at_once(sei: memoryview) -> bool:
    """Whether it has a recovery point with a count of 0. With intra refresh a keyframe is no entry."""
    messages = bytes(sei[1:]).replace(b"\0\0\x03", b"\0\0")
    while len(messages) > 2 and messages[0] != 0xFF:
        digits = len(messages[1:]) - len(messages[1:].lstrip(b"\xff")) + 1
        if messages[0] == 6:
            return messages[1 + digits] >= 0x80
        messages = messages[1 + digits + sum(messages[1 : 1 + digits]) :]
    return False


class _Hevc(_WithParameters):
    def __call__(self, packet: memoryview, is_keyframe: bool) -> Part:
        is_hvcc = len(self._extradata) > 22 and not self._extradata.startswith((b"\0\0\x01", b"\0\0\0\x01"))
        pictures, parameters = [], []
        for unit in _nal_units(packet, (self._extradata[21] & 3) + 1 if is_hvcc else 0):
            _require(unit[0] < 0x80)
            kind, is_base_layer = unit[0] >> 1, not unit[0] & 1 and unit[1] < 8
            # After a splice (16-18) or an end of sequence (36, 37), the decoder drops leading pictures.
            _require(kind not in (16, 17, 18, 36, 37))
            if is_base_layer and kind in (32, 33, 34):
                parameters.append(unit)
            elif is_base_layer and kind < 32 and unit[2] >> 7:
                pictures.append(unit)
        is_first = self._known is None
        self._check_parameters(parameters)
        _require(len(pictures) == 1)
        kind, layer = pictures[0][0] >> 1, (pictures[0][1] & 7) - 1
        if kind in (19, 20, 21):
            discards_waiting_frames = pictures[0][2] & 0x40
            _require(is_first or kind == 21 or not discards_waiting_frames)
            return Part(Role.ENTRY)
        _require(kind <= 9 and layer >= 0)
        return Part(Role.REFERENCE if kind % 2 else Role.DISPOSABLE, layer)


class _Mpeg2(_WithParameters):
    def __call__(self, packet: memoryview, is_keyframe: bool) -> Part:
        units = list(_start_code_units(packet))
        headers = [unit for unit in units if unit[0] == 0xB3]
        self._check_parameters(headers)
        pictures = [unit for unit in units if unit[0] == 0]
        _require(len(pictures) == 1 and any(1 <= unit[0] <= 0xAF for unit in units))
        loads_matrices = any(unit[0] == 0xB5 and unit[1] >> 4 == 3 for unit in units)
        kind = pictures[0][2] >> 3 & 7
        _require(kind in (1, 2, 3) and not loads_matrices)
        return Part(Role.DISPOSABLE) if kind == 3 else _entry_if(kind == 1 and is_keyframe)


class _Mpeg4(_WithParameters):
    _LONGEST_UNCODED = 6

    def __call__(self, packet: memoryview, is_keyframe: bool) -> Part:
        units = list(_start_code_units(packet))
        self._check_parameters([unit for unit in units if 0x20 <= unit[0] <= 0x2F])
        pictures = [unit for unit in units if unit[0] == 0xB6]
        # DivX packs two pictures into one packet, and a picture marked as not coded gives no frame.
        _require(len(pictures) == 1 and len(pictures[0]) > self._LONGEST_UNCODED)
        kind = pictures[0][1] >> 6
        return Part(Role.DISPOSABLE) if kind == 2 else _entry_if(kind == 0 and is_keyframe)


def _vp8(packet: memoryview, is_keyframe: bool) -> Part:
    tag = int.from_bytes(packet[:3], "little")
    is_inter, is_shown, first_partition = tag & 1, tag & 0x10, tag >> 5
    _require(is_shown and 0 < first_partition < len(packet) and (is_inter or bytes(packet[3:6]) == b"\x9d\x01\x2a"))
    return _entry_if(not is_inter)


def _vp9(packet: memoryview, is_keyframe: bool) -> Part:
    shown, is_entry = 0, False
    for position, frame in enumerate(_vp9_frames(packet)):
        _require(frame[0] >> 6 == 2)
        flags = frame[0] << 1 if frame[0] & 0x30 == 0x30 else frame[0]  # Profile 3 has one more bit.
        repeats_a_frame, is_inter, is_shown = flags & 8, flags & 4, flags & 2
        shown += bool(repeats_a_frame or is_shown)
        is_entry |= position == 0 and not repeats_a_frame and not is_inter
    _require(shown == 1 and is_entry == is_keyframe)
    return _entry_if(is_entry)


def _vp9_frames(packet: memoryview) -> Iterator[memoryview]:
    marker = packet[-1]
    width, count = (marker >> 3 & 3) + 1, (marker & 7) + 1
    index = packet[-2 - width * count :]
    if marker >> 5 != 6 or index[0] != marker:
        yield packet
        return
    for start in range(1, 1 + width * count, width):
        length = int.from_bytes(index[start : start + width], "little")
        _require(length <= len(packet))
        yield packet[:length]
        packet = packet[length:]


class _Av1(_WithParameters):
    def __call__(self, packet: memoryview, is_keyframe: bool) -> Part:
        headers, shown, is_entry = [], 0, False
        for kind, payload in _av1_units(packet):
            if kind == 1:
                headers.append(payload)
            elif kind in (3, 6):
                repeats_a_frame, is_shown = payload[0] & 0x80, payload[0] & 0x10
                shown += bool(repeats_a_frame or is_shown)
                is_entry |= payload[0] & 0xF0 == 0x10
        self._check_parameters(headers)
        _require(shown == 1)
        return _entry_if(is_entry and is_keyframe and headers)


def _av1_units(packet: memoryview) -> Iterator[tuple[int, memoryview]]:
    while packet:
        _require(packet[0] & 0x83 == 2)  # It states its size.
        start, length = 2 if packet[0] & 4 else 1, 0
        for shift in range(0, 56, 7):
            length |= (packet[start] & 0x7F) << shift
            start += 1
            if packet[start - 1] < 0x80:
                break
        _require(start + length <= len(packet))
        yield packet[0] >> 3, packet[start : start + length]
        packet = packet[start + length :]
