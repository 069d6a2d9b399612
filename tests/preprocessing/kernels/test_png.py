"""Seeded fuzzing: the fast way to decode a PNG gives what Pillow's does, for sound files and damaged ones."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from patchwire import preprocessing, recipes
from patchwire.errors import PatchwireError
from patchwire.preprocessing import kernels as _kernels
from patchwire.preprocessing.decode.image import png
from patchwire.preprocessing.kernels import _native
from patchwire.recipes import Decode
from tests.support.fuzzing import ROUNDS, SEED
from tests.support.media import encode
from tests.support.vectors import picture

KERNELS = _kernels.available()
PLAIN = KERNELS.pop("plain")
CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
RULES = [
    Decode(),
    Decode(background=(9, 130, 200)),
    Decode(apply_orientation=False, composite_transparency=False),
    Decode(convert_icc=True),
]
TURNED = b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0"
EXTRAS = [
    (b"eXIf", TURNED),
    (b"tEXt", b"Comment\0text"),
    (b"tEXt", b"transparency\0text"),
    (b"tEXt", b"interlace\0text"),
    (b"zTXt", b"Comment\0\x01no such method"),
    (b"tIME", bytes(7)),
    (b"tRNS", bytes(6)),
    (b"gAMA", b""),
    (b"iCCP", b"name\0\0" + zlib.compress(b"junk")),
    (b"PLTE", bytes(range(30))),
    (b"acTL", struct.pack(">II", 1, 0)),
    (b"fcTL", struct.pack(">5I2H2B", 0, 1, 1, 0, 0, 1, 1, 0, 0)),
    (b"IDAT", b""),
    (b"prVt", b"private"),
]


@pytest.fixture(params=KERNELS)
def kernels(request):
    return KERNELS[request.param]


@pytest.fixture
def fast_decodes(monkeypatch):
    """Whether each try at the fast way gave pixels."""
    tries, decode = [], png.decode

    def counted(*arguments):
        tries.append((pixels := decode(*arguments)) is not None)
        return pixels

    monkeypatch.setattr(png, "decode", counted)
    return tries


def any_rows(random, channels):
    """From noise to nearly all zeros, as a screenshot's are."""
    height, width = random.integers(1, 12), random.integers(1, random.choice([20, 150]))
    rows = random.choice([np.arange(256), np.resize([0, 1, 2, 254, 255], 256)]).astype(np.uint8)
    rows = random.choice(rows, (height, 1 + width * channels))
    rows *= random.random(rows.shape) < random.choice([1, 0.1, 0.01])
    rows[:, 0] = random.choice([0, 1, 2, 3, 4, 4, 4], height)
    return rows


def any_png(random, is_damaged):
    def happens():
        return is_damaged and random.random() < 0.15

    def spoiled(data):
        data, at = bytearray(data), random.integers(len(data))
        data[at] ^= 1 << random.integers(8)
        return bytes(data[: at if random.random() < 0.3 else None])

    colour_type = int(random.choice(list(CHANNELS)))
    rows = any_rows(random, CHANNELS[colour_type])
    header = struct.pack(">II5B", rows[0, 1:].size // CHANNELS[colour_type], len(rows), 8, colour_type, 0, 0, 0)
    if happens():  # Not a side's high bytes, which make a picture that takes Pillow seconds.
        at = random.choice([3, *range(7, 13)])
        header = header[:at] + spoiled(header[at : at + 1]) + header[at + 1 :]
    chunks = [(b"IHDR", header)]
    if colour_type == 3:
        chunks.append((b"PLTE", random.bytes(random.integers(800) if happens() else 3 * random.integers(1, 257))))
        alphas = [b"\xff\xff\0", random.bytes(random.integers(1, 300 if happens() else 257))]
        chunks += [(b"tRNS", alphas[random.integers(2)])] * int(random.integers(2))
    chunks += EXTRAS[:1] * int(random.random() < 0.2)
    if happens():
        rows[random.integers(len(rows)), 0] = random.integers(5, 256)
    data = rows.tobytes() + bytes(9 * happens())
    stream = zlib.compress(spoiled(data) if happens() else data, random.integers(10)) + bytes(5 * happens())
    stream, step = spoiled(stream) if happens() else stream, int(random.choice([7, 200, 8192]))
    chunks += [(b"IDAT", stream[at : at + step]) for at in range(0, len(stream), step)]
    chunks += EXTRAS[: random.integers(3)]
    while happens() or happens():
        chunks.insert(random.choice([1, len(chunks), len(chunks) // 2]), EXTRAS[random.integers(len(EXTRAS))])
    file = b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I4s", len(data), kind) + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in [*chunks, (b"IEND", b"")]
    )
    return spoiled(file) if happens() else file


def outcome(data, rules, kernels):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_kernels, "selected", lambda: kernels)
        patch.setattr(png, "_MIN_PIXELS", 0)
        try:
            result = preprocessing.process(data, recipes.frames(decode=rules))
        except PatchwireError as error:
            return error.reason, str(error)
    return result["frames"].tobytes(), result.plan


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_unfilter_equals_pillow_for_any_rows(kernels, channels):
    random = np.random.default_rng([channels, SEED])
    for _ in range(ROUNDS):
        expected = (rows := any_rows(random, channels)).copy()
        assert kernels.unfilter(rows, channels)
        PLAIN.unfilter(expected, channels)
        assert np.array_equal(rows, expected), rows.shape


@pytest.mark.parametrize("background", [b"", b"\xff\xff\xff", b"\0\x7f\xc9"])
@pytest.mark.parametrize("channels", [2, 4])
def test_flatten_equals_pillow_for_every_value_and_alpha(kernels, channels, background):
    alpha, values = np.indices((256, 256), np.uint8)
    for width in (256, *range(1, 20)):
        samples = np.dstack([values, ~values, values * 7, alpha][-channels:])[:, :width].copy()
        found, expected = np.empty((256, width, 3), np.uint8), np.empty((256, width, 3), np.uint8)
        kernels.flatten(samples, found, background)
        PLAIN.flatten(samples, expected, background)
        assert np.array_equal(found, expected), width


def test_a_sound_png_takes_the_fast_way_and_gives_pillows_result(kernels, fast_decodes):
    random = np.random.default_rng([5, SEED])
    for number in range(ROUNDS):
        data, rules = any_png(random, is_damaged=False), RULES[number % 4]
        assert outcome(data, rules, kernels) == outcome(data, rules, PLAIN), number
    assert fast_decodes == [True] * ROUNDS


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_png_gives_pillows_pixels_warnings_or_error(kernels, fast_decodes):
    random = np.random.default_rng([len(kernels.name), SEED])
    for number in range(ROUNDS * 10 // 3):
        data, rules = any_png(random, is_damaged=True), RULES[number % 4]
        assert outcome(data, rules, kernels) == outcome(data, rules, PLAIN), number
    assert min(fast_decodes.count(True), fast_decodes.count(False)) > 100


def test_without_libdeflate_pillow_decodes(monkeypatch, fast_decodes):
    monkeypatch.setattr(png, "_has_libdeflate", lambda: False)
    assert np.array_equal(preprocessing.process(encode(picture(40, 50)), "frames")["frames"][0], picture(40, 50))
    assert fast_decodes == []


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF", "HEIF", None])
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "LA", "L", "P"])
def test_a_picture_of_several_strips_is_pillows_paste_on_the_background(format, mode):
    import pillow_heif

    pillow_heif.register_heif_opener()
    pixels = picture(401, 347)
    image = Image.fromarray(np.dstack([pixels, pixels[::-1, :, 0]])).convert(mode)
    if format:
        data = encode(image, format, **({"enc_params": {"preset": "ultrafast"}} if format == "HEIF" else {}))
        image = Image.open(io.BytesIO(data))
    expected = Image.new("RGB", image.size, RULES[1].background)
    expected.paste(image.convert("RGBA"), mask=image.convert("RGBA"))
    found = preprocessing.process(data if format else image, recipes.frames(decode=RULES[1]))["frames"][0]
    assert np.array_equal(found, expected)


def test_the_extension_refuses_samples_that_do_not_fit():
    rows, pixels, rgba = np.zeros((2, 7), np.uint8), np.zeros((8, 8, 3), np.uint8), np.zeros((8, 8, 4), np.uint8)
    for call, message in [
        (lambda: _native.unfilter(rows, 4, 0), "rows must be"),
        (lambda: _native.unfilter(rows, 0, 0), "rows must be"),
        (lambda: _native.unfilter(rows, 6, 0), "rows must be"),
        (lambda: _native.unfilter(rows[0], 1, 0), "rows must be"),
        (lambda: _native.unfilter(rows[:, :4], 3, 0), "contiguous"),
        (lambda: _native.flatten(rgba[:7], pixels, b"", 0), "samples must be"),
        (lambda: _native.flatten(rgba[:, ::-1], pixels, b"", 0), "samples must be"),
        (lambda: _native.flatten(pixels, pixels, b"", 0), "samples must be"),
        (lambda: _native.flatten(rgba, pixels, b"\0", 0), "background"),
        (lambda: _native.flatten(rgba[..., :1].copy(), pixels, bytes(3), 0), "256 colours"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
