"""Tells a bare install which extra it lacks."""

from importlib.util import find_spec

from patchwire.errors import FailedPrecondition


def require(extra: str, purpose: str, *modules: str) -> None:
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise FailedPrecondition(
            f"{purpose} needs the [{extra}] extra ({', '.join(missing)} not installed): "
            f'run pip install ".[{extra}]" in a clone of patchwire',
            "MISSING_EXTRA",
        )
