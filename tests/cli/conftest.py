import pytest

from tests.support import datasets


@pytest.fixture
def prepare(server, tmp_path, monkeypatch):
    """`patchwire run` in `tmp_path`, after writing `files` there. By default it makes frames in `out`."""
    monkeypatch.chdir(tmp_path)

    def prepare(command, files=None):
        datasets.write(tmp_path, files or {})
        arguments = command.split() if isinstance(command, str) else command
        defaults = ["--recipe", "frames"] * ("--model" not in arguments)
        return datasets.run_here(server, *defaults, "--out", "out", *arguments)

    return prepare
