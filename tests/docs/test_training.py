"""The guide to training, to the end of both jobs."""

import shlex

import numpy as np
import pytest
import torch

from patchwire import preprocessing, recipes
from tests.support import media, snippets
from tests.support.datasets import run_here, write
from tests.support.vectors import picture

FINE_TUNING, ONE_BATCH, RECIPE, LOADING = snippets.blocks("training", "python")


@pytest.mark.hub
def test_dinov2_is_fine_tuned_with_the_same_losses_on_a_second_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, kind in enumerate(["cat", "cat", "dog", "dog"]):
        write(tmp_path, {f"pets/{kind}/{number}.jpg": media.encode(picture(240, 320, number), "JPEG")})
    exec(FINE_TUNING + ONE_BATCH, names := {})  # It compares the two runs itself.
    assert len(set(names["losses"])) == 2
    assert np.isfinite(names["losses"]).all()
    assert (names["pixel_values"].shape, len(set(names["boxes"]))) == ((4, 3, 224, 224), 4)


def test_a_folder_of_clips_becomes_batches_for_a_video_model(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clips = {"pan": media.clip(40, 36, 64), "short": media.clip(15, 36, 64), "tall": media.clip(30, 64, 36)}
    for name, data in (clips | {"blink": media.clip(5)}).items():
        write(tmp_path, {f"clips/{name}.mp4": data, f"clips/{name}.txt": f"a {name} clip\n".encode()})
    exec(FINE_TUNING.partition("paths =")[0].replace("from transformers", "# ") + RECIPE, names := {})
    (command,) = snippets.commands("training")
    assert run_here(server, *shlex.split(command.removeprefix("patchwire run"))).exit_code == 0
    exec(LOADING + "    seen += zip(captions, video)", names | {"seen": (seen := [])})

    assert sorted(caption for caption, _ in seen) == [f"a {name} clip" for name in clips]
    for caption, video in seen:
        name = caption.split()[1]
        frames = preprocessing.process(clips[name], "clips.json", seed=recipes.item_seed(0, f"{name}.mp4"))["frames"]
        assert video.shape == (3, 17, *((624, 352) if name == "tall" else (352, 624)))
        assert (video.permute(1, 2, 3, 0) - (torch.from_numpy(frames) / 127.5 - 1)).abs().mean() < 0.03
