import pytest

from patchwire.client import Client
from patchwire.client.transport._grpc import Channel
from tests.support import media


@pytest.mark.parametrize("transport", ["stream", "shared_memory"])
def test_a_dropped_stream_has_its_last_events_read_through_grpcs_private_names(server, transport, monkeypatch):
    """If this fails after an upgrade of gRPC, `Channel._drain` needs its new names, or connections will leak."""
    seen, drain = [], Channel._drain

    def watched(channel, rpc):
        seen.append(bool(rpc._state.due))
        drain(channel, rpc)
        seen.append(bool(rpc._state.due))

    monkeypatch.setattr(Channel, "_drain", watched)
    with Client(server.address, transport) as client:
        batches = client.stream(media.clip(), "frames", 1)
        next(batches)
        batches.close()
    assert seen == [True, False]
