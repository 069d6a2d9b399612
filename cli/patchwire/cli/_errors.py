"""Errors as the commands print them."""

from patchwire.cli._terminal import printable
from patchwire.errors import PatchwireError


def describe(error: PatchwireError) -> str:
    return printable(f"{error} [{error.code}, {error.reason}]")
