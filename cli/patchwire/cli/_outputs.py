"""Writes results as safetensors, under names that no other input has."""

import itertools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from patchwire import recipes
from patchwire.cli._preview import preview
from patchwire.errors import FailedPrecondition
from patchwire.results import Result

FORMAT_VERSION = 1
TENSORS, PREVIEW = ".safetensors", ".preview.png"


def is_output(path: Path) -> bool:
    if path.name.endswith(PREVIEW):
        return path.with_name(path.name.removesuffix(PREVIEW) + TENSORS).exists()
    return path.name.endswith(TENSORS)


class OutputFolder:
    def __init__(self, folder: Path, recipe: recipes.Recipe, with_previews: bool) -> None:
        self._folder, self._recipe, self._with_previews = folder, recipe, with_previews
        with _writing(folder):
            folder.mkdir(parents=True, exist_ok=True)

    def save(self, result: Result, name: Path, inputs: list[str]) -> Path:
        """An earlier output is replaced only if it came from the same `inputs`."""
        metadata = {
            "patchwire_format": str(FORMAT_VERSION),
            "inputs": json.dumps(inputs),
            "text": result.text,
            "recipe": json.dumps(recipes.to_dict(self._recipe)),
            "plan": json.dumps(asdict(result.plan)),
        }
        with _writing(self._folder / name):
            stem = self._stem_for(name, metadata["inputs"])
            tensors_path, preview_path = Path(f"{stem}{TENSORS}"), Path(f"{stem}{PREVIEW}")
            stem.parent.mkdir(parents=True, exist_ok=True)
            # safetensors would write wrong bytes for a view with a repeated axis.
            tensors = {key: np.ascontiguousarray(array) for key, array in result.items()}
            with _whole_or_not_at_all(tensors_path) as partial:
                safetensors.numpy.save_file(tensors, partial, metadata)
            preview_path.unlink(missing_ok=True)  # It would show the output that was replaced.
            if self._with_previews:
                with _whole_or_not_at_all(preview_path) as partial:
                    preview(result, self._recipe).save(partial, "PNG", compress_level=1)
        return tensors_path

    def _stem_for(self, name: Path, inputs: str) -> Path:
        stems = (self._folder / (name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
        return next(stem for stem in stems if _is_free_for(stem, inputs))


def _is_free_for(stem: Path, inputs: str) -> bool:
    path = Path(f"{stem}{TENSORS}")
    if not path.exists():
        return not Path(f"{stem}{PREVIEW}").exists()
    try:
        with safe_open(path, "numpy") as file:
            return bool((file.metadata() or {}).get("inputs") == inputs)
    except (OSError, SafetensorError):
        return False


@contextmanager
def _whole_or_not_at_all(path: Path) -> Iterator[Path]:
    partial = path.with_name(f".patchwire-{os.getpid()}.partial")
    try:
        partial.touch()
        mode = partial.stat().st_mode  # By the user's umask, which safetensors overrides.
        yield partial
        partial.chmod(mode)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise FailedPrecondition(f"cannot write {path}: {cause}. Check --out", "CANNOT_WRITE") from None
