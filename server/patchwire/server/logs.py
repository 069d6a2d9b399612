"""Log lines that a client can neither forge nor fill: each record is one line, and holds no exception's text."""

import json
import logging
import sys
import traceback
from datetime import UTC, datetime
from typing import Any, TextIO

FORMATS = ("json", "text")


def configure(level: str, format: str, stream: TextIO | None = None) -> None:
    handler = logging.StreamHandler(stream or sys.stderr)
    handler.setFormatter(_Formatter(is_json=format == "json"))
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)
    for library in ("PIL", "libav"):  # They quote a file's metadata.
        logging.getLogger(library).propagate = False
        logging.getLogger(library).addHandler(logging.NullHandler())


def ignore(kind: type[Exception]) -> None:
    """Drops the records that carry such an exception, from whichever logger."""
    for handler in logging.getLogger().handlers:
        handler.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], kind)))


def fields(**values: object) -> dict[str, Any]:
    """For a log call's `extra`."""
    return {"fields": values}


class _Formatter(logging.Formatter):
    def __init__(self, is_json: bool) -> None:
        super().__init__()
        self._is_json = is_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        values = dict(getattr(record, "fields", {}))
        if record.exc_info and (error := record.exc_info[1]):
            # An exception's message can quote the media, so only its type and its place are kept.
            frames = traceback.extract_tb(error.__traceback__)
            values |= {"error": type(error).__name__, "traceback": [f"{at.filename}:{at.lineno}" for at in frames]}
        if self._is_json:
            return json.dumps({"time": time, "level": record.levelname, "message": record.getMessage(), **values})
        pairs = (f"{name}={json.dumps(value)}" for name, value in values.items())
        return " ".join([time, record.levelname, json.dumps(record.getMessage())[1:-1], *pairs])
