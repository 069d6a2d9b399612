"""deploy/haproxy.cfg, with real HAProxy and three servers."""

import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from patchwire import preprocessing
from patchwire.client import Client
from tests.support import media
from tests.support.servers import METRICS, calls, free_port, serve, tool
from tests.support.vectors import picture

pytestmark = pytest.mark.slow


@pytest.fixture
def pool():
    with ExitStack() as running:
        servers = [running.enter_context(serve(*METRICS, "--cache-bytes", "32Mi")) for _ in range(3)]
        front = f"127.0.0.1:{free_port()}"
        variables = {"FRONT": front} | {f"REPLICA_{at}": server.address for at, server in enumerate(servers, 1)}
        command = [tool("haproxy"), "-db", "-q", "-f", Path(__file__).parents[2] / "deploy/haproxy.cfg"]
        proxy = running.enter_context(subprocess.Popen(command, env=os.environ | variables))
        running.callback(proxy.terminate)
        Client(front, retries=20).info()
        yield running.enter_context(Client(front)), servers


def test_equal_content_goes_to_the_replica_that_has_it(pool):
    client, servers = pool
    files = [media.encode(picture(90, 90, k), "JPEG") for k in range(60)]
    assert [{client.process(data, "frames").cached for data in files} for _ in range(2)] == [{False}, {True}]
    assert min(calls(server) for server in servers) >= 8


def test_no_request_is_lost_when_a_replica_is_killed_under_load(pool):
    client, servers = pool
    batches = client.stream(media.clip(), "frames", 1)
    frames = [next(batches)["frames"]]
    (streaming,) = (server for server in servers if server.metrics()["patchwire_busy_workers"])
    # Every fifth is large enough to be uploaded in chunks.
    pictures = [picture(*((1100, 1000) if k % 5 == 0 else (200, 300)), k) for k in range(150)]
    for count, (result, pixels) in enumerate(
        zip(client.process_many(pictures, "frames", max_in_flight=12), pictures, strict=True)
    ):
        assert np.array_equal(result["frames"], [pixels]), result
        if count == 40:
            streaming.process.kill()
    frames += [batch["frames"] for batch in batches]
    assert np.array_equal(np.concatenate(frames), preprocessing.process(media.clip(), "frames")["frames"])
