"""Opens a gRPC channel."""

from pathlib import Path
from typing import Any

import grpc

from patchwire.client._options import Pem, Tls
from patchwire.errors import FailedPrecondition
from patchwire.wire.transport import unix_path

_OPTIONS = (
    # The process-wide pool would hand a forked child its parent's connections.
    ("grpc.use_local_subchannel_pool", 1),
    # Reads replies on the calling thread, instead of starting one for each call.
    ("SingleThreadedUnaryStream", 1),
    # The header of a reply with millions of frames lists them all.
    ("grpc.max_receive_message_length", 128 << 20),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # For a DNS name with several addresses.
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # A machine that vanishes closes no connection.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
)


def open_channel(address: str, tls: Tls | None) -> Any:
    if tls is None or unix_path(address):
        return grpc.insecure_channel(address, _OPTIONS)
    credentials = grpc.ssl_channel_credentials(_pem("ca", tls.ca), _pem("key", tls.key), _pem("cert", tls.cert))
    named = [("grpc.ssl_target_name_override", tls.server_name)] if tls.server_name else []
    return grpc.secure_channel(address, credentials, [*_OPTIONS, *named])


def _pem(name: str, value: Pem) -> bytes | None:
    if value is None:
        return None
    try:
        data = value if isinstance(value, bytes) else Path(value).read_bytes()
    except OSError as error:
        # A path is not repeated, since it may be a key that was passed as text.
        raise FailedPrecondition(
            f"cannot read the file of the TLS {name}: {error.strerror}", "INVALID_CREDENTIALS"
        ) from None
    if b"-----BEGIN " not in data:
        raise FailedPrecondition(f"the TLS {name} is not PEM: convert it", "INVALID_CREDENTIALS")
    return data
