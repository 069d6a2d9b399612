"""Small requests, and ways to see how a server took them."""

import grpc
import numpy as np
import pytest
from google.rpc import error_details_pb2, status_pb2

from patchwire import recipes
from patchwire.errors import PatchwireError
from tests.support.vectors import picture

PIXELS = picture(40, 50)
# It takes minutes, so a test that gets an answer after it has shown that it stopped.
SLOW = recipes.frames(recipes.FrameSampling(2), decode=recipes.Decode(trust_index=False))


def works(client):
    return np.array_equal(client.process(PIXELS, "frames", timeout=10)["frames"], [PIXELS])


def failure(call, *arguments, **keywords):
    with pytest.raises(PatchwireError) as caught:
        call(*arguments, **keywords)
    return caught.value


def refusal(responses):
    with pytest.raises(grpc.RpcError) as caught:
        list(responses)
    status = status_pb2.Status.FromString(dict(caught.value.trailing_metadata())["grpc-status-details-bin"])
    info = error_details_pb2.ErrorInfo()
    assert status.details[0].Unpack(info)
    assert (info.domain, status.message) == ("patchwire", caught.value.details())
    assert info.metadata["request_id"]
    return caught.value.code().name, info.reason
