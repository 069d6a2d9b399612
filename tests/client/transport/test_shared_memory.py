import ctypes
import fcntl
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from patchwire.client import Client
from patchwire.errors import PatchwireError
from tests.support.servers import segments, serve, wait_until
from tests.support.vectors import picture

PIXELS = picture(40, 50)


@pytest.fixture
def folder():
    """Short enough for a socket's path."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        yield Path(name)


def transport_used(client):
    result = client.process(PIXELS, "frames")
    assert np.array_equal(result["frames"], [PIXELS])
    return result.transport


@pytest.mark.slow
def test_auto_uses_shared_memory_over_tcp_and_unix_addresses(folder):
    with serve("--listen", f"unix:{folder}/socket") as server:
        assert [transport_used(Client(address)) for address in server.addresses] == ["shared_memory"] * 2
    assert not list(folder.iterdir())


@pytest.mark.slow
def test_a_sidecar_needs_only_the_sockets_folder_under_any_name(folder):
    (folder / "server").mkdir()
    with serve(listen=f"unix:{folder}/server/socket"):
        (folder / "server").rename(folder / "mounted")
        assert transport_used(Client(f"unix:{folder}/mounted/socket")) == "shared_memory"


@pytest.mark.slow
def test_auto_falls_back_where_the_segment_socket_is_out_of_reach(folder):
    with serve(listen=f"unix:{folder}/socket") as server:
        (folder / "socket.shm").unlink()
        assert transport_used(Client(server.address)) == "stream"
        with pytest.raises(PatchwireError, match='Use transport="auto"') as caught:
            transport_used(Client(server.address, "shared_memory"))
    assert (caught.value.code, caught.value.reason) == ("FAILED_PRECONDITION", "SHARED_MEMORY_UNAVAILABLE")


@pytest.mark.slow
def test_auto_falls_back_where_the_server_offers_none():
    with serve("--no-shared-memory") as server:
        assert transport_used(Client(server.address)) == "stream"


@pytest.mark.slow
def test_a_client_gets_shared_memory_again_from_a_restarted_server(folder):
    client = Client(f"unix:{folder}/socket", "shared_memory")

    def answers():
        try:
            return client.info()
        except PatchwireError:
            return None

    for _ in range(2):
        with serve(listen=client.address) as server:
            wait_until(answers)
            assert transport_used(client) == "shared_memory"
            server.process.kill()


def test_a_client_keeps_one_segment_that_holds_only_its_own_pixels(own_server):
    before = segments().keys()
    with Client(own_server.address) as mine, Client(own_server.address) as other:
        for _ in range(3):
            mine.process(np.full((64, 64, 3), 0x11, np.uint8), "frames")
        (segment,) = (path for inode, path in segments().items() if inode not in before)
        other.process(np.full((64, 64, 3), 0xEE, np.uint8), "frames")
        assert set(segment.read_bytes()) == {0x11}


@pytest.mark.slow
def test_a_killed_client_leaves_no_segment(own_server):
    program = f"""
import numpy, patchwire.client
client = patchwire.client.Client({own_server.address!r})
print(client.process(numpy.zeros((9, 9, 3), "uint8"), "inkling").transport, flush=True)
input()
"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"shared_memory\n"
        assert own_server.unnamed_files()
        process.kill()
    wait_until(lambda: not own_server.unnamed_files())


@pytest.mark.slow
def test_the_server_takes_only_a_memfd_that_cannot_shrink(folder):
    def token_for(fd):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(f"{folder}/socket.shm")
            assert connection.recv(99).startswith(b"patchwire/1 ")
            socket.send_fds(connection, [b"\0"], [fd])
            return connection.recv(99)

    with (
        serve(listen=f"unix:{folder}/socket"),
        (folder / "file").open("w+b") as file,
        os.fdopen(ctypes.CDLL(None).memfd_create(b"test", 2)) as memfd,  # MFD_ALLOW_SEALING, which conda lacks.
    ):
        assert token_for(file.fileno()) == token_for(memfd.fileno()) == b""
        fcntl.fcntl(memfd, 1033, 2)  # F_ADD_SEALS and F_SEAL_SHRINK
        assert len(token_for(memfd.fileno())) == 16
