"""Data sets' rows and decoded pictures as media. tests/engines/test_torch.py has the real libraries' rows."""

import numpy as np
import pytest
from PIL import Image, ImageCms

from patchwire import preprocessing, recipes
from patchwire.client import Client
from patchwire.recipes import Decode
from tests.support import media
from tests.support.calls import failure
from tests.support.vectors import picture

PIXELS = picture(20, 30)
PNG = media.encode(PIXELS)
LARGE = np.tile(np.random.default_rng(0).integers(0, 256, (50, 70, 4), np.uint8), (20, 15, 1))
SMALLER = recipes.Resize((40, 30))


@pytest.mark.parametrize(
    "row",
    [
        {"bytes": PNG, "path": None},
        {"bytes": PNG, "path": "not/on/this/machine.png"},
        {"bytes": PNG},
        {"image": {"bytes": PNG, "path": "a.png"}, "label": 3, "ts": 1.5},
        {"image": Image.fromarray(PIXELS), "text": "a.png"},
        {"__key__": "a", "__url__": "shard.tar", "png": PNG, "txt": b"A cat", "cls": b"1", "json": b"{}"},
        {"__key__": "a", "left.JPEG": PNG, "webp": None},
        {"__key__": "a", "jpg": PIXELS},
    ],
)
def test_a_row_gives_what_its_media_does(row, client):
    assert np.array_equal(client.process(row, "frames")["frames"], [PIXELS])
    assert np.array_equal(preprocessing.process([row, row], "frames")["frames"], [PIXELS] * 2)


def test_a_row_with_no_bytes_is_read_from_its_path(tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    result = preprocessing.process({"bytes": None, "path": str(tmp_path / "a.png")}, "frames")
    assert np.array_equal(result["frames"], [PIXELS])


@pytest.mark.parametrize(
    ("row", "reason", "message"),
    [
        ({"bytes": None, "path": None}, "EMPTY_MEDIA", "neither bytes nor a path"),
        ({"bytes": b"", "path": "cats/1.png"}, "EMPTY_MEDIA", "cats/1.png is empty"),
        ({"bytes": None, "path": "hf://datasets/a/1.png"}, "INVALID_MEDIA", "never downloads"),
        ({"__key__": "cats/1", "png": PNG[:200]}, "TRUNCATED_MEDIA", "cats/1.png"),
        ({"__key__": "1", "jpg": PNG, "mask.png": PNG}, "INVALID_MEDIA", "sample 1 has media under 'jpg', 'mask.png'"),
        ({"__key__": "1", "txt": b"A cat"}, "INVALID_MEDIA", "its keys are '__key__', 'txt'"),
        ({}, "INVALID_MEDIA", "its keys are none"),
    ],
)
def test_a_bad_row_is_named(row, reason, message, client):
    error = failure(client.process, row, "frames")
    assert error.reason == reason
    assert message in str(error)


def test_one_row_is_not_taken_for_many(client):
    assert "put it in a list" in str(failure(client.process_many, {"bytes": PNG, "path": None}, "frames"))


def large(mode, orientation=1):
    image = Image.fromarray(LARGE).convert(mode)
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    image.info["icc_profile"] = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    image.getexif()[0x0112] = orientation
    return image


@pytest.mark.parametrize(
    ("mode", "orientation", "decode"),
    [
        ("RGB", 1, Decode()),
        ("RGB", 6, Decode()),
        ("RGB", 6, Decode(apply_orientation=False, convert_icc=True)),
        ("RGBA", 3, Decode(background=(9, 80, 200))),
        ("RGBA", 1, Decode(composite_transparency=False)),
        ("LA", 8, Decode()),
    ],
)
def test_a_large_pillow_image_stays_in_process_and_gives_the_servers_result(mode, orientation, decode, client, server):
    image, recipe = large(mode, orientation), recipes.frames(resize=SMALLER, decode=decode)
    kept = client.process(image, recipe, request_id="mine")
    with Client(server.address, "stream") as sending:
        sent = sending.process(image, recipe)
    assert (kept.transport, kept.request_id, sent.transport) == ("in_process", "mine", "stream")
    assert kept == sent
    assert (kept.plan.steps, kept.plan.source_size) == (sent.plan.steps, sent.plan.source_size)


def test_a_sample_of_large_pillow_images_stays_in_process(client):
    image = Image.fromarray(LARGE[..., :3])
    kept = client.sample(image, {"image": image}, buckets=iter([(16, 16)]), flip=1, text="Snow")
    assert (kept.transport, kept.text) == ("in_process", "Snow")
    assert kept == client.sample(LARGE[..., :3], LARGE[..., :3], buckets=[(16, 16)], flip=1)


def test_a_batch_of_large_pillow_images_stays_in_process(client):
    recipe, pixels = recipes.frames(resize=recipes.RandomResizedCrop(8)), LARGE[..., :3]
    kept = client.process_batch([{"image": Image.fromarray(pixels)}, Image.fromarray(pixels)], recipe, 5)
    assert kept.transport == "in_process"
    assert kept == client.process_batch([pixels, pixels], recipe, 5)


def test_a_small_pillow_image_goes_to_the_server(client):
    assert client.process(Image.fromarray(PIXELS), "frames").transport != "in_process"


def test_work_in_process_keeps_the_calls_timeout_and_the_clients_end(server):
    image = Image.fromarray(LARGE)
    with Client(server.address) as client:
        assert failure(client.process, image, "frames", timeout=0).code == "DEADLINE_EXCEEDED"
    assert failure(client.process, image, "frames").reason == "CLIENT_CLOSED"
