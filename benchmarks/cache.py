"""What a default server's cache costs on the first sight of a 1080p JPEG, and saves on the second."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import harness, inputs
from patchwire import recipes
from patchwire.client import Client
from tests.support import models

OFF, MISS, HIT = "cache off", "miss", "hit"
TARGET = 0.9
CALLS = 3
FILLING_ROUNDS = 8
"""With their warm-ups, these keep the largest of the entries under the default 256 MiB."""


def fill(client: Client, data: bytes) -> None:
    """With whole frames, since small entries would take thousands of calls."""
    frames = harness.on_unique(partial(client.process, recipe="frames"), data)
    for _ in range(client.info().limits["cache_bytes"] // frames()["frames"].nbytes + 1):
        frames()


def measure(name: str, recipe: recipes.Recipe, transport: str, rounds: int) -> list[list[str]]:
    data = inputs.photo()
    with (
        harness.serve() as server,
        Client(server.address, transport) as client,
        Client(server.address, transport, cache=False) as apart,
    ):
        contenders = {
            OFF: harness.on_unique(partial(apart.process, recipe=recipe), data),
            MISS: harness.on_unique(partial(client.process, recipe=recipe), data),
            HIT: partial(client.process, data, recipe),
        }
        costs = {"filling": harness.take_turns(contenders, server, FILLING_ROUNDS, CALLS)}
        fill(client, data)
        costs["full"] = harness.take_turns(contenders, server, rounds, CALLS)
        off, miss, hit = (contender() for contender in contenders.values())
        if not off == miss == hit or [each.cached for each in (off, miss, hit)] != [False, False, True]:
            raise SystemExit(f"{name}: a hit or a miss is not what it should be, so its time would mean nothing")
    return [
        [name, state, *(f"{each.wall:.1f}" for each in cost.values()), f"{cost[MISS].speed_up(cost[OFF]):.2f}"]
        for state, cost in costs.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=31, help="turns for each contender once the cache is full")
    parser.add_argument("--transport", default="shared_memory", choices=("shared_memory", "stream"))
    options = parser.parse_args()
    harness.pin_to_one_core()
    with tempfile.TemporaryDirectory() as parent:
        jobs = {
            "Inkling, default rescale": recipes.inkling(),
            "Inkling, no rescale": recipes.inkling(scale=None),
            "SigLIP": recipes.from_pretrained(models.folder(Path(parent), "siglip")),
        }
    harness.print_table(
        f"ms a call, and a miss's speed as a share of that with the cache off (target {TARGET} or more)",
        ("", "the cache is", OFF, MISS, HIT, "share"),
        [row for name, recipe in jobs.items() for row in measure(name, recipe, options.transport, options.rounds)],
    )


if __name__ == "__main__":
    main()
