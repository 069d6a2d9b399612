"""Real servers, on loopback."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress

import psutil


class Server:
    def __init__(self, process, addresses, log):
        self.process, self.addresses, self.address, self._log = process, addresses, addresses[0], log

    @property
    def workers(self):
        return psutil.Process(self.process.pid).children()

    @property
    def log(self):
        return os.pread(self._log.fileno(), 1 << 20, 0).decode()

    def unnamed_files(self):
        """The segments and spool files that the server and its workers hold open."""
        targets = []
        for pid in (self.process.pid, *(worker.pid for worker in self.workers)):
            for entry in os.scandir(f"/proc/{pid}/fd"):
                with suppress(FileNotFoundError):
                    if int(entry.name) > 2:
                        targets.append(os.readlink(entry.path))  # noqa: PTH115
        return [target for target in targets if target.endswith("(deleted)")]


@contextmanager
def serve(*flags, python=sys.executable, listen="127.0.0.1:0", **variables):
    command = [python, "-m", "patchwire.cli", "serve", *(["--listen", listen] if listen else []), *map(str, flags)]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=os.environ | variables) as process,
    ):
        try:
            line = process.stdout.readline()
            server = Server(process, line.split()[4:] or [None], log)
            assert "is listening on" in line, server.log
            yield server
        finally:
            process.terminate()
        assert "Traceback" not in server.log, server.log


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


def patchwire(*arguments, cwd=None, **variables):
    command = [sys.executable, "-m", "patchwire.cli", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | variables)
    assert "Traceback" not in done.stderr, done.stderr
    return done
