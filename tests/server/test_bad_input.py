"""Bad input gets INVALID_ARGUMENT with its cause, and costs no other request anything."""

import pickle

import numpy as np
import pytest

from patchwire import preprocessing, recipes
from patchwire.client import Client
from patchwire.errors import PatchwireError
from tests.support import media
from tests.support.servers import serve
from tests.support.vectors import picture

PIXELS = picture(200, 300)
JPEG = media.encode(PIXELS, "JPEG")
BAD = {
    "empty": (b"", "inkling", "EMPTY_MEDIA", "is empty (0 bytes): send an image or a video"),
    "cut jpeg": (JPEG[:-200], "inkling", "TRUNCATED_MEDIA", "truncated JPEG"),
    "cut jpeg header": (JPEG[:30], "inkling", "TRUNCATED_MEDIA", "truncated JPEG"),
    "cut png": (media.encode(PIXELS)[:2000], "frames", "TRUNCATED_MEDIA", "truncated PNG"),
    "cut mp4": (media.clip()[:1500], "frames", "TRUNCATED_MEDIA", "truncated MP4"),
    "html": (b"<!DOCTYPE html>\n<p>404", "inkling", "NOT_MEDIA", "an HTML page, not an image"),
    "text": (b"a caption\n", "frames", "NOT_MEDIA", "is text"),
    "noise": (np.random.default_rng(0).bytes(5000), "frames", "NOT_MEDIA", "send JPEG, PNG"),
    "video for patches": (media.clip(), "inkling", "WRONG_MEDIA_KIND", "is a video, but an image is needed"),
    "unknown preset": (JPEG, "inklink", "UNKNOWN_PRESET", "one of inkling, frames, audio (did you mean 'inkling'?)"),
    "huge scale": (JPEG, recipes.inkling(40, 1e308, None), "LIMIT_EXCEEDED", "--max-pixels"),
    "huge patch": (JPEG, recipes.inkling(2**31 - 1), "LIMIT_EXCEEDED", "--max-output-bytes"),
    "missing file": ("missing.jpg", "inkling", "UNREADABLE_FILE", "missing.jpg: No such file"),
    "url": ("http://127.0.0.1/cat.jpg", "inkling", "INVALID_MEDIA", "never downloads"),
    "bad base64": ("data:image/png;base64,@@@@", "inkling", "INVALID_MEDIA", "not valid base64"),
    "floats": (PIXELS / 255, "inkling", "INVALID_MEDIA", "is float64[200, 300, 3], but pixels must be uint8"),
    "channels first": (PIXELS.transpose(2, 0, 1), "inkling", "INVALID_MEDIA", "[H, W, 3]"),
    "no frames": ([], "frames", "EMPTY_MEDIA", "list of frames is empty"),
    "none": (None, "frames", "INVALID_MEDIA", "media is NoneType"),
}


def failure(process, *arguments):
    with pytest.raises(PatchwireError) as caught:
        process(*arguments)
    return caught.value


@pytest.mark.parametrize(("data", "recipe", "reason", "message"), BAD.values(), ids=BAD)
def test_bad_input_gets_the_same_clear_error_with_and_without_a_server(each_transport, data, recipe, reason, message):
    remote, local = (failure(process, data, recipe) for process in (each_transport.process, preprocessing.process))
    for error in (remote, local, pickle.loads(pickle.dumps(remote))):
        assert (type(error), error.code, error.reason) == (type(local), "INVALID_ARGUMENT", reason)
        assert message in str(error)
    assert str(remote) == str(local)


def test_bad_input_costs_the_requests_around_it_nothing(each_transport):
    bad = [data for data, recipe, *_ in BAD.values() if recipe == "inkling"]
    outcomes = list(each_transport.process_many([item for data in bad * 3 for item in (JPEG, data)], "inkling"))
    assert outcomes[::2] == [preprocessing.process(JPEG, "inkling")] * len(bad) * 3
    assert {error.code for error in outcomes[1::2]} == {"INVALID_ARGUMENT"}
    assert each_transport.info().worker_restarts == 0


def test_each_limit_is_named_with_its_flag():
    limits = {"max_input_bytes": 4_000_000, "max_output_bytes": 100_000, "max_pixels": 50_000, "max_frames": 40}
    limits |= {"memory_budget": 10**9, "max_queue": 7, "cache_bytes": 0, "stall_seconds": 9, "max_request_seconds": 99}
    limits |= {"max_audio_seconds": 60, "max_jpeg_scans": 50, "max_tracks": 8}
    limits |= {"max_message_bytes": 5 << 20, "max_metadata_bytes": 10**6, "max_spool_bytes": 10**9}
    limits |= {"min_upload_rate": 100, "worker_start_seconds": 200}
    with serve(**{f"PATCHWIRE_{name.upper()}": str(value) for name, value in limits.items()}) as server:
        client = Client(server.address)
        assert client.info().limits == limits
        assert "--max-frames" in str(failure(client.plan, media.clip(41), "frames"))
        assert "is 200×300 pixels, but max_pixels is 50,000" in str(failure(client.plan, JPEG, "frames"))
        assert "--max-input-bytes" in str(failure(client.process, bytes(30_000_000), "frames"))
        assert "stream them in batches" in str(failure(client.process, media.clip(), "frames"))
        assert sum(len(batch["frames"]) for batch in client.stream(media.clip(), "frames", 8)) == 30
