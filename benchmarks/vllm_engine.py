"""An engine that leaves the cores to the API server, as one on a GPU does, and notes when each request reaches it."""

import os
import time
from pathlib import Path

from vllm.v1.core.sched import scheduler
from vllm.v1.outputs import ModelRunnerOutput

from tests.support import vllm_cpu

STEP_SECONDS = 0.01


class Worker(vllm_cpu.Worker):
    """Sleeps through each step. Even a tiny model takes 80 ms of CPU for one, and text would queue behind that."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._tokens_left = {}

    def execute_model(self, step):
        for request in step.scheduled_new_reqs:
            self._tokens_left[request.req_id] = len(request.prompt_token_ids) - request.num_computed_tokens
        for name, count in step.num_scheduled_tokens.items():
            self._tokens_left[name] -= count
        names = list(step.num_scheduled_tokens)
        time.sleep(STEP_SECONDS if names else 0)
        return ModelRunnerOutput(
            names, sampled_token_ids=[[] if self._tokens_left[name] > 0 else [0] for name in names]
        )


class Scheduler(scheduler.Scheduler):
    def add_request(self, request):
        with Path(os.environ["BENCHMARK_ARRIVALS"]).open("a") as arrivals:
            print(time.monotonic(), file=arrivals)
        super().add_request(request)
