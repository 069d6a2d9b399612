"""Text files as editors save them."""

import re

import webencodings


def decode(content: bytes, errors: str = "strict") -> str:
    """UTF-8, or what a byte order mark says, with Unix line endings."""
    text, _ = webencodings.decode(content, "utf-8", errors)
    return re.sub("\r\n?", "\n", text)
