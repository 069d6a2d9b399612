"""The commands, with sound."""

import numpy as np
import pytest
import safetensors.numpy
from click.testing import CliRunner

from patchwire.cli._commands import commands
from tests.support.sounds import flash_and_beep, reference, sound_file

pytestmark = pytest.mark.slow


@pytest.fixture
def patchwire(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.mp3").write_bytes(sound_file("MP3"))
    (tmp_path / "b.ts").write_bytes(flash_and_beep("mpegts", video_start=10, sound_start=10.3))
    (tmp_path / "gap.mp4").write_bytes(flash_and_beep(gap=(0.5, 1.2)))
    (tmp_path / "range.toml").write_text(
        'preset = "audio"\nstart_seconds = 0.1\nend_seconds = 2\nfrom_first_frame = true'
    )

    def call(command):
        done = CliRunner().invoke(commands, [*command.split(), "--server", server.address], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.output

    return call


def test_run_writes_the_waveform(patchwire):
    patchwire("run a.mp3 --recipe audio --out out")
    saved = safetensors.numpy.load_file("out/a.mp3.safetensors")
    np.testing.assert_array_equal(saved["waveform"], reference(sound_file("MP3")))


def test_the_audio_flag_adds_a_videos_sound(patchwire):
    patchwire("run b.ts --recipe frames --audio --out out --preview")
    saved = safetensors.numpy.load_file("out/b.ts.safetensors")
    assert (len(saved["frames"]), len(saved["waveform"])) == (75, 48000)


def test_plan_describes_the_sound(patchwire):
    rows = [" ".join(line.split()) for line in patchwire("plan a.mp3 --recipe audio").splitlines()]
    assert rows[1:3] == ["audio MP3", "length 2.500 s"]
    assert {"waveform float32 [40000]", "sound 16,000 Hz, from 0.000 s"} <= set(rows)


@pytest.mark.parametrize("arguments", ["a.mp3 b.ts -r audio", "a.mp3 b.ts -r range.toml", "b.ts -r frames --audio"])
def test_verify_finds_the_waveform_equal_to_pyavs(patchwire, arguments):
    rows = patchwire(f"verify {arguments} --rounds 1").splitlines()[2:-1]
    assert {row.split()[-1] for row in rows} == {"equal"}


def test_verify_compares_the_waveform_and_knows_why_a_gap_differs(patchwire):
    assert "as intended: the sound has gaps" in patchwire("verify gap.mp4 -r frames --audio --rounds 1")
