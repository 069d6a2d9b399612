"""Ranges whose bounds were rounded, frames that are held, clips that are too short, and the times that models read."""

import functools
import itertools
import json

import numpy as np
import pytest

from patchwire import preprocessing, recipes
from patchwire.errors import InvalidArgument
from patchwire.plan import Timeline
from patchwire.recipes import FrameSampling, sampling
from tests.support import media

FRAMES = list(media.moving_frames(20, 64, 64))


def chosen(times, **options):
    return sampling.choose(FrameSampling(**options), Timeline("it", np.array(times)), None, lambda *_: None)


def sampled(data, *arguments, **options):
    return preprocessing.process(data, recipes.frames(FrameSampling(*arguments, **options)))


def to_ms(seconds):
    return np.round(seconds, 3)


def cut_to_ms(seconds):
    return np.floor(seconds * 1000 + 1e-9) / 1000


@pytest.mark.parametrize("rate", [10, 24000 / 1001, 30, 50, 60000 / 1001, 240])
@pytest.mark.parametrize(
    ("stored", "written"),
    [*itertools.product([np.asarray, to_ms], [float, np.float32, to_ms]), (cut_to_ms, float), (cut_to_ms, np.float32)],
)
def test_an_episode_keeps_its_frames_however_the_times_were_rounded(rate, stored, written):
    for offset in (0, 108_000):
        exact = (offset + np.arange(1000)) / rate
        times = stored(exact)
        for first in (0, 1, 2, 500, 965, 986):
            bounds = {
                "start_seconds": written((offset + first) / rate),
                "end_seconds": written(exact[first] + 14 / rate),
            }
            assert chosen(times, **bounds) == list(range(first, first + 14))
            assert chosen(times, fps=rate, **bounds) == list(range(first, first + 14))


def test_a_bound_between_frames_is_not_moved():
    assert chosen(np.arange(30) / 30, start_seconds=0.102, end_seconds=0.202) == [4, 5, 6]
    assert chosen(np.arange(30) / 2000, start_seconds=0.00125, end_seconds=0.00225) == [3, 4]


def held_at_the_end(codec, container, b_frames):
    """Ten frames a second, and the last is held from 1.9 s to 10 s."""

    def hold(packets):
        for packet in packets:
            packet.duration = int(1 / packet.time_base / 10)
        max(packets, key=lambda packet: packet.pts).duration *= 81
        return packets

    return media.remux(media.video(FRAMES, codec, "nut", rate=10, options={"bf": str(b_frames)}), container, hold)


@pytest.mark.parametrize(
    ("codec", "container", "b_frames"),
    [
        ("libx264", "mp4", 0),
        ("libx264", "mov", 2),
        ("libx264", "matroska", 2),
        ("libvpx", "webm", 0),
        ("mpeg4", "avi", 0),
        ("wmv2", "asf", 0),
    ],
)
def test_the_last_frame_lasts_for_its_real_duration(codec, container, b_frames):
    data = held_at_the_end(codec, container, b_frames)
    result = sampled(data, fps=1)
    assert result["frame_indices"].tolist() == [0, 10, *[19] * 8]
    assert (result.plan.duration_seconds, result.plan.frame_rate) == pytest.approx((10, 2))
    assert sampled(data, fps=1, start_seconds=5, end_seconds=8)["frame_indices"].tolist() == [19] * 3


@functools.cache
def idle(container="mp4", first_tick=0):
    """Ten frames a second, with nothing new from 0.9 s to 9 s."""
    ticks = [first_tick + tick for tick in (*range(10), *range(90, 100))]
    return media.video(FRAMES, container=container, rate=10, ticks=ticks)


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts", "flv"])
@pytest.mark.parametrize(
    ("options", "indices"),
    [
        ({"fps": 1, "start_seconds": 3, "end_seconds": 6}, [9, 9, 9]),
        ({"fps": 2, "start_seconds": 8.25}, [9, 9, 12, 17]),
        ({"fps": 1, "start_seconds": 0.55, "end_seconds": 3}, [5, 9, 9]),
        ({"start_seconds": 3, "end_seconds": 6}, [9]),
        ({"start_seconds": 3, "end_seconds": 9.2}, [10, 11]),
    ],
)
def test_a_range_that_starts_inside_a_held_frame(container, options, indices):
    assert sampled(idle(container), from_first_frame=True, **options)["frame_indices"].tolist() == indices


def test_times_can_count_from_the_first_frame(client):
    data = idle("mpegts", first_tick=50_000)
    rule = FrameSampling(start_seconds=0.2, end_seconds=0.5, from_first_frame=True)
    result = client.process(data, recipes.frames(rule))
    assert result["timestamps_seconds"].tolist() == pytest.approx([0.2, 0.3, 0.4])
    assert (result.plan.duration_seconds, result.plan.frame_rate) == pytest.approx((10, 2))
    with pytest.raises(InvalidArgument, match="set from_first_frame=True"):
        sampled(data, start_seconds=0.2, end_seconds=0.5)


def test_the_plan_times_a_raw_stream_but_not_an_array():
    plan = preprocessing.plan(media.video(FRAMES, container="h264", rate=10), "frames")
    assert (plan.duration_seconds, plan.frame_rate, plan.has_sound) == (2, 10, False)
    plan = preprocessing.plan(np.stack(FRAMES), "frames")
    assert (plan.duration_seconds, plan.frame_rate) == (None, None)


@pytest.mark.parametrize("mode", ["first", "center_clip", "random_clip", "uniform"])
def test_a_clip_that_is_too_short(mode, client):
    data = media.video(FRAMES[:3])

    def process(if_short):
        return client.process(data, recipes.frames(FrameSampling(5, mode, if_short=if_short)))

    short = process("warn")
    assert short["frame_indices"].tolist() == [0, 1, 2]
    assert short.warnings[0].startswith("num_frames is 5, but the clip is too short and gives 3: set if_short")
    for if_short, indices in ("repeat_last", [0, 1, 2, 2, 2]), ("loop", [0, 1, 2, 0, 1]):
        result = process(if_short)
        assert (result["frame_indices"].tolist(), result.warnings) == (indices, ())
        assert np.array_equal(result["frames"], short["frames"][indices])
    with pytest.raises(InvalidArgument, match="has 3 frames to choose from, but 5 are needed"):
        process("refuse")
    assert sampled(data, 3, mode, if_short="refuse").warnings == ()


def test_a_loop_streams_and_is_read_from_a_file(tmp_path):
    (path := tmp_path / "loop.toml").write_text('preset = "frames"\n[sampling]\nnum_frames = 9\nif_short = "loop"\n')
    batches = preprocessing.stream(media.video(FRAMES[:4], container="h264"), path, 3)
    assert [batch.plan.frame_indices for batch in batches] == [(0, 1, 2), (3, 0, 1), (2, 3, 0)]


def test_orbit_views_loop_or_are_refused_only_if_there_are_too_few_for_the_views():
    assert chosen([0, 1], num_frames=9, mode="uniform_dup4", if_short="loop") == [0, 1, 1, 1, 1, 0, 0, 0, 0]
    assert chosen([0, 1], num_frames=5, mode="uniform_dup4", if_short="refuse") == [0, 1, 1, 1, 1]
    with pytest.raises(InvalidArgument, match="but 3 are needed"):
        chosen([0, 1], num_frames=9, mode="uniform_dup4", if_short="refuse")


@pytest.fixture
def model(tmp_path):
    def recipe(processor, sampling=None, **settings):
        config = {"image_processor_type": "Qwen2VLImageProcessor", "video_processor_type": processor, **settings}
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
        return recipes.from_pretrained(tmp_path, sampling=sampling)

    return recipe


@pytest.mark.parametrize(
    ("processor", "labels"),
    [("Qwen3VLVideoProcessor", [0.05, 0.85, 9.05]), ("Glm4vVideoProcessor", [0, 0.8, 9])],
)
@pytest.mark.parametrize(("container", "first_tick"), [("mp4", 0), ("mpegts", 700)])
def test_labels_are_real_times_where_the_caller_samples(model, processor, labels, container, first_tick):
    recipe = model(processor, FrameSampling(indices=[0, 1, 8, 9, 10, 11]), processor_class="Qwen3VLProcessor")
    assert preprocessing.process(idle(container, first_tick), recipe)["timestamps"].tolist() == pytest.approx(labels)


def test_a_models_own_rule_keeps_the_average_rate(model):
    recipe = model("Qwen3VLVideoProcessor", processor_class="Qwen3VLProcessor", do_sample_frames=False)
    data = media.video(FRAMES, rate=10, ticks=[*range(10), *range(90, 100)], options={"bf": "0"})
    assert preprocessing.process(data, recipe)["timestamps"].tolist() == [step + 0.25 for step in range(10)]


@pytest.mark.parametrize(
    ("rule", "seconds"),
    [
        (FrameSampling(4), 1),
        (FrameSampling(4, "first"), 0.2),
        (FrameSampling(fps=5, start_seconds=1), 0.4),
        (FrameSampling(indices=[2, 5, 8, 11]), 0.6),
    ],
)
def test_a_time_step_lasts_as_long_as_its_frames_are_apart(model, rule, seconds):
    recipe = model("Qwen2VLVideoProcessor", rule, processor_class="Qwen2_5_VLProcessor")
    result = preprocessing.process(media.video(FRAMES, rate=10), recipe)
    assert result["second_per_grid_ts"].tolist() == pytest.approx([seconds])
