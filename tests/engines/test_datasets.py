"""Hugging Face's datasets, WebDataset and the DataLoader, each the real one."""

import pickle
import traceback
from dataclasses import replace

import datasets
import numpy as np
import pytest
import webdataset
from torch.utils.data import DataLoader

from patchwire import preprocessing
from patchwire.client import Client
from patchwire.errors import InvalidArgument
from patchwire.recipes.pretrained import from_config
from tests.support import media
from tests.support.calls import failure
from tests.support.vectors import picture

JPEGS = [media.encode(picture(30, 40, number), "JPEG") for number in range(4)]
EXPECTED = [preprocessing.process(each, "frames") for each in JPEGS]


@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize("stored", ["bytes", "path"])
def test_a_data_sets_rows_are_media(client, tmp_path, stored, decode):
    for number, data in enumerate(JPEGS):
        (tmp_path / f"{number}.jpg").write_bytes(data)
    files = JPEGS if stored == "bytes" else [str(tmp_path / f"{number}.jpg") for number in range(4)]
    rows = datasets.Dataset.from_dict({"image": files, "label": range(4)})
    rows = rows.cast_column("image", datasets.Image(decode=decode))
    assert list(client.process_many(rows["image"], "frames")) == EXPECTED
    assert list(client.process_many(rows, "frames")) == EXPECTED


def test_a_video_column_is_media_once_it_is_not_decoded():
    rows = datasets.Dataset.from_dict({"video": [media.clip()]}).cast_column("video", datasets.Video())
    assert "Video(decode=False)" in str(failure(preprocessing.process, rows[0]["video"], "frames"))
    rows = rows.cast_column("video", datasets.Video(decode=False))
    assert preprocessing.process(rows[0], "frames") == preprocessing.process(media.clip(), "frames")


@pytest.mark.parametrize("decoder", [None, "pil", "rgb8"])
def test_a_web_data_sets_samples_are_media(client, tmp_path, decoder):
    with webdataset.TarWriter(str(tmp_path / "shard.tar")) as shard:
        for number, data in enumerate(JPEGS):
            shard.write({"__key__": f"cats/{number}", "jpg": data, "txt": "A cat", "cls": number})
    samples = webdataset.WebDataset(str(tmp_path / "shard.tar"), shardshuffle=False)
    assert list(client.process_many(samples.decode(decoder) if decoder else samples, "frames")) == EXPECTED


@pytest.mark.parametrize("is_served", [False, True])
def test_an_error_keeps_its_reason_across_a_data_loaders_worker(client, is_served):
    def load(data):
        return client.process(data, "frames", request_id="mine") if is_served else preprocessing.process(data, "frames")

    loaded = iter(DataLoader([JPEGS[0][:-200], JPEGS[1]], batch_size=None, num_workers=1, collate_fn=load))
    with pytest.raises(InvalidArgument, match="truncated") as caught:
        next(loaded)
    assert list(loaded) == [EXPECTED[1]]
    assert (caught.value.reason, caught.value.request_id) == ("TRUNCATED_MEDIA", "mine" if is_served else "")


def test_outside_a_worker_an_error_has_no_note():
    error = pickle.loads(pickle.dumps(failure(preprocessing.process, b"", "frames")))
    assert traceback.format_exception_only(error) == [f"patchwire.errors.InvalidArgument: {error}\n"]
    assert error.reason == "EMPTY_MEDIA"


def test_map_finds_its_cache_again_with_another_private_client(tmp_path):
    rows = datasets.Dataset.from_dict({"image": JPEGS}).cast_column("image", datasets.Image(decode=False))
    rows.save_to_disk(tmp_path)

    def mapped(client, flip, **options):
        recipe = replace(from_config({"image_processor_type": "ConvNextImageProcessor"}).as_recipe(), flip=flip)
        return datasets.load_from_disk(tmp_path).map(
            lambda row: {"corner": client.process(row, recipe)["pixel_values"][0, :, 0, 0]}, **options
        )

    with Client(workers=1) as first, Client(workers=1) as second:
        made, other = mapped(first, 0.0, num_proc=2), mapped(first, 1.0)
        assert pickle.loads(pickle.dumps(second)).address == second.address
    again = mapped(second, 0.0, num_proc=2)  # It is closed, so only the cache can answer.
    assert again.cache_files == made.cache_files
    assert not np.array_equal(list(made["corner"]), list(other["corner"]))
