"""The Reduce call, through the SDK and the stub."""

import asyncio
import os

import grpc
import ml_dtypes
import numpy as np
import pytest
import torch

from patchwire import wire
from patchwire.client import AsyncClient, Client
from patchwire.errors import PatchwireError
from patchwire.internal import arrays
from patchwire.media import VideoMedia, VideoSpec
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.v1 import preprocessing_pb2_grpc
from tests.support import floats, vectors
from tests.support.calls import refusal
from tests.support.servers import patchwire, serve, wait_until

PACKED = floats.video(6, 3, 7, 20, 36, dtype=torch.bfloat16)
EXPECTED = floats.reference(PACKED).numpy()
NOWHERE = "unix:/nonexistent/socket"


def test_a_tensor_an_array_and_media_give_the_same_frames(each_transport):
    array = PACKED.float().numpy().astype(ml_dtypes.bfloat16)
    for video in (PACKED, PACKED.float().requires_grad_(), array, VideoMedia(PACKED), VideoMedia(array)):
        result = each_transport.reduce(video, request_id="clip")
        assert np.array_equal(result["frames"], EXPECTED)
        assert (list(result), result.transport, result.request_id) == (["frames"], each_transport.transport, "clip")
        assert (result.plan.nan_count, result.warnings, result.timings["reduce_seconds"] > 0) == (0, (), True)


def test_a_video_of_many_chunks_and_slices_arrives_whole(each_transport):
    video = floats.video(1, 3, 1, 720, 1280, dtype=torch.float16, nan_share=0.001).expand(1, 3, 19, 720, 1280)
    result = each_transport.reduce(video, "zero_to_one")
    assert (result["frames"] == floats.reference(video[:, :, :1], "zero_to_one").numpy()).all()
    assert (result["frames"].shape[1], result.plan.nan_count) == (19, video.isnan().sum())


def test_media_brings_its_own_range(client):
    media = VideoMedia(PACKED, VideoSpec(value_range="zero_to_one"))
    assert np.array_equal(client.reduce(media)["frames"], floats.reference(PACKED, "zero_to_one"))
    with pytest.raises(ValueError, match="description says zero_to_one"):
        client.reduce(media, "negative_one_to_one")


def assert_is_by_request(batches, rows, frames):
    spans = [range(start, min(start + frames, 7)) for start in range(0, 7, frames)]
    plans = [(request, tuple(span)) for request in range(6 // rows) for span in spans]
    assert [(batch.plan.request_index, batch.plan.frame_indices) for batch in batches] == plans
    for batch, (request, indices) in zip(batches, plans, strict=True):
        assert np.array_equal(batch["frames"], EXPECTED[request * rows : (request + 1) * rows, list(indices)])


@pytest.mark.parametrize(("rows", "frames"), [(1, 16), (2, 3), (3, None), (6, 1)])
def test_a_packed_batch_streams_back_request_by_request(each_transport, rows, frames):
    batches = list(each_transport.reduce_stream(PACKED, outputs_per_request=rows, batch_frames=frames))
    assert_is_by_request(batches, rows, frames or 7)


def test_the_async_client_gives_the_same(server):
    async def calls():
        async with AsyncClient(server.address) as client:
            return await client.reduce(PACKED), [batch async for batch in client.reduce_stream(PACKED, batch_frames=4)]

    whole, batches = asyncio.run(calls())
    assert np.array_equal(whole["frames"], EXPECTED)
    assert_is_by_request(batches, 1, 4)


def test_a_nan_is_reported_to_its_own_request_only(client):
    video = PACKED.clone()
    video[4, 1, 2, 3, :5] = torch.nan
    batches = list(client.reduce_stream(video, outputs_per_request=2))
    assert [batch.plan.nan_count for batch in batches] == [0, 0, 5]
    assert [batch.warnings for batch in batches] == [(), (), ("5 of the values were NaN, and became 0",)]


def test_frames_are_split_with_no_server():
    prepared = VideoMedia(PACKED).prepare()
    assert_is_by_request(list(Client(NOWHERE).reduce_stream(prepared, outputs_per_request=2, batch_frames=3)), 2, 3)


def test_a_tensor_on_another_device_is_never_sent(monkeypatch):
    monkeypatch.setattr(arrays, "is_on_cpu", lambda tensor: False)
    client = Client(NOWHERE)
    result = client.reduce(PACKED, request_id="clip")
    assert np.array_equal(result["frames"], EXPECTED)
    assert (result.transport, result.request_id) == ("in_process", "clip")
    assert_is_by_request(list(client.reduce_stream(PACKED, outputs_per_request=3, batch_frames=2)), 3, 2)
    with pytest.raises(PatchwireError, match="timeout of 0 s"):
        client.reduce(PACKED, timeout=0)


@pytest.mark.parametrize(
    ("video", "arguments", "words"),
    [
        (PACKED[0], {}, r"\[B, C, F, H, W\]"),
        (PACKED[:, :2], {}, "shape is"),
        (PACKED.double(), {}, "dtype is 'float64'"),
        (PACKED.byte(), {}, "dtype is 'uint8'"),
        ("clip.mp4", {}, "tensor is str"),
        (PACKED, {"value_range": "-1..1"}, "value_range is"),
        (PACKED, {"outputs_per_request": 4}, "must divide the 6 rows"),
        (PACKED, {"outputs_per_request": 0}, "outputs_per_request is 0"),
        (PACKED, {"batch_frames": 0}, "batch_frames is 0"),
        (VideoMedia(PACKED, VideoSpec(pending_float_consumers={"guardrails"})), {}, "pending_float_consumers"),
    ],
)
def test_the_sdk_refuses_bad_input_before_it_sends(video, arguments, words):
    with pytest.raises(ValueError, match=words):
        next(Client(NOWHERE).reduce_stream(video, **arguments))


@pytest.fixture(scope="module")
def stub(server):
    with grpc.insecure_channel(server.address) as channel:
        yield preprocessing_pb2_grpc.PreprocessingServiceStub(channel)


DATA = arrays.as_stored(PACKED).tobytes()


def upload(chunks=(DATA,), **fields):
    request = pb.Reduction(**{"dtype": "bfloat16", "shape": PACKED.shape} | fields)
    return iter([pb.ReduceRequest(request=request), *(pb.ReduceRequest(chunk=chunk) for chunk in chunks)])


def test_the_stub_may_cut_its_chunks_inside_a_value(stub):
    messages = upload([DATA[:1], DATA[1:1001], DATA[1001:]], outputs_per_request=2, batch_frames=4)
    assert_is_by_request(list(wire.read_results(stub.Reduce(messages))), 2, 4)


def test_the_stub_can_have_frames_split(stub):
    spec = wire.video_spec_to_message(VideoSpec.frames())
    messages = upload([EXPECTED.tobytes()], spec=spec, dtype="uint8", shape=EXPECTED.shape, outputs_per_request=3)
    assert_is_by_request(list(wire.read_results(stub.Reduce(messages))), 3, 7)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"spec": {"schema_version": 2}}, "INVALID_MEDIA"),
        ({"spec": {"schema_version": 0}}, "INVALID_MEDIA"),
        ({"spec": {"layout": "bthwc"}}, "INVALID_MEDIA"),
        ({"spec": {"encoding": "h264"}}, "INVALID_MEDIA"),
        ({"spec": {"value_range": "zero_to_255"}}, "INVALID_MEDIA"),
        ({"spec": {"color_model": "yuv"}}, "INVALID_MEDIA"),
        ({"spec": {"pending_float_consumers": ["guardrails"]}}, "INVALID_MEDIA"),
        ({"dtype": "object"}, "INVALID_MEDIA"),
        ({"dtype": ""}, "INVALID_MEDIA"),
        ({"shape": []}, "INVALID_MEDIA"),
        ({"shape": [6, 3, 0, 20, 36]}, "INVALID_MEDIA"),
        ({"shape": [1, 3, 2**63, 2**63, 2**63]}, "LIMIT_EXCEEDED"),
        ({"shape": [1, 3, 2**40, 20, 36], "batch_frames": 1}, "LIMIT_EXCEEDED"),
        ({"outputs_per_request": 4}, "INVALID_REQUEST"),
        ({"chunks": [DATA[:-1]]}, "INVALID_UPLOAD"),
        ({"chunks": [DATA, b"\0"]}, "INVALID_UPLOAD"),
    ],
)
def test_the_server_checks_what_an_sdk_would_have(stub, fields, reason):
    assert refusal(stub.Reduce(upload(**fields))) == ("INVALID_ARGUMENT", reason)


def test_a_dropped_stream_frees_its_worker_and_its_upload(own_server):
    with Client(own_server.address, "stream") as client:
        batches = client.reduce_stream(torch.zeros(1, 3, 1, 512, 512).expand(1, 3, 40, 512, 512), batch_frames=1)
        next(batches)
        batches.close()
        assert np.array_equal(client.reduce(PACKED, timeout=20)["frames"], EXPECTED)
        wait_until(lambda: all("memfd" in name for name in own_server.unnamed_files()))
        assert client.info().worker_restarts == 0


def has_torch(process):
    return any("libtorch" in each.path for each in process.memory_maps())


def test_a_device_has_one_process_which_alone_loads_torch_and_is_replaced():
    with serve("--workers", 1, PATCHWIRE_DEVICE="cpu:0") as server, Client(server.address) as client:
        assert np.array_equal(client.reduce(PACKED)["frames"], EXPECTED)
        assert (client.info().device, client.info().workers, len(server.workers)) == ("cpu:0", 1, 2)
        (reducer,) = filter(has_torch, server.workers)
        assert not has_torch(reducer.parent())
        reducer.kill()
        assert np.array_equal(client.process(vectors.picture(4, 4), "frames")["frames"], [vectors.picture(4, 4)])
        assert_is_by_request(list(client.reduce_stream(PACKED, batch_frames=2)), 1, 2)
        assert client.info().worker_restarts == 1


def test_cpu_workers_reduce_without_torch(server, client):
    client.reduce(PACKED)
    assert (client.info().device, any(map(has_torch, server.workers))) == ("cpu", False)


@pytest.mark.parametrize("device", ["cuda:99", "gpu"])
def test_a_device_that_is_not_there_stops_the_start(device):
    done = patchwire("serve", "--listen", "127.0.0.1:0", "--workers", 1, "--device", device)
    assert (done.returncode, f"--device is {device!r}, but torch cannot use it" in done.stderr) == (1, True)
    assert os.linesep not in done.stderr.strip()
