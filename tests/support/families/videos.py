"""One row for each video processor, and what transformers makes of a file with it."""

import json
from fractions import Fraction

import torch
import transformers

from patchwire import recipes
from patchwire.recipes.pretrained import from_config
from tests.support.families.drawing import Between, Row, as_tensors

RATES = [1, 3, 12, 25, 30, 60, Fraction(30000, 1001), Fraction(24000, 1001)]
_MOSTLY_ON = [True, True, True, False]
_FPS = [0.5, 1, 2, 3.5, 7.3, 12]
_MERGED = {
    "size": [{"shortest_edge": Between(1, 9000), "longest_edge": Between(9000, 90_000)}],
    "patch_size": [2, 4, 14],
    "merge_size": [1, 2],
    "temporal_patch_size": [1, 2, 2, 3],
    "do_sample_frames": _MOSTLY_ON,
}
_QWEN = _MERGED | {
    "min_frames": [Between(1, 6)],
    "max_frames": [Between(6, 30), 768],
    "cap_pixels_per_frame": [True, False],
    "max_video_tokens": [Between(1, 60), Between(60, 200_000)],
}


class OneCount(Row):
    """For a processor that takes `fps` or `num_frames`, and not both."""

    def draw(self, random):
        settings = super().draw(random)
        del settings[random.choice(["fps", "num_frames"])]
        return settings


ROWS = {
    "Qwen2VLVideoProcessor": OneCount(**_QWEN, fps=_FPS, num_frames=[Between(2, 9)]),
    "Qwen3VLVideoProcessor": OneCount(**_QWEN, fps=_FPS, num_frames=[Between(2, 9)]),
}


def both(name, settings, **own):
    """transformers' processor, and the recipe for what it would save."""
    processor = getattr(transformers, name)(**json.loads(json.dumps(settings)))
    if isinstance(ROWS[name], OneCount) and settings.keys() & {"fps", "num_frames"}:
        # Its constructor cannot unset a default, and its call refuses that beside the other.
        processor.fps, processor.num_frames = settings.get("fps"), settings.get("num_frames")
    config = json.loads(processor.to_json_string()) | own
    return processor, recipes.parts.assemble(from_config(config))


def by_transformers(processor, *videos):
    """Its tensors for files or arrays, and their metadata."""
    videos = [each if hasattr(each, "shape") else str(each) for each in videos]
    found = dict(processor(videos, return_tensors="pt", return_metadata=True))
    metadata = found.pop("video_metadata")
    tensors = as_tensors(found)
    if hasattr(ROWS[type(processor).__name__], "times"):
        for each in metadata:
            each.fps = each.fps or 24
        times = [time for each in metadata for time in ROWS[type(processor).__name__].times(processor, each)]
        tensors["timestamps"] = torch.tensor(times, dtype=torch.float64)
    return tensors, metadata
