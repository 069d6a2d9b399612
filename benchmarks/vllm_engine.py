"""An engine that leaves the cores to the API server, as one on a GPU does, and notes when each request reaches it."""

import os
import time
from pathlib import Path

import torch
from vllm import _cpu_ops
from vllm.model_executor.models.qwen2_5_vl import Qwen2_5_VisionTransformer
from vllm.v1.core.sched import scheduler

from tests.support import vllm_cpu


def _blank_embeddings(tower, patches, *_, **__):
    return torch.zeros(len(patches) // tower.spatial_merge_unit, tower.out_hidden_size)


Qwen2_5_VisionTransformer.forward = _blank_embeddings
_cpu_ops.cpu_attention_with_kv_cache = lambda output, **_: output.zero_()


class Worker(vllm_cpu.Worker):
    """Naming it has vLLM import this module."""


class Scheduler(scheduler.Scheduler):
    def add_request(self, request):
        with Path(os.environ["BENCHMARK_ARRIVALS"]).open("a") as arrivals:
            print(time.monotonic(), file=arrivals)
        super().add_request(request)
