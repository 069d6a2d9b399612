"""Sampled frames and training samples from 720p H.264: patchwire beside torchcodec and PyAV."""

import argparse
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks import harness, inputs, video_peers
from patchwire import preprocessing, recipes
from patchwire.client import Client
from patchwire.recipes import FrameSampling

Work = Callable[[], Mapping[str, np.ndarray]]

TO_A_BUCKET = "33 frames to a bucket, against PyAV and Pillow"


def race(
    title: str, target: float, peer: Work, local: Work, remote: Work, server: harness.Server, rounds: int
) -> list[str]:
    expected = peer()
    for result in (local(), remote()):
        if not all(np.array_equal(result[name], array) for name, array in expected.items()):
            raise SystemExit(f"{title}: patchwire differs from its peer, so its time would mean nothing")
    del expected, result
    costs = harness.take_turns({"peer": peer, "local": local, "remote": remote}, server, rounds, calls=1)
    theirs, *ours = costs.values()
    stages = [f"{name.removesuffix('_seconds')} {1000 * seconds:.0f}" for name, seconds in remote().timings.items()]
    times = [f"{cost.wall:.0f} ({cost.speed_up(theirs):.2f}×)" for cost in ours]
    if title == TO_A_BUCKET:
        speed_ups = dict(zip(("in process", "same host"), (cost.speed_up(theirs) for cost in ours), strict=True))
        harness.record("videos", {"33 frames of 720p": speed_ups})
    return [title, f"{theirs.wall:.0f}", *times, f"{target}×" if target else "", ", ".join(stages)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    clip, other, source, target = inputs.clip(600), inputs.clip(600, 3), inputs.clip(81, 1), inputs.clip(81, 2)
    reference = inputs.kept("reference.jpg", partial(inputs.photo, 1280, 960))
    harness.pin_to_one_core()
    torch.set_num_threads(1)

    with harness.serve() as server, Client(server.address) as client:
        print(harness.describe_machine(server))

        def frames(title: str, goal: float, peer: Callable[[], object], recipe: recipes.Recipe) -> list[str]:
            ours = (partial(process, clip, recipe) for process in (preprocessing.process, client.process))
            return race(title, goal, lambda: {"frames": np.asarray(peer())}, *ours, server, rounds)

        def pair(title: str, *videos: Path) -> list[str]:
            options = {"reference": reference, "sampling": FrameSampling(81)}
            ours = (partial(sample, *videos, **options) for sample in (preprocessing.sample, client.sample))
            return race(title, 3, partial(video_peers.pyav_sample, *videos, reference, 81), *ours, server, rounds)

        rows = [
            frames(
                f"{count} frames, against torchcodec",
                1.5,
                partial(video_peers.torchcodec_frames, clip, count),
                recipes.frames(FrameSampling(count)),
            )
            for count in (9, 33)
        ]
        covered = recipes.frames(FrameSampling(33), recipes.Cover(recipes.VIDEO_BUCKETS))
        rows.append(
            frames(
                TO_A_BUCKET,
                3,
                partial(video_peers.pyav_covered, clip, 33),
                covered,
            )
        )
        rows.append(pair("a pair of 81-frame clips, against PyAV, Pillow and torchvision", source, target))
        rows.append(pair("81 frames of a pair of 20 s clips, against the same", clip, other))
        fit = recipes.frames(resize=recipes.Fit([video_peers.BUCKET]))
        ours = (partial(process, reference, fit) for process in (preprocessing.process, client.process))
        title = "the sample's reference alone (Fit, with its blur), against Pillow"
        rows.append(race(title, 0, lambda: {"frames": video_peers.fit(reference)[None]}, *ours, server, rounds))
    heads = ["", "peer", "in process", "through the service", "target", "stages of one call to the service"]
    harness.print_table(
        f"720p H.264 at {clip.stat().st_size * 8 / 20e6:.1f} Mbit/s; ms a call; all outputs equal", heads, rows
    )


if __name__ == "__main__":
    main()
