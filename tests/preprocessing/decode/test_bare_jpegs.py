"""A JPEG whose header has nothing to interpret is opened without Pillow, and nothing else about it changes."""

import random

import pytest
from PIL import Image, ImageCms

from patchwire import preprocessing, recipes
from patchwire.errors import PatchwireError
from patchwire.internal.inputs import Payload
from patchwire.preprocessing.decode.image import jpeg
from tests.support import media
from tests.support.vectors import picture

PIXELS = picture(50, 70)
BARE = media.encode(PIXELS, "JPEG")


def turned():
    (exif := Image.Exif())[274] = 6
    return exif


def outcome(data, recipe):
    try:
        result = preprocessing.process(data, recipe, seed=0)
    except PatchwireError as error:
        return error.reason
    return result, result.plan


@pytest.mark.parametrize(
    ("options", "is_420"),
    [
        ({}, True),
        ({"subsampling": "4:4:4"}, False),
        ({"subsampling": "4:2:2", "optimize": True}, False),
        ({"comment": "A cat", "restart_marker_rows": 1}, True),
    ],
)
def test_the_header_gives_the_size_and_the_sampling(options, is_420):
    assert jpeg.read_bare_header(Payload.of(media.encode(PIXELS, "JPEG", **options))) == ((50, 70), is_420)


@pytest.mark.parametrize(
    "data",
    [
        media.encode(PIXELS, "JPEG", exif=turned()),
        media.encode(PIXELS, "JPEG", xmp=b'tiff:Orientation="6"'),
        media.encode(PIXELS, "JPEG", icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()),
        media.encode(PIXELS, "JPEG", progressive=True),
        media.encode(PIXELS, "JPEG", keep_rgb=True),
        media.encode(PIXELS, "JPEG", comment="long" * 600),
        media.encode(PIXELS[..., 0], "JPEG"),
    ],
    ids=["EXIF", "XMP", "ICC", "progressive", "Adobe", "long", "grey"],
)
def test_any_other_header_is_left_to_pillow(data):
    assert jpeg.read_bare_header(Payload.of(data)) is None


@pytest.mark.parametrize(
    "recipe",
    ["frames", recipes.frames(resize=recipes.Resize((8, 8)), decode=recipes.Decode(draft=True))],
    ids=["whole", "draft"],
)
def test_a_damaged_header_has_the_same_outcome_either_way(recipe, monkeypatch):
    draw, end = random.Random(0), BARE.index(b"\xff\xda") + 14
    files = [BARE, *(BARE[:length] for length in (*range(3, end, 7), *range(end - 14, end + 2)))]
    for at in (*range(3, 200), *range(end - 14, end)):
        files.append(BARE[:at] + bytes([BARE[at] ^ 1 << draw.randrange(8)]) + BARE[at + 1 :])
    found = [outcome(data, recipe) for data in files]
    monkeypatch.setattr(jpeg, "read_bare_header", lambda source: None)
    assert found == [outcome(data, recipe) for data in files]
