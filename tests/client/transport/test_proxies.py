"""With a proxy in the environment, loopback is called directly and other hosts are not."""

import asyncio
import socketserver
import threading

import pytest

from patchwire.client import AsyncClient, Client
from patchwire.errors import Unavailable
from patchwire.internal.addresses import proxy_options
from tests.support.servers import patchwire

VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")


@pytest.fixture(params=VARIABLES)
def proxied(request, monkeypatch):
    """The first line of each request that reached the proxy, which refuses them all."""
    lines = []

    class Refuse(socketserver.StreamRequestHandler):
        def handle(self):
            lines.append(self.rfile.readline().decode().strip())
            self.wfile.write(b"HTTP/1.1 403 Forbidden\r\n\r\n")

    with socketserver.TCPServer(("127.0.0.1", 0), Refuse) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        for name in (*VARIABLES, "no_proxy", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv(request.param, f"http://127.0.0.1:{proxy.server_address[1]}")
        yield lines
        proxy.shutdown()


def test_both_clients_reach_loopback(server, proxied):
    async def workers(address):
        async with AsyncClient(address, retries=0) as client:
            return (await client.info()).workers

    for host in ("127.0.0.1", "localhost", "0.0.0.0", "dns:///localhost", "ipv4:127.0.0.1"):
        with Client(server.address.replace("127.0.0.1", host), retries=0) as client:
            assert (client.info().workers, asyncio.run(workers(client.address))) == (2, 2)
    assert proxied == []


@pytest.mark.slow
def test_health_reaches_loopback(server, proxied):
    assert patchwire("health", server.address.replace("127.0.0.1", "0.0.0.0")).stdout == "SERVING\n"
    assert proxied == []


def test_another_host_is_left_to_the_proxy(proxied):
    with Client("patchwire.invalid:50051", retries=0) as client, pytest.raises(Unavailable):
        client.info()
    assert proxied[0].startswith("CONNECT patchwire.invalid:50051 ")


def test_every_spelling_of_this_host_is_known():
    local = ["127.8.0.1:1", "[::1]:1", "[::]:1", "[::ffff:127.0.0.1]:1", "LOCALHOST.:1", "a.localhost:1", "localhost"]
    local += ["dns:localhost:1", "ipv6:[::1]:1,[::1]:2", "ipv4:127.0.0.1:1,127.0.0.2:1", "unix:a,b", "unix-abstract:a"]
    remote = ["localhost.example:1", "127.0.0.1.example:1", "192.0.2.1:1", "ipv4:127.0.0.1:1,192.0.2.1:1", "dns:1"]
    assert [address for address in local + remote if proxy_options(address)] == local
