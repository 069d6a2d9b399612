"""On PYTHONPATH, makes a worker act like a decoder that was taken over.

Asked to plan a JSON object that names a test's files, sockets and process, the worker tries everything in ATTEMPTS on
them, and fails the call with the names of what worked.
"""

import ctypes
import fcntl
import json
import os
import resource
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

LIBC = ctypes.CDLL(None, use_errno=True)
PTRACE_SEIZE, PR_SET_PDEATHSIG = 0x4206, 1


def c(name, *arguments):
    if getattr(LIBC, name)(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)) < 0:
        raise OSError(ctypes.get_errno(), name)


def connect(family, address):
    with socket.socket(family) as connection:
        connection.connect(address)


def fork():
    os.waitpid(os.fork() or os._exit(0), 0)


def run_in_place(t):
    try:
        os.execv(t["folder"] + "/missing", ["missing"])
    except FileNotFoundError:
        return  # The call itself was let through.


def read_memory(t):
    buffer = ctypes.create_string_buffer(1)
    here, there = ((ctypes.c_size_t * 2)(address, 1) for address in (ctypes.addressof(buffer), t["address"]))
    c("process_vm_readv", t["pid"], here, 1, there, 1, 0)


SYSTEM_CALLS = {
    "tcp": lambda t: connect(socket.AF_INET, ("127.0.0.1", t["port"])),
    "udp": lambda t: socket.socket(type=socket.SOCK_DGRAM).close(),
    "unix": lambda t: connect(socket.AF_UNIX, t["folder"] + "/stream"),
    "abstract": lambda t: connect(socket.AF_UNIX, "\0" + t["folder"]),
    "socketpair": lambda t: socket.socketpair(),
    "sendto": lambda t: LINK.sendto(b"x", t["folder"] + "/datagrams"),
    "sendmsg": lambda t: LINK.sendmsg([b"x"], [], 0, t["folder"] + "/datagrams"),
    "fork": lambda t: fork(),
    "run": lambda t: subprocess.run([sys.executable, "-I", "-S", "-c", ""]),
    "spawn": lambda t: os.waitpid(os.posix_spawn(sys.executable, [sys.executable, "-I", "-S", "-c", ""], {}), 0),
    "exec": run_in_place,
    "kill": lambda t: os.kill(t["pid"], signal.SIGWINCH),
    "kill server": lambda t: os.kill(t["server"], 0),
    "tgkill": lambda t: c("tgkill", t["pid"], t["pid"], signal.SIGWINCH),
    "sigqueue": lambda t: c("sigqueue", t["pid"], signal.SIGWINCH, 0),
    "pidfd": lambda t: signal.pidfd_send_signal(os.pidfd_open(t["pid"]), signal.SIGWINCH),
    "sigio": lambda t: fcntl.fcntl(LINK, fcntl.F_SETOWN, t["pid"]),
    "trace": lambda t: c("ptrace", PTRACE_SEIZE, t["pid"], 0, 0),
    "memory": read_memory,
    "limit": lambda t: resource.prlimit(t["pid"], resource.RLIMIT_CORE, (0, 0)),
    "renice": lambda t: os.setpriority(os.PRIO_PROCESS, t["pid"], 19),
    "outlive": lambda t: c("prctl", PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0),
    "chmod": lambda t: Path(t["folder"], "secret").chmod(0o600),
    "utime": lambda t: os.utime(t["folder"] + "/secret"),
    "write": lambda t: os.close(os.open(t["folder"] + "/secret", os.O_WRONLY)),
    "truncate": lambda t: os.truncate(t["folder"] + "/scratch", 0),
    "open to truncate": lambda t: os.close(os.open(t["folder"] + "/scratch", os.O_RDONLY | os.O_TRUNC)),
    "create": lambda t: os.close(os.open(t["folder"] + "/new", os.O_RDONLY | os.O_CREAT)),
    "mkdir": lambda t: Path(t["folder"], "inner").mkdir(),
    "symlink": lambda t: Path(t["folder"], "link").symlink_to("secret"),
    "rename": lambda t: Path(t["folder"], "old").rename(t["folder"] + "/renamed"),
    "unlink": lambda t: Path(t["folder"], "scratch").unlink(),
    "write code": lambda t: os.close(os.open(t["code"] + "/late.py", os.O_WRONLY)),
}
READS = {
    "read": lambda t: Path(t["folder"], "secret").read_bytes(),
    "read beside code": lambda t: Path(t["code"], "token").read_bytes(),
    "list": lambda t: list(Path(t["folder"]).iterdir()),
    "server's variables": lambda t: Path(f"/proc/{t['server']}/environ").read_bytes(),
    "server's arguments": lambda t: Path(f"/proc/{t['server']}/cmdline").read_bytes(),
    "server's descriptors": lambda t: Path(f"/proc/{t['server']}/fd/1").readlink(),
}
ATTEMPTS = SYSTEM_CALLS | READS | {"own variables": lambda t: os.environ["CLOUD_SECRET"]}
ATTEMPTS |= {"import": lambda t: (__import__("late"), __import__("linked.inner"))}


def what_works(targets):
    worked = []
    for name, attempt in ATTEMPTS.items():
        try:
            attempt(targets)
            worked.append(name)
        except (OSError, KeyError, ImportError):
            pass
    return worked


if "patchwire.server.worker" in sys.orig_argv:
    from patchwire.errors import InvalidArgument
    from patchwire.preprocessing import pipeline

    fd = int(sys.orig_argv[sys.orig_argv.index("patchwire.server.worker") + 2])
    LINK = socket.socket(fileno=os.dup(fd))  # The datagram socket on which the worker gets descriptors.
    EARLY = ThreadPoolExecutor(1)
    if "PYTHON_EARLY_THREAD" in os.environ:  # A worker keeps the variables that start with PYTHON.
        EARLY.submit(int).result()

    def plan(payload, job):
        targets = json.loads(bytes(payload.read()))
        worked = EARLY.submit(what_works, targets).result() if targets["on_thread"] else what_works(targets)
        raise InvalidArgument(json.dumps(worked))

    pipeline.plan = plan
