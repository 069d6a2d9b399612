"""Qwen's video recipes give transformers' frames, patches, grids and times."""

import io
from fractions import Fraction

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoProcessor, AutoVideoProcessor
from transformers.video_utils import VideoMetadata

from patchwire import preprocessing, recipes
from patchwire.client.transport import _views
from patchwire.errors import InvalidArgument
from patchwire.plan import Timeline
from patchwire.recipes import engine_sampling
from patchwire.recipes.recipe import plan_again
from tests.support import media, models
from tests.support.floats import assert_same


def by_transformers(folder, video, **options):
    processor = AutoProcessor.from_pretrained(folder)
    found = processor(
        text=models.A_VIDEO,
        videos=[video],
        return_metadata=True,
        return_tensors="pt",
        **options,
    )
    expected = {
        name: found[name] for name in ("pixel_values_videos", "video_grid_thw", "second_per_grid_ts") if name in found
    }
    (metadata,) = found["video_metadata"]
    indices = [int(index) for index in metadata.frames_indices][: found["video_grid_thw"][0, 0] * 2]
    if hasattr(processor, "_calculate_timestamps"):
        expected["timestamps"] = torch.tensor(
            processor._calculate_timestamps(indices.copy(), metadata.fps), dtype=torch.float64
        )
    return expected, int((found["input_ids"] == processor.video_token_id).sum())


CLIPS = {"odd": (31, 48, 64, 25), "long": (150, 90, 50, Fraction(30000, 1001)), "short": (3, 20, 24, 12)}


@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize("name", models.QWEN)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample_frames": True, "fps": 3.5},
        {"do_sample_frames": False, "size": {"shortest_edge": 2000, "longest_edge": 4000}},
        {"cap_pixels_per_frame": True, "max_video_tokens": 3, "size": {"shortest_edge": 900, "longest_edge": 400_000}},
    ],
    ids=["as saved", "fps", "size", "capped"],
)
def test_a_video_gives_the_processors_tensors(model, name, clip, options, tmp_path):
    *shape, rate = CLIPS[clip]
    data = media.video(media.moving_frames(*shape), rate=rate)
    (path := tmp_path / "clip.mp4").write_bytes(data)
    expected, tokens = by_transformers(model(name), str(path), **options)
    # The saved min_pixels and max_pixels would win over a size.
    recipe = recipes.from_pretrained(
        model(name), video_options=options | ({"min_pixels": None, "max_pixels": None} if "size" in options else {})
    )
    result = preprocessing.process(data, recipe)
    assert_same(result, expected)
    assert (result.plan.num_tokens, preprocessing.plan(data, recipe)) == (tokens, result.plan)


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen3_vl"])
def test_the_transformers_rule_equals_its_code_for_any_length_and_rate(model, name):
    processor, random = AutoVideoProcessor.from_pretrained(model(name)), np.random.default_rng(2)
    rule = f"transformers_{name[:5]}"
    for _ in range(3000):
        total, rate = (
            int(random.integers(2, random.choice([40, 3000, 300_000]))),
            float(random.choice([12, 25, 29.97, 60])),
        )
        asked = {"fps": float(random.choice([0.5, 2, 7.3, 100]))}
        if random.random() < 0.3:
            asked = {"num_frames": int(random.integers(2, min(total, 900) + 1)) // 2 * 2}
        expected = processor.sample_frames(VideoMetadata(total, rate), **asked).tolist()
        # Its rounding can add one index past the end, on which the decode then fails.
        expected = sorted({min(index, total - 1) for index in expected})
        video = Timeline("", np.empty(total), header_rate=rate)
        assert engine_sampling.choose(recipes.EngineSampling(rule, **asked), video, 2) == expected, (total, asked)


def planned_size(recipe, frames, height, width):
    return plan_again(recipe, recipes.Size(height, width), range(frames)).size


@pytest.mark.parametrize(
    ("rule", "size"), [("transformers", (992, 1760)), ("vllm", (992, 1760)), ("sglang", (1088, 1920))]
)
def test_an_odd_count_of_frames_is_rounded_up_except_by_sglangs_transformers(model, rule, size):
    assert planned_size(recipes.from_pretrained(model("qwen3_vl"), frame_rule=rule), 13, 1080, 1920) == size


@pytest.mark.parametrize("newer", [{}, {"shortest_edge": 9, "longest_edge": 99}])
def test_a_budget_that_is_repeated_inside_size_is_read_from_outside_it(model, tmp_path, newer):
    saved = models.QWEN["qwen2_vl"][models.IMAGE]
    repeated = saved | {"size": newer | {key: saved[key] for key in ("min_pixels", "max_pixels")}}
    folder = models.folder(tmp_path, "repeated", {models.IMAGE: repeated})
    assert recipes.from_pretrained(folder) == recipes.from_pretrained(model("qwen2_vl"))


def test_each_engine_takes_other_frames(model):
    def frames(name, rule):
        recipe = recipes.from_pretrained(model(name), frame_rule=rule)
        return preprocessing.plan(media.clip(90), recipe).frame_indices

    assert frames("qwen2_vl", "transformers") == tuple(range(90))
    assert frames("qwen2_vl", "vllm") == (0, 15, 30, 45, 60, 75)
    assert frames("qwen3_vl", "transformers") == frames("qwen3_vl", "vllm") == (0, 15, 30, 44, 59, 74, 89)
    assert frames("qwen2_vl", "sglang") == frames("qwen3_vl", "sglang") == (0, 17, 35, 53, 71, 89)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
def test_frames_with_no_times_count_as_24_a_second_with_a_warning(model, name):
    frames = np.array(list(media.moving_frames(60)))
    result = preprocessing.process(frames, recipes.from_pretrained(model(name)))
    assert_same(result, by_transformers(model(name), frames)[0])
    assert result.warnings == ("the frames have no times, so they count as 24 a second",)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize("laid_out_by", ["client", "worker"])
def test_the_service_gives_the_same_whole_and_in_batches(model, each_transport, monkeypatch, name, laid_out_by):
    if laid_out_by == "worker":
        monkeypatch.setattr(_views, "vector_kernels", lambda: None)
    options = {"size": {"shortest_edge": 100, "longest_edge": 20_000}, "image_mean": 0.1}
    recipe = recipes.from_pretrained(model(name), sampling=recipes.FrameSampling(11), video_options=options)
    whole = preprocessing.process(media.clip(), recipe)
    assert each_transport.process(media.clip(), recipe) == whole
    batches = list(each_transport.stream(media.clip(), recipe, batch_frames=5))
    assert [batch["video_grid_thw"][0, 0] for batch in batches] == [2, 2, 2]
    for key in {"pixel_values_videos", "timestamps"} & {*whole}:
        assert np.array_equal(np.concatenate([batch[key] for batch in batches]), whole[key])
    assert all(np.array_equal(batch.get("second_per_grid_ts"), whole.get("second_per_grid_ts")) for batch in batches)
    assert {batch.fingerprint for batch in batches} == {recipe.fingerprint}


def test_an_animation_is_a_picture_unless_the_video_recipe_is_used(model):
    first, *rest = map(Image.fromarray, media.moving_frames(6))
    data, recipe = (
        media.encode(first, save_all=True, append_images=rest, duration=250),
        recipes.from_pretrained(model("qwen3_vl")),
    )
    assert "image_grid_thw" in preprocessing.process(data, recipe)
    assert preprocessing.process(data, recipe.video)["timestamps"].tolist() == [0.25, 1.0]


def test_a_fixed_size_model_takes_a_video_only_with_a_sampling(model, client):
    with pytest.raises(InvalidArgument, match="give the recipe a sampling"):
        client.process(media.clip(), recipes.from_pretrained(model("clip")))
    result = client.process(
        media.clip(), recipes.from_pretrained(model("clip"), sampling=recipes.FrameSampling(indices=[7, 2, 7]))
    )
    frames = [media.decode_in_sequence(media.clip())[0][index] for index in (7, 2, 7)]
    assert_same(result, AutoImageProcessor.from_pretrained(model("clip"))(frames, return_tensors="pt"))
    assert result.plan.num_tokens == 3 * 49


def test_a_video_that_changes_size_is_laid_out_at_its_first(model):
    data = b"".join(media.video(media.moving_frames(4, *size), container="mpegts") for size in ((48, 64), (80, 48)))
    recipe = recipes.from_pretrained(model("qwen2_vl"))
    frames = preprocessing.process(io.BytesIO(data), recipes.frames(resampler="torchvision"))["frames"]
    assert (len(frames), preprocessing.process(data, recipe)) == (8, preprocessing.process(frames, recipe))


@pytest.mark.parametrize(
    ("name", "options", "frames", "words"),
    [
        ("qwen3_vl", {}, 1, "gives 1 frame, but this model takes 2 or more"),
        ("qwen2_vl", {"frame_rule": "sglang"}, 1, "takes 2 frames, but the media has 1"),
        ("qwen2_vl", {"num_frames": 8}, 5, "takes 8 frames, but the media has 5"),
        ("qwen2_vl", {"max_tokens": 2}, 5, "max_tokens is 2, but the media takes 3"),
    ],
)
def test_a_video_that_the_model_cannot_take_is_refused(model, name, options, frames, words):
    with pytest.raises(InvalidArgument, match=words):
        preprocessing.process(media.clip(frames), recipes.from_pretrained(model(name), **options))
