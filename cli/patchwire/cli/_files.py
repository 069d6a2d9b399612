"""Finds the files that a command is given."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from patchwire.cli._outputs import is_output
from patchwire.errors import InvalidArgument


@dataclass(frozen=True, slots=True)
class Input:
    path: Path
    name: Path
    """Its path below the folder that it was found in, or else its own name."""


def find_inputs(paths: Iterable[str]) -> list[Input]:
    """Each once. In a folder that is every file but hidden ones and our own outputs, since content decides."""
    found: dict[str, Input] = {}
    for path in map(Path, paths):
        is_folder = os.path.isdir(path)  # noqa: PTH112 (never raises)
        inputs = list(_walk(path, Path(), frozenset())) if is_folder else [Input(path, Path(path.name))]
        if not inputs:
            raise InvalidArgument(f"the folder {path} has no files: name one that has", "NO_INPUTS")
        for each in inputs:
            found.setdefault(identity(each.path), each)
    return list(found.values())


def identity(path: Path) -> str:
    """A link to a file is an input of its own, as in data sets that link to a store."""
    return os.path.join(os.path.realpath(path.parent), path.name)  # noqa: PTH118 (name may be "..")


def _walk(folder: Path, name: Path, above: frozenset[Path]) -> Iterator[Input]:
    if folder.resolve() in above:
        return
    try:
        entries = sorted(folder.iterdir())
    except OSError:
        yield Input(folder, name)  # It fails in its turn, with the cause.
        return
    for path in entries:
        if path.name.startswith(".") or is_output(path):
            continue
        if path.is_dir():
            yield from _walk(path, name / path.name, above | {folder.resolve()})
        elif path.is_file() or not path.exists():  # A broken link is reported; a pipe would hang.
            yield Input(path, name / path.name)
