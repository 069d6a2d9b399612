"""The files that a decoding worker may open: code, for reading. Decoders load at first use, so a worker starts fast."""

import ctypes
import os
import re
import struct
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _ALL_THREADS = 1, 1, 8
_READ_FILE, _LIST_FOLDER = 4, 8
_RIGHTS_BY_VERSION = {1: 13, 2: 14, 3: 15, 4: 15, 5: 16}
_TCP_SINCE, _SCOPES_SINCE, _ALL_THREADS_SINCE = 4, 6, 8

_LOADER_CACHE = Path("/etc/ld.so.cache")
_SYSTEM_CODE = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/nix/store", "/gnu/store")
_CODE_FILE = re.compile(r"\.(pyc?|so(\.\d+)*)$")


def restrict(libc: ctypes.CDLL) -> bool:
    """Restricts every thread of this process, for good. False if the kernel has no way to."""

    def call(*arguments: int | bytes) -> int:
        return int(libc.syscall(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)))

    version = call(_CREATE_RULESET, 0, 0, _ASK_VERSION)
    # Older kernels restrict only the calling thread and those that it starts later.
    if version < 1 or (version < _ALL_THREADS_SINCE and not _is_only_thread()):
        return False
    # Besides files: binding and connecting TCP, then abstract sockets and signals. They matter if seccomp is missing.
    files = (1 << _RIGHTS_BY_VERSION[min(version, max(_RIGHTS_BY_VERSION))]) - 1
    denied = struct.pack("=3Q", files, 3 * (version >= _TCP_SINCE), 3 * (version >= _SCOPES_SINCE))
    if (ruleset := call(_CREATE_RULESET, denied, len(denied), 0)) < 0:
        return False
    # An import lists each folder of the path, and takes a refusal for an empty one.
    rules = dict.fromkeys(map(Path, sys.path), _LIST_FOLDER) | dict.fromkeys(_code(), _LIST_FOLDER | _READ_FILE)
    for path, rights in rules.items():
        with suppress(OSError):
            fd = os.open(path, os.O_PATH)
            call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights if path.is_dir() else _READ_FILE, fd), 0)
            os.close(fd)
    is_restricted = call(_RESTRICT_SELF, ruleset, _ALL_THREADS * (version >= _ALL_THREADS_SINCE)) == 0
    os.close(ruleset)
    return is_restricted


def _is_only_thread() -> bool:
    return len(_entries("/proc/self/task")) == 1


def _code() -> Iterator[Path]:
    """Whole folders that hold nothing but code, and the code in those that may also hold an application's secrets."""
    yield from map(Path, (*_SYSTEM_CODE, _LOADER_CACHE, sysconfig.get_path("stdlib")))
    yield from (Path(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix))
    for folder in _library_folders():
        yield from (Path(entry) for entry in _entries(folder) if _CODE_FILE.search(entry.name))
    for folder in sys.path:
        yield from _modules(folder)
    # An editable install has its packages on no path.
    in_packages = (module for module in list(sys.modules.values()) if getattr(module, "__package__", None))
    files = {file.rpartition("/")[0]: file for module in in_packages if (file := getattr(module, "__file__", None))}
    for file in map(Path, files.values()):
        yield from (file.parent, file.resolve().parent) if file.is_symlink() else (file.parent,)


def _library_folders() -> set[str]:
    folders = set(os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    with suppress(OSError):
        folders.update(map(os.fsdecode, set(re.findall(rb"\0(/[^\0]*)/", _LOADER_CACHE.read_bytes()))))
    return {folder for folder in folders if not any(map(Path(folder).is_relative_to, _SYSTEM_CODE))}


def _modules(folder: str) -> Iterator[Path]:
    """Landlock judges a link by its target, and some installers link each package or each file to a store."""
    if is_all_code := Path(folder).name in ("site-packages", "dist-packages", "lib-dynload"):
        yield Path(folder)
    for entry in _entries(folder):
        start = f"{entry.path}/__init__.py"
        if entry.name.endswith(".libs"):  # A wheel's own libraries.
            yield from (Path(each) for each in _entries(entry.path) if each.is_symlink())
            yield Path(entry)
        elif os.path.islink(start):  # noqa: PTH114 (never raises)
            yield from (Path(entry), Path(os.path.realpath(start)).parent)
        elif (entry.is_symlink() or not is_all_code) and (_CODE_FILE.search(entry.name) or os.path.exists(start)):  # noqa: PTH110
            yield Path(entry)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []
