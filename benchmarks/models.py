"""A 1080p JPEG into Qwen2-VL's and SigLIP's tensors: patchwire beside transformers and vLLM's render server."""

import argparse
import io
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from PIL import Image

from benchmarks import harness, inputs
from patchwire import preprocessing, recipes
from patchwire.client import Client
from patchwire.engines._vllm_server import decode_item
from patchwire.engines.vllm import ServerAdapter
from tests.support import engines, models

PEER, SERVICE = "transformers, default backend", "the service, shared memory"


def race(title: str, contenders: dict[str, Callable[[], object]], server: harness.Server, rounds: int) -> None:
    costs = harness.take_turns(contenders, server, rounds, calls=3)
    peer = next(iter(costs.values()))
    rows = [
        (name, f"{cost.wall:.1f}", f"{cost.caller_cpu:.1f}", f"{cost.speed_up(peer):.2f}×")
        for name, cost in costs.items()
    ]
    harness.print_table(title, ("", "ms", "caller's CPU, ms", "speed-up"), rows)


def against_transformers(folder: Path, dtype: str, data: bytes, server: harness.Server, rounds: int) -> None:
    is_raw = dtype == "uint8"
    processor = transformers.AutoImageProcessor.from_pretrained(folder, do_rescale=not is_raw, do_normalize=not is_raw)
    recipe, shared, streamed = (
        recipes.from_pretrained(folder, dtype=dtype),
        Client(server.address, "shared_memory"),
        Client(server.address, "stream"),
    )
    (path := folder / "picture.jpg").write_bytes(data)
    contenders = {
        PEER: lambda: processor(Image.open(io.BytesIO(data)), return_tensors="pt"),
        "transformers, decoding the file itself": lambda: processor(str(path), return_tensors="pt"),
        "patchwire in process": lambda: preprocessing.process(data, recipe).to_torch(),
        SERVICE: lambda: shared.process(data, recipe).to_torch(),
        "the service, stream": lambda: streamed.process(data, recipe).to_torch(),
    }
    expected = contenders[PEER]()["pixel_values"]
    for name, contender in contenders.items():
        if (found := contender()["pixel_values"]).dtype != expected.dtype or not torch.equal(found, expected):
            raise SystemExit(f"{name} differs from transformers, so its time would mean nothing")
    race(f"{folder.name}, {dtype} {list(expected.shape)}", contenders, server, rounds)


def against_vllm(folder: Path, data: bytes, server: harness.Server, rounds: int) -> None:
    """Each ends with the JSON object that /inference/v1/generate takes."""
    with engines.vllm_render(folder) as (url, _):
        adapter = ServerAdapter(url, folder, Client(server.address))
        contenders = {
            "vllm launch render": lambda: engines.render(url, ("image", data)),
            "ServerAdapter, through the service": lambda: adapter.request(models.AN_IMAGE, [data]),
            "the same, through JSON and back": lambda: json.loads(json.dumps(adapter.request(models.AN_IMAGE, [data]))),
        }
        theirs, *ours = (decode_item(each()["features"]["kwargs_data"]["image"][0]) for each in contenders.values())
        if any(item != theirs for item in ours):
            raise SystemExit("the adapter differs from vLLM, so its time would mean nothing")
        race(f"{folder.name}, a request to vLLM", contenders, server, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--no-vllm", action="store_true")
    options = parser.parse_args()
    harness.pin_to_one_core()
    torch.set_num_threads(1)
    with harness.serve() as server, tempfile.TemporaryDirectory() as parent:
        print(f"{harness.describe_machine(server)}, torch {torch.__version__}, transformers {transformers.__version__}")
        qwen, data = models.qwen(Path(parent), "qwen2_vl"), inputs.jpeg_1080p()
        for folder in (qwen, models.folder(Path(parent), "siglip")):
            for dtype in ("float32", "uint8"):
                against_transformers(folder, dtype, data, server, options.rounds)
        if not options.no_vllm:
            against_vllm(qwen, data, server, options.rounds)


if __name__ == "__main__":
    main()
