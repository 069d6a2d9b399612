"""Inkling patches from JPEGs: a default patchwire server beside the Python path and SGLang's Rust extension."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks import harness, image_peers, inputs
from patchwire import preprocessing, recipes
from patchwire.client import Client

PYTHON, RUST = "Python path", "Rust extension"
FLOOR = "TurboJPEG's decode alone"
IN_PROCESS, SHARED, STREAMED = "in process", "same host", "stream"

# What, with the default rescale or not, against which peer, and by how much.
TARGETS = (
    (IN_PROCESS, False, PYTHON, 3.2),
    (IN_PROCESS, False, RUST, 2),
    (SHARED, False, PYTHON, 2.4),
    (SHARED, True, PYTHON, 5),
    (STREAMED, False, PYTHON, 1.3),
)


class Race:
    def __init__(self, server: harness.Server) -> None:
        self._server = server
        self._peers = {PYTHON: image_peers.python_path, RUST: image_peers.load_rust_extension()}
        self._ours = {
            IN_PROCESS: preprocessing.process,
            SHARED: Client(server.address, "shared_memory").process,
            STREAMED: Client(server.address, "stream").process,
        }

    def run(self, title: str, data: bytes, rescale: bool, rounds: int, calls: int) -> dict[str, harness.Cost]:
        # The peers don't turn a photo upright.
        recipe = recipes.inkling(scale=2.0 if rescale else None, decode=recipes.Decode(apply_orientation=False))
        calls_by_name = {name: partial(peer, rescale=rescale) for name, peer in self._peers.items() if peer}
        calls_by_name |= {name: partial(process, recipe=recipe) for name, process in self._ours.items()}
        contenders = {name: harness.on_unique(call, data) for name, call in calls_by_name.items()}
        outputs = compare(contenders) | {FLOOR: ""}
        contenders[FLOOR] = image_peers.bare_decode(data)
        alone = harness.take_turns(contenders, self._server, rounds, calls)
        five = harness.take_turns(contenders, self._server, rounds, max(1, calls // 3), at_a_time=5)
        harness.print_table(
            f"{title} ({len(data) // 1000} KB), {'default' if rescale else 'no'} rescale; ms an image",
            ["", "wall", "CPU", "caller's CPU", "speed-up", "wall, 5 at a time", "CPU, 5 at a time", "output"],
            [
                [
                    name,
                    *(f"{ms:.2f}" for ms in (cost.wall, cost.cpu, cost.caller_cpu)),
                    f"{cost.speed_up(alone[PYTHON]):.2f}×",
                    *(f"{ms:.1f}" for ms in (five[name].wall, five[name].cpu)),
                    outputs[name],
                ]
                for name, cost in alone.items()
            ],
        )
        return alone


def compare(contenders: dict[str, Callable[[], object]]) -> dict[str, str]:
    reference, verdicts = contenders[PYTHON](), {PYTHON: "reference"}
    if RUST in contenders:
        verdicts[RUST] = f"{np.mean(contenders[RUST]() != reference):.0%} of values differ"
    for name in (IN_PROCESS, SHARED, STREAMED):
        patches = contenders[name]()["vision_patches_bthwc"].view(np.uint16)
        if not all(np.array_equal(patches[:, step], reference) for step in (0, 1)):
            raise SystemExit(f"{name} differs from the Python path, so its time would mean nothing")
        verdicts[name] = "equal"
    return verdicts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs to time as well")
    parser.add_argument("--rounds", type=int, default=15, help="turns for each contender on the generated picture")
    parser.add_argument("--all-cores", action="store_true", help="don't pin everything to one core")
    options = parser.parse_args()
    if not options.all_cores:
        harness.pin_to_one_core()
        torch.set_num_threads(1)  # Two threads that spin on one core would slow the peer unfairly.

    with harness.serve() as server:
        print(harness.describe_machine(server))
        fresh_megabytes, race, data = server.worker_megabytes(), Race(server), inputs.photo()
        costs = {rescale: race.run("1080p", data, rescale, options.rounds, calls=6) for rescale in (False, True)}
        small = race.run("224×224", inputs.photo(224, 224), False, options.rounds, calls=60)
        for path in sorted(options.photos.glob("*.jp*g")) if options.photos else ():
            for rescale in (False, True):
                race.run(path.name, path.read_bytes(), rescale, rounds=5, calls=2)
        time.sleep(2)
        idle_megabytes = server.worker_megabytes()

    rows = [
        [
            f"{name}, {'default' if rescale else 'no'} rescale, against the {peer}",
            f"{target}× or more",
            f"{costs[rescale][name].speed_up(costs[rescale][peer]):.2f}×" if peer in costs[rescale] else "no peer",
        ]
        for name, rescale, peer, target in TARGETS
    ]
    added = statistics.median(np.subtract(small[SHARED].wall_by_round, small[IN_PROCESS].wall_by_round))
    rows.append(["224×224: the same host less in process", "under 1 ms", f"{added:.2f} ms"])
    rows.append(["an idle worker", "under 120 MB", f"{fresh_megabytes:.0f} MB new, {idle_megabytes:.0f} MB after work"])
    rows.append(["the server is ready", "within 3 s", f"{server.ready_seconds:.1f} s"])
    harness.print_table("Targets", ["", "target", "measured"], rows)
    jobs = {"Inkling, 1080p": costs[True], "the same, no rescale": costs[False], "224×224, no rescale": small}
    ways = (IN_PROCESS, SHARED, STREAMED)
    harness.record(
        "images", {job: {way: cost[way].speed_up(cost[PYTHON]) for way in ways} for job, cost in jobs.items()}
    )


if __name__ == "__main__":
    main()
