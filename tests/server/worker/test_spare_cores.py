"""A real worker's use of the cores that it is lent. The scheduler's tests have the policy."""

import os

import numpy as np
import pytest

from patchwire import preprocessing, recipes
from patchwire.client import Client
from patchwire.server.cgroups import usable_cores
from tests.support import media
from tests.support.servers import serve, wait_until
from tests.support.vectors import picture


def threads_started(server, data, recipe):
    """By its workers, in a few calls. A busy machine can make one call's loan come too late."""
    expected, before = preprocessing.process(data, recipe), sum(each.num_threads() for each in server.workers)
    with Client(server.address) as client:
        for _ in range(5):
            assert np.array_equal(client.process(data, recipe)["frames"], expected["frames"])
        streamed = [batch["frames"].copy() for batch in client.stream(data, recipe, 2)]
        assert np.array_equal(np.concatenate(streamed), expected["frames"])
    return sum(each.num_threads() for each in server.workers) - before


def video():
    options = {"preset": "ultrafast", "x264-params": "keyint=12:scenecut=0"}
    return media.video(media.moving_frames(120, 256, 256), options=options), recipes.frames(recipes.FrameSampling(9))


def photo():
    return media.encode(picture(2000, 2000), "JPEG"), recipes.frames(resize=recipes.Cover([(500, 700)]))


@pytest.mark.skipif(usable_cores() < 2, reason="there is no second core")
@pytest.mark.parametrize("make", [video, photo])
@pytest.mark.slow
def test_one_call_uses_an_idle_workers_core(make):
    with serve("--workers", 2) as server:
        case = make()
        assert wait_until(lambda: threads_started(server, *case), 120) > 0


@pytest.mark.slow
def test_a_server_that_is_pinned_to_one_core_starts_no_thread():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        with serve("--workers", 2) as server:
            assert [threads_started(server, *make()) for make in (video, photo)] == [0, 0]
    finally:
        os.sched_setaffinity(0, cores)
