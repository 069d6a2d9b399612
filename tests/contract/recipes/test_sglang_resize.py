"""SGLang's first resize of video, without SGLang. `make test-sglang` holds it to the engine itself."""

import numpy as np
import pytest

from patchwire import preprocessing, recipes
from patchwire.recipes.recipe import plan_again
from tests.support import media, models


def as_in_sglang(folder, least=128 * 28 * 28, **arguments):
    options = {"sglang_size": {"shortest_edge": least}}
    return recipes.from_pretrained(folder, frame_rule="sglang", video_options=options, **arguments)


@pytest.mark.parametrize(("frames", "tokens"), [(60, 30 * 20 * 36), (768, 384 * 12 * 23)])
def test_a_1080p_video_has_sglangs_count_of_tokens(tmp_path, frames, tokens):
    assert (
        plan_again(as_in_sglang(models.folder(tmp_path, "qwen2_5_vl")), recipes.Size(1080, 1920), range(frames)).tokens
        == tokens
    )


@pytest.mark.slow
def test_the_frames_are_resized_in_floats_and_then_by_the_processor(tmp_path, each_transport):
    import torch
    from torchvision.transforms.functional import resize
    from transformers import AutoVideoProcessor

    frames = np.random.default_rng(0).integers(0, 256, (4, 90, 170, 3), np.uint8)
    first = resize(torch.from_numpy(frames).permute(0, 3, 1, 2), (84, 168))
    expected = AutoVideoProcessor.from_pretrained(models.folder(tmp_path, "qwen3_vl"))(
        first, do_sample_frames=False, return_tensors="pt"
    )
    result = each_transport.process(media.lossless(frames), as_in_sglang(models.folder(tmp_path, "qwen3_vl"), 784))
    assert torch.equal(result.to_torch()["pixel_values_videos"], expected["pixel_values_videos"])


def test_a_recipe_with_it_survives_a_file(tmp_path):
    recipes.save(recipe := as_in_sglang(models.folder(tmp_path, "qwen2_vl"), max_tokens=50), tmp_path / "recipe.json")
    assert recipes.load(tmp_path / "recipe.json") == recipe
    assert preprocessing.plan(media.clip(), recipe).num_tokens <= 50
