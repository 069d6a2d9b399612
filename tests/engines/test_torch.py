"""The collate_fn, in a real DataLoader."""

import io
import pickle
import wave
from dataclasses import replace

import datasets
import numpy as np
import pytest
import torch
import transformers
import webdataset
from PIL import Image
from torch.utils.data import DataLoader

from patchwire import preprocessing, recipes
from patchwire.engines.torch import Collator
from patchwire.recipes.pretrained import from_config
from tests.support import media
from tests.support.calls import failure
from tests.support.vectors import picture

JPEGS = [media.encode(picture(30, 40 + number, number), "JPEG") for number in range(4)]
VIT = from_config({"image_processor_type": "ViTImageProcessor", "size": 16}).as_recipe()
RESULTS = [preprocessing.process(each, VIT) for each in JPEGS]
PIXELS = torch.cat([result.to_torch()["pixel_values"] for result in RESULTS])


def test_a_data_sets_rows_become_a_batch_that_the_model_takes(client):
    rows = datasets.Dataset.from_dict({"image": JPEGS, "labels": [0, 1, 1, 0]})
    rows = rows.cast_column("image", datasets.Image(decode=False))
    (batch,) = DataLoader(rows, batch_size=4, num_workers=1, collate_fn=Collator(VIT, client))
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=16, patch_size=8, **sizes))
    assert torch.equal(batch["pixel_values"], PIXELS)
    assert model(**batch).loss.isfinite()


def test_a_web_data_sets_samples_keep_their_other_fields(tmp_path):
    with webdataset.TarWriter(str(tmp_path / "shard.tar")) as shard:
        for number, data in enumerate(JPEGS):
            shard.write({"__key__": str(number), "jpg": data, "cls": number, **({"txt": "A cat"} if number else {})})
    samples = webdataset.WebDataset(str(tmp_path / "shard.tar"), shardshuffle=False).decode()
    (batch,) = DataLoader(samples, batch_size=4, collate_fn=Collator(VIT))
    assert torch.equal(batch["pixel_values"], PIXELS)
    assert (batch["cls"].tolist(), batch["txt"]) == ([0, 1, 2, 3], [None, "A cat", "A cat", "A cat"])


@pytest.mark.parametrize("items", [JPEGS, RESULTS], ids=["media", "results"])
def test_items_may_be_bare_or_in_rows_or_tuples(items):
    collate = pickle.loads(pickle.dumps(Collator(VIT if items is JPEGS else None)))
    rows = collate([{"jpg": item, "weight": np.float32(0.5)} for item in items])
    first, labels, names = collate([(item, number, "cat") for number, item in enumerate(items)])
    for batch in (collate(items), rows, first):
        assert torch.equal(batch["pixel_values"], PIXELS)
    assert (list(rows), rows["weight"].tolist()) == (["pixel_values", "weight"], [0.5] * 4)
    assert (labels.tolist(), names) == ([0, 1, 2, 3], ["cat"] * 4)


def test_a_batch_is_padded_as_by_the_models_processor():
    processor = transformers.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 16})
    recipe = from_config(processor.to_dict()).as_recipe(resampler="torchvision")
    pictures = [picture(20, 90), picture(50, 50)]
    expected = processor([[Image.fromarray(each)] for each in pictures], return_tensors="pt")
    results = [preprocessing.process(each, recipe) for each in pictures]
    for batch in (Collator(recipe)(pictures), Collator(recipe)(results)):
        assert all(torch.equal(batch[name], expected[name]) for name in expected)
    assert "give the Collator their recipe" in str(failure(Collator(), results))


def test_repeated_axes_are_spelt_out_so_that_the_batch_can_be_pinned():
    (patches,) = Collator(recipes.inkling(scale=None))(JPEGS).values()
    assert (patches.dtype, patches.shape[1], patches.is_contiguous()) == (torch.bfloat16, 2, True)
    # Pinning allocates the same strides and copies, which fails for memory that overlaps itself.
    assert torch.equal(
        torch.empty_strided(patches.shape, patches.stride(), dtype=patches.dtype).copy_(patches), patches
    )


def test_clips_and_samples_gain_an_axis_for_the_batch():
    recipe = recipes.frames(recipes.FrameSampling(5), recipes.Resize((8, 8)))
    clips = [media.clip(), media.clip(20)]
    batch = Collator(recipe)(clips)
    for name in ("frames", "frame_indices"):
        assert np.array_equal(batch[name], [preprocessing.process(clip, recipe)[name] for clip in clips])
    samples = [preprocessing.sample(data, data, buckets=[(8, 8)], text="Snow") for data in JPEGS]
    batch = Collator()(samples)
    assert np.array_equal(batch["target_pixels"], [sample["target_pixels"] for sample in samples])
    assert batch["text"] == ["Snow"] * 4
    assert "if_short" in str(failure(Collator(recipe), [media.clip(), media.clip(3)]))


def test_waveforms_are_padded_with_silence_and_come_with_their_lengths():
    def sound(samples):
        with wave.open(file := io.BytesIO(), "wb") as writer:
            writer.setparams((1, 2, 16000, 0, "NONE", ""))
            writer.writeframes(np.full(samples, 1 << 14, np.int16).tobytes())
        return file.getvalue()

    batch = Collator(recipes.audio())([sound(300), sound(500)])
    assert batch["waveform"].tolist() == [[0.5] * 300 + [0.0] * 200, [0.5] * 500]
    assert batch["waveform_lengths"].tolist() == [300, 500]


@pytest.mark.parametrize("workers", [0, 2])
def test_torchs_seed_repeats_a_run_in_which_every_draw_differs(workers):
    collate = Collator(replace(VIT, resize=recipes.RandomResizedCrop(16), flip=0.5))

    def two_epochs():
        torch.manual_seed(0)
        loader = DataLoader([JPEGS[0]] * 4, batch_size=2, num_workers=workers, collate_fn=collate)
        return torch.cat([batch["pixel_values"] for _ in range(2) for batch in loader])

    pixels = two_epochs()
    assert torch.equal(pixels, two_epochs())
    assert len(pixels.unique(dim=0)) == 8


def test_a_skipped_item_takes_its_label_with_it(client, caplog):
    items = [(JPEGS[0], 10), ({"bytes": JPEGS[1][:-200], "path": "cut.jpg"}, 11), (JPEGS[2], 12)]
    batch, labels = Collator(VIT, client, on_error="skip")(items)
    assert torch.equal(batch["pixel_values"], PIXELS[[0, 2]])
    assert labels.tolist() == [10, 12]
    assert "Skipped item 1: cut.jpg" in caplog.text
    assert failure(Collator(VIT, client), items).reason == "TRUNCATED_MEDIA"
    assert failure(Collator(VIT, client, on_error="skip"), items[1:2]).reason == "TRUNCATED_MEDIA"


@pytest.mark.parametrize(
    ("collate", "item", "message"),
    [
        (Collator(), JPEGS[0], "pass Collator(recipe)"),
        (Collator(), RESULTS[0].to_torch(), "put the Result itself in it"),
        (Collator(), {"a": RESULTS[0], "b": RESULTS[1]}, "Results under 'a' and 'b'"),
        (Collator(VIT), {"jpg": JPEGS[0], "pixel_values": 1}, "rename it"),
    ],
)
def test_items_that_cannot_be_collated_name_the_way_out(collate, item, message):
    assert message in str(failure(collate, [item]))
