"""`patchwire bench`. No test holds it to a speed."""

import json

import pytest

from tests.support import media
from tests.support.servers import free_port, patchwire, serve
from tests.support.vectors import picture

pytestmark = pytest.mark.slow

BRIEFLY = ("bench", "--seconds", "0.2", "--clients", "1,3")


def rows_of(done, kind):
    return [row for row in map(json.loads, done.stdout.splitlines()) if row["kind"] == kind]


@pytest.fixture
def photos(tmp_path):
    for name, size in (("a.jpg", (100, 200)), ("b.png", (50, 40))):
        (tmp_path / name).write_bytes(media.encode(picture(*size), "JPEG"))
    return tmp_path


def test_without_files_it_scales_its_own_media_and_compares_pools():
    done = patchwire(*BRIEFLY, "--workers", "1, 2", "--json")
    small, large, short, long = rows_of(done, "alone")
    assert (done.returncode, small["megapixels"], large["megapixels"]) == (0, 2.0736, 20.736)
    assert (short["frames"], long["frames"]) == (30, 300)
    assert long["worker_peak_megabytes"] > long["output_megabytes"] > short["worker_peak_megabytes"]
    assert [(row["workers"], row["clients"]) for row in rows_of(done, "load")] == [(1, 1), (1, 3), (2, 1), (2, 3)]


def test_it_counts_the_calls_that_a_named_server_got_and_passes_by_its_cache(photos):
    with serve("--workers", 1, "--cache-bytes", "9Mi") as server:
        done = patchwire(*BRIEFLY, photos, "--server", server.address, "--transport", "stream", "--json")
        calls = [record for record in server.records if record.get("method") == "Process"]
    alone, loads = rows_of(done, "alone"), rows_of(done, "load")
    assert [(row["megapixels"], row["transport"], row["worker_peak_megabytes"]) for row in alone] == [
        (0.02, "stream", None),
        (0.002, "stream", None),
    ]
    assert all(0 < row["p50_ms"] <= row["p99_ms"] and row["calls"] >= row["per_second"] * 0.2 for row in loads)
    untimed = len(calls) - sum(row["calls"] + row["clients"] for row in loads)
    assert (2 * 4 <= untimed <= 2 * 26, any(call["cached"] for call in calls)) == (True, False)


def test_a_bad_file_is_named_and_left_out_of_the_load(photos):
    (photos / "page.jpg").write_text("<html>")
    done = patchwire(*BRIEFLY, photos, "--recipe", "frames")
    assert (done.returncode, "page.jpg is an HTML page" in done.stderr, "failed" in done.stdout) == (1, True, False)
    assert [line.split()[1] for line in done.stdout.splitlines()[-3:]] == ["clients", "1", "3"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--clients", "0"], "whole numbers"),
        (["--clients", "1-4"], "whole numbers"),
        (["--workers", ""], "whole numbers"),
        (["--workers", "2", "--server", "127.0.0.1:1"], "sizes a private server"),
        (["--server", f"127.0.0.1:{free_port()}"], "no patchwire server answers"),
    ],
    ids=range(5),
)
def test_a_wrong_flag_says_why(photos, flags, words):
    done = patchwire("bench", photos, *flags)
    assert (done.returncode > 0, done.stderr.count(words), done.stdout) == (True, 1, "")
