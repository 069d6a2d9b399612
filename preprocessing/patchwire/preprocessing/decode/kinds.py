"""The two kinds of media, as the chain sees them."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field

from patchwire.preprocessing._sampling import Times
from patchwire.preprocessing.kernels.interface import Pixels, Ycbcr
from patchwire.recipes import EngineSampling, Sampling, Size


@dataclass(slots=True)
class Description:
    format: str
    size: Size
    """Upright."""
    steps: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    pixel_aspect_ratio: float = 1.0

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)


class Still(ABC):
    label: str
    description: Description
    decode_bytes: int
    """About the most memory that a decode takes."""
    may_have_ycbcr = False
    """Whether `decode_ycbcr` is worth trying."""

    def decode_ycbcr(self, into: Ycbcr) -> bool:
        """False if only `decode` will do."""
        return False

    @abstractmethod
    def decode(self, into: Pixels | None = None) -> Pixels:
        """Upright RGB. It may be a turned view, and of borrowed memory. It is `into` only if that could be used."""


@dataclass(frozen=True, slots=True)
class Frame:
    index: int
    seconds: float
    pixels: Pixels


class Miscounted(Exception):
    """A decode found other frames than the clip's `times` said. They are right now: choose again."""


class Clip(ABC):
    label: str
    description: Description
    decode_bytes: int
    times: Times
    is_counted: bool = True
    """False while `times` is an estimate."""
    duration_seconds: float | None = None
    """From the first frame's start to the last one's end."""
    header_rate: float | None = None

    def rate_for(self, sampling: Sampling | None) -> float | None:
        """Frames a second. vLLM reads the header's, and the others divide by the duration, as torchcodec does."""
        measured = len(self.times) / self.duration_seconds if self.duration_seconds else None
        reads_header = isinstance(sampling, EngineSampling) and sampling.rule.startswith("vllm")
        return (self.header_rate or measured) if reads_header else (measured or self.header_rate)

    def count(self) -> None:  # noqa: B027 (most clips are counted from the start)
        """Makes `times` exact."""

    @abstractmethod
    def read(self, indices: Sequence[int], verify_count: bool) -> Generator[Frame, None, None]:
        """The frames at `indices`, which ascend and don't repeat.

        With `verify_count`, the last is given only once `times` is known to be exact.
        """
