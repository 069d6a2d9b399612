"""Frames, against bytes that are spelt out: direct calls' are released."""

import io

import pytest

from patchwire.wire.transport import FrameBuffer, pack, read_frame

STREAM = b"\x00" + b"\x01\x03\x00\x00\x00a\x00c" + b"\x02\x00\x00\x00\x00" + b"\x00"


def test_a_frame_is_its_kind_its_length_and_its_payload():
    assert pack(1, b"a\x00c") == b"\x01\x03\x00\x00\x00a\x00c"


@pytest.mark.parametrize("step", [1, 2, 6, len(STREAM)])
def test_frames_and_signals_come_whole_however_the_bytes_arrive(step):
    buffer, frames = FrameBuffer(), []
    for start in range(0, len(STREAM), step):
        buffer.feed(STREAM[start : start + step])
        frames += iter(buffer.pop, None)
    assert frames == [(0, b""), (1, b"a\x00c"), (2, b""), (0, b"")]
    assert len(buffer) == 0


def test_a_frame_that_is_too_long_is_refused_before_its_payload_arrives():
    buffer = FrameBuffer(max_payload_bytes=2)
    buffer.feed(b"\x01\x03\x00\x00\x00")
    with pytest.raises(ValueError, match="3 bytes, but the most is 2"):
        buffer.pop()


def test_a_blocking_reader_reads_nothing_past_its_frame():
    stream = io.BytesIO(STREAM[1:])
    assert [read_frame(stream.read), read_frame(stream.read)] == [(1, b"a\x00c"), (2, b"")]
    assert stream.read() == b"\x00"
