"""The eight ways a stored picture can differ from the one shown."""

from dataclasses import dataclass

from patchwire.preprocessing.kernels.interface import Pixels
from patchwire.recipes import Size


@dataclass(frozen=True, slots=True)
class Orientation:
    """To show the picture: swap its axes, then flip."""

    swap_axes: bool = False
    flip_columns: bool = False
    flip_rows: bool = False

    @classmethod
    def from_exif(cls, value: object) -> "Orientation":
        """A value out of range means no turn."""
        return next((each for number, each in enumerate(_NAMES, start=1) if number == value), UPRIGHT)

    @classmethod
    def from_matrix(cls, a: int, b: int, c: int, d: int) -> "Orientation":
        """The nearest to a display matrix, which shows (x, y) at (a*x + c*y, b*x + d*y)."""
        if abs(a) + abs(d) >= abs(b) + abs(c):
            return cls(False, a < 0, d < 0)
        return cls(True, c < 0, b < 0)

    @property
    def steps(self) -> list[str]:
        return [] if self == UPRIGHT else [f"{_NAMES[self]} to stand upright"]

    def size(self, stored: Size) -> Size:
        return Size(stored.width, stored.height) if self.swap_axes else stored

    def view(self, stored: Pixels) -> Pixels:
        pixels = stored.swapaxes(0, 1) if self.swap_axes else stored
        return pixels[:: -1 if self.flip_rows else 1, :: -1 if self.flip_columns else 1]


UPRIGHT = Orientation()

# In the order of EXIF's values.
_NAMES = {
    UPRIGHT: "",
    Orientation(False, True, False): "mirrored left to right",
    Orientation(False, True, True): "turned 180°",
    Orientation(False, False, True): "mirrored top to bottom",
    Orientation(True, False, False): "turned 90° clockwise and mirrored",
    Orientation(True, True, False): "turned 90° clockwise",
    Orientation(True, True, True): "turned 90° anticlockwise and mirrored",
    Orientation(True, False, True): "turned 90° anticlockwise",
}
