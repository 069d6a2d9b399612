"""The `serve` command."""

import logging
import os
from collections.abc import Callable
from typing import Any

import click

from patchwire.errors import PatchwireError
from patchwire.preprocessing._limits import Limits
from patchwire.server._cores import usable_cores
from patchwire.server._settings import Settings

_DEFAULTS = Limits()


def _flag(name: str, help: str, **options: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    variable = "PATCHWIRE_" + name.split("/")[0].removeprefix("--").replace("-", "_").upper()
    options.setdefault("show_default", True)
    return click.option(name, envvar=variable, show_envvar=True, help=help, **options)


def _word(name: str, help: str, *words: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return _flag(name, help, type=click.Choice(words, case_sensitive=False), default=words[0])


def _within_64_bits(context: click.Context, flag: click.Parameter, value: int) -> int:
    return min(value, 2**63)


def _limit(name: str, help: str, default: int) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return _flag(name, help, type=click.IntRange(min=1), callback=_within_64_bits, default=default, metavar="N")


@click.command()
@_flag("--listen", "HOST:PORT or unix:PATH. Repeat it for several.", multiple=True, default=["127.0.0.1:50051"])
@_flag("--workers", "Worker processes.", type=click.IntRange(min=1), show_default="one for each usable core")
@_flag("--device", "Where video is reduced: cpu, or a torch device such as cuda or cuda:1.", default="cpu")
@_flag("--shared-memory/--no-shared-memory", "Offer shared memory to clients on this host.", default=True)
@_word("--kernels", "The resize and patch kernels. All give the same bytes.", "auto", "avx2", "portable", "plain")
@_word("--jpeg-decoder", "Both give the same bytes.", "auto", "turbojpeg", "pillow")
@_limit("--max-input-bytes", "The largest upload.", _DEFAULTS.max_input_bytes)
@_limit("--max-pixels", "The largest picture or frame, before and after a resize.", _DEFAULTS.max_pixels)
@_limit("--max-output-bytes", "The largest result, or batch of a stream.", _DEFAULTS.max_output_bytes)
@_word("--log-level", "The least severe messages to log.", "info", "debug", "warning", "error")
@click.option("--private-to", type=int, hidden=True)
def serve(
    listen: tuple[str, ...],
    workers: int | None,
    device: str,
    shared_memory: bool,
    kernels: str,
    jpeg_decoder: str,
    log_level: str,
    private_to: int | None,
    **limits: int,
) -> None:
    """Run the server until SIGINT or SIGTERM."""
    logging.basicConfig(level=log_level.upper(), format="%(asctime)s %(levelname)s %(message)s")
    # Workers inherit these, and read them as in-process preprocessing does.
    os.environ.update(PATCHWIRE_KERNELS=kernels, PATCHWIRE_JPEG_DECODER=jpeg_decoder)
    addresses = tuple(address for value in listen for address in value.split(",") if address)
    device = device.strip().lower() or "cpu"
    settings = Settings(addresses, workers or usable_cores(), device, shared_memory, Limits(**limits), private_to)

    from patchwire.server._lifecycle import run

    try:
        run(settings)
    except PatchwireError as error:
        raise click.ClickException(str(error)) from None
