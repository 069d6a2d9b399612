"""The list of commands. Each is imported when it runs, so that `serve` does not wait for the SDK."""

import importlib
from typing import Any

import click

from patchwire.cli._terminal import printable

_MODULES = {
    "serve": "patchwire.cli._serve",
    "run": "patchwire.cli._run",
    "sample": "patchwire.cli._sample",
    "plan": "patchwire.cli._reports",
    "models": "patchwire.cli._models",
    "verify": "patchwire.cli._verify",
    "bench": "patchwire.cli._bench",
    "info": "patchwire.cli._reports",
    "health": "patchwire.cli._health",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        command: click.Command = getattr(importlib.import_module(_MODULES[cmd_name]), cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.ClickException as error:
            # click quotes arguments, which a shell's * can have made.
            error.message = printable(error.message)  # type: ignore[misc]
            raise


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="patchwire")
def commands() -> None:
    """Turn images and videos into the tensors that a model takes."""
