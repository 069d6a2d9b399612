"""`patchwire bench` on its generated media, with one worker and with two, on all cores."""

import json
import subprocess
import sys

from benchmarks import harness


def main() -> None:
    command = [sys.executable, "-m", "patchwire.cli", "bench", "--workers", "1,2", "--seconds", "6", "--json"]
    rows = [json.loads(line) for line in subprocess.check_output(command).splitlines()]
    for kind in ("alone", "load"):
        table = [row for row in rows if row["kind"] == kind]
        heads = [name for name in table[0] if name != "kind"]
        cells = [
            [f"{row[name]:.1f}" if isinstance(row[name], float) else str(row[name]) for name in heads] for row in table
        ]
        harness.print_table(kind.capitalize(), heads, cells)
    harness.record("load", table)


if __name__ == "__main__":
    main()
