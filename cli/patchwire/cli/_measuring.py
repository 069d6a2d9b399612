"""What a call costs alone, and what many callers get together."""

import itertools
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from patchwire.errors import PatchwireError
from patchwire.results import Result

Work = Callable[[], Result]

_MIN_CALLS, _MAX_CALLS = 3, 25
_RESET_PEAK = "5"
_SETTLE_SECONDS = 1.2  # By then an idle worker has given back what the file before took.


@dataclass(frozen=True, slots=True)
class Alone:
    """Medians of one file's calls, made one at a time."""

    file: str
    megapixels: float
    frames: int
    output_megabytes: float
    ms: float
    decode_ms: float
    caller_cpu_ms: float
    worker_peak_megabytes: float | None
    transport: str


@dataclass(frozen=True, slots=True)
class Load:
    workers: int
    clients: int
    calls: int
    per_second: float
    p50_ms: float | None
    p99_ms: float | None
    caller_cpu_ms: float | None
    """For each call that succeeded."""
    failures: dict[str, int]
    """By reason."""


def alone(file: str, work: Work, seconds: float, worker_pids: Sequence[int]) -> Alone:
    time.sleep(_SETTLE_SECONDS * bool(worker_pids))
    for pid in worker_pids:
        with suppress(OSError):
            Path(f"/proc/{pid}/clear_refs").write_text(_RESET_PEAK)
    first = work()
    plan, transport, samples, deadline = first.plan, first.transport, list[list[float]](), time.monotonic() + seconds
    del first
    while len(samples) < _MIN_CALLS or (len(samples) < _MAX_CALLS and time.monotonic() < deadline):
        start, cpu_start = time.perf_counter(), time.process_time()
        decode_seconds = work().timings.get("decode_seconds", 0.0)
        samples.append([time.perf_counter() - start, decode_seconds, time.process_time() - cpu_start])
    ms, decode_ms, caller_cpu_ms = (1000 * statistics.median(column) for column in zip(*samples, strict=True))
    return Alone(
        file=file,
        megapixels=plan.source_size.height * plan.source_size.width / 1e6,
        frames=len(plan.frame_indices) or 1,
        output_megabytes=plan.output_bytes / 1e6,
        ms=ms,
        decode_ms=decode_ms,
        caller_cpu_ms=caller_cpu_ms,
        worker_peak_megabytes=max(filter(None, map(peak_megabytes, worker_pids)), default=None),
        transport=transport,
    )


def under_load(works: Sequence[Work], workers: int, clients: int, seconds: float) -> Load:
    """Each client is a thread that makes its next call when its last returns. They go through `works` in turn."""
    turns, stop = itertools.cycle(works), threading.Event()
    latencies: list[float] = []
    failures: list[str] = []

    def call(_: object = None) -> None:
        start = time.perf_counter()
        try:
            next(turns)()
        except PatchwireError as error:
            failures.append(error.reason)
        else:
            latencies.append(time.perf_counter() - start)

    def keep_calling() -> None:
        call()
        while not stop.is_set():
            call()

    threads = ThreadPoolExecutor(clients)
    try:
        list(threads.map(call, range(clients)))  # Untimed, since a client's first call sets up its segment.
        del latencies[:], failures[:]
        start, cpu_start = time.perf_counter(), time.process_time()
        running = [threads.submit(keep_calling) for _ in range(clients)]
        time.sleep(seconds)
        stop.set()
        for each in running:
            each.result()
        elapsed, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    finally:
        stop.set()
        threads.shutdown(wait=False)
    count = len(latencies)
    p50, p99 = (1000 * np.percentile(latencies, [50, 99], method="higher")).tolist() if count else (None, None)
    cpu_ms = 1000 * cpu_seconds / count if count else None
    return Load(workers, clients, count, count / elapsed, p50, p99, cpu_ms, dict(Counter(failures)))


def peak_megabytes(pid: int) -> float | None:
    """Of resident memory, where Linux tells it."""
    try:
        return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    except (OSError, IndexError):
        return None


def children_of(parent: int) -> list[int]:
    children = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            if int(path.read_bytes().rpartition(b")")[2].split()[1]) == parent:
                children.append(int(path.parent.name))
    return children
