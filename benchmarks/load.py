"""What `patchwire bench` measures, on all cores, but with the cache on and inputs that never repeat."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from benchmarks import harness
from patchwire import recipes
from patchwire.cli import _measuring
from patchwire.cli._bench import _generated_cases
from patchwire.client import Client

SECONDS = 6
CLIENTS = (1, 2, 4, 8, 16, 32, 64)


def print_rows(title: str, rows: Sequence[dict[str, Any]]) -> None:
    cells = [[f"{value:.1f}" if isinstance(value, float) else str(value) for value in row.values()] for row in rows]
    harness.print_table(title, [*rows[0]], cells)


def main() -> None:
    cases, alone, load = _generated_cases(recipes.inkling()), [], []
    for workers in (1, 2):
        with harness.serve("--workers", str(workers)) as server, Client(server.address) as client:
            works = {
                case.name: harness.on_unique(partial(client.process, recipe=case.recipe), case.media) for case in cases
            }
            if workers == 1:
                pids = _measuring.children_of(server.process.pid)
                alone = [asdict(_measuring.alone(name, work, SECONDS, pids)) for name, work in works.items()]
            load += [asdict(_measuring.under_load([works[cases[0].name]], workers, each, SECONDS)) for each in CLIENTS]
    print_rows("Alone", alone)
    print_rows("Load", load)
    harness.record("load", load)
    if any(row["failures"] for row in load):
        raise SystemExit("some calls failed")


if __name__ == "__main__":
    main()
