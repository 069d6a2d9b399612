"""Run by test_ray.py, where there is no network but loopback."""

import os
import pickle
import socket
import sys
from pathlib import Path

import pytest
import ray

from patchwire.client import Client
from patchwire.engines.ray import Preprocess
from patchwire.errors import PatchwireError

assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray asks cloud metadata addresses when it starts"

folder = Path(sys.argv[1])
os.chdir(folder)  # Ray's workers start here too, and so find the snippet's files.
ray.init(
    num_cpus=2,
    object_store_memory=200 << 20,
    include_dashboard=False,
    _node_ip_address="127.0.0.1",
    _temp_dir=sys.argv[2],
)
files = ray.data.read_binary_files(str(folder / "files"), include_paths=True)
with Client(workers=1) as client:
    stages = {
        "frames": Preprocess("frames"),
        "inkling": Preprocess("inkling", client=client),
        "model": Preprocess(folder / "model.json"),
        "tiles": Preprocess(folder / "tiles.json"),
    }
    # Small batches, so that some have only failures, some one shape and some several.
    rows = {name: files.map_batches(stage, batch_size=2).repartition(1).take_all() for name, stage in stages.items()}
page = {}
exec((folder / "snippet.py").read_text(), page)
assert [row["vision_patches_bthwc"].shape for row in page["rows"].take_all()] == [(15, 2, 40, 40, 3)] * 2
patches = Preprocess("inkling", "jpg", manifest=True)
sink = patches.shards((folder / "patches").as_uri(), min_samples=10)
page["samples"].map_batches(patches).write_datasink(sink)
with pytest.raises(PatchwireError, match="samples would be doubled"):
    sink.on_write_start()
frames = Preprocess("frames", manifest=True)
files.map_batches(frames).write_datasink(frames.shards("encoded", "tar+mp4", crf=0))
ray.shutdown()
(folder / "rows").write_bytes(pickle.dumps(rows))
