"""What only a CUDA device can show. test_paths.py checks its bytes."""

import asyncio

import numpy as np
import pytest
import torch

from patchwire.client import AsyncClient, Client
from patchwire.media import VideoMedia
from patchwire.preprocessing import reduce_video
from patchwire.preprocessing.reduction import devices, staging
from tests.support import floats

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:patchwire's Triton kernel")]

NOWHERE = "unix:/nonexistent/socket"


@pytest.fixture
def video():
    return floats.video(2, 3, 9, 256, 256, dtype=torch.bfloat16, nan_share=0.001).cuda()


def test_nothing_is_allocated_but_the_output_and_nothing_waits(video):
    count = video.new_zeros((), dtype=torch.int64)
    reduce_video(video, nan_count=count)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        frames = reduce_video(video, nan_count=count)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before == frames.nbytes
    assert (frames.device, count) == (video.device, 2 * video.isnan().sum())


def test_more_than_2_to_the_31_values_are_read_and_written():
    if torch.cuda.mem_get_info()[0] < 8 << 30:
        pytest.skip("needs 8 GiB")
    video = torch.empty(1, 3, 345, 1088, 1920, dtype=torch.bfloat16, device="cuda").uniform_(-1.1, 1.1)
    frames = reduce_video(video)
    assert frames.numel() > 2**31
    for index in (0, 172, 342, 344):
        assert torch.equal(frames[:, [index]].cpu(), floats.reference(video[:, :, [index]]))


@pytest.mark.parametrize("is_first_use", [False, True])
def test_a_cuda_graph_can_record_it(video, monkeypatch, is_first_use):
    reduce_video(video)
    if is_first_use:
        monkeypatch.setattr(devices, "_proved", {})
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        frames = reduce_video(video)
    video.neg_()
    graph.replay()
    assert torch.equal(frames.cpu(), floats.reference(video))


@pytest.mark.parametrize("free_megabytes", [0, 48])
def test_a_device_out_of_memory_loses_nothing(free_megabytes):
    video = floats.video(1, 3, 33, 480, 832, dtype=torch.bfloat16, nan_share=0.001)
    frames = np.zeros((1, 33, 480, 832, 3), np.uint8)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + (free_megabytes << 20) + 1
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    failures = torch.cuda.memory_stats().get("num_ooms", 0)
    try:
        nans = staging.Staging(torch.device("cuda"), lambda: None).reduce_into(frames, video, "negative_one_to_one")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > failures
    assert np.array_equal(frames, floats.reference(video))
    assert nans == video.isnan().sum()


def test_the_client_reduces_a_cuda_tensor_with_no_server(video):
    with Client(NOWHERE) as client:
        result, batches = client.reduce(video), list(client.reduce_stream(video, batch_frames=None))
    assert (result.transport, result.plan.nan_count) == ("in_process", video.isnan().sum())
    assert np.array_equal(result["frames"], floats.reference(video))
    assert np.array_equal(np.concatenate([batch["frames"] for batch in batches]), result["frames"])


def test_the_async_client_waits_for_the_callers_stream(video):
    async def reduce_once_negated():
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(1 << 30)
            return await AsyncClient(NOWHERE).reduce(video.neg_())

    expected = floats.reference(-video)
    reduce_video(video, nan_count=video.new_zeros((), dtype=torch.int64)).cpu()
    assert np.array_equal(asyncio.run(reduce_once_negated())["frames"], expected)


def test_media_is_prepared_on_its_device_and_stays_prepared_on_the_cpu(video):
    prepared = VideoMedia(video).slice(1, 2).prepare()
    assert (prepared.tensor.device, prepared.to_cpu().prepared_for_transport) == (video.device, True)
    assert torch.equal(prepared.to_cpu().tensor, floats.reference(video[1:]))
    assert np.array_equal(Client(NOWHERE).reduce(prepared)["frames"], floats.reference(video[1:]))
