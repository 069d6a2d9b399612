"""Bounds on what one request may ask for, checked before anything large is allocated."""

from dataclasses import dataclass

from patchwire.errors import InvalidArgument
from patchwire.recipes import Size


@dataclass(frozen=True, slots=True)
class Limits:
    max_input_bytes: int = 8 << 30
    max_pixels: int = 256_000_000
    max_frames: int = 1_000_000
    max_output_bytes: int = 4 << 30

    def check_input(self, subject: str, size_bytes: int) -> None:
        self._check("max_input_bytes", size_bytes, f"{subject} has {size_bytes:,} bytes", "send a smaller file")

    def check_pixels(self, subject: str, size: Size, remedy: str = "send a smaller picture") -> None:
        self._check("max_pixels", size.height * size.width, f"{subject} is {size} pixels", remedy)

    def check_frames(self, subject: str, count: int) -> None:
        if count > self.max_frames:
            self._check("max_frames", count, f"{subject} has at least {count:,} frames", "cut it, or sample fewer")

    def check_output(self, subject: str, size_bytes: int) -> None:
        remedy = "sample fewer frames, resize them, or stream them in batches"
        self._check("max_output_bytes", size_bytes, f"{subject} would give {size_bytes:,} bytes", remedy)

    def _check(self, name: str, value: int, fact: str, remedy: str) -> None:
        if value > (limit := getattr(self, name)):
            flag = "--" + name.replace("_", "-")
            raise InvalidArgument(
                f"{fact}, but {name} is {limit:,}: {remedy}, or raise the server's {flag}", "LIMIT_EXCEEDED"
            )
