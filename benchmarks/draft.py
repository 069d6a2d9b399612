"""A 12.5 MP JPEG into SigLIP's tensor, with draft decoding and without."""

import io
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from PIL import Image

from benchmarks import harness, inputs
from patchwire import preprocessing, recipes
from patchwire.client import Client
from tests.support import models

TARGET = 1.7


def main() -> None:
    harness.pin_to_one_core()
    data, rows = inputs.photo(3072, 4080), []
    with harness.serve() as server, tempfile.TemporaryDirectory() as parent:
        print(harness.describe_machine(server))
        full = recipes.from_pretrained(models.folder(Path(parent), "siglip"))
        draft = replace(full, decode=recipes.Decode(draft=True))
        (by_pillow := Image.open(io.BytesIO(data))).draft("RGB", (448, 448))
        for way, process in (("in process", preprocessing.process), ("same host", Client(server.address).process)):
            if process(data, draft) != preprocessing.process(by_pillow, full):
                raise SystemExit("the draft differs from Pillow's, so its time would mean nothing")
            contenders = {each: harness.on_unique(partial(process, recipe=each), data) for each in (full, draft)}
            slow, fast = harness.take_turns(contenders, server, rounds=15, calls=2).values()
            rows.append((way, f"{slow.wall:.1f}", f"{fast.wall:.1f}", f"{fast.speed_up(slow):.2f}×"))
    title = f"{len(data) / 1e6:.1f} MB, in milliseconds. The target is {TARGET}× or more."
    harness.print_table(title, ("", "full decode", "draft", "speed-up"), rows)


if __name__ == "__main__":
    main()
