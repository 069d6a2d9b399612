"""Go programs that know only the protocol."""

import base64
import json
import subprocess
from pathlib import Path

import pytest

from patchwire import preprocessing, recipes
from tests.support import media, vectors
from tests.support.servers import serve, tool

pytestmark = pytest.mark.slow

SERVICE = "patchwire.v1.PreprocessingService"


def test_the_protocol_lints_clean():
    done = subprocess.run(
        [tool("buf"), "lint"], cwd=Path(__file__).parents[2] / "protos", capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_grpcurl_lists_and_calls_the_service():
    def grpcurl(*arguments, data=b""):
        request = {"media": {"data": base64.b64encode(data).decode()}, "preset": "frames"}
        command = [
            tool("grpcurl"),
            "-plaintext",
            "-H",
            "authorization: Bearer t",
            "-d",
            "@",
            server.address,
            *arguments,
        ]
        return subprocess.run(command, input=json.dumps(request), capture_output=True, text=True)

    pixels = vectors.picture(9, 7)
    with serve("--workers", 1, "--token", "t") as server:
        assert {SERVICE, "grpc.health.v1.Health"} <= {*grpcurl("list").stdout.split()}
        assert f"{SERVICE}.Reduce" in grpcurl("list", SERVICE).stdout
        text = grpcurl(f"{SERVICE}/Process", data=media.encode(pixels)).stdout
        header, chunk, _ = json.loads("[" + text.replace("}\n{", "},{") + "]")
        assert header["header"]["plan"]["tensors"][0]["shape"] == ["1", "9", "7", "3"]
        assert base64.b64decode(chunk["chunk"]) == pixels.tobytes()
        assert "InvalidArgument" in grpcurl(f"{SERVICE}/Process", data=b"<html>").stderr


def test_grpcurl_gets_a_models_tensor_by_its_config_and_by_a_preset(tmp_path):
    text = json.dumps(
        {"image_processor_type": "ConvNextImageProcessor", "size": 24, "processor_class": "Any"}, indent=2
    )
    (tmp_path / "preprocessor_config.json").write_text(text)
    data = media.encode(vectors.picture(40, 50))
    expected = preprocessing.process(data, recipes.from_pretrained(tmp_path))["pixel_values"].tobytes()
    with serve("--workers", 1, "--recipe", f"mine={tmp_path}") as server:
        for choice in ({"recipe": {"processor": {"config_json": text}}}, {"preset": "mine"}):
            request = json.dumps({"media": {"data": base64.b64encode(data).decode()}, **choice})
            command = [tool("grpcurl"), "-plaintext", "-d", "@", server.address, f"{SERVICE}/Process"]
            reply = subprocess.check_output(command, input=request, text=True)
            _, chunk, _ = json.loads("[" + reply.replace("}\n{", "},{") + "]")
            assert base64.b64decode(chunk["chunk"]) == expected
