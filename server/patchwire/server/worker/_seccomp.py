"""The system calls that a decoding worker may make. Any other fails with an error, and the worker lives on."""

import ctypes
import errno
import os
import struct
from typing import NamedTuple

MACHINES = ("x86_64", "aarch64")
_AUDIT_ARCH = (0xC000003E, 0xC00000B7)
_SYS_SECCOMP = (317, 277)

# fmt: off
NUMBERS: dict[str, tuple[int, int | None]] = {
    # Descriptors that it has.
    "read": (0, 63), "write": (1, 64), "readv": (19, 65), "writev": (20, 66), "pread64": (17, 67), "pwrite64": (18, 68),
    "lseek": (8, 62), "close": (3, 57), "dup": (32, 23), "dup2": (33, None), "dup3": (292, 24), "ftruncate": (77, 46),
    "fallocate": (285, 47), "fadvise64": (221, 223), "poll": (7, None), "ppoll": (271, 73), "select": (23, None),
    "pselect6": (270, 72), "recvfrom": (45, 207), "recvmsg": (47, 212),
    # Finding code. Landlock does not hide a file's size and times.
    "stat": (4, None), "lstat": (6, None), "fstat": (5, 80), "newfstatat": (262, 79), "statx": (332, 291),
    "access": (21, None), "faccessat": (269, 48), "readlink": (89, None), "readlinkat": (267, 78),
    "getdents64": (217, 61), "getcwd": (79, 17),
    # Memory.
    "brk": (12, 214), "mmap": (9, 222), "mprotect": (10, 226), "mremap": (25, 216), "munmap": (11, 215),
    "madvise": (28, 233),
    # Its own threads and signals.
    "futex": (202, 98), "set_robust_list": (273, 99), "rseq": (334, 293), "membarrier": (324, 283),
    "sched_yield": (24, 124), "sched_getaffinity": (204, 123), "getcpu": (309, 168), "rt_sigaction": (13, 134),
    "rt_sigprocmask": (14, 135), "rt_sigreturn": (15, 139), "sigaltstack": (131, 132), "setitimer": (38, 103),
    "restart_syscall": (219, 128), "exit": (60, 93), "exit_group": (231, 94),
    # Time, and facts about itself.
    "clock_gettime": (228, 113), "clock_getres": (229, 114), "clock_nanosleep": (230, 115), "nanosleep": (35, 101),
    "gettimeofday": (96, 169), "time": (201, None), "getrandom": (318, 278), "getpid": (39, 172), "gettid": (186, 178),
    "getuid": (102, 174), "geteuid": (107, 175), "getgid": (104, 176), "getegid": (108, 177), "getrlimit": (97, 163),
    "getrusage": (98, 165), "sysinfo": (99, 179), "uname": (63, 160),
    # Only with the arguments of `_conditions`.
    "sendto": (44, 206), "open": (2, None), "openat": (257, 56), "fcntl": (72, 25), "ioctl": (16, 29),
    "clone": (56, 220), "kill": (62, 129), "tgkill": (234, 131), "prlimit64": (302, 261), "setrlimit": (160, 164),
}
"""The calls that are allowed, with their number on each of MACHINES."""
# fmt: on

_SYS_CLONE3 = 435
_RLIMIT_DATA = 2
_CLONE_THREAD, _CLONE_NEW_NAMESPACES = 0x10000, 0x7E020000
_F_DUPFD, _F_GETFD, _F_SETFD, _F_GETFL, _F_DUPFD_CLOEXEC, _F_GET_SEALS, _FIOCLEX = 0, 1, 2, 3, 1030, 1034, 0x5451

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER_AT, _ARCH_AT, _ARGUMENTS_AT = 0, 4, 16
_ALLOW, _FAIL = 0x7FFF0000, 0x50000
_SET_MODE_FILTER, _ALL_THREADS = 1, 1
_KEEP_SPECULATION = 4  # Before Linux 5.16 a filter would also turn on mitigations that slow every kernel of ours.


class _Condition(NamedTuple):
    """Half of an argument, masked, must be one of `values`."""

    argument: int
    values: tuple[int, ...]
    mask: int = 0xFFFFFFFF
    half: int = 0


def restrict(libc: ctypes.CDLL, machine: str) -> bool:
    """Filters every thread of this process, for good. False if the kernel or the machine has no way to."""
    if machine not in MACHINES or struct.calcsize("P") != 8:
        return False
    code = program(machine, os.getpid())
    buffer = ctypes.create_string_buffer(code)
    header = struct.pack("HP", len(code) // 8, ctypes.addressof(buffer))
    number = _SYS_SECCOMP[MACHINES.index(machine)]
    return any(
        libc.syscall(*map(ctypes.c_long, (number, _SET_MODE_FILTER, flags)), header) == 0
        for flags in (_ALL_THREADS | _KEEP_SPECULATION, _ALL_THREADS)
    )


def program(machine: str, pid: int) -> bytes:
    """Classic BPF. The kernel remembers which calls pass whatever their arguments, and does not run it for those."""
    column, conditions = MACHINES.index(machine), _conditions(pid)
    refuse = _step(_RETURN, _FAIL | errno.EPERM)
    # A 32-bit call has other numbers.
    steps = [_step(_LOAD, _ARCH_AT), _step(_IF_EQUAL, _AUDIT_ARCH[column], then=1), refuse, _step(_LOAD, _NUMBER_AT)]
    for name in sorted(NUMBERS, key=lambda name: name not in conditions):
        if (number := NUMBERS[name][column]) is None:
            continue
        body = []
        for argument, values, mask, half in conditions.get(name, ()):
            body += [_step(_LOAD, _ARGUMENTS_AT + 8 * argument + 4 * half), _step(_AND, mask)]
            body += [_step(_IF_EQUAL, value, then=len(values) - place) for place, value in enumerate(values)]
            body += [refuse]
        steps += [_step(_IF_EQUAL, number, otherwise=len(body) + 1), *body, _step(_RETURN, _ALLOW)]
    # Told that the newer calls do not exist, libc uses older ones: clone for clone3, whose flags no filter can read.
    steps += [_step(_IF_AT_LEAST, _SYS_CLONE3, then=1), refuse, _step(_RETURN, _FAIL | errno.ENOSYS)]
    return b"".join(steps)


def _conditions(pid: int) -> dict[str, list[_Condition]]:
    def is_null(argument: int) -> list[_Condition]:
        return [_Condition(argument, (0,)), _Condition(argument, (0,), half=1)]

    writing = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC
    return {
        "sendto": is_null(4),  # With an address, the link's datagram socket would reach any other on the host.
        "open": [_Condition(1, (os.O_RDONLY,), writing)],
        "openat": [_Condition(2, (os.O_RDONLY,), writing)],
        # Others have the kernel signal a process, lock files, or type into the log's terminal.
        "fcntl": [_Condition(1, (_F_DUPFD, _F_GETFD, _F_SETFD, _F_GETFL, _F_DUPFD_CLOEXEC, _F_GET_SEALS))],
        "ioctl": [_Condition(1, (_FIOCLEX,))],
        "clone": [_Condition(0, (_CLONE_THREAD,), _CLONE_THREAD | _CLONE_NEW_NAMESPACES)],
        "kill": [_Condition(0, (pid,))],
        "tgkill": [_Condition(0, (pid,))],  # abort() needs it.
        "prlimit64": [_Condition(0, (0,)), *is_null(2)],
        "setrlimit": [_Condition(0, (_RLIMIT_DATA,))],  # For MemoryCap.
    }


def _step(operation: int, value: int, then: int = 0, otherwise: int = 0) -> bytes:
    """`then` and `otherwise` are how many steps a test skips."""
    return struct.pack("<HBBI", operation, then, otherwise, value)
