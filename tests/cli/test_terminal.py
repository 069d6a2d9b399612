"""No command lets a file's name act on the terminal, or forge a line."""

import json
import os

import pytest

from patchwire.cli._terminal import printable
from tests.support import media, vectors
from tests.support.servers import patchwire

NAME = os.fsdecode(b"a\x1b]0;title\x07\r\nforged \xc2\x9b\xe2\x80\xae\xff")
SHOWN = r"a\x1b]0;title\x07\r\nforged \x9b\u202e\xff"


@pytest.mark.parametrize("name", ["写真 1.jpg", "Shot 9.41\u202fAM.png", "می\u200cشود", "👩\u200d🔬", "שלום", "a\\n"])
def test_names_that_people_use_are_shown_as_they_are(name):
    assert printable(name) == name


def test_what_a_terminal_acts_on_is_escaped():
    assert printable(NAME) == SHOWN


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "in", "--recipe", "frames", "--out", NAME],
        ["run", "in", "--recipe", f"{NAME}.json", "--out", "out"],
        ["plan", "in", "--recipe", "frames"],
        ["sample", f"in/{NAME}.png", f"in/{NAME}.png", "--out", "out"],
        ["verify", "in", "--recipe", "frames", "--rounds", 1],
        ["bench", "in", "--recipe", "frames", "--seconds", 0.05, "--clients", 1],
        ["info", NAME],
    ],
    ids=lambda arguments: arguments[0],
)
def test_a_command_escapes_names_in_its_reports_and_errors(server, tmp_path, arguments):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / f"{NAME}.png").write_bytes(media.encode(vectors.picture(40, 50)))
    (tmp_path / "in" / f"{NAME}.txt").write_text("not media")
    done = patchwire(*arguments, cwd=tmp_path, PATCHWIRE_SERVER=server.address)
    output = done.stdout + done.stderr
    assert SHOWN in output
    assert not set(output) & set("\x1b\x07\x9b\u202e")
    assert "\nforged" not in output


@pytest.mark.slow
def test_json_keeps_the_name_itself(server, tmp_path):
    (tmp_path / NAME).write_bytes(media.encode(vectors.picture(40, 50)))
    done = patchwire("plan", NAME, "--recipe", "frames", "--json", cwd=tmp_path, PATCHWIRE_SERVER=server.address)
    assert json.loads(done.stdout)["file"] == NAME
