"""Writes recorded/ from the released code: `python -m tests.compatibility.record`.

Run it after adding a case. An input that exists is kept, so that no encoder's version matters.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from google.protobuf import descriptor_pb2
from PIL import Image

from patchwire import preprocessing, recipes, wire
from patchwire.client import Client
from patchwire.v1 import preprocessing_pb2, recipe_pb2
from tests.compatibility import cases
from tests.compatibility.cases import RECORDED
from tests.support import media, release
from tests.support.relay import relay
from tests.support.servers import serve
from tests.support.vectors import picture


def write_inputs():
    pixels, turned = picture(37, 53), Image.Exif()
    turned[0x0112] = 6
    clip = (picture(32, 40, k) // 64 * 85 for k in range(24))
    inputs = {
        cases.PHOTO: media.encode(pixels, "JPEG"),
        cases.TURNED: media.encode(pixels, "JPEG", exif=turned),
        cases.ALPHA: media.encode(np.dstack([pixels, pixels[::-1, :, 0]])[:22, :30]),
        cases.DEEP: media.encode(pixels[:12, :9, 0].astype(np.uint16) * 200),
        cases.CLIP: media.video(clip, "png", "mov", pix_fmt="rgb24", rate=4),
    }
    (RECORDED / "inputs").mkdir(parents=True, exist_ok=True)
    for name, data in inputs.items():
        if not (path := RECORDED / "inputs" / name).exists():
            path.write_bytes(data)


def write_protocol():
    files = descriptor_pb2.FileDescriptorSet()
    for module in (recipe_pb2, preprocessing_pb2):
        module.DESCRIPTOR.CopyToProto(files.file.add())
    (RECORDED / "protocol.binpb").write_bytes(files.SerializeToString())


def write(name, records):
    lines = (f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in records.items())
    (RECORDED / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def recipe_record(recipe, scratch):
    recipes.save(recipe, scratch / "saved.json")
    document = json.loads((scratch / "saved.json").read_text())
    (scratch / "saved.toml").write_text(cases.as_toml(document))
    assert recipes.load(scratch / "saved.toml") == recipe
    return {
        "fingerprint": recipe.fingerprint,
        "file": document,
        "message": cases.as_text(wire.recipe_to_message(recipe)),
    }


def exchanges(address, scratch):
    with relay(address) as (proxy, seen), Client(proxy, "stream") as client:
        for name, call in cases.other_calls(client, scratch).items():
            call()
            last = seen[-1]
            requests = [cases.request_record(last.method, data) for data in last.requests]
            reply = cases.reply_record(last.method, last.responses)
            yield name, {"method": last.method, "requests": requests, "reply": reply}


def main(scratch):
    write_inputs()
    write_protocol()
    write("recipes", {name: recipe_record(each, scratch) for name, (each, _) in cases.all_recipes(scratch).items()})
    files = sorted((RECORDED / "files").iterdir())
    write("files", {path.name: recipe_record(recipes.load(path), scratch) for path in files})
    write("results", cases.outcomes(preprocessing, scratch))
    write("uploads", cases.uploads(preprocessing))
    with serve("--workers", 1) as server, Client(server.address) as client:
        info = client.info()
        assert (info.kernels, info.jpeg_decoder) == ("avx2", "turbojpeg"), "the YCbCr route needs both"
        write("calls", cases.other_outcomes(client, scratch))
        write("exchanges", dict(exchanges(server.address, scratch)))
        write("saved", cases.saved_outputs(server.address, scratch))


if __name__ == "__main__":
    if "--released" not in sys.argv:
        command = [release.python(), "-m", "tests.compatibility.record", "--released"]
        sys.exit(subprocess.run(command, cwd=release.ROOT).returncode)
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
