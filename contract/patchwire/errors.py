"""What a call can fail with, in process and through the service alike."""

__all__ = [
    "Cancelled",
    "DeadlineExceeded",
    "FailedPrecondition",
    "InvalidArgument",
    "PatchwireError",
    "ResourceExhausted",
    "Unauthenticated",
    "Unavailable",
]


class PatchwireError(Exception):
    """`code` is a gRPC status name, and `reason` a stable UPPER_SNAKE word for the cause."""

    code: str = "INTERNAL"
    retry_after_seconds: float | None = None
    """How long a full server asks to be left alone."""

    def __init__(self, message: str, reason: str | None = None, request_id: str = "") -> None:
        super().__init__(message)
        self.reason = reason or self.code
        self.request_id = request_id


class InvalidArgument(PatchwireError, ValueError):
    """The request can never succeed: bad media, a bad recipe, or past a limit."""

    code = "INVALID_ARGUMENT"


class FailedPrecondition(PatchwireError):
    """The set-up has to change first: a missing extra, a closed client, no shared memory."""

    code = "FAILED_PRECONDITION"


class Unauthenticated(PatchwireError):
    """The server wants a token, or another one."""

    code = "UNAUTHENTICATED"


class Unavailable(PatchwireError):
    """The server or its worker is gone. Try again."""

    code = "UNAVAILABLE"


class ResourceExhausted(PatchwireError):
    """The server is full, or out of memory or disk. Try again."""

    code = "RESOURCE_EXHAUSTED"


class DeadlineExceeded(PatchwireError):
    code = "DEADLINE_EXCEEDED"


class Cancelled(PatchwireError):
    code = "CANCELLED"
