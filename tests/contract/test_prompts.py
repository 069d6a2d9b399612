"""Several pictures as one result. The tests of families compare each one's with transformers."""

import numpy as np
import pytest

from patchwire import preprocessing, recipes
from patchwire.errors import InvalidArgument
from patchwire.internal import arrays
from tests.support import media, models, vectors

SMALL, WIDE = vectors.picture(56, 56), vectors.picture(56, 112)


@pytest.fixture(params=["service", "in process"])
def process_prompt(request, client):
    return client.process_prompt if request.param == "service" else preprocessing.process_prompt


@pytest.fixture
def qwen(tmp_path):
    return recipes.from_pretrained(models.folder(tmp_path, "qwen2_vl"), dtype="bfloat16")


def test_a_prompt_has_all_of_its_pictures_patches_and_tokens(process_prompt, qwen):
    result, parts = process_prompt([SMALL, WIDE], qwen), [preprocessing.process(each, qwen) for each in (SMALL, WIDE)]
    assert (result["image_grid_thw"].tolist(), result.plan.num_tokens) == ([[1, 4, 4], [1, 4, 8]], 12)
    assert np.array_equal(result["pixel_values"], np.concatenate([part["pixel_values"] for part in parts]))


def test_a_repeated_axis_stays_stored_once(process_prompt):
    (spec,) = process_prompt([SMALL, WIDE], recipes.inkling(scale=None)).plan.tensors
    assert (spec.shape, spec.stored_shape) == ((10, 2, 40, 40, 3), (10, 1, 40, 40, 3))


def test_parts_are_padded_at_their_ends():
    joined = arrays.joined([np.ones((1, 1, 2)), np.full((2, 2, 1), 2.0)], padding=-1)
    assert joined.tolist() == [[[1, 1], [-1, -1]], [[2, -1], [2, -1]], [[2, -1], [2, -1]]]


@pytest.mark.parametrize(
    ("items", "words"),
    [
        ([], "empty"),
        (b"\xff\xd8", "must be a list"),
        ([SMALL, b"<html>"], "HTML"),
        ([SMALL, media.clip(4)], "images and videos"),
    ],
)
def test_bad_input_is_refused(process_prompt, qwen, items, words):
    with pytest.raises(InvalidArgument, match=words):
        process_prompt(items, qwen)
