"""Tensors that only some pictures have, on every way out of patchwire."""

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from patchwire import preprocessing, recipes
from patchwire.client import Client
from patchwire.engines.ray import Preprocess
from patchwire.recipes.families.deepseek_ocr2 import DeepseekOcr2ImageProcessor
from patchwire.recipes.families.step3 import Step3p7ImageProcessor
from tests.support import media
from tests.support.servers import patchwire, serve
from tests.support.vectors import picture

LOCAL = "pixel_values_local"
WHOLE, TILED = media.encode(picture(40, 41)), media.encode(picture(40, 200))
FAMILIES = [DeepseekOcr2ImageProcessor(size=56, tile_size=48), Step3p7ImageProcessor(size=56, patch_size=48)]


@pytest.fixture(params=FAMILIES, ids=lambda family: family.models)
def recipe(request):
    return request.param.as_recipe(resampler="torchvision")


@pytest.fixture(scope="module")
def caching_server():
    with serve("--workers", 1, cache=True) as running:
        yield running


def test_each_picture_of_a_stream_has_its_own_tensors(recipe, each_transport):
    files = [WHOLE, TILED, WHOLE]
    results = [*each_transport.process_many(files, recipe)]
    assert [LOCAL in result for result in results] == [False, True, False]
    assert results == [preprocessing.process(data, recipe) for data in files]


@pytest.mark.parametrize("transport", ["stream", "shared_memory"])
@pytest.mark.parametrize("data", [WHOLE, TILED], ids=["whole", "tiled"])
def test_the_cache_gives_the_same_tensors(recipe, data, transport, caching_server):
    with Client(caching_server.address, transport=transport) as client:
        *_, last = (client.process(data, recipe) for _ in range(3))
        assert last.cached
        assert last == preprocessing.process(data, recipe)


@pytest.mark.slow
def test_run_saves_and_previews_what_each_picture_has(recipe, server, tmp_path):
    files = {"whole": WHOLE, "tiled": TILED}
    for name, data in files.items():
        (tmp_path / f"{name}.png").write_bytes(data)
    recipes.save(recipe, tmp_path / "recipe.json")
    flags = "--recipe", "recipe.json", "--out", "out", "--preview", "--server", server.address
    done = patchwire("run", "whole.png", "tiled.png", *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    for name, data in files.items():
        saved = safetensors.numpy.load_file(tmp_path / f"out/{name}.png.safetensors")
        np.testing.assert_equal(saved, dict(preprocessing.process(data, recipe)))
    whole, tiled = (Image.open(tmp_path / f"out/{name}.png.preview.png").size for name in files)
    assert whole == (56, 56)
    assert min(tiled) > 2 * 48


@pytest.mark.parametrize(
    "family", [*FAMILIES, Step3p7ImageProcessor(size=256, max_image_size=256, patch_size=48)], ids=range(3)
)
def test_a_ray_block_has_the_same_columns_whatever_its_pictures(family):
    stage = Preprocess(recipe := family.as_recipe())
    whole, tiled = (stage({"bytes": np.array([data], object)}) for data in (WHOLE, TILED))
    assert list(whole) == list(tiled)
    assert whole[LOCAL][0].shape == (0, 0, 0, 0)
    np.testing.assert_array_equal(tiled[LOCAL][0], preprocessing.process(TILED, recipe)[LOCAL])
