"""A server on its defaults under more load than it can hold, with bad files, killed workers and callers that abuse it.

It fails unless every reply is exact or a clear error, the processes stay within the budget and its stated overheads,
small pictures are answered in time, and nothing grows. Flags that it does not know go to the server.
"""

import argparse
import itertools
import multiprocessing
import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import psutil

from benchmarks import abuse, harness, inputs
from patchwire import preprocessing, recipes
from patchwire.client import Client
from patchwire.errors import PatchwireError
from patchwire.results import Result
from patchwire.server.settings import SPARE_WORKERS
from tests.support import media, vectors
from tests.support.servers import Server, serve

CALLERS = 12
EARLY_START_SECONDS = 0.1
PROCESS_BYTES = 100 << 20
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
        is_clear = error.reason in abuse.PASSING or error.reason == (
            "DEADLINE_EXCEEDED" if kind == "hasty" else case.expected
        )
        return error.reason if is_clear else f"UNEXPECTED {error.reason}: {error}"
    return ("exact, from the cache" if result.cached else "exact") if result == case.expected else "WRONG BYTES"


def small_pictures(address: str, seconds: float) -> tuple[list[float], Counter[str]]:
    """The time that each took, with its retries. It has a process of its own, so other callers cannot slow it."""
    case, waits, outcomes = Case.of(media.encode(vectors.picture(375, 500), "JPEG"), recipes.inkling()), [], Counter()
    deadline = time.monotonic() + seconds
    with Client(address) as local, Client(address, "stream") as remote:
        for client in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.cycle([local, remote])):
            start = time.perf_counter()
            try:
                result = client.process(inputs.unique(case.data, random.getrandbits(31)), case.recipe, timeout=120)
                waits.append(time.perf_counter() - start)
                outcomes["small picture: exact" if result == case.expected else "WRONG BYTES"] += 1
            except PatchwireError as error:
                waits.append(np.inf)
                outcomes[abuse.judged("small picture", error.reason)] += 1
            time.sleep(0.02)
    return waits, outcomes


def use_of(server: Server) -> tuple[float, int]:
    """Megabytes, with shared pages counted once, and descriptors, of the server and its workers."""
    megabytes = descriptors = 0
    for process in (psutil.Process(server.process.pid), *server.workers):
        with suppress(psutil.Error):
            megabytes += process.memory_full_info().pss / 1e6
            descriptors += process.num_fds()
    return megabytes, descriptors


def allowed_megabytes(server: Server) -> float:
    """The sum that the manual gives."""
    with Client(server.address, "stream") as client:
        info = client.info()
    processes = 1 + info.workers + SPARE_WORKERS
    return (1.5 * info.limits["memory_budget"] + info.limits["cache_bytes"] + processes * PROCESS_BYTES) / 1e6


def kill_a_worker(server: Server, freezes_the_next: bool) -> None:
    before = server.workers
    with suppress(psutil.NoSuchProcess, IndexError):
        random.choice(before).kill()
        for _ in range(50 * freezes_the_next):
            time.sleep(0.01)
            for starting in set(server.workers) - set(before):
                if "patchwire.server.worker" in starting.cmdline():  # Until then it shares the server's memory.
                    starting.suspend()
                    if starting.cpu_times().user > EARLY_START_SECONDS:  # It may be ready, and would hang a job.
                        starting.resume()
                    return


@dataclass
class Soak:
    server: Server
    call: Callable[[Client, random.Random], str]
    abuses: list[abuse.Abuse]
    apart: Executor
    kill_every: float
    outcomes: Counter[str]
    waits: list[float]
    cached_megabytes: list[float] = field(default_factory=list)

    def under_load(self, seconds: float) -> tuple[float, int]:
        """Gives the peak of `use_of`."""
        stop, peak = threading.Event(), (0.0, 0)
        timed = self.apart.submit(small_pictures, self.server.address, seconds)
        with ThreadPoolExecutor(CALLERS + len(self.abuses)) as threads:
            running = [threads.submit(self._caller, self.outcomes.total() + each, stop) for each in range(CALLERS)]
            running += [threads.submit(self._abuser, each, stop) for each in self.abuses]
            next_kill = time.monotonic() + self.kill_every / 2
            while not timed.done():
                time.sleep(0.25)
                peak = tuple(map(max, peak, use_of(self.server)))
                if time.monotonic() > next_kill:
                    next_kill += self.kill_every
                    self.outcomes["workers killed"] += 1
                    kill_a_worker(self.server, freezes_the_next=self.outcomes["workers killed"] % 10 == 1)
            stop.set()
            for each in running:
                self.outcomes.update(each.result())
        waits, outcomes = timed.result()
        self.waits += waits
        self.outcomes.update(outcomes)
        return peak

    def at_rest(self) -> tuple[float, int, int]:
        for _ in range(15):  # A frozen start is ended after 10 s.
            if psutil.STATUS_STOPPED in [each.status() for each in self.server.workers]:
                time.sleep(1)
        time.sleep(4)  # The processes give memory back after a second or two.
        metrics = self.server.metrics()
        for name in ("busy_workers", "calls_in_flight", "memory_in_use_bytes", "request_bytes", "spool_bytes"):
            assert not metrics[f"patchwire_{name}"], f"{name} is not back at 0"
        self.cached_megabytes.append(metrics["patchwire_cache_bytes"] / 1e6)
        # The server keeps from none to two spare buffers for each worker, with two descriptors each.
        spares = min(len(self.server.unnamed_files()), 4 * int(metrics["patchwire_workers"]))
        megabytes, descriptors = use_of(self.server)
        return megabytes, descriptors - spares, len(self.server.workers)

    def _caller(self, seed: int, stop: threading.Event) -> Counter[str]:
        draw, counts = random.Random(seed), Counter()
        while not stop.is_set():
            with Client(self.server.address, draw.choice(["auto", "stream"]), retries=draw.choice([0, 3])) as client:
                counts.update(self.call(client, draw) for _ in range(20) if not stop.is_set())
        return counts

    def _abuser(self, one_round: abuse.Abuse, stop: threading.Event) -> Counter[str]:
        counts = Counter(one_round(self.server, stop))
        while not stop.wait(random.uniform(5, 25)):
            counts.update(one_round(self.server, stop))
        return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--kill-every", type=float, default=5, help="seconds between two killed workers")
    parser.add_argument("--max-p99", type=float, default=1, help="seconds that a small picture may take")
    parser.add_argument("--scale", type=float, default=1, help="of the abusers' numbers and sizes")
    options, flags = parser.parse_known_args()
    cases, abuses = make_cases(), abuse.prepare(options.scale)
    parts = min(5, max(2, int(options.seconds // 60)))
    with (
        serve("--metrics-listen", "127.0.0.1:0", *flags, cache=True) as server,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart,
    ):
        allowed = allowed_megabytes(server)
        soak = Soak(
            server, lambda client, draw: one_call(client, cases, draw), abuses, apart, options.kill_every, Counter(), []
        )
        rows = [(*soak.under_load(options.seconds / parts), *soak.at_rest()) for _ in range(parts)]
    harness.print_table("Outcomes", ("", "count"), [(name, f"{n:,}") for name, n in sorted(soak.outcomes.items())])
    heads = ("part", "peak MB", "peak descriptors", "MB at rest", "descriptors at rest", "workers")
    cells = [[f"{each:.0f}" for each in (at, *row)] for at, row in enumerate(rows, 1)]
    harness.print_table(f"The server and its workers, which may take {allowed:,.0f} MB", heads, cells)
    median, p99, most = np.quantile(soak.waits, [0.5, 0.99, 1], method="lower")
    times = [f"{len(soak.waits):,}", *(f"{1000 * each:.0f}" for each in (median, p99, most))]
    harness.print_table("Small pictures, in ms", ("count", "median", "p99", "most"), [times])

    (*_, first_megabytes, first_descriptors, first_workers), (*_, megabytes, descriptors, workers) = rows[0], rows[-1]
    # The cache is fuller at one time than another, by up to its largest entry.
    grown_megabytes = megabytes - first_megabytes - max(0, soak.cached_megabytes[-1] - soak.cached_megabytes[0])
    processes = 1 + max(0, workers - first_workers)
    for has_failed, cause in (
        (any(name.startswith(("WRONG", "UNEXPECTED")) for name in soak.outcomes), "a reply was wrong or unclear"),
        (max(row[0] for row in rows) > allowed, "memory passed the budget and its overheads"),
        (p99 > options.max_p99, "small pictures waited too long"),
        (grown_megabytes > MAX_GROWTH_MEGABYTES * processes, "memory grew"),
        (descriptors - first_descriptors > MAX_GROWTH_DESCRIPTORS * processes, "descriptors grew"),
    ):
        if has_failed:
            raise SystemExit(cause)


if __name__ == "__main__":
    main()
