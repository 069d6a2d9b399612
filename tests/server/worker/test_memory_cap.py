"""Tags and headers that FFmpeg would inflate to any size."""

import zlib
from pathlib import Path

import numpy as np
import pytest

from patchwire import preprocessing, recipes
from patchwire.client import Client
from tests.support import sounds
from tests.support.calls import PIXELS, failure
from tests.support.servers import serve

pytestmark = pytest.mark.slow
INFLATED_BYTES = 600 << 20


@pytest.fixture(scope="module")
def compressed():
    stream = zlib.compressobj(1)
    parts = [stream.compress(b"\0"), *(stream.compress(b"a" * (1 << 20)) for _ in range(INFLATED_BYTES >> 20))]
    return b"".join([*parts, stream.flush()])


@pytest.fixture(scope="module")
def tag(compressed):
    def seven_bits(number):
        return bytes(number >> shift & 0x7F for shift in (21, 14, 7, 0))

    frame = b"TIT2" + seven_bits(len(compressed) + 4) + b"\0\x09" + INFLATED_BYTES.to_bytes(4) + compressed
    return b"ID3\4\0\0" + seven_bits(len(frame)) + frame


@pytest.fixture(scope="module")
def capped():
    with serve("--workers", 1) as server, Client(server.address, retries=0) as client:
        yield server, client
        # The cap ends with its call.
        assert client.process(PIXELS, recipes.frames(resize=recipes.Resize((9000, 9000)), flip=1.0))["frames"].any()


def peak_bytes(server):
    return int(Path(f"/proc/{server.workers[0].pid}/status").read_text().partition("VmHWM:")[2].split()[0]) << 10


def in_wav(tag):
    clean = sounds.wav(np.arange(4000))
    body = clean[8:] + b"id3 " + len(tag).to_bytes(4, "little") + tag + bytes(len(tag) % 2)
    return b"RIFF" + len(body).to_bytes(4, "little") + body, clean


def between_frames(tag):
    clean = sounds.sound_file("AAC")
    return clean * 8 + tag + clean, clean * 9


@pytest.mark.parametrize("make", [in_wav, between_frames])
def test_a_compressed_tag_takes_little_memory_and_changes_nothing(capped, tag, make):
    (server, client), (data, clean) = capped, make(tag)
    assert client.process(data, "audio") == preprocessing.process(clean, "audio")
    assert peak_bytes(server) < INFLATED_BYTES // 2


def test_a_movies_compressed_header_is_refused_in_little_memory(capped, compressed):
    def box(kind, body):
        return (8 + len(body)).to_bytes(4) + kind + body

    header = box(b"dcom", b"zlib") + box(b"cmvd", (INFLATED_BYTES + 1).to_bytes(4) + compressed)
    server, client = capped
    error = failure(client.process, box(b"ftyp", b"qt  \0\0\0\0") + box(b"moov", box(b"cmov", header)), "frames")
    assert (error.code, error.reason) == ("INVALID_ARGUMENT", "LIMIT_EXCEEDED")
    assert "a header too large to read" in str(error)
    assert peak_bytes(server) < INFLATED_BYTES // 2
