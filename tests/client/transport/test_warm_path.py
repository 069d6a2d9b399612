import sys
from pathlib import Path

from patchwire.client import Client
from tests.support.calls import PIXELS


def test_a_warm_call_on_the_same_host_enters_few_files_and_no_grpc(server):
    entered = set()
    with Client(server.address) as client:
        for _ in range(2):
            client.process(PIXELS, "inkling")
        sys.setprofile(lambda frame, *_: entered.add(frame.f_code.co_filename))
        try:
            client.process(PIXELS, "inkling")
        finally:
            sys.setprofile(None)
    assert 0 < sum("/patchwire/client/" in name for name in entered) <= 5
    assert 0 < sum("/patchwire/wire/" in name for name in entered) <= 3
    assert not [name for name in entered if Path(name).parent.name == "grpc"]
