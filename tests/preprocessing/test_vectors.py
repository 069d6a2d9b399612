"""Every recorded answer, through the real server on both transports."""

import functools

import numpy as np
import pytest

from patchwire import recipes
from patchwire.client.transport import _views
from tests.support import media, vectors

PATCHES, BUCKETS, SAMPLING = map(vectors.load, ("patches", "buckets", "sampling"))


@functools.cache
def png(height, width, k):
    return media.encode(vectors.picture(height, width, k))


@functools.cache
def blank_png(height, width):
    return media.encode(np.zeros((height, width), bool))


@functools.cache
def numbered_clip(total):
    return media.lossless(vectors.picture(8, 8, index) for index in range(total))


@pytest.mark.parametrize("case", PATCHES["patches"], ids=lambda case: f"{case['image']}-{case['scale']}")
@pytest.mark.parametrize("cut_by", ["client", "server"])
def test_patches_are_the_references_bytes(each_transport, case, cut_by, monkeypatch):
    if cut_by == "server":
        monkeypatch.setattr(_views, "vector_kernels", lambda: None)
    recipe = recipes.inkling(case["patch_size"], case["scale"], case["max_long_edge"])
    result = each_transport.process(png(*case["image"]), recipe)
    assert result.transport == each_transport.transport
    assert vectors.digest(result["vision_patches_bthwc"]) == case["patches"]
    assert result.plan == each_transport.plan(png(*case["image"]), recipe)
    assert result.plan.num_tokens == case["patches"]["shape"][0]


def test_scaled_sizes_are_the_references(each_transport):
    for case in PATCHES["scaled_size"]:
        recipe = recipes.inkling(1, case["scale"], case["max_long_edge"])
        plan = each_transport.plan(blank_png(*case["size"]), recipe)
        height, width = case["result"]
        assert (plan.output_size, plan.num_tokens) == ((height, width), height * (width + 1)), case


@pytest.mark.parametrize(("name", "buckets"), [("image", recipes.IMAGE_BUCKETS), ("video", recipes.VIDEO_BUCKETS)])
def test_one_picture_gets_the_references_bucket(each_transport, name, buckets):
    cases = [case for case in BUCKETS["choice"] if case["source"] == case["target"]]
    assert cases
    for case in cases:
        result = each_transport.process(blank_png(*case["source"]), recipes.frames(resize=recipes.Cover(buckets)))
        assert list(result["frames"].shape[1:3]) == case[name], case


@pytest.mark.parametrize(
    ("resize", "case"),
    [(recipes.Cover, case) for case in BUCKETS["cover"]] + [(recipes.Fit, case) for case in BUCKETS["fit"]],
)
def test_cover_and_fit_are_the_references_bytes(each_transport, resize, case):
    result = each_transport.process(png(*case["image"]), recipes.frames(resize=resize([case["to"]])))
    (frame,) = result["frames"]
    assert vectors.digest(frame) == case["result"]


def test_sampling_takes_the_references_frames(each_transport):
    for case in SAMPLING["indices"]:
        sampling = recipes.FrameSampling(case["num_frames"], case["mode"], window=case["window"], seed=case["seed"])
        result = each_transport.process(numbered_clip(case["total"]), recipes.frames(sampling))
        assert result["frame_indices"].tolist() == case["indices"], case
        assert np.array_equal(result["frames"], [vectors.picture(8, 8, index) for index in case["indices"]]), case
        assert result["timestamps_seconds"] == pytest.approx(np.array(case["indices"]) / 25)
