"""The description of which frames to take from a video."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass

from patchwire.errors import InvalidArgument
from patchwire.internal import checks

MODES = ("first", "center_clip", "random_clip", "uniform", "uniform_dup4")
RULES = ("transformers_qwen2", "transformers_qwen3", "vllm_qwen2", "vllm_qwen3", "sglang")


@dataclass(frozen=True, slots=True)
class FrameSampling:
    """`start_seconds`, `end_seconds` and `fps` narrow the video; `mode` takes `num_frames` of what is left.

    With no `num_frames` all of it is taken. `indices` names the frames itself, and stands alone.
    """

    num_frames: int | None = None
    mode: str = "uniform"
    _: KW_ONLY
    window: int | None = None
    seed: int | None = None
    fps: float | None = None
    indices: Sequence[int] | None = None
    start_seconds: float | None = None
    end_seconds: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "mode", checks.choice("mode", self.mode, MODES))
        object.__setattr__(self, "seed", checks.seed(self.seed))
        for name, check in (
            ("num_frames", checks.whole),
            ("window", checks.whole),
            ("fps", checks.positive),
            ("indices", _checked_indices),
            ("start_seconds", checks.finite),
            ("end_seconds", checks.finite),
        ):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, check(name, value))
        self._check_together()

    @property
    def is_random(self) -> bool:
        return self.mode in ("random_clip", "uniform_dup4")

    @property
    def is_timed(self) -> bool:
        return (self.fps, self.start_seconds, self.end_seconds) != (None, None, None)

    def _check_together(self) -> None:
        if self.indices is not None and (self.num_frames or self.is_timed or self.mode != "uniform"):
            raise InvalidArgument(
                "indices names the frames itself: leave out num_frames, mode, fps, start_seconds and end_seconds",
                "INVALID_RECIPE",
            )
        if self.mode == "uniform_dup4":
            require_4n_plus_1(self.num_frames, "uniform_dup4")
        elif self.window is not None:
            rule = f"only uniform_dup4 has a window and mode is {self.mode!r}: leave it out"
            raise checks.refuse("window", self.window, rule)
        start, end = self.start_seconds, self.end_seconds
        if start is not None and end is not None and end <= start:
            raise checks.refuse("end_seconds", end, f"it must be after start_seconds, which is {start}")


@dataclass(frozen=True, slots=True)
class EngineSampling:
    """Takes the frames that transformers, vLLM or SGLang would for a Qwen model. Each has a rule of its own."""

    rule: str
    _: KW_ONLY
    fps: float | None = None
    """2, unless `num_frames` is given."""
    num_frames: int | None = None
    min_frames: int = 4
    max_frames: int = 768

    def __post_init__(self) -> None:
        object.__setattr__(self, "rule", checks.choice("rule", self.rule, RULES))
        for name in ("min_frames", "max_frames", *(() if self.num_frames is None else ("num_frames",))):
            object.__setattr__(self, name, checks.whole(name, getattr(self, name), high=1 << 24))
        if self.num_frames is None:
            object.__setattr__(self, "fps", checks.positive("fps", 2 if self.fps is None else self.fps))
        elif self.fps is not None or self.rule.startswith("vllm"):
            rule = "vLLM goes by fps alone" if self.fps is None else "fps is given too: leave one out"
            raise checks.refuse("num_frames", self.num_frames, rule)


Sampling = FrameSampling | EngineSampling


def require_4n_plus_1(num_frames: int | None, needed_by: str, name: str = "num_frames") -> None:
    if num_frames is None:
        raise checks.refuse(name, None, f"{needed_by} needs 4n+1 frames: use 5, 9, 13 or the like")
    if num_frames % 4 != 1:
        below = num_frames - (num_frames - 1) % 4
        raise checks.refuse(name, num_frames, f"{needed_by} needs 4n+1: use {below} or {below + 4}")


def _checked_indices(name: str, value: object) -> tuple[int, ...]:
    indices = list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else []
    if not indices:
        raise checks.refuse(name, value, "it must be a list of one or more frame numbers, such as [0, 8, 16]")
    return tuple(checks.whole("a frame index", index, low=0) for index in indices)
