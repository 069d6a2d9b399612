"""What the sandbox costs: a call, and the replacement of a worker that has crashed."""

import statistics
import time
from functools import partial

from benchmarks import harness, inputs
from patchwire import recipes
from patchwire.client import Client
from tests.support import media

TARGET_PERCENT = 2
ROUNDS, CRASHES = 40, 7


def replacement_ms(server: harness.Server, client: Client, data: bytes) -> tuple[float, float]:
    """From the kill to the new worker's first answer, by the clock and in that worker's CPU time."""
    (worker,), restarts, start = server.process.children(), client.info().worker_restarts, time.perf_counter()
    worker.kill()
    while client.info().worker_restarts == restarts:
        time.sleep(0.001)
    harness.on_unique(partial(client.process, recipe="inkling"), data)()
    wall, (worker,) = time.perf_counter() - start, server.process.children()
    return 1000 * wall, 1000 * time.clock_gettime(~worker.pid << 3 | 2)


def main() -> None:
    harness.pin_to_one_core()
    small = inputs.photo(375, 500)
    cases = {
        "a 500×375 JPEG": (small, "inkling", 10),
        "a 1080p JPEG": (inputs.photo(), "inkling", 2),
        "8 frames of 360p H.264": (media.clip(8, 360, 640), recipes.frames(recipes.FrameSampling(8)), 1),
    }
    serve = partial(harness.serve, "--log-level", "error")
    with serve("--sandbox", "off") as free, serve() as confined:
        print(harness.describe_machine(confined))
        sides = [(server, Client(server.address)) for server in (free, confined)]
        rows = []
        for name, (data, recipe, calls) in cases.items():
            if sides[0][1].process(data, recipe) != sides[1][1].process(data, recipe):
                raise SystemExit("the results differ, so their times would mean nothing")
            rounds = [[], []]
            for number in range(ROUNDS):
                for side in (number % 2, 1 - number % 2):
                    server, client = sides[side]
                    call = harness.on_unique(partial(client.process, recipe=recipe), data)
                    (cost,) = harness.take_turns({name: call}, server, 1, calls).values()
                    rounds[side].append((cost.wall, cost.cpu))
            rows.append(row(name, *rounds))
        crashes = [[replacement_ms(*side, small) for side in sides] for _ in range(CRASHES)]
        rows.append(row("replacing a worker", *zip(*crashes, strict=True)))
        title = f"Milliseconds, with no sandbox and with {sides[1][1].info().sandbox}."
    heads = ("", "off", "on", "more", "CPU, off", "CPU, on", "more")
    harness.print_table(f"{title} The target for a call is {TARGET_PERCENT}% more at most.", heads, rows)


def row(name: str, off: list[tuple[float, float]], on: list[tuple[float, float]]) -> list[str]:
    cells = [name]
    for without, within in zip(zip(*off, strict=True), zip(*on, strict=True), strict=True):
        ratio = statistics.median(one / other for one, other in zip(within, without, strict=True))
        cells += [f"{statistics.median(without):.2f}", f"{statistics.median(within):.2f}", f"{ratio - 1:+.1%}"]
    return cells


if __name__ == "__main__":
    main()
