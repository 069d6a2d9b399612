"""Float video to uint8 frames: against eager torch on one core, and against a plain copy on a GPU."""

import argparse
import statistics
from collections.abc import Callable

import torch

from benchmarks import harness
from patchwire.client import Client
from patchwire.preprocessing import reduce_video

CPU_SHAPE = (1, 3, 33, 480, 832)
GPU_SHAPE = (1, 3, 121, 1088, 1920)
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def eager(video: torch.Tensor) -> torch.Tensor:
    levels = (video.float() * 0.5 + 0.5).clamp(0, 1).mul(255).round()
    return levels.to(torch.uint8).permute(0, 2, 3, 4, 1).contiguous()


def eager_in_place(video: torch.Tensor) -> torch.Tensor:
    levels = video.to(torch.float32, copy=True).mul_(0.5).add_(0.5).clamp_(0, 1).mul_(255).round_()
    return levels.to(torch.uint8).permute(0, 2, 3, 4, 1).contiguous()


def on_cpu(rounds: int) -> None:
    harness.pin_to_one_core()
    torch.set_num_threads(1)
    with harness.serve() as server, Client(server.address) as client:
        print(f"{harness.describe_machine(server)}, torch {torch.__version__}")
        for dtype in DTYPES:
            video = torch.empty(CPU_SHAPE, dtype=dtype).uniform_(-1.1, 1.1)
            contenders = {
                "eager torch": lambda video=video: eager(video),
                "eager torch, in place": lambda video=video: eager_in_place(video),
                "reduce_video": lambda video=video: reduce_video(video),
                "the service, shared memory": lambda video=video: client.reduce(video).to_torch()["frames"],
            }
            expected = eager(video)
            assert all(torch.equal(contender(), expected) for contender in contenders.values())
            costs = harness.take_turns(contenders, server, rounds, calls=1)
            peers = (costs["eager torch"], costs["eager torch, in place"])
            rows = [
                (name, f"{cost.wall:.1f}", *(f"{cost.speed_up(peer):.1f}×" for peer in peers))
                for name, cost in costs.items()
            ]
            harness.print_table(f"{dtype} {list(CPU_SHAPE)}", ("", "ms", "over eager", "over in place"), rows)


def on_gpu(device: str, rounds: int) -> None:
    with torch.cuda.device(torch.device(device)):
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
        for dtype in DTYPES:
            rows = gpu_rows(torch.empty(GPU_SHAPE, dtype=dtype, device=device).uniform_(-1.1, 1.1), rounds)
            heads = ("", "ms", "GB/s read and written", "of the copy's", "MB beyond the output")
            harness.print_table(f"{dtype} {list(GPU_SHAPE)}", heads, rows)


def gpu_rows(video: torch.Tensor, rounds: int) -> list[tuple[str, ...]]:
    count = video.new_zeros((), dtype=torch.int64)
    channels_last = video.contiguous(memory_format=torch.channels_last_3d)
    contenders = {
        "reduce_video": lambda: reduce_video(video),
        "reduce_video, counting NaNs": lambda: reduce_video(video, nan_count=count),
        "reduce_video, channels last": lambda: reduce_video(channels_last),
        "eager torch, in place": lambda: eager_in_place(video),
    }
    assert all(torch.equal(contender(), eager_in_place(video)) for contender in contenders.values())
    contenders = {"copy": video.clone} | contenders
    times = [[gpu_milliseconds(contender) for contender in contenders.values()] for _ in range(rounds)]
    medians = dict(zip(contenders, map(statistics.median, zip(*times, strict=True)), strict=True))
    rows, copy_rate = [], 2 * video.nbytes / medians["copy"]
    for name, contender in contenders.items():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        output_bytes = contender().nbytes
        extra = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - output_bytes
        rate = (video.nbytes + output_bytes) / medians[name]
        rows.append(
            (name, f"{medians[name]:.2f}", f"{rate / 1e6:.0f}", f"{rate / copy_rate:.0%}", f"{extra / 1e6:.0f}")
        )
    return rows


def gpu_milliseconds(contender: Callable[[], object], calls: int = 10) -> float:
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    contender()
    start.record()
    for _ in range(calls):
        contender()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    if arguments.device == "cpu":
        on_cpu(arguments.rounds)
    else:
        on_gpu(arguments.device, arguments.rounds)


if __name__ == "__main__":
    main()
