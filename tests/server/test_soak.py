import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_a_short_soak_gives_only_exact_replies_and_clear_errors_and_leaves_nothing():
    command = [sys.executable, "-m", "benchmarks.soak", "--seconds", "30", "--kill-every", "3"]
    command += ["--scale", "0.2", "--max-p99", "inf", "--workers", "2", "--max-queue", "4", "--memory-budget", "1Gi"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stdout + done.stderr
    for outcome in (
        "exact",
        "exact, from the cache",
        "QUEUE_FULL",
        "NOT_MEDIA",
        "DEADLINE_EXCEEDED",
        "dropped",
        "workers killed",
    ):
        assert f"| {outcome} |" in done.stdout, done.stdout
