"""The SDK's retries and balancing, against real servers that fail."""

import asyncio
import io
import pickle
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import grpc
import numpy as np
import pytest

from patchwire import preprocessing, recipes
from patchwire.client import AsyncClient, Client
from patchwire.client.transport import Call
from patchwire.server.transport import SERVICE_NAME
from tests.support import floats, media
from tests.support.calls import PIXELS, SLOW, failure, works
from tests.support.servers import METRICS, calls, free_port, hard_at_work, serve, served, wait_until
from tests.support.vectors import picture


@pytest.fixture
def pauses(monkeypatch):
    found, pause = [], Call.pause
    monkeypatch.setattr(Call, "pause", lambda call, seconds: (found.append(seconds), pause(call, seconds)))
    return found


def test_a_call_outlives_its_worker_even_from_a_pipe(own_server):
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    with Client(own_server.address) as client, ThreadPoolExecutor(1) as threads:
        data, recipe = (
            media.clip(200, 240, 320),
            recipes.frames(resize=recipes.Resize((900, 900), "lanczos"), sampling=recipes.FrameSampling(150)),
        )
        call = threads.submit(client.process, Pipe(data), recipe)
        hard_at_work(own_server.workers).kill()
        assert (call.result(), client.info().worker_restarts) == (preprocessing.process(data, recipe), 1)


def test_media_that_keeps_ending_workers_is_tried_only_twice(own_server):
    with Client(own_server.address, retries=9) as client, ThreadPoolExecutor(1) as threads:
        call = threads.submit(client.process, media.endless_clip(), SLOW)
        for restarts in range(2):
            wait_until(
                lambda restarts=restarts: client.info().worker_restarts == restarts and client.info().busy_workers
            )
            hard_at_work(own_server.workers).kill()
        assert call.exception(20).reason == "WORKER_DIED"


def test_bad_input_is_not_tried_again(client, pauses):
    assert (failure(client.process, b"<html>", "frames").code, pauses) == ("INVALID_ARGUMENT", [])


def test_delays_grow_and_stay_inside_the_deadline(pauses):
    nowhere = f"127.0.0.1:{free_port()}"
    assert failure(Client(nowhere, "stream", retries=3).info).code == "UNAVAILABLE"
    assert [low <= pause <= 2 * low for pause, low in zip(pauses, (0.05, 0.1, 0.2), strict=True)] == [True] * 3
    pauses.clear()
    assert failure(Client(nowhere, "stream", retries=99).info, timeout=1).code in ("UNAVAILABLE", "DEADLINE_EXCEEDED")
    assert sum(pauses) < 1


def test_a_full_server_is_left_alone_for_its_delay_and_then_answers(pauses):
    with served("--workers", 1, "--max-queue", 0) as (server, impatient, threads):
        server.workers[0].suspend()
        first = threads.submit(works, impatient)
        wait_until(lambda: impatient.info().busy_workers)
        second = threads.submit(works, Client(server.address, retries=20))
        wait_until(lambda: calls(server, "QUEUE_FULL") >= 2)
        server.workers[0].resume()
        assert (first.result(), second.result(), min(pauses) >= 0.1) == (True, True, True)


def test_cancelling_a_task_ends_its_retries(pauses):
    async def cancelled():
        client = AsyncClient(f"127.0.0.1:{free_port()}", "stream", retries=999)
        task = asyncio.create_task(client.info())
        await asyncio.to_thread(wait_until, lambda: len(pauses) == 3)
        task.cancel()
        await asyncio.to_thread(client._threads.shutdown)

    asyncio.run(cancelled())
    assert len(pauses) <= 4


def test_a_call_outlives_a_restart_of_its_server():
    address = f"127.0.0.1:{free_port()}"
    client = Client(address, retries=30)
    with serve("--workers", 1, listen=address):
        assert works(client)
    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(client.process, PIXELS, "frames")
        with serve("--workers", 1, listen=address):
            assert (call.result().transport, works(client)) == ("shared_memory", True)


@pytest.mark.parametrize("transport", ["shared_memory", "stream"])
def test_a_stream_keeps_its_drawn_seed_and_gives_each_batch_once(own_server, transport):
    recipe = recipes.frames(recipes.FrameSampling(48, "random_clip"), recipes.Resize((1200, 1200), "bilinear"))
    batches = []
    with Client(own_server.address, transport) as client:
        for batch in client.stream(media.clip(200), recipe, 2):
            batches.append(batch)
            if len(batches) in (1, 12):  # About 100 MB follow each kill, since gRPC reads ahead.
                own_server.workers[0].kill()
        assert client.info().worker_restarts == 2
    (seed,) = {batch.plan.seed for batch in batches}
    assert batches == list(preprocessing.stream(media.clip(200), recipe, 2, seed=seed))


def test_a_reduction_is_resumed_too(own_server):
    video, batches = floats.video(4, 3, 3, 8, 8), []
    with Client(own_server.address) as client:
        for batch in client.reduce_stream(video, batch_frames=1):
            batches.append(batch["frames"])
            if len(batches) == 2:
                own_server.workers[0].kill()
        assert client.info().worker_restarts == 1
    assert np.array_equal(np.concatenate(batches).reshape(4, 3, 8, 8, 3), floats.reference(video))


@pytest.mark.parametrize(
    ("rpc", "argument"), [("process", (PIXELS, "frames")), ("reduce", (floats.video(1, 3, 1, 2, 2),))]
)
def test_a_reply_with_no_batch_is_a_clear_error(rpc, argument):
    silent = {
        "Process": grpc.unary_stream_rpc_method_handler(lambda *_: iter(())),
        "Reduce": grpc.stream_stream_rpc_method_handler(lambda *_: iter(())),
    }
    with ThreadPoolExecutor(1) as threads:
        server = grpc.server(threads, [grpc.method_handlers_generic_handler(SERVICE_NAME, silent)])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            with Client(f"127.0.0.1:{port}", "stream") as client:
                assert failure(getattr(client, rpc), *argument).reason == "MALFORMED_REPLY"
        finally:
            server.stop(0).wait()


@contextmanager
def replicas(count, listen=None):
    with ExitStack() as running:
        yield [
            running.enter_context(serve(*METRICS, listen=listen[at] if listen else "127.0.0.1:0"))
            for at in range(count)
        ]


def assert_none_is_lost_when_one_is_killed(client, servers):
    pictures = [picture(60, 60, k) for k in range(120)]
    for count, (result, pixels) in enumerate(zip(client.process_many(pictures, "frames"), pictures, strict=True)):
        assert np.array_equal(result["frames"], [pixels]), result
        if count == 60:
            assert min(calls(server) for server in servers) >= 5
            servers[0].process.kill()


def test_several_addresses_share_the_calls_and_cover_for_each_other():
    with replicas(3) as servers:
        client = pickle.loads(pickle.dumps(Client([server.address for server in servers])))
        assert Client(client.address).address == client.address
        assert {client.process(PIXELS, "frames").transport for _ in range(6)} == {"shared_memory"}
        assert_none_is_lost_when_one_is_killed(client, servers)


@contextmanager
def name_server(addresses):
    """Answers every question for IPv4 addresses with these."""

    def answer():
        while len(query := (packet := server.recvfrom(512))[0]) > 12:
            end = query.index(b"\0", 12) + 5
            given = addresses if query[end - 4 : end - 2] == b"\0\1" else []
            records = b"".join(
                b"\xc0\x0c" + struct.pack(">HHIH", 1, 1, 1, 4) + socket.inet_aton(each) for each in given
            )
            server.sendto(
                query[:2] + struct.pack(">5H", 0x8180, 1, len(given), 0, 0) + query[12:end] + records, packet[1]
            )

    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        (thread := threading.Thread(target=answer)).start()
        try:
            yield server.getsockname()[1]
        finally:
            server.sendto(b"", server.getsockname())
            thread.join()


def test_a_dns_name_is_balanced_over_its_addresses():
    hosts, port = ["127.0.0.1", "127.0.0.2"], free_port()
    with replicas(2, [f"{host}:{port}" for host in hosts]) as servers, name_server(hosts) as dns:
        assert_none_is_lost_when_one_is_killed(Client(f"dns://127.0.0.1:{dns}/pool.test.:{port}"), servers)


@pytest.mark.parametrize("address", [[], ["a:1", ""], "a:1,,b:2", [1], b"a:1", ["https://a:1"]])
def test_a_bad_list_of_addresses_is_refused(address):
    assert "address is" in str(failure(Client, address))
