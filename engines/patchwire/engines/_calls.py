"""Processes a request's media, through a client or in this process."""

from collections.abc import Sequence

from patchwire import preprocessing
from patchwire.client import Client
from patchwire.errors import PatchwireError
from patchwire.internal.inputs import Media
from patchwire.recipes import Recipe
from patchwire.results import Result

_MAX_IN_FLIGHT = 16


def process_all(client: Client | None, items: Sequence[Media], recipe: Recipe, timeout: float | None) -> list[Result]:
    """The first failure is raised, since a prompt is no use without all of its media."""
    if client is None:
        return [preprocessing.process(media, recipe) for media in items]
    if len(items) == 1:
        return [client.process(items[0], recipe, timeout=timeout)]
    results = []
    for outcome in client.process_many(items, recipe, max_in_flight=_MAX_IN_FLIGHT, timeout=timeout):
        if isinstance(outcome, PatchwireError):
            raise outcome
        results.append(outcome)
    return results


def process_each(
    client: Client | None, items: Sequence[Media], recipes: Sequence[Recipe], timeout: float | None
) -> list[Result]:
    """The same, with a recipe for each item."""
    results: dict[int, Result] = {}
    for recipe in dict.fromkeys(recipes):
        places = [at for at, each in enumerate(recipes) if each == recipe]
        results.update(zip(places, process_all(client, [items[at] for at in places], recipe, timeout), strict=True))
    return [results[at] for at in range(len(items))]
