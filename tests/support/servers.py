"""Real servers, on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from patchwire.client import Client

IN_USE = "patchwire_memory_in_use_bytes"
METRICS = ("--workers", 1, "--metrics-listen", "127.0.0.1:0")


class Server:
    def __init__(self, process, addresses, log):
        self.process, self.addresses, self.address, self._log = process, addresses, addresses[0], log

    @property
    def workers(self):
        return psutil.Process(self.process.pid).children()

    @property
    def log(self):
        return os.pread(self._log.fileno(), 1 << 26, 0).decode()

    @property
    def records(self):
        return [json.loads(line) for line in self.log.splitlines()]

    def address_of(self, what):
        """Of "Metrics" or "Health"."""
        return next(
            record["address"]
            for record in self.records
            if record["message"] == f"{what} {'is' if what == 'Health' else 'are'} served"
        )

    def metrics(self):
        """By name and labels, as they are written."""
        with urllib.request.urlopen(f"http://{self.address_of('Metrics')}/metrics") as response:
            lines = response.read().decode().splitlines()
        return {name: float(value) for name, _, value in (line.rpartition(" ") for line in lines if line[0] != "#")}

    def unnamed_files(self):
        """The segments and spool files that the server and its workers hold open."""
        targets = []
        for pid in (self.process.pid, *(worker.pid for worker in self.workers)):
            for entry in os.scandir(f"/proc/{pid}/fd"):
                with suppress(FileNotFoundError):
                    if int(entry.name) > 2 and entry.stat().st_ino != os.fstat(self._log.fileno()).st_ino:
                        targets.append(os.readlink(entry.path))  # noqa: PTH115
        return [target for target in targets if target.endswith("(deleted)")]


@contextmanager
def serve(*flags, python=sys.executable, listen="127.0.0.1:0", cache=False, **variables):
    """The cache is off unless it is asked for, so that a repeated request reaches a worker."""
    command = [python, "-m", "patchwire.cli", "serve", *(["--listen", listen] if listen else []), *map(str, flags)]
    environment = os.environ | ({} if cache else {"PATCHWIRE_CACHE_BYTES": "0"}) | variables
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment) as process,
    ):
        try:
            line = process.stdout.readline()
            server = Server(process, line.split()[4:] or [None], log)
            assert "is listening on" in line, server.log
            yield server
        finally:
            process.terminate()
        assert "traceback" not in server.log.lower(), server.log


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def tool(name):
    """A program that scripts/install-test-tools installs."""
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:{sys.prefix}/tools/bin")
    if path is None:
        (pytest.fail if "PATCHWIRE_REQUIRE_TOOLS" in os.environ else pytest.skip)(f"{name} is not installed")
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def patchwire(*arguments, cwd=None, **variables):
    command = [sys.executable, "-m", "patchwire.cli", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | variables)
    assert "Traceback" not in done.stderr, done.stderr
    return done


@contextmanager
def served(*flags, transport="auto"):
    with (
        serve("--metrics-listen", "127.0.0.1:0", *flags) as server,
        ThreadPoolExecutor(12) as threads,
        Client(server.address, transport, retries=0) as client,
    ):
        yield server, client, threads


def hard_at_work(workers):
    start = {worker: worker.cpu_times().user for worker in workers}
    return wait_until(lambda: next((each for each in workers if each.cpu_times().user > start[each] + 0.2), None))


def calls(server, reason="", method="Process"):
    return sum(count for name, count in server.metrics().items() if f'method="{method}",reason="{reason}"' in name)


def segments():
    """This process's shared memory, by inode."""
    paths = [path for path in Path("/proc/self/fd").iterdir() if "memfd:patchwire" in os.path.realpath(path)]
    return {path.stat().st_ino: path for path in paths}
