"""Twice the load that a server can hold, with bad files, cancellations and killed workers.

It fails unless every reply is exact or a clear error, and the server's memory and descriptors stay flat.
"""

import argparse
import random
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import psutil

from benchmarks import harness
from patchwire import preprocessing, recipes
from patchwire.client import Client
from patchwire.errors import PatchwireError
from patchwire.results import Result
from tests.support import media, vectors

WORKERS, QUEUE = 2, 4
CALLERS = 2 * (WORKERS + 2 * QUEUE)  # Pictures and videos each have a queue.
FLAGS = (
    "--workers",
    WORKERS,
    "--max-queue",
    QUEUE,
    "--memory-budget",
    "400MB",
    "--cache-bytes",
    "16MB",
    "--log-level",
    "error",
)
PASSING = {"QUEUE_FULL", "WORKER_DIED"}
MAX_GROWTH_MEGABYTES, MAX_GROWTH_DESCRIPTORS = 60, 8


@dataclass(frozen=True)
class Case:
    data: bytes
    recipe: recipes.Recipe
    expected: Result | str
    """Or the reason that it fails with."""

    @classmethod
    def of(cls, data: bytes, recipe: recipes.Recipe) -> "Case":
        try:
            return cls(data, recipe, preprocessing.process(data, recipe))
        except PatchwireError as error:
            return cls(data, recipe, error.reason)


def make_cases() -> dict[str, list[Case]]:
    cover = recipes.frames(recipes.FrameSampling(9), recipes.Cover(recipes.VIDEO_BUCKETS))
    photos = [media.encode(vectors.picture(240 + 8 * k, 400, k), "JPEG") for k in range(40)]
    uploads = [media.encode(vectors.picture(1200, 1000), "BMP"), media.encode(vectors.picture(1700, 1500), "JPEG")]
    return {
        "image": [Case.of(data, recipes.inkling()) for data in photos + uploads],
        "video": [Case.of(media.clip(count, 144, 256), cover) for count in (30, 60, 120)],
        "bad": [Case.of(data, cover) for data in (b"", b"<html>", photos[0][:-900], media.clip()[:700])],
    }


def one_call(client: Client, cases: dict[str, list[Case]], draw: random.Random) -> str:
    (kind,) = draw.choices(["image", "video", "bad", "stream", "dropped", "hasty"], [10, 2, 2, 2, 1, 2])
    case = draw.choice(cases.get(kind) or cases[draw.choice(["image", "video"]) if kind == "hasty" else "video"])
    try:
        if kind == "dropped":
            next(client.stream(case.data, case.recipe, 2))
            return "dropped"
        if kind == "stream":
            frames = np.concatenate([batch["frames"] for batch in client.stream(case.data, case.recipe, 2)])
            return "exact" if np.array_equal(frames, case.expected["frames"]) else "WRONG BYTES"
        result = client.process(case.data, case.recipe, timeout=draw.uniform(0, 0.05) if kind == "hasty" else 120)
    except PatchwireError as error:
        time.sleep(error.retry_after_seconds or 0)
        is_clear = error.reason in PASSING or error.reason == (
            "DEADLINE_EXCEEDED" if kind == "hasty" else case.expected
        )
        return error.reason if is_clear else f"UNEXPECTED {error.reason}: {error}"
    return ("exact, from the cache" if result.cached else "exact") if result == case.expected else "WRONG BYTES"


def use_of(server: harness.Server) -> tuple[float, int]:
    """Megabytes, with shared pages counted once, and descriptors, of the server and its workers."""
    megabytes = descriptors = 0
    for process in (server.process, *server.process.children()):
        with suppress(psutil.Error):
            megabytes += process.memory_full_info().pss / 1e6
            descriptors += process.num_fds()
    return megabytes, descriptors


def under_load(
    server: harness.Server, seconds: float, kill_every: float, outcomes: Counter[str], call: Callable[..., str]
) -> tuple[float, int]:
    """Gives the peak of `use_of`."""
    deadline, peak = time.monotonic() + seconds, (0.0, 0)

    def caller(seed: float) -> Counter[str]:
        draw, counts = random.Random(seed), Counter()
        while time.monotonic() < deadline:
            with Client(server.address, draw.choice(["auto", "stream"]), retries=draw.choice([0, 3])) as client:
                counts.update(call(client, draw) for _ in range(20) if time.monotonic() < deadline)
        return counts

    with ThreadPoolExecutor(CALLERS) as threads:
        running = [threads.submit(caller, outcomes.total() + number) for number in range(CALLERS)]
        next_kill = time.monotonic() + kill_every / 2
        while time.monotonic() < deadline:
            time.sleep(0.5)
            peak = tuple(map(max, peak, use_of(server)))
            if time.monotonic() > next_kill:
                next_kill += kill_every
                with suppress(psutil.NoSuchProcess):
                    random.choice(server.process.children()).kill()
                    outcomes["workers killed"] += 1
        for each in running:
            outcomes.update(each.result())
    return peak


def at_rest(server: harness.Server) -> tuple[float, int, int]:
    time.sleep(3)  # Workers give memory back after a second.
    with Client(server.address, "stream") as client:
        assert client.info().busy_workers == 0, "a worker is still held"
    return *use_of(server), len(server.process.children())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--kill-every", type=float, default=5, help="seconds between two killed workers")
    options = parser.parse_args()
    cases, outcomes, rows = make_cases(), Counter(), []
    parts = min(5, max(2, int(options.seconds // 60)))
    with harness.serve(*map(str, FLAGS)) as server:
        for _ in range(parts):
            peak = under_load(
                server,
                options.seconds / parts,
                options.kill_every,
                outcomes,
                lambda client, draw: one_call(client, cases, draw),
            )
            rows.append((*peak, *at_rest(server)))
    harness.print_table("Outcomes", ("", "count"), [(name, f"{count:,}") for name, count in outcomes.most_common()])
    heads = ("part", "peak MB", "peak descriptors", "MB at rest", "descriptors at rest", "workers")
    harness.print_table(
        "The server and its workers", heads, [[f"{each:.0f}" for each in (at, *row)] for at, row in enumerate(rows, 1)]
    )

    (*_, first_megabytes, first_descriptors, first_workers), (*_, megabytes, descriptors, workers) = rows[0], rows[-1]
    spares = max(0, workers - first_workers)
    if any(name.startswith(("WRONG", "UNEXPECTED")) for name in outcomes):
        raise SystemExit("a reply was neither exact nor a clear error")
    if megabytes - first_megabytes > MAX_GROWTH_MEGABYTES * (
        1 + spares
    ) or descriptors - first_descriptors > MAX_GROWTH_DESCRIPTORS * (1 + spares):
        raise SystemExit("memory or descriptors grew")


if __name__ == "__main__":
    main()
