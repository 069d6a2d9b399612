"""Callers that hold or ask for too much, through the plain stub."""

import time

import grpc

from patchwire.v1 import preprocessing_pb2 as pb

PROCESS = "/patchwire.v1.PreprocessingService/Process"


def narrow_channel(address):
    """It reads little ahead of its caller, so a reply that is not read stays in the server."""
    return grpc.insecure_channel(address, [("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)])


def upload(data, media=None, **fields):
    request = {"media": {"upload_bytes": len(data), **(media or {})}, **(fields or {"preset": "frames"})}
    yield pb.ProcessUploadRequest(request=request)
    for start in range(0, len(data), 1 << 20):
        yield pb.ProcessUploadRequest(chunk=data[start : start + (1 << 20)])


def trickle(first, chunk, seconds, until):
    """The messages `first`, and then `chunk` every so often until the event is set."""
    yield from first
    while not until.is_set():
        yield pb.ProcessUploadRequest(chunk=chunk)
        time.sleep(seconds)


def field(number, payload):
    """A field with a length, as it is on the wire."""
    return bytes([number << 3 | 2]) + pb.ProcessResponse(chunk=payload).SerializeToString()[1:]


def bloated_requests(size):
    """Serialized ProcessRequests of about so many bytes that take many times that to parse, with the flag to name."""
    return {
        "frame_bytes": (lambda: field(1, field(5, bytes(size))), "--max-frames"),
        "frame_bytes in parts": (lambda: field(1, field(5, bytes(4000))) * (size // 4000), "--max-frames"),
        "frame_bytes unpacked": (lambda: field(1, b"\x28\0" * (size // 2)), "--max-metadata-bytes"),
        "indices": (lambda: field(3, field(7, field(6, bytes(size)))), "--max-frames"),
        "pixel_shape": (lambda: field(1, field(4, bytes(size))), "--max-metadata-bytes"),
        "buckets": (lambda: field(3, field(4, b"\x0a\0" * (size // 2))), "--max-metadata-bytes"),
        "buckets in parts": (lambda: field(3, field(4, b"\x0a\0" * 100)) * (size // 206), "--max-metadata-bytes"),
        "name": (lambda: field(1, field(3, b"x" * size)), "--max-metadata-bytes"),
        "config_json": (lambda: field(3, b"\x92\x01" + field(1, field(1, b"[" * size))[1:]), "--max-metadata-bytes"),
        "unknown fields": (lambda: b"\xf8\x07\0" * (size // 3), "--max-metadata-bytes"),
    }
