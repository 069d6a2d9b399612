"""A tensor on one GPU makes no context on another, which would cost that one hundreds of megabytes."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from patchwire.client._reduction import _on_stream

REDUCE_ON_THE_SECOND = """
import asyncio, torch
from patchwire.client import AsyncClient
torch.cuda.set_device(1)
asyncio.run(AsyncClient("unix:/nonexistent/socket").reduce(torch.zeros(1, 3, 2, 16, 16, device="cuda:1")))
print([index for index in (0, 1) if torch._C._cuda_hasPrimaryContext(index)])
"""


@pytest.mark.gpu
def test_the_async_client_makes_a_context_only_where_the_tensor_is():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert subprocess.check_output([sys.executable, "-c", REDUCE_ON_THE_SECOND], text=True) == "[1]\n"


def test_a_thread_that_starts_on_the_first_gpu_never_selects_it(monkeypatch):
    """torch's own context managers, over a stand-in for the driver. Selecting a device makes its context."""
    current, selected = [0], set()

    def exchange(index, selects=True):
        selected.update([index] * selects)
        earlier, current[0] = current[0], index
        return earlier

    def stream_of(device):
        return SimpleNamespace(device=device or torch.device("cuda", current[0]))

    monkeypatch.setattr(torch.cuda, "_exchange_device", exchange)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", lambda index: exchange(index, selects=False))
    monkeypatch.setattr(torch.cuda, "_get_device_index", lambda device, *_, **__: stream_of(device).device.index)
    monkeypatch.setattr(torch.cuda, "current_stream", stream_of)
    monkeypatch.setattr(torch.cuda, "set_stream", lambda stream: exchange(stream.device.index))
    with _on_stream(second := stream_of(torch.device("cuda:1"))):
        assert current == [1]
    assert (current, selected) == ([0], {1})
    with torch.cuda.stream(second):
        pass
    assert selected == {0, 1}, "the stand-in no longer shows the fault"
