"""A video's sound beside its frames: a flash and a beep must coincide."""

from dataclasses import replace

import numpy as np
import pytest

from patchwire import preprocessing, recipes
from patchwire.errors import InvalidArgument
from patchwire.recipes import FrameSampling
from tests.support import media
from tests.support.sounds import beep_seconds, flash_and_beep, reference

CONTAINERS = [("mp4", "aac"), ("matroska", "libopus"), ("mpegts", "aac"), ("flv", "aac"), ("mpeg", "mp2")]
SHIFTS = {
    "together": {},
    "late frames": {"video_start": 0.4},
    "late sound": {"sound_start": 0.7},
    "late clock": {"video_start": 100, "sound_start": 100.3},
    "gap": {"gap": (0.5, 1.2)},
}


def with_sound(sampling=None, **options):
    return recipes.frames(sampling, audio=recipes.audio(**options))


def flash_seconds(result):
    return result["timestamps_seconds"][result["frames"][:, 0, 0, 0].argmax()]


@pytest.mark.parametrize(("container", "codec"), CONTAINERS)
@pytest.mark.parametrize("shift", SHIFTS)
@pytest.mark.slow
def test_the_beep_is_heard_at_the_flash(container, codec, shift):
    data = flash_and_beep(container, codec, **SHIFTS[shift])
    whole = preprocessing.process(data, with_sound())
    first = whole["timestamps_seconds"][0]
    assert beep_seconds(whole) == pytest.approx(flash_seconds(whole), abs=0.002)
    assert (whole.plan.waveform_start_seconds, len(whole["waveform"])) == (pytest.approx(first, abs=1e-4), 48000)

    part = preprocessing.process(data, with_sound(FrameSampling(start_seconds=first + 1.6, end_seconds=first + 2.4)))
    np.testing.assert_array_equal(part["waveform"], whole["waveform"][25600:38400])
    alone = preprocessing.process(data, recipes.audio(16000, first + 1.6, first + 2.4))
    np.testing.assert_array_equal(alone["waveform"], part["waveform"])


def test_what_the_sound_lacks_is_silence():
    result = preprocessing.process(flash_and_beep("matroska", sound_start=0.3, gap=(1, 1.5)), with_sound())
    is_heard = [bool(each.any()) for each in result["waveform"].reshape(30, -1)]
    assert (is_heard[:2], is_heard[3:10], is_heard[11:14]) == ([False] * 2, [True] * 7, [False] * 3)
    assert result.warnings == ("the sound has gaps, which are filled with silence",)


def test_alone_and_with_no_range_a_sound_with_gaps_is_still_the_references():
    result = preprocessing.process(data := flash_and_beep("mp4", "aac", gap=(0.5, 1.2)), "audio")
    np.testing.assert_array_equal(result["waveform"], reference(data))
    assert "give start_seconds" in result.warnings[0]


def test_a_range_alone_starts_with_silence_but_not_before_the_file():
    data = flash_and_beep("mp4", "aac", video_start=100, sound_start=100.3)
    result = preprocessing.process(data, recipes.audio(start_seconds=0))
    assert (result.plan.waveform_start_seconds, beep_seconds(result)) == (100, pytest.approx(102, abs=0.002))


@pytest.mark.parametrize("cut_bytes", [0, 188 * 8], ids=["whole", "joined late"])
def test_times_can_count_from_the_first_frame(cut_bytes):
    data = flash_and_beep("mpegts", video_start=100, sound_start=99.7)[cut_bytes:]
    result = preprocessing.process(data, with_sound(FrameSampling(start_seconds=0.5, from_first_frame=True)))
    assert result.plan.waveform_start_seconds == 0.5
    assert beep_seconds(result) == pytest.approx(flash_seconds(result), abs=0.002)
    alone = preprocessing.process(data, recipes.audio(start_seconds=0.5, from_first_frame=True))
    assert beep_seconds(alone) == beep_seconds(result)


def test_joined_transport_streams_stay_in_step():
    result = preprocessing.process(flash_and_beep("mpegts") * 3, with_sound())
    beeps = (result["waveform"].reshape(3, -1) > 0.3).argmax(axis=1) / 16000
    assert beeps == pytest.approx([2, 2, 2], abs=0.002)


@pytest.mark.parametrize(
    ("sampling", "start", "end"),
    [
        (FrameSampling(4), 0, 3),
        (FrameSampling(1), 0, 3),
        (FrameSampling(fps=2, start_seconds=1.01, end_seconds=2.3), 1.01, 2.3),
        (FrameSampling(start_seconds=-5, end_seconds=50), 0, 3),
        (FrameSampling(25, "center_clip"), 1, 2),
        (FrameSampling(5, "first", start_seconds=2), 2, 2.2),
        (FrameSampling(2, "center_clip", fps=2), 1, 2),
        (FrameSampling(9, "first", fps=2, if_short="loop"), 0, 3),
        (FrameSampling(indices=[50, 10, 30]), 0.4, 2.04),
        (recipes.EngineSampling("transformers_qwen2"), 0, 3),
    ],
)
@pytest.mark.parametrize("batch_frames", [1, 100])
@pytest.mark.slow
def test_the_sound_is_that_of_the_frames_range(sampling, start, end, batch_frames):
    batches = list(preprocessing.stream(data := flash_and_beep(), with_sound(sampling), batch_frames))
    waveform = np.concatenate([batch["waveform"] for batch in batches])
    np.testing.assert_array_equal(waveform, reference(data)[round(start * 16000) : round(end * 16000)])
    assert batches[0].plan.waveform_start_seconds == pytest.approx(start)


def test_a_random_clip_has_its_own_sound():
    result = preprocessing.process(flash_and_beep(), with_sound(FrameSampling(10, "random_clip")), seed=3)
    start = result.plan.frame_indices[0] * 640
    np.testing.assert_array_equal(result["waveform"], reference(flash_and_beep())[start : start + 6400])


def test_each_batch_has_the_sound_from_its_first_frame_on():
    for batch in preprocessing.stream(flash_and_beep(), with_sound(), 16):
        assert batch.plan.waveform_start_seconds == pytest.approx(batch["timestamps_seconds"][0])
        assert len(batch["waveform"]) == 640 * len(batch["frames"])


def test_a_held_frame_has_the_sound_of_each_tick():
    data = flash_and_beep("matroska", frames=(0, 72, 73, 74))
    batches = preprocessing.stream(data, with_sound(FrameSampling(fps=1)), 1)
    assert [len(batch["waveform"]) for batch in batches] == [16000] * 3


def test_the_plan_is_that_of_the_result():
    recipe = with_sound(FrameSampling(3, start_seconds=1), sample_rate=8000)
    plan = preprocessing.plan(flash_and_beep(), recipe)
    assert (plan, plan.shapes["waveform"]) == (preprocessing.process(flash_and_beep(), recipe).plan, (16000,))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
def test_a_models_tensors_are_the_same_beside_the_sound(model, name):
    recipe = recipes.from_pretrained(model(name), audio=recipes.audio())
    result, silent = (preprocessing.process(flash_and_beep(), each) for each in (recipe, replace(recipe, audio=None)))
    assert list(result) == [*silent, "waveform"]
    assert all(np.array_equal(result[key], silent[key]) for key in silent)
    np.testing.assert_array_equal(result["waveform"], reference(flash_and_beep())[:48000])


@pytest.mark.parametrize("data", [media.clip(), np.zeros((3, 8, 8, 3), np.uint8)], ids=["file", "pixels"])
def test_a_video_with_no_sound_is_an_error_or_on_request_has_an_empty_waveform(data):
    with pytest.raises(InvalidArgument, match='if_missing="empty"') as caught:
        preprocessing.process(data, with_sound())
    assert caught.value.reason == "NO_AUDIO_STREAM"
    assert preprocessing.process(data, with_sound(if_missing="empty"))["waveform"].shape == (0,)


def test_an_image_gives_its_usual_tensors():
    assert list(preprocessing.process(np.zeros((8, 8, 3), np.uint8), with_sound())) == ["frames"]
