"""The memory that the server keeps between replies."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from patchwire import preprocessing, recipes
from patchwire.client import Client
from tests.support.servers import serve, wait_until
from tests.support.vectors import picture


def large_segments(server):
    found = set()
    for path in Path(f"/proc/{server.process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if "memfd" in str(path.readlink()) and path.stat().st_size > 64 << 20:
                found.add(path.stat().st_ino)
    return found


@pytest.mark.slow
@pytest.mark.parametrize(("transport", "clients_own"), [("stream", 0), ("shared_memory", 1)])
def test_a_large_results_buffer_is_kept_for_the_next_and_then_freed(transport, clients_own):
    recipe = recipes.frames(resize=recipes.Resize((4800, 4800)))
    with (
        serve("--workers", 2, "--memory-budget", "4Gi", cache=True) as server,
        Client(server.address, transport) as client,
    ):
        pictures = [picture(40, 40, seed) for seed in range(2)]
        results = [client.process(each, recipe) for each in pictures]
        assert len(large_segments(server)) == clients_own + 1
        wait_until(lambda: len(large_segments(server)) == clients_own)
    for result, each in zip(results, pictures, strict=True):
        assert np.array_equal(result["frames"], preprocessing.process(each, recipe)["frames"])
