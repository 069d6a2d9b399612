"""Float video, and what the reference makes of it."""

import numpy as np
import torch

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
RANGES = ("negative_one_to_one", "zero_to_one")


def reference(video, value_range="negative_one_to_one"):
    values = video.detach().cpu().float()
    if value_range == "negative_one_to_one":
        values = values * 0.5 + 0.5
    return (values.clamp(0, 1) * 255).round().nan_to_num(0).to(torch.uint8).permute(0, 2, 3, 4, 1).contiguous()


def video(*shape, dtype=torch.float32, seed=0, nan_share=0.0):
    """Some of its values lie outside both ranges."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.rand(shape, generator=generator) * 2.4 - 1.2
    values[torch.rand(shape, generator=generator) < nan_share] = torch.nan
    return values.to(dtype)


def every_pattern(dtype):
    """[1, 3, 1, 256, 256], with all 65,536 bit patterns in order in each channel."""
    bits = torch.from_numpy(np.arange(65536, dtype=np.uint16).view(np.int16))
    return bits.view(dtype).reshape(1, 1, 1, 256, 256).repeat(1, 3, 1, 1, 1)


def around_every_tie(value_range):
    """[1, 3, 1, 255, 512]: for each tie, 256 neighbouring float32 values and 256 at even steps across it."""
    ties = (torch.arange(255, dtype=torch.float64)[:, None] + 0.5) / 255
    centres = (ties * 2 - 1 if value_range == "negative_one_to_one" else ties).float()
    steps = torch.arange(-128, 128, dtype=torch.int32)
    neighbours = (centres.abs().view(torch.int32) + steps).abs().view(torch.float32).copysign(centres)
    return torch.cat([neighbours, centres + steps * 2.0**-26], 1).reshape(1, 1, 1, 255, 512).repeat(1, 3, 1, 1, 1)


def assert_same(result, expected, note=None):
    found = result.to_torch()
    assert list(found) == list(expected), (list(found), list(expected), note)
    for name, tensor in found.items():
        assert (tensor.dtype, tensor.shape) == (expected[name].dtype, expected[name].shape), (name, note)
        assert torch.equal(_as_bytes(tensor), _as_bytes(expected[name])), (name, note)


def _as_bytes(tensor):
    return torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.reshape(-1)).view(torch.uint8)
