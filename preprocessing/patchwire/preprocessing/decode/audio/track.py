"""A file's sound track, opened through an allow-list of FFmpeg's decoders."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import av
from av.container import InputContainer
from av.stream import Discard, Disposition

from patchwire.errors import InvalidArgument
from patchwire.internal.inputs import Payload
from patchwire.preprocessing.decode import containers, formats
from patchwire.preprocessing.job import Job, Work

MAX_FRAME_SAMPLES = 1 << 20
"""Over all channels. The largest frame of FLAC has half as many."""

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


class Track(containers.Demuxed):
    """Of those in a known codec, the one that the file marks as its default, or else the first."""

    def __init__(self, container: InputContainer, label: str, job: Job) -> None:
        self.label = label
        codecs = {each: getattr(each.codec_context, "name", "") for each in container.streams.audio}
        if not (known := [each for each, codec in codecs.items() if codec in _CODECS]):
            codec = next((f"the codec {name}" for name in codecs.values() if name), "an unknown codec")
            raise InvalidArgument(
                f"{label} has sound in {codec}, which is not supported: "
                f"use one of {', '.join(dict.fromkeys(_CODECS.values()))}",
                "UNSUPPORTED_FORMAT",
            )
        self._stream = max(known, key=lambda each: bool(each.disposition & Disposition.default))
        super().__init__(container, self._stream, job)
        self._stream.codec_context.thread_count = 1
        self._stream.codec_context.options = {"max_samples": str(MAX_FRAME_SAMPLES)}
        for stream in container.streams:
            if stream is not self._stream:
                stream.discard = Discard.all
        codec_name = _CODECS[codecs[self._stream]]
        self.format = codec_name if codec_name == self.container_name else f"{codec_name} in {self.container_name}"
        footage = containers.footage(container)
        self.has_video = bool(footage)
        starts = (
            float(each.start_time * each.time_base)
            for each in footage
            if each.start_time is not None and each.time_base
        )
        self.video_start_seconds = min(starts, default=None)
        self.open_bytes = _BYTES_PER_TRACK * len(container.streams)

    def frames(self) -> Iterator[av.AudioFrame]:
        packets = self.packets()
        for count in itertools.count():
            # The first packet has the decoder build its tables. In these two, tags or tables can come anywhere.
            with self._job.capped() if not count or self.container_name in ("AAC", "Ogg") else nullcontext():
                frames = self._decode(self._stream.codec_context, packet := next(packets, None))
            yield from frames
            if packet is None:
                return

    def seconds(self, frame: av.AudioFrame) -> float | None:
        unit = self._stream.time_base
        return None if frame.pts is None or not unit else frame.pts * unit.numerator / unit.denominator


@contextmanager
def open_track(source: Payload, job: Job) -> Iterator[Track | None]:
    """None for a video that has no sound."""
    known, skipped = formats.container_format(source), _tag_bytes(source, job)
    if skipped or not known:
        known = formats.sound_format(Payload.of(source.read(skipped, 512))) or ("MP3" if skipped else None)
    # To probe, FFmpeg would open a decoder for every track. The first frame of ours says all that is needed.
    settings = {"codec_whitelist": "none"}
    with containers.opened(source, job, known, settings, for_sound=True, skipped_bytes=skipped) as container:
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
