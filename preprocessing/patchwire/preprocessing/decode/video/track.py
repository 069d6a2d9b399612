"""A file's video track, opened through an allow-list of FFmpeg's demuxers and decoders."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import av
from av.container import InputContainer
from av.stream import Disposition

from patchwire.errors import InvalidArgument
from patchwire.internal.inputs import Payload
from patchwire.preprocessing.decode import formats
from patchwire.preprocessing.decode.truncation import unreadable
from patchwire.preprocessing.job import Job
from patchwire.recipes import Size

Packet = Any  # av.Packet, which is generic only in some releases.

_CONTAINERS = {
    "mov": "MP4",
    "matroska": "Matroska",
    "mpegts": "MPEG-TS",
    "avi": "AVI",
    "flv": "FLV",
    "live_flv": "FLV",
    "asf": "ASF",
    "h264": "a raw stream",
    "hevc": "a raw stream",
}
_CODECS = {
    "h264": "H.264",
    "hevc": "HEVC",
    "vp8": "VP8",
    "vp9": "VP9",
    "libdav1d": "AV1",
    "mpeg1video": "MPEG-1",
    "mpeg2video": "MPEG-2",
    "mpeg4": "MPEG-4",
    "msmpeg4v2": "MPEG-4",
    "msmpeg4": "MPEG-4",
    "h263": "H.263",
    "flv": "H.263",
    "mjpeg": "MJPEG",
    "wmv1": "WMV",
    "wmv2": "WMV",
    "wmv3": "WMV",
    "vc1": "WMV",
    "prores": "ProRes",
    "ffv1": "FFV1",
    "png": "PNG",
    "huffyuv": "HuffYUV",
    "ffvhuff": "HuffYUV",
    "utvideo": "Ut Video",
    "qtrle": "QuickTime RLE",
    "rawvideo": "uncompressed video",
}
_OPTIONS = {
    "format_whitelist": ",".join(_CONTAINERS),
    "codec_whitelist": ",".join(_CODECS),
    # The bytes come through a callback, so no demuxer has a reason to open anything.
    "protocol_whitelist": "none",
}
# Before release 19, PyAV refuses a file whose tags are not UTF-8 unless it is told otherwise.
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
_BYTES_PER_PIXEL = 48  # Sixteen reference frames of 10-bit 4:2:0.
_NOT_FOOTAGE = Disposition.attached_pic | Disposition.timed_thumbnails


class Track:
    def __init__(self, container: InputContainer, source: Payload, job: Job) -> None:
        self._container, self._job = container, job
        footage = [stream for stream in container.streams.video if not stream.disposition & _NOT_FOOTAGE]
        if not footage:
            raise InvalidArgument(
                f"{source.label} has no video stream (sound and cover art are not video): send a file with one, "
                f"or {formats.FOR_SOUND}",
                "NO_VIDEO_STREAM",
            )
        self.stream = footage[0]
        self.decoder = self.stream.codec_context
        if self.decoder is None or self.decoder.name not in _CODECS:
            codec = "an unknown codec" if self.decoder is None else f"the codec {self.decoder.name}"
            raise InvalidArgument(
                f"{source.label} uses {codec}, which is not supported: "
                f"use one of {', '.join(dict.fromkeys(_CODECS.values()))}",
                "UNSUPPORTED_FORMAT",
            )
        job.limits.check_pixels(source.label, Size(self.decoder.height, self.decoder.width))
        if container.format.name.startswith("mov"):  # Its header lists every packet.
            job.limits.check_frames(source.label, self.stream.frames)
        self.decode_bytes = _BYTES_PER_PIXEL * self.decoder.height * self.decoder.width
        # FFmpeg's own threads would make the repair of a damaged frame vary.
        self.decoder.thread_count = 1
        self.container_name = _CONTAINERS[container.format.name.split(",")[0]]
        self.codec_name = _CODECS[self.decoder.name]
        self.has_decoded = False
        self.is_damaged = False
        """Whether reading or decoding has met a fault so far."""

    def packets(self) -> Iterator[Packet]:
        try:
            for packet in self._container.demux(self.stream):
                self._job.checkpoint()
                if packet.is_corrupt:
                    self.is_damaged = True
                if packet.size:  # An empty one would drain the decoder.
                    yield packet
                elif packet.pos is None and packet.dts is None:
                    return  # PyAV's mark of the end. Past it, it can trip over a stream that began late.
        except av.FFmpegError:
            self.is_damaged = True

    def decode(self, packet: Packet | None) -> list[av.VideoFrame]:
        """A packet that fails gives no frame. None drains the decoder."""
        self.has_decoded = True
        try:
            frames = self.decoder.decode(packet)
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            self.is_damaged = True
            return []
        self.is_damaged |= any(frame.is_corrupt for frame in frames)
        return frames

    def frames(self) -> Iterator[av.VideoFrame]:
        for packet in self.packets():
            yield from self.decode(packet)
        yield from self.decode(None)

    def seconds(self, timestamp: int) -> float:
        unit = self.stream.time_base
        return timestamp * unit.numerator / unit.denominator if unit else 0.0

    @property
    def header_rate(self) -> float:
        """The average that the container states, in frames a second."""
        stated = None if self.container_name == "a raw stream" else self.stream.average_rate or self.stream.guessed_rate
        return float(stated) if stated else 1 / self.frame_seconds

    @property
    def frame_seconds(self) -> float:
        """How long a frame lasts by the header, for streams that have no timestamps."""
        # The raw demuxers make up a rate, where the decoder has read the stream's own.
        rate = self.decoder.framerate or self.stream.average_rate or 25
        return float(1 / rate)


@contextmanager
def open_track(source: Payload, job: Job) -> Iterator[Track]:
    with source.open() as file:
        try:
            container = av.open(file, "r", container_options=dict(_OPTIONS), **_LENIENT_TAGS)
        except av.FFmpegError as error:
            if container_format := formats.container_format(source):
                raise unreadable(source, container_format, error.strerror) from None
            raise formats.not_media(source) from None
        with container:
            yield Track(container, source, job)
