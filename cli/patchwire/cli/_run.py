"""The `run` command."""

import sys
from pathlib import Path

import click
from tqdm import tqdm

from patchwire.cli import _options
from patchwire.cli._connecting import Remote, connecting
from patchwire.cli._errors import describe
from patchwire.cli._files import find_inputs, identity
from patchwire.cli._outputs import TENSORS, OutputFolder
from patchwire.cli._recipes import Choice, choosing_a_recipe
from patchwire.cli._terminal import echo, printable
from patchwire.client import Transport
from patchwire.errors import PatchwireError


@click.command()
@click.argument("paths", metavar="FILE_OR_FOLDER...", nargs=-1, required=True)
@choosing_a_recipe
@_options.out
@_options.preview
@_options.seed
@connecting
@_options.transport
@_options.timeout
def run(
    paths: tuple[str, ...],
    choice: Choice,
    out: Path,
    preview: bool,
    seed: int | None,
    remote: Remote,
    transport: Transport,
    timeout: float | None,
) -> None:
    """Write each file's tensors to DIR/NAME.safetensors.

    A file that fails is listed at the end, and makes the exit status 1.
    """
    resolved, inputs = choice.recipe, find_inputs(paths)
    failures = []
    with remote.client(transport) as client:
        outcomes = client.process_many((each.path for each in inputs), resolved, seed=seed, timeout=timeout)
        folder = OutputFolder(out, resolved, preview)
        for each, outcome in tqdm(zip(inputs, outcomes, strict=True), total=len(inputs), unit="file"):
            try:
                if isinstance(outcome, PatchwireError):
                    raise outcome
                written = folder.save(outcome, each.name, [identity(each.path)])
            except PatchwireError as error:
                named = str(each.path) in str(error)
                failures.append(describe(error) if named else f"{each.path}: {describe(error)}")
                continue
            for warning in outcome.warnings:
                _remark(f"{each.path}: {warning}")
            if written.name != each.name.name + TENSORS:
                _remark(f"{each.path}: another input has that name, so this went to {written}")

    echo(f"Wrote {len(inputs) - len(failures)} of {len(inputs)} to {out}")
    if failures:
        echo(f"{len(failures)} failed:", err=True)
        for failure in failures:
            echo(f"  {failure}", err=True)
        raise SystemExit(1)


def _remark(line: str) -> None:
    tqdm.write(printable(line), sys.stderr)
