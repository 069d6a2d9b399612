"""Errors as google.rpc.Status."""

from google.rpc import code_pb2, error_details_pb2, status_pb2

from patchwire import errors

DOMAIN = "patchwire"
STATUS_DETAILS_KEY = "grpc-status-details-bin"

# The message travels twice, once percent-encoded, in metadata that clients cap at 8 KiB.
_MAX_MESSAGE_BYTES = 1200
_CLASSES = {kind.code: kind for kind in (getattr(errors, name) for name in errors.__all__)}


def error_to_status(error: errors.PatchwireError) -> status_pb2.Status:
    text = str(error).encode(errors="replace")
    if len(text) > _MAX_MESSAGE_BYTES:
        text = text[: _MAX_MESSAGE_BYTES // 2] + b" ... " + text[-_MAX_MESSAGE_BYTES // 2 :]
    status = status_pb2.Status(code=code_pb2.Code.Value(error.code), message=text.decode(errors="ignore"))
    metadata = {"request_id": error.request_id} if error.request_id else {}
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=error.reason, domain=DOMAIN, metadata=metadata))
    if error.retry_after_seconds is not None:
        retry = error_details_pb2.RetryInfo()
        retry.retry_delay.FromMilliseconds(round(error.retry_after_seconds * 1000))
        status.details.add().Pack(retry)
    return status


def error_from_status(status: status_pb2.Status) -> errors.PatchwireError:
    info, retry = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo()
    for detail in status.details:
        detail.Unpack(retry if detail.Is(retry.DESCRIPTOR) else info)
    code = code_pb2.Code.Name(status.code)
    kind: type[errors.PatchwireError] = _CLASSES.get(code, errors.PatchwireError)
    error = kind(status.message, info.reason or code, info.metadata.get("request_id", ""))
    error.code = code
    if retry.HasField("retry_delay"):
        error.retry_after_seconds = retry.retry_delay.ToMilliseconds() / 1000
    return error
