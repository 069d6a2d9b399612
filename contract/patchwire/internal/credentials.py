"""Bearer tokens as people store them. No message here repeats one."""

import re
from pathlib import Path

from patchwire.errors import FailedPrecondition
from patchwire.internal.text import decode


def checked_token(token: object, name: str = "a token") -> str:
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]{1,4096}", token.strip()):
        raise FailedPrecondition(f"{name} must be printable ASCII with no spaces", "INVALID_CREDENTIALS")
    return token.strip()


def read_tokens(token: str | None, file: Path | None) -> tuple[str, ...]:
    """The one given, then one for each line of the file. An empty file is an error, and never an open door."""
    given = () if token is None else (checked_token(token),)
    if file is None:
        return given
    try:
        lines = decode(file.read_bytes(), "replace").split("\n")  # Only a comment may be other than ASCII.
    except OSError as error:
        message = f"cannot read the token file {file}: {error.strerror}"
        raise FailedPrecondition(message, "INVALID_CREDENTIALS") from None
    tokens = [
        checked_token(line, f"the token on line {number} of {file}")
        for number, line in enumerate(lines, 1)
        if line.strip() and not line.lstrip().startswith("#")
    ]
    if not tokens:
        raise FailedPrecondition(f"the token file {file} holds no token: write one", "INVALID_CREDENTIALS")
    return *given, *tokens
