"""Reads the paths, URLs and base64 that transformers takes for media, without decoding them."""

import base64
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import image_utils

from patchwire.engines.transformers._pictures import Encoded


def as_given(media: Any) -> Any:
    if isinstance(media, list | tuple):
        return [*map(as_given, media)]
    return _Opened(media.as_text()) if isinstance(media, Encoded) else _Opened(media) if type(media) is str else media


class _Opened(str):
    """A path, a URL or base64 that transformers is to open itself."""

    __slots__ = ()


def read(source: str) -> bytes | None:
    """None leaves it to transformers, which then says what is wrong with it."""
    if isinstance(source, _Opened):
        return None
    if is_url(source):
        return download(source)
    if os.path.isfile(source):  # noqa: PTH113 (never raises)
        return Path(source).read_bytes()
    with suppress(ValueError):
        text = source.partition(",")[2] if source.startswith("data:image/") else source
        return base64.b64decode("".join(text.split()), validate=True) or None
    return None


def is_named(source: str) -> bool:
    return is_url(source) or os.path.isfile(source)  # noqa: PTH113


def is_url(source: str) -> bool:
    return source.startswith(("http://", "https://"))


def download(url: str) -> bytes:
    """With transformers' own HTTP client, as it would."""
    return bytes(image_utils.httpx.get(url, timeout=None, follow_redirects=True).content)  # type: ignore[attr-defined]


def videos_in(videos: Any) -> list[Any]:
    """Videos come alone, in a list, or in a list for each prompt. Any deeper, they are lists of frames."""
    if not isinstance(videos, list | tuple):
        return [videos]
    return [video for each in videos for video in (each if isinstance(each, list | tuple) else [each])]


def is_video_file(source: object) -> bool:
    return isinstance(source, str) and is_named(source) and "youtube.com/" not in source
