"""uint8 frames, for diffusion models and for training."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from patchwire.plan import Layout, Plan, Resampler, Source
from patchwire.recipes.augmentation import Resizing
from patchwire.recipes.recipe import Decode, Family, Recipe, Sampling, placed


@dataclass(frozen=True, slots=True)
class Frames(Family):
    """Lays pictures out as `frames`, uint8 [F, H, W, 3]."""

    takes_any_video: ClassVar = True

    def plan_with(self, recipe: Recipe, source: Source) -> Plan:
        pixels = Layout.pixels([placed(recipe, source)])
        if (video := source.video) is None:
            return Plan({"frames": pixels})
        indices = np.array(video.indices, np.int64)
        return Plan({"frames": pixels, "frame_indices": indices, "timestamps_seconds": video.seconds})


def frames(
    sampling: Sampling | None = None,
    resize: Resizing | None = None,
    *,
    resampler: Resampler = "pillow",
    decode: Decode | None = None,
    flip: float = 0.0,
    audio: Recipe | None = None,
) -> Recipe:
    """uint8 frames; for a video also `frame_indices` and `timestamps_seconds`. `flip` is the chance of a mirror.

    With `audio=recipes.audio()`, a video also gives the `waveform` of its frames' time range.
    """
    decode = Decode() if decode is None else decode
    return Recipe(
        Frames(), resize=resize, sampling=sampling, resampler=resampler, decode=decode, flip=flip, audio=audio
    )
