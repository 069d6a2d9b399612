"""Streams, uploads and memory, as a video gets long."""

import contextlib
import io
import time
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest

from patchwire import recipes
from patchwire.client import Client
from patchwire.errors import PatchwireError
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.v1 import preprocessing_pb2_grpc
from tests.support import media
from tests.support.servers import serve, wait_until

pytestmark = pytest.mark.slow


def peak_megabytes(server):
    """The most that the server and its worker have each ever held."""
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in (server.process.pid, server.workers[0].pid))
    return np.array([int(status.split("VmHWM:")[1].split()[0]) / 1000 for status in statuses])


def has_stopped(worker):
    before = worker.cpu_times()
    time.sleep(0.5)
    return worker.cpu_times() == before


@pytest.mark.parametrize("transport", ["shared_memory", "stream"])
@pytest.mark.parametrize("trust_index", [True, False])
def test_a_stream_starts_at_once_and_waits_for_its_reader(own_server, transport, trust_index):
    # Whole, it would be 600 GB and take many minutes.
    recipe = recipes.frames(decode=recipes.Decode(trust_index=trust_index))
    media.endless_clip()
    with Client(own_server.address, transport) as client:
        before = psutil.Process().memory_info().rss
        batches = client.stream(media.endless_clip(), recipe, 2, timeout=60)
        assert next(batches)["frame_indices"].tolist() == [0, 1]
        wait_until(lambda: has_stopped(own_server.workers[0]))
        assert (peak_megabytes(own_server) < 300).all()
        assert psutil.Process().memory_info().rss - before < 200e6
        assert [next(batches)["frame_indices"][0] for _ in range(10)] == list(range(2, 22, 2))


@pytest.mark.parametrize("sampling", [recipes.FrameSampling(9), recipes.FrameSampling(fps=2)], ids=["nine", "fps"])
def test_peak_memory_does_not_grow_from_one_minute_to_ten(sampling, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (25, 96, 160, 3), np.uint8)
    second = media.video(noise, options={"qp": "18", "bf": "0"})
    peaks = []
    for minutes in (1, 10):
        media.repeat(second, 60 * minutes, tmp_path / "clip.mp4")
        with serve("--workers", 1) as server, Client(server.address) as client:
            batches = client.stream(tmp_path / "clip.mp4", recipes.frames(sampling))
            assert sum(len(batch["frames"]) for batch in batches) == (sampling.num_frames or 120 * minutes)
            peaks.append(peak_megabytes(server))
    assert (tmp_path / "clip.mp4").stat().st_size > 150e6
    assert (peaks[1] - peaks[0] < 25).all(), peaks


@pytest.mark.parametrize("ending", ["done", "refused", "cancelled", "killed"])
def test_an_upload_spools_to_disk_and_is_always_cleaned_up(ending, tmp_path):
    data = media.clip() if ending == "done" else b"<html>" + bytes(9000)

    def spools():
        return [name for name in server.unnamed_files() if name.startswith(str(tmp_path))]

    def messages():
        yield pb.ProcessUploadRequest(request={"media": {"upload_bytes": len(data)}, "preset": "frames"})
        yield pb.ProcessUploadRequest(chunk=data[:100])
        seen.extend(wait_until(spools))
        if ending == "cancelled":
            call.cancel()
        if ending == "killed":
            server.process.kill()
        yield pb.ProcessUploadRequest(chunk=data[100:])

    with serve("--workers", 1, TMPDIR=str(tmp_path)) as server, grpc.insecure_channel(server.address) as channel:
        seen = []
        call = preprocessing_pb2_grpc.PreprocessingServiceStub(channel).ProcessUpload(messages())
        with contextlib.suppress(grpc.RpcError):
            list(call)
        codes = {"done": "OK", "refused": "INVALID_ARGUMENT", "cancelled": "CANCELLED", "killed": "UNAVAILABLE"}
        assert (call.code().name, len(seen)) == (codes[ending], 1)
        if ending != "killed":
            wait_until(lambda: not spools())
    assert not list(tmp_path.iterdir())


def test_a_file_that_shrinks_during_its_upload_is_a_clear_error(client, tmp_path):
    class Shrinking(io.FileIO):
        def read(self, length):
            self.truncate(2 << 20)
            return super().read(length)

    for call in (client.process, client.plan):
        (tmp_path / "clip").write_bytes(bytes(9 << 20))
        with Shrinking(tmp_path / "clip", "r+") as file, pytest.raises(PatchwireError, match="shrank"):
            call(file, "frames")
