"""A resampler equals the Pillow release that it is named for, whichever is installed."""

import os
import subprocess
import sys

import numpy as np
import pytest

from patchwire import preprocessing, recipes
from tests.support import vectors

RESIZE_WITH_PILLOW = """
import sys, numpy as np, PIL
from PIL import Image
assert PIL.__version__ == sys.argv[1]
given, results = np.load(sys.argv[2]), []
for number, (height, width, filter) in enumerate(given["cases"]):
    image = Image.fromarray(given[f"arr_{number}"])
    results.append(np.asarray(image.resize((int(width), int(height)), Image.Resampling[filter.upper()])))
np.savez(sys.argv[3], *results)
"""


def cases():
    random = np.random.default_rng(5)
    sizes = [(*random.integers(1, 200, 2), *random.integers(1, 200, 2)) for _ in range(240)]
    # On each side of both releases' rules for the order of the passes.
    sizes += [(height, 4, 150, new_width) for height in (399, 400, 401) for new_width in (3, 9)]
    sizes += [(401, 4, 500, 9), (1, 1, 5, 7), (5, 7, 1, 1), *((100, 100, height, 90) for height in (79, 80, 81))]
    for number, (height, width, *new) in enumerate(sizes):
        filter = ("bilinear", "bicubic", "lanczos")[number % 3]
        yield random.integers(0, 256, (height, width, 3), np.uint8), (*map(int, new), filter)


@pytest.mark.install
@pytest.mark.parametrize(("resampler", "release"), [("pillow", "13.0.0"), ("pillow12", "12.3.0")])
def test_a_resampler_equals_its_pillow_release(resampler, release, tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "-qq", "--no-deps", "--no-compile", "--target", tmp_path / "pillow"]
    subprocess.run([*pip, f"pillow=={release}"], check=True)
    pictures, targets = zip(*cases(), strict=True)
    np.savez(tmp_path / "given.npz", *pictures, cases=np.array(targets))
    command = [sys.executable, "-c", RESIZE_WITH_PILLOW, release, tmp_path / "given.npz", tmp_path / "expected.npz"]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(tmp_path / "pillow")})

    expected = np.load(tmp_path / "expected.npz")
    for number, (pixels, (*size, filter)) in enumerate(zip(pictures, targets, strict=True)):
        recipe = recipes.frames(resize=recipes.Resize(size, filter), resampler=resampler)
        (frame,) = preprocessing.process(pixels, recipe)["frames"]
        assert np.array_equal(frame, expected[f"arr_{number}"]), (pixels.shape, size, filter)


def test_covering_a_sliver_computes_only_what_the_crop_keeps():
    # Resized whole, it would be 480 by 96 million.
    sliver = np.broadcast_to(np.uint8([10, 20, 30]), (1, 200_000, 3))
    (frame,) = preprocessing.process(sliver, recipes.frames(resize=recipes.Cover([(480, 480)])))["frames"]
    assert frame.shape == (480, 480, 3)
    assert (frame == [10, 20, 30]).all()


def test_a_tie_goes_to_the_earlier_bucket():
    for buckets in ([(100, 50), (100, 150)], [(100, 150), (100, 50)]):
        plan = preprocessing.plan(vectors.picture(30, 30), recipes.frames(resize=recipes.Fit(buckets)))
        assert plan.output_size == buckets[0]
