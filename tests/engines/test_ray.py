"""The Ray Data stage, on a real local Ray."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from patchwire import preprocessing, recipes
from patchwire.client import Client
from patchwire.engines.ray import Preprocess
from patchwire.errors import PatchwireError
from patchwire.internal import arrays
from patchwire.recipes.families.step3 import Step3p7ImageProcessor
from tests.support import media, snippets
from tests.support.servers import tool
from tests.support.vectors import picture

pytestmark = pytest.mark.slow


def test_a_data_set_gets_each_rows_tensors_or_its_error(tmp_path, model):
    files = [
        b"<html>",
        b"junk",
        *(media.encode(picture(30, width)) for width in (40, 40, 50, 90)),
        media.clip(6),
        media.clip()[:500],
    ]
    (tmp_path / "files").mkdir()
    for number, data in enumerate(files):
        (tmp_path / "files" / str(number)).write_bytes(data)
    recipes.save(recipes.from_pretrained(model("qwen3_vl"), dtype="float16"), tmp_path / "model.json")
    # Only the wider pictures have tiles.
    recipes.save(Step3p7ImageProcessor(size=56, patch_size=24).as_recipe(), tmp_path / "tiles.json")
    snippets.fill(tmp_path, model)
    (tmp_path / "snippet.py").write_text(*snippets.blocks("operations", "python"))
    alone = [
        "unshare",
        *([] if os.geteuid() == 0 else ["--map-root-user"]),
        "--net",
        "--pid",
        "--fork",
        "--mount-proc",
        "--kill-child",
    ]
    script = f'{tool("ip")} link set lo up && "$@"'
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with tempfile.TemporaryDirectory() as short:  # Ray's sockets need a short path.
        command = [
            *alone,
            "sh",
            "-c",
            script,
            "sh",
            sys.executable,
            Path(__file__).with_name("ray_job.py"),
            tmp_path,
            short,
        ]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr[-4000:]

    for name, rows in pickle.loads((tmp_path / "rows").read_bytes()).items():
        assert len(rows) == len(files)
        for row in rows:
            try:
                expected, reason = (
                    preprocessing.process(
                        row["path"], name if name in ("frames", "inkling") else tmp_path / f"{name}.json"
                    ),
                    "",
                )
            except PatchwireError as error:
                expected, reason = {}, error.reason
            assert (row.pop("error_reason"), bool(row.pop("error")), "bytes" in row) == (reason, bool(reason), False)
            found = {key: value for key, value in row.items() if key != "path" and np.size(value)}
            assert found.keys() == expected.keys(), (name, row["path"])
            for key, value in found.items():
                stored = arrays.as_stored(expected[key])
                assert (value.dtype, np.array_equal(value, stored)) == (stored.dtype, True), (name, key)


def test_what_is_no_rows_fault_fails_the_task():
    batch = {"bytes": np.array([media.encode(picture(4, 4))], object)}
    with pytest.raises(PatchwireError, match="no patchwire server answers"):
        Preprocess("frames", client=Client("unix:/nonexistent/socket", retries=0))(batch)
    with pytest.raises(PatchwireError, match="no column 'image'"):
        Preprocess("frames", "image")(batch)
