"""Small data sets as users store them, and what `patchwire run` leaves of them."""

import io
import json
import tarfile
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import numpy as np
from click.testing import CliRunner

from patchwire.cli._commands import commands
from patchwire.errors import PatchwireError
from tests.support import media


def png(level, height=4, width=6):
    """One colour, by which its output can be told."""
    return media.encode(np.full((height, width, 3), level, np.uint8))


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def tar(members, mode="w"):
    """Each is a name with its bytes, or with the text of what it links to."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode) as archive:
        for name, data in members.items() if isinstance(members, dict) else members:
            member = tarfile.TarInfo(name)
            if isinstance(data, str):
                member.type, member.linkname = tarfile.SYMTYPE, data
            else:
                member.size = len(data)
            archive.addfile(member, io.BytesIO(data) if member.size else None)
    return file.getvalue()


def members(path):
    with tarfile.open(path) as archive:
        return [(member.name, archive.extractfile(member).read()) for member in archive]


def manifest(folder):
    return [json.loads(line) for line in (folder / "manifest.jsonl").read_text("utf-8").splitlines()]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def run_here(server, *arguments):
    """In this process, which saves the imports. What ends the whole run is the result's `exception`."""
    done = CliRunner().invoke(commands, ["run", *map(str, arguments), "--server", server.address])
    if not isinstance(done.exception, SystemExit | PatchwireError | None):
        raise done.exception
    return done


class _Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def web_server(folder):
    """It has index pages, and takes no ranges."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Quiet, directory=folder)) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
