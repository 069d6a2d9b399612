"""A file's sound track, opened through an allow-list of FFmpeg's demuxers and decoders."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import av
from av.container import InputContainer
from av.stream import Discard, Disposition

from patchwire.errors import InvalidArgument
from patchwire.internal.inputs import Payload
from patchwire.preprocessing.decode import formats
from patchwire.preprocessing.decode.truncation import unreadable
from patchwire.preprocessing.job import Job, Work

MAX_FRAME_SAMPLES = 1 << 20
"""Over all channels. The largest frame of FLAC has half as many."""

_CONTAINERS = {
    "wav": "WAV",
    "flac": "FLAC",
    "mp3": "MP3",
    "aac": "AAC",
    "ogg": "Ogg",
    "mov": "MP4",
    "matroska": "Matroska",
    "mpegts": "MPEG-TS",
    "mpeg": "MPEG-PS",
    "avi": "AVI",
    "flv": "FLV",
    "live_flv": "FLV",
    "asf": "ASF",
    "h264": "a raw stream",
    "hevc": "a raw stream",
}
_DEMUXERS = {name: demuxer for demuxer, name in _CONTAINERS.items()}
_BYTES_PER_TRACK = 1 << 20
"""For a parser, and a decoder that is never opened."""
_PCM = [f"{kind}{order}" for kind in ("s16", "s24", "s32", "f32", "f64") for order in ("le", "be")]
_CODECS = {
    **dict.fromkeys((f"pcm_{name}" for name in (*_PCM, "u8", "s8", "alaw", "mulaw", "dvd", "bluray")), "PCM"),
    **dict.fromkeys(("adpcm_ima_wav", "adpcm_ima_qt", "adpcm_ms"), "ADPCM"),
    "flac": "FLAC",
    "alac": "ALAC",
    "mp3float": "MP3",
    "mp2": "MP2",
    "aac": "AAC",
    "aac_latm": "AAC",
    "vorbis": "Vorbis",
    "opus": "Opus",
    "ac3": "AC-3",
    "eac3": "E-AC-3",
    "amrnb": "AMR",
    "amrwb": "AMR",
    "wmav1": "WMA",
    "wmav2": "WMA",
}
_OPTIONS = {
    "format_whitelist": ",".join(_CONTAINERS),
    # To probe, FFmpeg would open a decoder for every track. The first frame of ours says all that is needed.
    "codec_whitelist": "none",
    # The bytes come through a callback, so no demuxer has a reason to open anything.
    "protocol_whitelist": "none",
}
# Before release 19, PyAV refuses a file whose tags are not UTF-8 unless it is told otherwise.
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
_NOT_FOOTAGE = Disposition.attached_pic | Disposition.timed_thumbnails


class Track:
    """Of those in a known codec, the one that the file marks as its default, or else the first."""

    def __init__(self, container: InputContainer, label: str, work: Work) -> None:
        self._container, self.label, self._work = container, label, work
        codecs = {each: getattr(each.codec_context, "name", "") for each in container.streams.audio}
        if not (known := [each for each, codec in codecs.items() if codec in _CODECS]):
            codec = next((f"the codec {name}" for name in codecs.values() if name), "an unknown codec")
            raise InvalidArgument(
                f"{label} has sound in {codec}, which is not supported: "
                f"use one of {', '.join(dict.fromkeys(_CODECS.values()))}",
                "UNSUPPORTED_FORMAT",
            )
        self._stream = max(known, key=lambda each: bool(each.disposition & Disposition.default))
        self._stream.codec_context.thread_count = 1
        self._stream.codec_context.options = {"max_samples": str(MAX_FRAME_SAMPLES)}
        for stream in container.streams:
            if stream is not self._stream:
                stream.discard = Discard.all
        self.container_name = _CONTAINERS[container.format.name.split(",")[0]]
        codec_name = _CODECS[codecs[self._stream]]
        self.format = codec_name if codec_name == self.container_name else f"{codec_name} in {self.container_name}"
        footage = [each for each in container.streams.video if not each.disposition & _NOT_FOOTAGE]
        self.has_video = bool(footage)
        starts = (
            float(each.start_time * each.time_base)
            for each in footage
            if each.start_time is not None and each.time_base
        )
        self.video_start_seconds = min(starts, default=None)
        self.open_bytes = _BYTES_PER_TRACK * len(container.streams)
        self.is_damaged = False
        """Whether reading or decoding has met a fault so far."""

    def frames(self) -> Iterator[av.AudioFrame]:
        packets = self._packets()
        for count in itertools.count():
            # The first packet has the decoder build its tables. In these two, tags or tables can come anywhere.
            with self._work.capped() if not count or self.container_name in ("AAC", "Ogg") else nullcontext():
                frames = self._decode(packet := next(packets, None))
            yield from frames
            if packet is None:
                return

    def seconds(self, frame: av.AudioFrame) -> float | None:
        unit = self._stream.time_base
        return None if frame.pts is None or not unit else frame.pts * unit.numerator / unit.denominator

    def _packets(self) -> Iterator[Any]:
        try:
            for packet in self._container.demux(self._stream):
                self._work.checkpoint()
                self.is_damaged |= packet.is_corrupt
                if packet.size:  # An empty one would drain the decoder.
                    yield packet
                elif packet.pos is None and packet.dts is None:
                    return  # PyAV's mark of the end. Past it, it can trip over a stream that began late.
        except av.FFmpegError:  # Even for want of memory, which is FFmpeg's answer to a packet of an absurd length.
            self.is_damaged = True

    def _decode(self, packet: Any) -> list[av.AudioFrame]:
        """A packet that fails gives no frame. None drains the decoder."""
        try:
            return self._stream.codec_context.decode(packet)
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            self.is_damaged = True
            return []


@contextmanager
def open_track(source: Payload, job: Job) -> Iterator[Track | None]:
    """None for a video that has no sound."""
    known, skipped = formats.container_format(source), _tag_bytes(source, job)
    if skipped or not known:
        known = formats.sound_format(Payload.of(source.read(skipped, 512))) or ("MP3" if skipped else None)
    # FFmpeg's probe gives up behind a large tag, and takes a short program stream for the raw stream inside it.
    demuxer = _DEMUXERS[known] if known and (skipped or known == "MPEG-PS") else None
    options = _OPTIONS | {
        "skip_initial_bytes": str(skipped),
        "max_streams": str(min(job.limits.max_tracks + 1, 1 << 30)),
    }
    with source.open() as file:
        try:
            with job.capped():
                container = av.open(file, "r", demuxer, container_options=options, **_LENIENT_TAGS)
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                job.limits.check_tracks(source.label, None)
            if known:
                raise unreadable(source, known, error.strerror) from None
            raise formats.not_media(source, for_sound=True) from None
        with container:
            job.limits.check_tracks(source.label, len(container.streams))
            yield Track(container, source.label, job) if container.streams.audio else None


def _tag_bytes(source: Payload, work: Work) -> int:
    """Those of the ID3 tags at the start. FFmpeg is kept from them, since it would inflate one to any size."""
    offset = 0
    while len(head := bytes(source.read(offset, 10))) == 10 and head.startswith(b"ID3"):
        work.checkpoint()
        length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(reversed(head[6:])))
        has_footer = head[5] & 0x10
        offset += length + (20 if has_footer else 10)
    return offset
