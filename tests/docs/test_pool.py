"""The guide to pools, with the servers that its own commands start."""

import shlex
from contextlib import ExitStack
from pathlib import Path

import pytest
import trustme

from patchwire import preprocessing
from patchwire.client import Client
from patchwire.errors import Unauthenticated
from tests.support import media, snippets
from tests.support.servers import serve
from tests.support.vectors import picture

pytestmark = pytest.mark.slow

FIRST, SECOND, SECURED = (each for each in snippets.commands("pool") if each.startswith("patchwire serve"))
TWO_SERVERS, WITH_CREDENTIALS = snippets.blocks("pool", "python")


def start(command):
    flags = shlex.split(snippets.on_loopback(command, "127.0.0.1:0"))[2:]
    return serve(*flags, listen=None, PATCHWIRE_WORKERS="1")


def test_two_servers_answer_and_so_does_the_one_that_is_left(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cat.jpg").write_bytes(media.encode(picture(60, 80), "JPEG"))
    expected = [preprocessing.process("cat.jpg", "inkling")] * 8
    with start(SECOND) as second, ExitStack() as stack:
        first = stack.enter_context(start(FIRST))
        code = TWO_SERVERS.replace("127.0.0.1:50051", first.address).replace("127.0.0.1:50052", second.address)
        exec(code, names := {})
        assert names["results"] == expected
        stack.close()
        exec(code, names := {})
        assert names["results"] == expected


def test_a_secured_server_answers_only_the_client_with_its_token(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with Client(workers=1) as client:
        if client.info().sandbox != "seccomp+landlock":
            pytest.skip("this kernel lacks the sandbox that the command requires")
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path("ca.pem")
    certificate.cert_chain_pems[0].write_to_path("server.pem")
    certificate.private_key_pem.write_to_path("server.key")
    Path("token.txt").write_text("secret\n")
    with start(SECURED) as server:
        code = snippets.on_loopback(WITH_CREDENTIALS, server.address)
        exec(code, {"Client": Client})
        assert capsys.readouterr().out == "seccomp+landlock\n"
        with pytest.raises(Unauthenticated):
            exec(code.replace("token=token", "token='another'"), {"Client": Client})
