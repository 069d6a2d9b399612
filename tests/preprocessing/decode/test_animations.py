"""An animation's headers give its frames and times, and only the frames up to the last wanted one are decoded."""

import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from patchwire import preprocessing, recipes
from patchwire.errors import InvalidArgument
from patchwire.internal.inputs import Payload
from patchwire.preprocessing import pipeline
from patchwire.preprocessing.decode.image.animation import Animation
from patchwire.preprocessing.job import Job, Limits
from patchwire.recipes import Decode, FrameSampling
from tests.support import media

IMAGES = [np.full((16, 24, 3), (40 * k, 90, 200 - 30 * k), np.uint8) for k in range(6)]
DELAYS_MS = [100, 100, 3000, 100, 200, 2500]
FORMATS = ["GIF", "PNG", "WEBP", "AVIF"]


def animation(format, **options):
    if format == "JPEG XL":
        return imagecodecs.jpegxl_encode(np.stack(IMAGES), lossless=True)
    first, *rest = map(Image.fromarray, IMAGES)
    return media.encode(first, format, save_all=True, append_images=rest, **{"duration": DELAYS_MS} | options)


def sampled(data, *arguments, **options):
    return preprocessing.process(data, recipes.frames(FrameSampling(*arguments, **options)))


@pytest.fixture
def decoded(monkeypatch):
    """Has an item for each frame that is decoded."""
    frames, walk = [], Animation._walk
    monkeypatch.setattr(Animation, "_walk", lambda self: (frames.append(None) or image for image in walk(self)))
    return frames


@pytest.mark.parametrize("format", [*FORMATS, "JPEG XL"])
def test_the_first_frame_takes_one_decode(format, decoded):
    data = animation(format)
    result = sampled(data, 1, "first")
    assert (len(decoded), result.plan.frame_count) == (1, 6)
    by_decode = preprocessing.plan(data, recipes.frames(FrameSampling(), decode=Decode(trust_index=False)))
    assert result.plan.duration_seconds == by_decode.duration_seconds


@pytest.mark.parametrize("format", [*FORMATS, "JPEG XL"])
def test_too_many_frames_are_refused_before_any_is_decoded(format, decoded):
    job = Job(recipes.frames(FrameSampling(1, "first")), limits=Limits(max_frames=5))
    with pytest.raises(InvalidArgument, match="at least 6 frames, but max_frames is 5"):
        pipeline.plan(Payload.of(animation(format)), job)
    assert decoded == []


@pytest.mark.slow
def test_a_gif_of_a_million_and_one_large_frames_is_refused():
    frame = b",\0\0\0\0\1\0\1\0\0\x02\x02\x44\x01\0"
    data = b"GIF89a" + struct.pack("<2H3B", 4000, 4000, 0x80, 0, 0) + bytes(6) + frame * 1_000_001 + b";"
    with pytest.raises(InvalidArgument, match="max_frames is 1,000,000"):
        sampled(data, 1, "first")


@pytest.mark.parametrize("format", FORMATS)
def test_held_frames_last_for_their_delays(format):
    data = animation(format)
    result = sampled(data, fps=1)
    assert result["frame_indices"].tolist() == [0, 2, 2, 2, 5, 5]
    assert (result.plan.duration_seconds, result.plan.frame_rate, result.plan.has_sound) == (6, 1, False)
    assert sampled(data, fps=2, start_seconds=2.35, end_seconds=4)["frame_indices"].tolist() == [2, 2, 4, 5]


def test_a_poster_is_no_frame(decoded):
    result = sampled(animation("PNG", default_image=True, duration=DELAYS_MS[1:]))
    assert np.array_equal(result["frames"], IMAGES[1:])
    assert len(decoded) == 5


def test_a_gif_with_no_trailer_has_all_its_frames():
    data = animation("GIF")
    assert sampled(data[:-1], 4) == sampled(data, 4)


def test_a_frame_that_does_not_decode_ends_the_animation():
    data = bytearray(animation("PNG"))
    at = data.rindex(b"fdAT")
    end = at + 4 + int.from_bytes(data[at - 4 : at])
    data[at + 8 : end] = b"\xff" * (end - at - 8)
    data[end : end + 4] = zlib.crc32(data[at:end]).to_bytes(4)
    result = sampled(bytes(data), 2)
    assert result["frame_indices"].tolist() == [0, 4]
    assert result.warnings == ("the animation is cut short or damaged after 5 frames",)


@pytest.mark.parametrize("format", ["GIF", "PNG"])
def test_a_cut_gives_a_warning_even_if_it_is_not_reached(format, decoded):
    assert sampled(animation(format)[:-20], 1, "first").warnings == ("the animation is cut short or damaged",)
    assert len(decoded) == 1
