"""A model's recipe gives the bytes of its own image processor, on both of transformers' backends."""

import io
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2.functional import resize
from transformers import AutoImageProcessor

from patchwire import preprocessing, recipes
from patchwire.client.transport import _views
from patchwire.errors import InvalidArgument
from patchwire.preprocessing import kernels as _kernels
from tests.support import media, models, vectors
from tests.support.floats import assert_same

FAMILIES = ["qwen2_vl", "qwen3_vl", *models.FIXED_SIZE]
each_backend = pytest.mark.parametrize(("resampler", "backend"), [("torchvision", "torchvision"), ("pillow", "pil")])


def noise(random, height, width):
    return random.integers(0, 256, (height, width, 3), np.uint8)


@pytest.mark.parametrize("kernels", _kernels.available().values(), ids=_kernels.available())
@pytest.mark.parametrize("filter", ["bilinear", "bicubic", "lanczos"])
def test_the_torchvision_resampler_equals_torchvision_for_any_size(kernels, filter, monkeypatch):
    monkeypatch.setattr(_kernels, "selected", lambda: kernels)
    random = np.random.default_rng(len(filter))
    sizes = [random.integers(1, random.choice([8, 70, 400]), 4).tolist() for _ in range(150)]
    for height, width, *size in [*sizes, (3000, 9, 2, 40), (9, 5000, 30, 1), (1, 1, 50, 60), (64, 64, 32, 128)]:
        if size == [1, 1]:
            continue  # torch fails an assertion of its own there.
        pixels = noise(random, height, width)
        expected = resize(torch.from_numpy(pixels).permute(2, 0, 1).contiguous(), size, InterpolationMode(filter))
        recipe = recipes.frames(resize=recipes.Resize(size, filter), resampler="torchvision")
        (frame,) = preprocessing.process(pixels, recipe)["frames"]
        assert np.array_equal(frame, expected.permute(1, 2, 0)), (height, width, size)


@each_backend
@pytest.mark.parametrize("name", FAMILIES)
def test_any_size_gives_the_processors_bytes(model, name, resampler, backend):
    processor = AutoImageProcessor.from_pretrained(model(name), backend=backend)
    recipe, random = recipes.from_pretrained(model(name), resampler), np.random.default_rng(len(name))
    sizes = [random.integers(4, random.choice([60, 700]), 2).tolist() for _ in range(25)]
    for size in [*sizes, (1, 1), (224, 224), (256, 257), (42, 70), (14, 2800), (1080, 1920)]:
        pixels = noise(random, *size)
        result = preprocessing.process(pixels, recipe)
        assert_same(result, processor(Image.fromarray(pixels), return_tensors="pt"), size)
        assert preprocessing.plan(pixels, recipe) == result.plan


@each_backend
@pytest.mark.parametrize("name", FAMILIES)
def test_the_corpus_photos_give_the_processors_bytes(model, client, name, resampler, backend):
    if "PATCHWIRE_CORPUS" not in os.environ:
        pytest.skip("PATCHWIRE_CORPUS is not set")
    # Whole, the largest photo is 300 MB of Qwen patches, which one model is enough to show.
    options = {"max_pixels": 2_000_000} if name == "qwen3_vl" else {}
    processor = AutoImageProcessor.from_pretrained(model(name), backend=backend, **options)
    recipe = recipes.from_pretrained(model(name), resampler, **options)
    photos = sorted(Path(os.environ["PATCHWIRE_CORPUS"], "photos").iterdir())
    assert photos
    for path in photos:
        expected = processor(ImageOps.exif_transpose(Image.open(path)), return_tensors="pt")
        assert_same(client.process(path, recipe), expected, path.name)


@pytest.mark.parametrize("name", ["qwen2_vl", "dinov2"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "uint8"])
@pytest.mark.parametrize("laid_out_by", ["client", "worker"])
def test_each_dtype_is_the_processors_output_cast_or_raw(model, each_transport, monkeypatch, name, dtype, laid_out_by):
    if laid_out_by == "worker":
        monkeypatch.setattr(_views, "vector_kernels", lambda: None)
    data, is_raw = media.encode(vectors.picture(301, 450), "JPEG"), dtype == "uint8"
    processor = AutoImageProcessor.from_pretrained(model(name), do_rescale=not is_raw, do_normalize=not is_raw)
    expected = processor(Image.open(io.BytesIO(data)), return_tensors="pt").to(
        getattr(torch, "float32" if is_raw else dtype)
    )
    recipe = recipes.from_pretrained(model(name), dtype=dtype)
    result = each_transport.process(data, recipe)
    assert_same(result, expected)
    assert (result.normalized, result.fingerprint) == (not is_raw, recipe.fingerprint)


OPTIONS = [
    ("siglip", {"do_rescale": False}),
    ("siglip", {"do_normalize": False}),
    ("siglip", {"do_normalize": False, "do_rescale": False}),
    ("siglip", {"do_resize": False}),
    ("siglip", {"size": 96, "resample": 1}),
    ("siglip", {"size": [40, 72], "resample": 2, "image_mean": 0.25, "image_std": 3}),
    ("vit", {"size": {"height": 51, "width": 80}, "do_center_crop": True, "crop_size": [32, 33]}),
    ("vit", {"rescale_factor": 1 / 127.5, "image_mean": [1, 1, 1], "image_std": [0.3, 0.7, 1.1]}),
    ("clip", {"size": {"shortest_edge": 99}, "do_center_crop": False}),
    ("clip", {"size": 65, "crop_size": 64, "do_pad": False}),
    ("qwen2_vl", {"min_pixels": 200_000}),
    ("qwen2_vl", {"max_pixels": 9000, "patch_size": 5, "merge_size": 3, "temporal_patch_size": 1}),
    ("qwen3_vl", {"size": {"shortest_edge": 1024, "longest_edge": 5000}, "temporal_patch_size": 3, "resample": 2}),
]


@each_backend
@pytest.mark.parametrize(("name", "options"), OPTIONS)
def test_settings_mean_what_they_do_in_transformers(model, tmp_path, name, options, resampler, backend):
    """As overrides, and as transformers saves them."""
    processor = AutoImageProcessor.from_pretrained(model(name), backend=backend, **options)
    processor.save_pretrained(tmp_path)
    pixels = noise(np.random.default_rng(0), 123, 217)
    expected = processor(Image.fromarray(pixels), return_tensors="pt")
    for recipe in (
        recipes.from_pretrained(model(name), resampler, **options),
        recipes.from_pretrained(tmp_path, resampler),
    ):
        assert_same(preprocessing.process(pixels, recipe), expected)


@each_backend
def test_any_mean_and_deviation_are_rounded_in_the_backends_order(model, resampler, backend):
    random, greys = np.random.default_rng(1), np.repeat(np.arange(256, dtype=np.uint8), 3).reshape(16, 16, 3)
    processor = AutoImageProcessor.from_pretrained(model("siglip"), backend=backend)
    for _ in range(50):
        options = {"image_mean": random.random(3).tolist(), "image_std": (random.random(3) + 0.01).tolist()}
        options |= {"rescale_factor": 1 / int(random.choice([255, 256, 127])), "do_resize": False}
        result = preprocessing.process(greys, recipes.from_pretrained(model("siglip"), resampler, **options))
        assert_same(result, processor(Image.fromarray(greys), return_tensors="pt", **options), options)


def test_transparency_is_composited_as_transformers_does(model):
    values, alphas = np.mgrid[:256, :256].astype(np.uint8)
    image = Image.fromarray(np.dstack([values, 255 - values, values // 3, alphas]))
    expected = AutoImageProcessor.from_pretrained(model("siglip"))(image, do_resize=False, return_tensors="pt")
    assert_same(
        preprocessing.process(media.encode(image), recipes.from_pretrained(model("siglip"), do_resize=False)), expected
    )


def test_what_the_processor_refuses_is_refused(model):
    sliver = vectors.picture(2, 402)
    with pytest.raises(ValueError, match="aspect ratio"):
        AutoImageProcessor.from_pretrained(model("qwen2_vl"))(Image.fromarray(sliver))
    with pytest.raises(InvalidArgument, match="2×402, but this model takes no shape beyond 200 to 1"):
        preprocessing.plan(sliver, recipes.from_pretrained(model("qwen2_vl")))


@pytest.mark.parametrize(("name", "tokens"), [("qwen2_vl", 39 * 69), ("vit", 196), ("clip", 49), ("siglip", None)])
def test_a_plan_counts_tokens_from_the_header_alone(model, client, name, tokens):
    header = media.encode(vectors.picture(1080, 1920), "JPEG")[:2000]
    assert client.plan(header, recipes.from_pretrained(model(name))).num_tokens == tokens
