"""The largest inputs that the default limits are meant to pass, and how soon what is past them is refused.

Run it under a memory cap, such as `systemd-run --scope -p MemoryMax=4G`, on inputs made earlier with --make.
"""

import argparse
import io
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import harness
from patchwire import recipes
from patchwire.cli._measuring import peak_megabytes
from patchwire.client import Client
from patchwire.errors import PatchwireError
from tests.support import media, vectors
from tests.support.media import png_header


def make(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(np.tile(vectors.picture(765, 1020), (16, 16, 1))).save(folder / "photo.jpg", exif=turned)
    rate = {
        "b": "2300k",
        "x264-params": "nal-hrd=cbr:vbv-maxrate=2300:vbv-bufsize=2300:bframes=0",
        "preset": "veryfast",
    }
    ten_seconds = media.video(media.moving_frames(250, 720, 1280), container="mpegts", options=rate)
    with (folder / "video.mp4").open("wb") as file:
        media.repeat(media.remux(ten_seconds, "mp4"), 720, file)
    with (folder / "too-long.bin").open("wb") as file:
        file.truncate(9 << 30)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--make", action="store_true", help="only write the inputs, 2 GB, into the folder")
    options = parser.parse_args()
    if options.make:
        make(options.folder)
        return
    photo, video, cover = (
        options.folder / "photo.jpg",
        options.folder / "video.mp4",
        recipes.Cover(recipes.VIDEO_BUCKETS),
    )
    cases = {
        "200 MP photo, turned, to 4096 tokens": (photo, recipes.inkling(max_tokens=4096)),
        "200 MP photo, whole": (photo, "inkling"),
        f"2 h video of {video.stat().st_size / 1e9:.1f} GB, 33 frames": (
            video,
            recipes.frames(recipes.FrameSampling(33), cover),
        ),
        "the same, every frame": (video, "frames"),
        "a file of 9 GiB": (options.folder / "too-long.bin", "frames"),
        "a header of 3,600 MP": (png_header(60_000, 60_000), "frames"),
        "a picture scaled a million times": (vectors.picture(9, 9), recipes.inkling(scale=1e6, max_long_edge=None)),
        "a billion frames a second": (io.BytesIO(media.clip()), recipes.frames(recipes.FrameSampling(fps=1e9))),
    }
    rows = []
    with harness.serve("--workers", "1") as server, Client(server.address, retries=0) as client:
        print(client.info().limits)
        (worker,) = server.process.children()
        for name, (data, recipe) in cases.items():
            time.sleep(1.5)
            Path(f"/proc/{worker.pid}/clear_refs").write_text("5")
            start = time.perf_counter()
            try:
                outcome = repr(client.process(data, recipe))
            except PatchwireError as error:
                outcome = f"{error.code}, {str(error).rpartition(' ')[2]}"
            rows.append((name, outcome, f"{time.perf_counter() - start:.2f}", f"{peak_megabytes(worker.pid):.0f}"))
    harness.print_table("The largest inputs", ("", "outcome", "seconds", "worker's peak, MB"), rows)


if __name__ == "__main__":
    main()
