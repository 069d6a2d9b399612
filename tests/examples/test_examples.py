import http.client
import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import media, vectors

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name, *arguments, cwd=None):
    return subprocess.run([sys.executable, EXAMPLES / name, *arguments], capture_output=True, text=True, cwd=cwd)


def test_the_demo_runs_on_what_it_draws_and_on_a_given_file(tmp_path):
    done = example("demo.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    for line in ("bfloat16 [1508, 2, 40, 40, 3]", "the same bytes", "uint8 [9, 352, 624, 3]"):
        assert line in done.stdout
    assert len(list((tmp_path / "demo-output").glob("*.preview.png"))) == 2
    assert "uint8 [9, 352, 624, 3]" in example("demo.py", "demo-output/clip.mp4", cwd=tmp_path).stdout
    assert example("demo.py", "gone.jpg", cwd=tmp_path).stderr.startswith("Error: cannot read gone.jpg")


def test_the_stub_alone_gets_the_references_bytes(server, tmp_path):
    case = vectors.load("patches")["patches"][1]
    (tmp_path / "picture").write_bytes(media.encode(vectors.picture(*case["image"])))
    assert case["patches"]["sha256"] in example("stub_only.py", server.address, tmp_path / "picture").stdout
    assert example("stub_only.py").stderr.startswith("usage: ")


def test_the_model_server_embeds_a_picture_and_refuses_a_page(server):
    def post(body):
        connection = http.client.HTTPConnection(host)
        connection.request("POST", "/embed", body)
        with connection.getresponse() as response:
            return response.status, json.load(response)

    command = [sys.executable, EXAMPLES / "model_server.py", "--port", "0", "--server", server.address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            host = process.stdout.readline().split("/")[2]
            (status, one), (_, other) = (post(media.encode(vectors.picture(40, 40, k))) for k in (1, 2))
            assert (status, one["tokens"], len(one["embedding"])) == (200, 6, 16)
            assert one["embedding"] != other["embedding"]
            status, error = post(b"<html>")
            assert (status, error["reason"]) == (400, "NOT_MEDIA")
        finally:
            process.send_signal(signal.SIGTERM)


def test_the_dataset_depends_on_its_seed_and_not_on_its_workers(server):
    def batches(seed, workers):
        done = example("training_dataset.py", "--server", server.address, "--seed", seed, "--loader-workers", workers)
        assert done.stdout.count("[2, 3, 9, 352, 624]") == 4, done.stderr
        return done.stdout

    assert batches("1", "0") == batches("1", "2") != batches("2", "2")


def test_the_rollout_gives_each_request_the_playable_video_that_it_gets_alone(server, tmp_path):
    def videos(name, *prompts):
        done = example("rollout.py", "--server", server.address, "--out", tmp_path / name, *prompts)
        assert done.returncode == 0, done.stderr
        paths = sorted((tmp_path / name).glob("*.mp4"))
        return [np.array(media.decode_in_sequence(path.read_bytes())[0], float) for path in paths]

    packed, (alone,) = videos("packed"), videos("alone", "waves")
    assert [video.shape for video in packed] == [(17, 96, 128, 3)] * 3
    # A convolution may round by the batch's size, and the encoder spreads a changed level.
    assert [np.abs(video - alone).mean() < 2 for video in packed] == [False, True, False]
