import pytest

from patchwire.client import Client
from tests.support.servers import serve


@pytest.fixture(scope="session")
def server():
    """Shared by the tests that do it no harm. None of them may cost it a worker."""
    with serve("--workers", 2) as running:
        workers = running.workers
        yield running
        assert running.workers == workers


@pytest.fixture(scope="session")
def client(server):
    with Client(server.address) as connected:
        yield connected


@pytest.fixture(scope="session", params=["shared_memory", "stream"])
def each_transport(request, server):
    with Client(server.address, transport=request.param) as connected:
        yield connected


@pytest.fixture
def own_server():
    with serve("--workers", 1) as running:
        yield running
