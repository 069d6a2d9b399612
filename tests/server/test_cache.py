"""The result cache."""

import os
from contextlib import contextmanager
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest

from patchwire import preprocessing, recipes, wire
from patchwire.client import Client
from patchwire.client.transport import _views
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.v1.preprocessing_pb2_grpc import PreprocessingServiceStub
from tests.support import media
from tests.support.calls import PIXELS, failure
from tests.support.servers import segments, serve, served, wait_until
from tests.support.vectors import picture

LOOKUPS = 'patchwire_cache_lookups_total{{outcome="{}"}}'
CLIP = recipes.frames(recipes.FrameSampling(4, "random_clip"))


@pytest.fixture(scope="module")
def cached():
    with served("--workers", 1, "--cache-bytes", "64Mi") as parts:
        yield parts


def fresh(height=40, width=50):
    return np.frombuffer(os.urandom(height * width * 3), np.uint8).reshape(height, width, 3)


@pytest.mark.parametrize("size", [(40, 50), (1100, 1000)], ids=["inline", "uploaded"])
@pytest.mark.parametrize("transports", [("stream", "shared_memory"), ("shared_memory", "stream")])
def test_an_equal_request_gets_the_same_result_under_its_own_id(cached, size, transports):
    pixels, recipe = fresh(*size), recipes.inkling(scale=None)
    first, second = (Client(cached[0].address, each).process(pixels, recipe, request_id=each) for each in transports)
    assert first == second == preprocessing.process(pixels, recipe)
    assert [(each.cached, each.transport, each.request_id) for each in (first, second)] == [
        (False, transports[0], transports[0]),
        (True, transports[1], transports[1]),
    ]
    assert (first.plan, "decode_seconds" in second.timings) == (second.plan, False)


def test_whatever_could_change_the_result_is_in_the_key(cached, monkeypatch):
    _, client, _ = cached
    pixels, data = fresh(), media.video(np.stack([fresh(48, 64)] * 30))
    other = pixels.copy()
    other[3, 3, 0] ^= 1
    requests = [(pixels, "frames", None), (other, "frames", None), (pixels.reshape(50, 40, 3), "frames", None)]
    requests += [(pixels, "inkling", None), (pixels, recipes.inkling(resampler="torchvision"), None)]
    requests += [
        (data, CLIP, 1),
        (data, CLIP, 2),
        (data, recipes.frames(recipes.FrameSampling(4, "random_clip", seed=3)), None),
    ]
    for is_cached in (False, True):
        for each, recipe, seed in requests:
            result = client.process(each, recipe, seed=seed)
            assert (result, result.cached) == (preprocessing.process(each, recipe, seed=seed), is_cached)
    monkeypatch.setattr(_views, "vector_kernels", lambda: None)
    assert client.process(pixels, "inkling") == preprocessing.process(pixels, "inkling")


def test_neither_a_files_name_nor_the_way_it_came_is_in_the_key(cached, tmp_path):
    data = media.encode(fresh(1100, 1000), "BMP")  # Over gRPC the SDK uploads this.
    (tmp_path / "named.bmp").write_bytes(data)
    with Client(cached[0].address, "shared_memory") as client, grpc.insecure_channel(cached[0].address) as channel:
        uploaded, direct = client.process(data, "frames"), client.process(tmp_path / "named.bmp", "frames")
        request = pb.ProcessRequest(
            media={"data": data, "name": "inline"}, recipe=wire.recipe_to_message(recipes.frames())
        )
        (inline,) = wire.read_results(PreprocessingServiceStub(channel).Process(request))
    assert [uploaded.cached, direct.cached, inline.cached] == [False, True, True]


@pytest.mark.slow
def test_unseeded_sampling_is_never_cached(cached, model):
    _, client, _ = cached
    for recipe in (CLIP, recipes.from_pretrained(model("qwen2_vl"), sampling=CLIP.sampling)):
        results = [client.process(media.clip(), recipe) for _ in range(4)]
        assert ({result.cached for result in results}, len({result.plan.seed for result in results})) == ({False}, 4)


def test_a_client_can_keep_out_of_it(cached):
    server, client, _ = cached
    apart, pixels = Client(server.address, cache=False), fresh()
    assert [each.process(pixels, "frames").cached for each in (apart, client, apart, client)] == [
        False,
        False,
        False,
        True,
    ]


def test_a_client_cannot_change_what_another_is_given(cached):
    server, client, _ = cached
    pixels, others = fresh(), segments()
    with Client(server.address, "shared_memory") as first:
        first.process(pixels, "frames")
        (path,) = (path for inode, path in segments().items() if inode not in others)
        with Path(path).open("r+b") as segment:
            assert segment.read() == pixels.tobytes()
            segment.seek(0)
            segment.write(bytes(pixels.size))
    result = client.process(pixels, "frames")
    assert (result.cached, np.array_equal(result["frames"], [pixels])) == (True, True)


@pytest.mark.slow
def test_a_miss_leaves_nothing_of_an_earlier_clients_in_the_segment(cached, model):
    server, client, _ = cached
    client.process(np.full((300, 300, 3), 0xA7, np.uint8), "frames")
    others, recipe = segments(), recipes.from_pretrained(model("qwen2_vl"))  # Its small tensor leaves a gap.
    with Client(server.address, "shared_memory") as second:
        assert not any(second.process(fresh(41, 51) // 8, recipe).cached for _ in ("over gRPC", "direct"))
        (path,) = (path for inode, path in segments().items() if inode not in others)
        assert b"\xa7" * 4 not in Path(path).read_bytes()


@pytest.mark.parametrize("transport", ["shared_memory", "stream"])
@pytest.mark.parametrize("takes_views", [True, False], ids=["views", "tensors"])
def test_a_second_sight_is_a_hit_even_while_the_first_is_being_copied(cached, monkeypatch, transport, takes_views):
    server, _, threads = cached
    if not takes_views:
        monkeypatch.setattr(_views, "vector_kernels", lambda: None)
    recipe = recipes.inkling(scale=None)

    def twice(pixels):
        return [client.process(pixels, recipe) for _ in range(2)]

    pictures = [fresh(1200 + 7 * k, 1200) for k in range(3)]  # Views are copied in the loop, and tensors in a thread.
    with Client(server.address, transport) as client:
        for pixels, (first, second) in zip(pictures, threads.map(twice, pictures), strict=True):
            assert first == second == preprocessing.process(pixels, recipe)
            assert (first.cached, second.cached) == (False, True)


@pytest.mark.slow
def test_entries_take_the_memory_that_was_set_aside_at_the_start():
    with served("--workers", 1, "--cache-bytes", "128Mi") as (server, client, _):
        pixels, process = fresh(1000, 1000), psutil.Process(server.process.pid)
        client.process(PIXELS, "frames")
        before = process.memory_info().rss
        for seed in range(60):
            client.process(pixels, "frames", seed=seed)
        assert server.metrics()["patchwire_cache_bytes"] > 120 << 20
        assert process.memory_info().rss - before < 48 << 20


@contextmanager
def while_the_worker_is_stopped(server):
    server.workers[0].suspend()
    try:
        yield
    finally:
        server.workers[0].resume()


@pytest.mark.parametrize("side", [40, 2500], ids=["small", "too large to keep"])
def test_equal_requests_in_flight_are_computed_once(cached, side):
    server, client, threads = cached
    pixels, recipe, before = fresh(), recipes.frames(resize=recipes.Resize((side, side))), server.metrics()
    client = Client(server.address, "stream")
    with while_the_worker_is_stopped(server):
        calls = [threads.submit(client.process, pixels, recipe) for _ in range(5)]
        wait_until(lambda: server.metrics()["patchwire_calls_in_flight"] == 5)
    assert [call.result() for call in calls] == [preprocessing.process(pixels, recipe)] * 5
    counts = [server.metrics()[LOOKUPS.format(each)] - before[LOOKUPS.format(each)] for each in ("miss", "joined")]
    assert (counts, client.process(pixels, recipe).cached) == ([1, 4], side == 40)


@pytest.mark.slow
def test_calls_that_wait_for_an_equal_one_are_bounded_and_turn_no_other_away():
    flags, pixels = ("--workers", 1, "--max-queue", 1, "--cache-bytes", "1MB"), fresh()
    with served(*flags, transport="stream") as (server, client, threads):
        with while_the_worker_is_stopped(server):
            calls = [threads.submit(client.process, pixels, "frames") for _ in range(4)]
            wait_until(lambda: server.metrics()["patchwire_calls_in_flight"] == 4)
            assert failure(client.process, pixels, "frames", timeout=20).reason == "QUEUE_FULL"
            calls.append(threads.submit(client.process, fresh(), "frames"))
            wait_until(lambda: server.metrics()['patchwire_queue_length{lane="image"}'] == 1)
        assert [call.exception() for call in calls] == [None] * 5


@pytest.mark.slow
def test_the_first_callers_deadline_and_file_name_are_not_shared(cached, tmp_path):
    server, _, threads = cached
    client, pixels = Client(server.address, "stream"), fresh()
    with while_the_worker_is_stopped(server):
        for name in ("mine", "yours"):
            (tmp_path / name).write_bytes(b"<html>")
        bad = [threads.submit(failure, client.process, tmp_path / name, "frames") for name in ("mine", "yours")]
        wait_until(lambda: server.metrics()["patchwire_calls_in_flight"] == 2)
        hasty = threads.submit(failure, client.process, pixels, "frames", timeout=1.5)
        wait_until(lambda: server.metrics()["patchwire_calls_in_flight"] == 3)
        patient = threads.submit(client.process, pixels, "frames")
        assert hasty.result().code == "DEADLINE_EXCEEDED"
    assert np.array_equal(patient.result()["frames"], [pixels])
    assert [str(call.result()).partition(" is ")[0] for call in bad] == [
        str(tmp_path / name) for name in ("mine", "yours")
    ]


@pytest.mark.slow
def test_it_stays_within_its_bytes_and_drops_the_least_recently_used():
    with served("--workers", 1, "--cache-bytes", "1MB") as (server, client, _):
        for k in range(1, 30):
            client.process(picture(200, 200, k), "frames")
            assert client.process(picture(200, 200), "frames").cached == (k > 1)
            assert server.metrics()["patchwire_cache_bytes"] <= 1_000_000
        assert server.metrics()["patchwire_cache_bytes"] > 850_000
        assert [client.process(picture(200, 200, k), "frames").cached for k in (29, 1)] == [True, False]


@pytest.mark.slow
def test_a_server_has_one_by_default_and_a_private_server_has_none():
    with serve("--workers", 1, PATCHWIRE_CACHE_BYTES="") as server, Client(workers=1) as private:
        assert (Client(server.address).info().limits["cache_bytes"] > 0, private.info().limits["cache_bytes"]) == (
            True,
            0,
        )
