"""A gRPC proxy on loopback that keeps what passes through it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

import grpc


@dataclass
class Exchange:
    method: str
    requests: list[bytes]
    responses: list[bytes] = field(default_factory=list)


class _Relay(grpc.GenericRpcHandler):
    def __init__(self, channel):
        self._channel, self.exchanges = channel, []

    def service(self, details):
        def forward(requests, _):
            self.exchanges.append(exchange := Exchange(details.method.rpartition("/")[2], list(requests)))
            exchange.responses += self._channel.stream_stream(details.method)(iter(exchange.requests))
            yield from exchange.responses

        return grpc.stream_stream_rpc_method_handler(forward)


@contextmanager
def relay(address):
    """Gives the proxy's address, and the list of its exchanges with the server at `address`."""
    with grpc.insecure_channel(address) as channel, ThreadPoolExecutor(2) as threads:
        server = grpc.server(threads, [handler := _Relay(channel)])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}", handler.exchanges
        finally:
            server.stop(None).wait()
