"""How a client reaches its servers."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from patchwire.errors import FailedPrecondition
from patchwire.internal import checks

Pem = bytes | str | os.PathLike[str] | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Tls:
    """How a client checks its server, and proves who it is. Each PEM is given as a file's path or as bytes.

    Args:
        ca: The PEM of the authority that signed the server's certificate. Without it, gRPC's public ones are trusted.
        cert: The PEM of the client's certificate, for a server that asks who is calling.
        key: The PEM of that certificate's key.
        server_name: The name in the server's certificate, if the address has another.

    Raises:
        FailedPrecondition: Only one of `cert` and `key` is given.
    """

    ca: Pem = None
    cert: Pem = None
    key: Pem = field(default=None, repr=False)
    server_name: str | None = None

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise FailedPrecondition("a client's certificate and key go together", "INVALID_CREDENTIALS")
        if self.server_name is not None:
            checks.text("server_name", self.server_name)


@dataclass(frozen=True, slots=True)
class Options:
    transport: str
    tls: Tls | None
    token: str | None = field(repr=False)
    retries: int
    cache: bool


def split_addresses(address: object) -> tuple[str, ...]:
    is_list = isinstance(address, Sequence) and not isinstance(address, str | bytes)
    given: list[Any] = list(address) if is_list else [address]  # type: ignore[call-overload]
    if not given or not all(isinstance(each, str) for each in given):
        raise checks.refuse("address", address, "it must be HOST:PORT or unix:PATH, or a list", "INVALID_REQUEST")
    # In gRPC's own schemes, a comma belongs to the address.
    parts = [
        checks.text("address", part).strip()
        for each in given
        for part in ([each] if each.startswith(("unix:", "ipv4:", "ipv6:")) else each.split(","))
    ]
    if not all(parts) or any(part.startswith(("http://", "https://")) for part in parts):
        raise checks.refuse("address", address, "it must be HOST:PORT or unix:PATH", "INVALID_REQUEST")
    return tuple(parts)
