"""A device that runs out of memory. The CPU stands in for it, and test_gpu.py fills a real one."""

import numpy as np
import pytest
import torch

from patchwire.preprocessing.reduction import devices, eager, staging
from tests.support import floats

VIDEO = floats.video(2, 3, 5, 300, 512, dtype=torch.bfloat16, nan_share=0.001)


def reduce_with_room_for(monkeypatch, room, error=None):
    """`room` gives the pixels that fit at each try. Gives the sizes of the slices that the device finished."""
    finished = []

    def crowded(frames, video, value_range, nan_count):
        eager.reduce_into(frames, video, value_range, nan_count)  # A failed try must not count its NaNs twice.
        if frames[..., 0].numel() > room(len(finished)):
            raise error or torch.cuda.OutOfMemoryError("CUDA out of memory.")
        finished.append(frames[..., 0].numel())

    monkeypatch.setattr(devices, "reduce_into", crowded)
    frames = np.zeros((2, 5, 300, 512, 3), np.uint8)
    nans = staging.Staging(torch.device("cpu"), lambda: None).reduce_into(frames, VIDEO, "negative_one_to_one")
    assert np.array_equal(frames, floats.reference(VIDEO))
    assert nans == VIDEO.isnan().sum()
    return finished


def test_with_room_the_video_goes_in_one_slice(monkeypatch):
    assert reduce_with_room_for(monkeypatch, lambda _: 1 << 30) == [10 * 300 * 512]


@pytest.mark.parametrize("error", [None, RuntimeError("CUDA error: out of memory")])
def test_a_crowded_device_does_it_all_in_smaller_slices(monkeypatch, error):
    finished = reduce_with_room_for(monkeypatch, lambda _: 400_000, error)
    assert (sum(finished), max(finished)) == (10 * 300 * 512, 2 * 300 * 512)


def test_a_full_device_leaves_it_to_the_cpu(monkeypatch):
    assert reduce_with_room_for(monkeypatch, lambda _: 0) == []


def test_a_device_that_fills_midway_leaves_the_rest_to_the_cpu(monkeypatch):
    assert reduce_with_room_for(monkeypatch, lambda done: 0 if done else 800_000) == [5 * 300 * 512]


def test_another_fault_is_not_taken_for_a_lack_of_memory(monkeypatch):
    with pytest.raises(RuntimeError, match="illegal memory access"):
        reduce_with_room_for(monkeypatch, lambda _: 0, RuntimeError("CUDA error: an illegal memory access"))
