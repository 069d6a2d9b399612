"""Sound as a mono waveform, for speech and omni models."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Literal, get_args

from patchwire.internal import checks
from patchwire.recipes.recipe import Decode, Family, Recipe, Rules

IfMissing = Literal["error", "empty"]

MIN_RATE, MAX_RATE = 1000, 768_000
"""Of files and of waveforms. A resampler's filter grows with the ratio between the two."""


@dataclass(frozen=True, slots=True)
class Waveform(Family):
    """Gives `waveform`, mono float32 [samples]. The fields are the arguments of `audio`."""

    is_for_sound: ClassVar = True

    sample_rate: int = 16000
    start_seconds: float | None = None
    end_seconds: float | None = None
    _: KW_ONLY
    if_missing: IfMissing = "error"
    from_first_frame: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "sample_rate", checks.whole("sample_rate", self.sample_rate, MIN_RATE, MAX_RATE))
        object.__setattr__(self, "if_missing", checks.choice("if_missing", self.if_missing, get_args(IfMissing)))
        checks.switch("from_first_frame", self.from_first_frame)
        for name in ("start_seconds", "end_seconds"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, checks.finite(name, value))
        start, end = self.start_seconds, self.end_seconds
        if start is not None and end is not None and end <= start:
            raise checks.refuse("end_seconds", end, f"it must be after start_seconds, which is {start}")

    @property
    def has_own_times(self) -> bool:
        return (self.start_seconds, self.end_seconds) != (None, None) or self.from_first_frame

    def rules_for(self, recipe: Recipe) -> Rules:
        rule = "a waveform has no pictures: leave it out, or give a video's recipe audio=recipes.audio()"
        for name in ("resize", "sampling", "crop", "max_tokens", "video", "audio"):
            yield name, getattr(recipe, name) is not None, rule
        yield "flip", bool(recipe.flip), rule
        yield "resampler", recipe.resampler != "pillow", rule
        yield "decode", recipe.decode != Decode(), rule


def audio(
    sample_rate: int = 16000,
    start_seconds: float | None = None,
    end_seconds: float | None = None,
    *,
    if_missing: IfMissing = "error",
    from_first_frame: bool = False,
) -> Recipe:
    """`waveform`, mono float32 [samples], from a sound file or a video. It is also a video recipe's `audio=`.

    Args:
        sample_rate: Samples a second.
        start_seconds: Where the waveform starts. A sound file's times count from its first sample, and a video's are
            those of its frames.
        end_seconds: Where it ends, unless the sound ends before.
        if_missing: What a file gives that has no sound, or none in the range: an "error" or an "empty" waveform.
        from_first_frame: Counts a video's times from its first frame, and not on the container's clock.

    Raises:
        InvalidArgument: A value is out of range.
    """
    return Recipe(
        Waveform(sample_rate, start_seconds, end_seconds, if_missing=if_missing, from_first_frame=from_first_frame)
    )
