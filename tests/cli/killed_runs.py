"""Run by test_run_resume.py. Kills a run before each of its changes to the folder in turn, and then resumes it.

Each run is a fork of this process, which saves the imports. It prints how many were killed.
"""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import safetensors.numpy

from patchwire.cli._run import run
from tests.support.datasets import contents, manifest, members

folder, address, earlier, flags = sys.argv[1:]
os.chdir(folder)


def was_killed(arguments, step=None):
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (-signal.SIGKILL, 1), status  # One input is bad.
        return status < 0
    steps, status = itertools.count(), 99

    def kill_at_the_step(event, details):
        changes = event in ("os.rename", "os.remove") or (event == "open" and str(details[0]).endswith("journal"))
        if changes and str(details[0]).startswith("out") and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: PTH123, SIM115
        sys.addaudithook(kill_at_the_step)
        run(["in", "--recipe", "frames", "--out", "out", "--server", address, *arguments.split()])
    except SystemExit as exit:
        status = exit.code
    finally:
        os._exit(status)


def outcome():
    """Whatever shard a sample is in, and in whatever order safetensors put its metadata."""
    records, files = manifest(Path("out")), []
    assert contents(Path("out")).keys() == {name for each in records for name in each["files"]} | {"manifest.jsonl"}
    for name, data in contents(Path("out")).items():
        if name.endswith(".tar"):
            keys = {member.partition(".")[0] for member, _ in members(f"out/{name}")}
            assert keys == {each["key"] for each in records if each["output"] == name}
            files += members(f"out/{name}")
        elif name != "manifest.jsonl":
            files.append((name, safetensors.numpy.load(data)["frames"].tobytes() if "safet" in name else data))
    return sorted(files), sorted((e["input"], e["status"], e["key"] or e["output"], e["fingerprint"]) for e in records)


Path("out").mkdir()
if earlier:
    was_killed(earlier)
shutil.copytree("out", "start")
was_killed(flags)
expected = outcome()
for step in itertools.count():
    shutil.rmtree("out")
    shutil.copytree("start", "out")
    if not was_killed(flags, step):
        break
    if step % 4 == 0:
        was_killed(f"{flags} --resume", step // 4 % 3 + 1)  # During the recovery.
    was_killed(f"{flags} --resume")
    assert outcome() == expected, step
print(step)
