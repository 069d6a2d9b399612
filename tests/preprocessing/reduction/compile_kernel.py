"""Compiles the launches that real calls would make for a GPU that is not there, and prints their PTX as JSON."""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from patchwire.preprocessing.reduction import fused


class AbsentGpu:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def ptx(video, **changes):
    frames = video.new_empty(video.permute(0, 2, 3, 4, 1).shape, dtype=torch.uint8)
    count = changes.pop("nan_count", video.new_zeros((), dtype=torch.int64))
    ((grid, arguments),) = fused.launches(frames, video, "negative_one_to_one", count)
    compiled = fused.kernel.warmup(grid=grid, **arguments | changes)
    assert compiled.asm["cubin"]
    return compiled.asm["ptx"]


triton.runtime.driver.set_active(AbsentGpu())
large = torch.empty(4, 3, 121, 1088, 1920, dtype=torch.bfloat16, device="meta")
programs = {
    "bfloat16": ptx(large[:1]),
    "float16": ptx(large[:1].half()),
    "float32": ptx(large[:1].float()),
    "over 2**31 values": ptx(large),
    "uncounted": ptx(large[:1], nan_count=None),
    "channels last": ptx(large.contiguous(memory_format=torch.channels_last_3d)),
    "odd strides": ptx(large[..., 1:-2:3], nan_count=large.new_zeros((), dtype=torch.int32)),
    "odd width": ptx(large[..., 1:]),
    "with fusion": ptx(large[:1], enable_fp_fusion=True),
}
print(json.dumps(programs))
