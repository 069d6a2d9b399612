"""Bearer tokens as people store them. No message here repeats one."""

import re
from pathlib import Path

import webencodings

from patchwire.errors import FailedPrecondition


def checked_token(token: object) -> str:
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]{1,4096}", token.strip()):
        raise FailedPrecondition("a token must be printable ASCII with no spaces", "INVALID_CREDENTIALS")
    return token.strip()


def read_tokens(token: str | None, file: Path | None) -> tuple[str, ...]:
    """The one given, then one for each line of the file. An empty file is an error, and never an open door."""
    tokens = [] if token is None else [token]
    if file is not None:
        try:
            text, _ = webencodings.decode(file.read_bytes(), "utf-8", "strict")
        except (OSError, UnicodeDecodeError) as error:
            cause = getattr(error, "strerror", "it is not text")
            raise FailedPrecondition(f"cannot read the token file {file}: {cause}", "INVALID_CREDENTIALS") from None
        lines = [line for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#")]
        if not lines:
            raise FailedPrecondition(f"the token file {file} holds no token: write one", "INVALID_CREDENTIALS")
        tokens += lines
    return tuple(map(checked_token, tokens))
