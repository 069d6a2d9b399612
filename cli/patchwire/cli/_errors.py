"""Errors as the commands print them."""

from patchwire.errors import PatchwireError


def describe(error: PatchwireError) -> str:
    return f"{error} [{error.code}, {error.reason}]"
