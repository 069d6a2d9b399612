"""Reduction in torch operations: for any device, and the answer that the fused kernel is held to."""

import torch

from patchwire.internal.arrays import slices
from patchwire.preprocessing.reduction.walk import TO_UNIT_RANGE

MAX_SLICE_VALUES = 1 << 24


def reduce_into(target: torch.Tensor, video: torch.Tensor, value_range: str, nan_count: torch.Tensor | None) -> None:
    scale, offset = TO_UNIT_RANGE[value_range]
    in_order = video.permute(0, 2, 3, 4, 1)
    for part in slices(target.shape, MAX_SLICE_VALUES):
        values = in_order[part].to(torch.float32, copy=True)
        if nan_count is not None:
            nan_count += values.isnan().sum(dtype=torch.int32)
        target[part] = values.mul_(scale).add_(offset).nan_to_num_(0.0).clamp_(0, 1).mul_(255).round_()
