"""What the result cache saves on a hit, and costs on a miss, for a 1080p JPEG."""

import itertools

from benchmarks import harness, inputs
from patchwire import recipes
from patchwire.client import Client


def main() -> None:
    harness.pin_to_one_core()
    data, recipe, seeds = inputs.photo(), recipes.inkling(), itertools.count()
    with harness.serve("--cache-bytes", "256Mi") as server:
        cached, apart = Client(server.address), Client(server.address, cache=False)
        contenders = {
            "cache off": lambda: apart.process(data, recipe),
            "a miss": lambda: cached.process(data, recipe, seed=next(seeds)),  # The seed is part of the key.
            "a hit": lambda: cached.process(data, recipe),
        }
        costs = harness.take_turns(contenders, server, rounds=21, calls=6)
        results = [contender() for contender in contenders.values()]
        assert [(each == results[0], each.cached) for each in results] == [(True, False), (True, False), (True, True)]
    harness.print_table(
        "Inkling, default rescale", ("", "ms"), [(name, f"{cost.wall:.1f}") for name, cost in costs.items()]
    )


if __name__ == "__main__":
    main()
