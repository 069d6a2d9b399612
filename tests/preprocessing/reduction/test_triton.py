"""What can be known of the Triton kernel with no GPU: its PTX, its launches and its check of itself."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from patchwire.preprocessing.reduction import devices, eager
from tests.support import floats

pytest.importorskip("triton")
from patchwire.preprocessing.reduction import fused

CPU = torch.device("cpu")


@pytest.fixture(scope="module", params=[80, 90])
def programs(request, tmp_path_factory):
    variables = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    command = [sys.executable, Path(__file__).with_name("compile_kernel.py"), str(request.param)]
    compiled = json.loads(subprocess.check_output(command, env=os.environ | variables))
    assert all(f".target sm_{request.param}" in ptx for ptx in compiled.values())
    return compiled


def instructions(ptx, start):
    return re.findall(rf"(?<![\w.]){re.escape(start)}[\w.:]*", ptx)


def test_no_multiply_and_add_are_fused(programs):
    for name, ptx in programs.items():
        assert bool(instructions(ptx, "fma.")) == (name == "with fusion"), name
        if name != "with fusion":
            # Without a rounding mode of their own, the assembler would be free to fuse them.
            assert {*re.findall(r"\b(?:mul|add|mad)[\w.]*\.f32", ptx)} == {"mul.rn.f32", "add.rn.f32"}, name


def test_the_usual_video_is_read_in_vectors_once_and_written_in_words(programs):
    for name, loads in {"bfloat16": 3, "float16": 3, "float32": 6, "over 2**31 values": 3}.items():
        assert instructions(programs[name], "ld.global") == ["ld.global.v4.b32"] * loads, name
        assert {*instructions(programs[name], "st.global")} == {"st.global.b32"}, name
    assert instructions(programs["channels last"], "st.global") == ["st.global.v2.b32"]


def test_nans_cost_an_atomic_only_if_they_are_counted(programs):
    assert (len(re.findall(r"\b(atom|red)\.global", programs["bfloat16"])), "atom." in programs["uncounted"]) == (
        1,
        False,
    )


def test_the_kernel_writes_past_2_to_the_31(monkeypatch):
    """The whole would take the interpreter a day, so only the last launch runs."""
    monkeypatch.setattr(fused, "MAX_PROGRAMS", 1 << 20)
    row = floats.video(1, 3, 1, 1, 1024, dtype=torch.bfloat16)
    lines = (1 << 20) + 2
    frames = torch.empty(1, 1, lines, 1024, 3, dtype=torch.uint8)
    frames[0, 0, -3:] = 0
    _, (grid, arguments) = fused.launches(frames, row.expand(1, 3, 1, lines, 1024), "negative_one_to_one", None)
    fused.kernel[grid](**arguments)
    assert torch.equal(frames[0, 0, -2:], floats.reference(row)[0, 0].expand(2, -1, -1))
    assert not frames[0, 0, -3].any()


@pytest.fixture
def unproved(monkeypatch):
    monkeypatch.setattr(devices, "_proved", {})


def fused_multiply_add(target, video, value_range, nan_count):
    """What a GPU gives with fusion left on: the product is not rounded before the sum is."""
    eager.reduce_into(target, video, value_range, nan_count)
    unit = video.float() * 0.5 + 0.5 if value_range == "negative_one_to_one" else video.float()
    target[...] = (unit.nan_to_num(0).clamp(0, 1).double() * 255).round().permute(0, 2, 3, 4, 1)


def miscounting(target, video, value_range, nan_count):
    eager.reduce_into(target, video, value_range, None)


def failing(*_):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("kernel", "words"),
    [(fused_multiply_add, "other bytes"), (miscounting, "other bytes"), (failing, "cannot run .*C compiler")],
)
def test_a_kernel_that_fails_its_check_gives_way_to_torch_with_one_warning(unproved, monkeypatch, kernel, words):
    monkeypatch.setattr(fused, "reduce_into", kernel)
    with pytest.warns(RuntimeWarning, match=words) as caught:
        assert [devices.best(CPU, torch.float32) for _ in range(2)] == [eager.reduce_into] * 2
    assert len(caught) == 1


def test_running_out_of_memory_in_the_check_does_not_condemn_the_kernel(unproved, monkeypatch):
    def full(*_):
        raise RuntimeError("Triton Error [CUDA]: out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(fused, "reduce_into", full)
        with pytest.raises(RuntimeError, match="out of memory"):
            devices.best(CPU, torch.float16)
    assert devices.best(CPU, torch.float16) is fused.reduce_into


@pytest.mark.filterwarnings("error")
def test_without_triton_torch_does_the_work(unproved, monkeypatch):
    monkeypatch.setattr(devices, "_has_triton", lambda: False)
    assert devices.best(CPU, torch.float32) is eager.reduce_into
