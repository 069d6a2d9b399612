"""Presets that a server is started with."""

import asyncio
import json

import pytest

from patchwire import preprocessing, recipes
from patchwire.client import AsyncClient, Client
from patchwire.errors import InvalidArgument
from tests.support import media, models, vectors
from tests.support.servers import patchwire, serve

PNG = media.encode(vectors.picture(60, 90))
CONFIG = {"image_processor_type": "ConvNextImageProcessor", "size": 32}


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    """A server, and what each of its presets should be."""
    folder = tmp_path_factory.mktemp("presets")
    qwen, convnext = models.folder(folder, "qwen3_vl"), models.folder(folder, "convnext", {models.IMAGE: CONFIG})
    recipes.save(clip := recipes.frames(recipes.FrameSampling(3)), folder / "clip.json")
    given = {"Qwen-3": qwen, "config": convnext / models.IMAGE, "clip": folder / "clip.json"}
    expected = {"qwen_3": recipes.from_pretrained(qwen), "config": recipes.from_pretrained(convnext), "clip": clip}
    with serve("--workers", 1, *(f"--recipe={name}={path}" for name, path in given.items())) as server:
        yield server, expected


def test_info_lists_them(named):
    with Client(named[0].address) as client:
        assert client.info().presets == ("inkling", "frames", "audio", "qwen_3", "config", "clip")


@pytest.mark.parametrize("name", ["Qwen-3", "config", "clip"])
def test_the_sdk_takes_their_names(named, name):
    server, expected = named
    wanted = preprocessing.process(PNG, expected[name.lower().replace("-", "_")])
    with Client(server.address) as client:
        assert [client.process(PNG, name), *client.process_many([PNG], name), *client.stream(PNG, name)] == [wanted] * 3
        assert client.plan(PNG, name) == wanted.plan


def test_the_async_sdk_takes_their_names(named):
    async def run():
        async with AsyncClient(named[0].address) as client:
            return await client.process_prompt([PNG, PNG], "config")

    assert asyncio.run(run()) == preprocessing.process_prompt([PNG, PNG], named[1]["config"])


def test_an_unknown_name_lists_the_servers(named):
    with (
        Client(named[0].address) as client,
        pytest.raises(InvalidArgument, match=r"config, clip \(did you mean 'clip'"),
    ):
        client.process(PNG, "clipp")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("clip.json", "NAME=MODEL_OR_FILE"),
        ("a b.c=frames", "letters, digits"),
        ("Frames=inkling", "there is a preset frames already"),
        ("mine=gone.json", "cannot read the recipe gone.json"),
        ("mine=./gone", "a folder that exists"),
        ("mine=fuyu.json", "its image processor is FuyuImageProcessor"),
    ],
)
def test_a_wrong_one_stops_the_start(value, words, tmp_path):
    (tmp_path / "fuyu.json").write_text(json.dumps({"image_processor_type": "FuyuImageProcessor"}))
    done = patchwire("serve", "--listen", "127.0.0.1:0", "--recipe", value, cwd=tmp_path)
    assert (done.returncode, words in done.stderr) == (1, True), done.stderr
