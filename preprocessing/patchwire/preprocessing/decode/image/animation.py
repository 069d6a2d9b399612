"""An animated GIF, PNG, WebP or AVIF as a video. Each frame follows the rules for images."""

import itertools
from collections.abc import Generator, Iterator, Sequence

import numpy as np
from PIL import Image

from patchwire.errors import InvalidArgument
from patchwire.preprocessing.decode.image.file import ImageFile
from patchwire.preprocessing.decode.source import Clip, Frame
from patchwire.preprocessing.job import Job
from patchwire.recipes import Size

_UNSET_DELAY_MS = 100  # As browsers and FFmpeg play a frame with no delay.


class Animation(Clip):
    def __init__(self, file: ImageFile, job: Job) -> None:
        super().__init__(file.label)
        self.description, self._file, self._job = file.description, file, job
        self.decode_bytes = 2 * file.decode_bytes  # Each frame is drawn over a copy of the last.

    def open(self) -> Generator[int, None, None]:
        yield self.decode_bytes
        delays_ms = []
        try:
            for image in self._walk():
                delays_ms.append(image.info.get("duration") or _UNSET_DELAY_MS)
                self._job.limits.check_frames(self.label, len(delays_ms))
        except InvalidArgument as error:
            if not delays_ms or error.reason == "LIMIT_EXCEEDED":
                raise
            self.description.warn(f"the animation is cut short or damaged after {len(delays_ms)} frames")
        self.times = np.cumsum([0.0, *delays_ms[:-1]]) / 1000
        self.duration_seconds = sum(delays_ms) / 1000

    def read(self, indices: Sequence[int], verify_count: bool) -> Generator[Frame, None, None]:
        wanted = set(indices)
        for index, image in enumerate(itertools.islice(self._walk(), indices[-1] + 1)):
            if index in wanted:
                yield Frame(index, self.times[index], self._file.decode_frame(image))

    def _walk(self) -> Iterator[Image.Image]:
        """Each frame is drawn over the ones before, so none can be skipped."""
        image = self._file.open()
        # An animated PNG may start with a poster that is no part of the animation.
        for position in itertools.count(1 if image.info.get("default_image") else 0):
            self._job.checkpoint()
            with self._file.reading():
                try:
                    image.seek(position)
                except EOFError:
                    return
                self._job.limits.check_pixels(self.label, Size(image.height, image.width))
                image.load()
            yield image
