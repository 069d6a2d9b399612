"""A Ray Data stage that runs a recipe over a column of media. It needs the [ray] extra."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwire import preprocessing, recipes
from patchwire.client import Client
from patchwire.errors import InvalidArgument, PatchwireError
from patchwire.internal import arrays, checks
from patchwire.recipes import Recipe, RecipeLike, Size
from patchwire.recipes.recipe import plan_again, takes_video
from patchwire.results import Result, TensorSpec

__all__ = ["Preprocess"]

_Batch = Mapping[str, NDArray[Any]]
# Some tensors come only with large pictures, or with long ones.
_TRIAL_SIZES = (Size(1, 1), Size(224, 224), Size(3000, 4000), Size(1000, 8000))


class Preprocess:
    """Pass an instance to `Dataset.map_batches`. Without a `client`, Ray's own workers do the work.

    Each row loses `column`, and gains the recipe's tensors, `error` and `error_reason`. A tensor that a row does not
    have is empty, and bfloat16, which Arrow lacks, is held as its bits in uint16.
    """

    def __init__(
        self,
        recipe: RecipeLike,
        column: str = "bytes",
        *,
        client: Client | None = None,
        seed: int | None = None,
        timeout: float | None = None,
    ) -> None:
        self._recipe, self._column = recipes.resolve(recipe), column
        self._client, self._seed, self._timeout = client, checks.seed(seed), timeout
        self._specs = {spec.name: spec for spec in _possible_tensors(self._recipe)}

    def __call__(self, batch: _Batch) -> dict[str, NDArray[Any]]:
        if self._column not in batch:
            message = f"the data set has no column {self._column!r}: set column to one of {', '.join(batch)}"
            raise InvalidArgument(message, "INVALID_REQUEST")
        outcomes = list(self._outcomes(batch[self._column]))
        errors = [each if isinstance(each, PatchwireError) else None for each in outcomes]
        for error in errors:
            # An outage must fail the task, or it would pass for a data set of bad files.
            if error and not isinstance(error, InvalidArgument) and error.reason not in ("WORKER_DIED", "WORKER_HUNG"):
                raise error
        columns = {name: values for name, values in batch.items() if name != self._column}
        for name, spec in self._specs.items():
            columns[name] = column = np.empty(len(outcomes), object)
            for row, outcome in enumerate(outcomes):
                if isinstance(outcome, Result) and name in outcome:
                    column[row] = np.ascontiguousarray(arrays.as_stored(outcome[name]))
                else:
                    column[row] = np.empty((0,) * len(spec.shape), spec.stored_dtype)
        columns["error"] = np.array([str(error or "") for error in errors], object)
        columns["error_reason"] = np.array([error.reason if error else "" for error in errors], object)
        return columns

    def _outcomes(self, items: NDArray[Any]) -> Iterator[Result | PatchwireError]:
        if self._client is not None:
            yield from self._client.process_many(items, self._recipe, seed=self._seed, timeout=self._timeout)
            return
        for media in items:
            try:
                yield preprocessing.process(media, self._recipe, seed=self._seed)
            except PatchwireError as error:
                yield error


def _possible_tensors(recipe: Recipe) -> Iterator[TensorSpec]:
    """Every block must have the same columns, even one in which every row fails."""
    recipe = replace(recipe, max_tokens=None, video=recipe.video and replace(recipe.video, max_tokens=None))
    frames = range(4 * (recipe.video or recipe).layout.frames_per_step)
    for indices in ((), frames) if takes_video(recipe) else ((),):
        for size in _TRIAL_SIZES:
            with suppress(InvalidArgument):
                yield from plan_again(recipe, size, indices).specs
