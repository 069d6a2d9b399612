"""No request's bytes hold any of its neighbour's, wherever they go."""

import pickle
import select
import socket
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import torch

from patchwire.client import Client
from patchwire.media import VideoMedia, VideoSpec
from patchwire.preprocessing import batching
from tests.support import floats
from tests.support.servers import segments, serve

PACKED = floats.video(3, 3, 4, 16, 32)
PENDING = VideoSpec(pending_float_consumers={"guardrails"})


def requests_in(data):
    """The rows of which `data` holds any one line, as floats or as frames."""

    def lines(row):
        as_floats, as_frames = PACKED[row].reshape(-1, 32), floats.reference(PACKED)[row].reshape(-1, 96)
        return (line.numpy().tobytes() for line in (*as_floats, *as_frames))

    return [row for row in range(3) if any(line in data for line in lines(row))]


def test_a_plain_slice_does_leak():
    assert requests_in(pickle.dumps(PACKED[1:2])) == [0, 1, 2]
    assert requests_in(pickle.dumps(floats.reference(PACKED)[1:2])) == [0, 1, 2]


@pytest.mark.parametrize("tensor", [PACKED, PACKED.numpy()], ids=["torch", "numpy"])
@pytest.mark.parametrize("row", range(3))
def test_a_pickled_slice_holds_only_its_own_request(tensor, row):
    for batch in (VideoMedia(tensor), VideoMedia(tensor, PENDING), VideoMedia(tensor).prepare()):
        part = batching.split_by_request({"video": batch}, 3)[row]["video"]
        for sent in (part, part.prepare(), part.prepare().tensor, part.prepare().to_cpu().tensor):
            assert requests_in(pickle.dumps(sent)) == [row]


@contextmanager
def recording_proxy(path, target):
    """Passes one connection on to the socket `target`, and keeps every byte of both directions."""
    recorded = (bytearray(), bytearray())

    def relay():
        with listener.accept()[0] as near, socket.socket(socket.AF_UNIX) as far, suppress(ConnectionResetError):
            far.connect(str(target))
            while True:
                for ready in select.select([near, far], [], [])[0]:
                    if not (data := ready.recv(1 << 20)):
                        return
                    recorded[ready is far].extend(data)
                    (near if ready is far else far).sendall(data)

    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        Path(f"{path}.shm").symlink_to(f"{target}.shm")
        threading.Thread(target=relay, daemon=True).start()
        yield recorded


@pytest.mark.parametrize("transport", ["stream", "shared_memory"])
def test_a_sent_slice_holds_only_its_own_request(transport, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    with serve("--workers", 1, listen=f"unix:{folder}/server") as server, Client(server.address, transport) as other:
        other.reduce(PACKED)  # The same worker has just held every request's video.
        others = segments()
        with (
            recording_proxy(folder / "proxy", folder / "server") as (sent, received),
            Client(f"unix:{folder}/proxy", transport) as client,
        ):
            result = client.reduce(VideoMedia(PACKED).slice(1, 2))
            shared = b"".join(path.read_bytes() for inode, path in segments().items() if inode not in others)
    assert np.array_equal(result["frames"], floats.reference(PACKED[1:2]))
    expected = ([1], [1], []) if transport == "stream" else ([1], [], [1])
    assert (requests_in(sent), requests_in(received), requests_in(shared)) == expected


def test_each_streamed_request_owns_its_memory(each_transport):
    for row, result in enumerate(list(each_transport.reduce_stream(PACKED))):
        assert requests_in(pickle.dumps(result)) == requests_in(pickle.dumps(result.to_torch())) == [row]
        assert VideoMedia(result["frames"], VideoSpec.frames(), prepared_for_transport=True)
        assert torch.equal(result.to_torch()["frames"], floats.reference(PACKED[row : row + 1]))
