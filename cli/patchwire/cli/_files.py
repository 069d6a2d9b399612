"""Finds the local files that `plan`, `verify` and `bench` are given."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from patchwire.errors import InvalidArgument
from patchwire.preprocessing import datasets


@dataclass(frozen=True, slots=True)
class Input:
    path: Path


def find_inputs(paths: Iterable[str]) -> list[Input]:
    """Those that `run` would find, without their captions."""
    paths = [*map(datasets.local_path, paths)]
    for url in filter(datasets.is_url, paths):
        raise InvalidArgument(f"{url} is a URL, which only `patchwire run` reads: download it first", "INVALID_MEDIA")
    return [Input(Path(item.file.label)) for item in datasets.find_files(paths)]
