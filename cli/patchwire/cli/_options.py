"""Options that several commands share."""

from collections.abc import Callable, Sequence
from pathlib import Path

import click

Command = Callable[..., None]

transport = click.option(
    "--transport",
    type=click.Choice(["auto", "stream", "shared_memory"], case_sensitive=False),
    default="auto",
    show_default=True,
    help="How tensors come back from the server.",
)
out = click.option(
    "--out", "-o", required=True, type=click.Path(path_type=Path), metavar="DIR", help="The folder to fill."
)
preview = click.option("--preview", is_flag=True, help="Also write a PNG of what the model will see.")
seed = click.option("--seed", type=int, help="For random sampling, crops and flips. Overrides the recipe's.")
timeout = click.option("--timeout", type=click.FloatRange(0, min_open=True), help="Seconds for each call.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, one object a line.")


def with_options(command: Command, options: Sequence[Callable[[Command], Command]]) -> Command:
    """As if each were a decorator, the first one on top."""
    for option in reversed(options):
        command = option(command)
    return command
