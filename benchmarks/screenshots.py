"""A 1080p PNG screenshot into SigLIP's tensor: patchwire beside transformers."""

import argparse
import io
import itertools
import struct
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont

from benchmarks import harness
from patchwire import preprocessing, recipes
from patchwire.cli._generated import photo_like
from patchwire.client import Client
from tests.support import models
from tests.support.media import encode

PEER, SHARED = "transformers", "same host"
TARGET = 4
_HEADER_BYTES = 33
_numbers = itertools.count()


def screenshot() -> Image.Image:
    """A web page: a toolbar, a sidebar, columns of smoothed text, and a photo."""
    random, image = np.random.default_rng(0), Image.new("RGB", (1920, 1080), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(15)
    draw.rectangle((0, 0, 1920, 70), (222, 225, 230))
    draw.rectangle((0, 70, 300, 1080), (36, 41, 47))
    for left, right, first, colour in ((20, 280, 90, "white"), (340, 1250, 100, "black"), (1320, 1880, 440, "navy")):
        for top in range(first, 1050, 24):
            letters = random.choice(list("etaoinshrdlucmfwyp    "), int((right - left) / 7.5 * random.uniform(0.4, 1)))
            draw.text((left, top), "".join(letters), colour, font)
    image.paste(Image.fromarray(np.asarray(photo_like(300, 480))), (1320, 100))
    return image


def unique(data: bytes) -> bytes:
    """The same PNG with a comment that no cache has seen."""
    body = b"tEXtComment\0%d" % next(_numbers)
    comment = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    return data[:_HEADER_BYTES] + comment + data[_HEADER_BYTES:]


def race(title: str, data: bytes, folder: Path, server: harness.Server, rounds: int) -> dict[str, float]:
    processor, recipe = transformers.AutoImageProcessor.from_pretrained(folder), recipes.from_pretrained(folder)
    shared, streamed = Client(server.address, "shared_memory"), Client(server.address, "stream")
    contenders: dict[str, Callable[[], object]] = {
        PEER: lambda: processor(Image.open(io.BytesIO(unique(data))), return_tensors="pt"),
        "in process": lambda: preprocessing.process(unique(data), recipe).to_torch(),
        SHARED: lambda: shared.process(unique(data), recipe).to_torch(),
        "stream": lambda: streamed.process(unique(data), recipe).to_torch(),
    }
    expected = contenders[PEER]()["pixel_values"]
    for name, contender in contenders.items():
        if not torch.equal(contender()["pixel_values"], expected):
            raise SystemExit(f"{name} differs from transformers, so its time would mean nothing")
    costs = harness.take_turns(contenders, server, rounds, calls=5)
    speed_ups = {name: cost.speed_up(costs[PEER]) for name, cost in costs.items()}
    rows = [(name, f"{cost.wall:.1f}", f"{cost.cpu:.1f}", f"{speed_ups[name]:.2f}×") for name, cost in costs.items()]
    harness.print_table(f"{title} ({len(data) // 1000} KB) to SigLIP", ("", "ms", "CPU, ms", "speed-up"), rows)
    return speed_ups


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    harness.pin_to_one_core()
    torch.set_num_threads(1)
    screen = screenshot()
    targets = {"PNG screenshot": encode(screen), "PNG screenshot, opaque RGBA": encode(screen.convert("RGBA"))}
    others = {"PNG photo": encode(photo_like(1080, 1920))}
    with harness.serve() as server, tempfile.TemporaryDirectory() as parent:
        print(f"{harness.describe_machine(server)}, transformers {transformers.__version__}")
        folder = models.folder(Path(parent), "siglip")
        found = {name: race(name, data, folder, server, options.rounds) for name, data in (targets | others).items()}
    rows = [(name, f"{TARGET}× or more", f"{found[name][SHARED]:.2f}×") for name in targets]
    harness.print_table("Targets, on the same host", ("", "target", "measured"), rows)
    harness.record("screenshots", {f"SigLIP, {name}": found[name] for name in targets})


if __name__ == "__main__":
    main()
