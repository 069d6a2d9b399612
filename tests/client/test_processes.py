"""Clients after fork and spawn, and the life of a private server."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from patchwire.client import Client
from tests.support.servers import is_running, wait_until

pytestmark = pytest.mark.slow

PRELUDE = """
import asyncio, multiprocessing, os, pickle, signal, sys, threading, time
import numpy as np
from patchwire.client import AsyncClient, Client

def check(client, value):
    pixels = np.full((50, 60, 3), value, np.uint8)
    result = client.process(pixels, "frames", timeout=30)
    result = asyncio.run(result) if isinstance(client, AsyncClient) else result
    assert np.array_equal(result["frames"], [pixels])
    assert result.transport == ("stream" if client.transport == "stream" else "shared_memory")
    return value
"""


def script(folder, body):
    (folder / "script.py").write_text(PRELUDE + body)
    return [sys.executable, folder / "script.py"]


@pytest.mark.parametrize("make", ["Client()", "Client(sys.argv[1], 'stream')", "AsyncClient(sys.argv[1])"])
def test_fifty_forks_after_a_call_all_work_and_leave_the_parent_working(make, server, tmp_path):
    body = f"""
client = {make}
for value in range(50):
    check(client, 255)
    if value % 3 and isinstance(client, Client):
        client.info()
    if (child := os.fork()) == 0:
        signal.alarm(60)
        check(client, value)
        if value % 2 and isinstance(client, Client):
            client.close()
        sys.exit(0)
    check(client, 254)
    assert os.waitpid(child, 0)[1] == 0, value
print(check(client, 7))
"""
    done = subprocess.run([*script(tmp_path, body), server.address], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "7\n"), done.stderr


@pytest.mark.parametrize("transport", ["shared_memory", "stream"])
def test_a_fork_in_the_middle_of_other_threads_calls_harms_neither_side(transport, server, tmp_path):
    body = f"""
from concurrent.futures import ThreadPoolExecutor
client, forking = Client(sys.argv[1], {transport!r}), True

def keep_calling(side):
    while forking:
        client.process(np.zeros((side, side, 3), np.uint8), "inkling", timeout=30)

with ThreadPoolExecutor(2) as threads:
    callers = [threads.submit(keep_calling, side) for side in (300, 1100)]
    statuses = set()
    for value in range(50):
        if (child := os.fork()) == 0:
            signal.alarm(30)
            os._exit(check(client, value) - value)
        statuses.add(os.waitpid(child, 0)[1])
    forking = False
print(statuses, [caller.exception() for caller in callers])
"""
    done = subprocess.run([*script(tmp_path, body), server.address], capture_output=True, text=True)
    assert done.stdout == "{0} [None, None]\n", done.stderr


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_dataloader_workers_share_a_private_server(method, tmp_path):
    body = f"""
import torch

class Values(torch.utils.data.Dataset):
    def __init__(self, client):
        self.client = client
    def __len__(self):
        return 12
    def __getitem__(self, index):
        return check(self.client, index)

if __name__ == "__main__":
    with Client() as client:
        list(client.process_many([np.zeros((9, 9, 3), np.uint8)] * 9, "inkling"))
        loader = torch.utils.data.DataLoader(Values(client), 4, num_workers=2, multiprocessing_context={method!r})
        print([torch.cat(list(loader)).tolist() == list(range(12)) for epoch in range(2)], check(client, 7))
"""
    done = subprocess.run(script(tmp_path, body), capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "[True, True] 7\n"), done.stderr


@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), signal.SIGKILL)", "os._exit(0)", "sys.exit()"])
def test_a_private_server_never_outlives_its_parent(ending, tmp_path):
    body = f"""
clients = []
starter = threading.Thread(target=lambda: clients.append(Client(workers=2)))
starter.start()
starter.join()
check(clients[0], 1)
if (child := os.fork()) == 0:
    signal.alarm(60)
    signal.pause()
print(clients[0].address, child, flush=True)
input()
{ending}
"""
    with subprocess.Popen(script(tmp_path, body), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:
        address, child = parent.stdout.readline().split()
        survivor = psutil.Process(int(child))
        processes = [each for each in psutil.Process(parent.pid).children(recursive=True) if each != survivor]
        assert len(processes) == 3
    try:
        wait_until(lambda: not any(map(is_running, processes)))
        assert is_running(survivor)
        assert not Path(address.removeprefix("unix:")).parent.exists()
    finally:
        survivor.kill()


def test_leaving_the_block_stops_the_private_server():
    before = set(psutil.Process().children(recursive=True))
    with Client(workers=1) as client:
        started = set(psutil.Process().children(recursive=True)) - before
    assert len(started) == 2
    assert not any(map(is_running, started))
    assert not Path(client.address.removeprefix("unix:")).parent.exists()
