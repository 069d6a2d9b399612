"""The description that a video travels with."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch

from patchwire import wire
from patchwire.errors import InvalidArgument
from patchwire.media import VideoMedia, VideoSpec
from tests.support import floats

VIDEO = floats.video(4, 3, 2, 5, 6)
FRAMES = floats.reference(VIDEO)
UINT8 = {"layout": "bthwc", "encoding": "uint8_frames", "value_range": "zero_to_255"}
PENDING = VideoSpec(value_range="zero_to_one", pending_float_consumers=["guardrails", "frame_interpolation"])


@pytest.fixture(params=[torch.clone, lambda tensor: tensor.numpy().copy()], ids=["torch", "numpy"])
def own(request):
    return request.param


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        *(({"schema_version": value}, "schema_version") for value in (0, 2, "1", 1.0, True, None)),
        *(({"layout": value}, "layout") for value in ("bthwc", "btchw", 0, None, ["bcthw"])),
        *(({"encoding": value}, "encoding") for value in ("h264", 1, None, ["uint8_frames"])),
        *(({"value_range": value}, "value_range") for value in ("zero_to_255", (-1, 1), None)),
        *(({"color_model": value}, "color_model") for value in ("bgr", 3, None)),
        *(
            ({"pending_float_consumers": value}, "pending_float_consumers")
            for value in ("guardrails", None, {"upscaling"}, [1], [["guardrails"]], {"guardrails": True})
        ),
        (UINT8 | {"layout": "bcthw"}, "layout"),
        (UINT8 | {"value_range": "zero_to_one"}, "value_range"),
        (UINT8 | {"pending_float_consumers": {"guardrails"}}, "pending_float_consumers"),
    ],
)
def test_a_bad_description_is_refused_by_its_field(fields, name):
    with pytest.raises(InvalidArgument, match=rf"^(a name in )?{name} is "):
        VideoSpec(**fields)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ((VIDEO.tolist(),), "tensor"),
        ((VIDEO.to_sparse(),), "tensor"),
        ((VIDEO[0],), "shape"),
        ((VIDEO[None],), "shape"),
        ((VIDEO[:0],), "shape"),
        ((VIDEO[:, :, :, :, :0],), "shape"),
        ((VIDEO[:, :1],), "shape"),
        ((FRAMES.float(),), "shape"),
        ((VIDEO.double(),), "dtype"),
        ((VIDEO.byte(),), "dtype"),
        ((VIDEO, UINT8), "spec"),
        ((VIDEO, VideoSpec(), 1), "prepared_for_transport"),
        ((VIDEO.byte(), VideoSpec.frames()), "shape"),
        ((FRAMES.float(), VideoSpec.frames()), "dtype"),
        ((FRAMES.char(), VideoSpec.frames()), "dtype"),
        ((FRAMES[:, :, ::2], VideoSpec.frames()), "tensor"),
        ((FRAMES.numpy()[:, :, ::2], VideoSpec.frames()), "tensor"),
    ],
)
def test_bad_media_is_refused_by_its_field(arguments, name):
    with pytest.raises(InvalidArgument, match=f"^{name} is "):
        VideoMedia(*arguments)


def test_a_view_cannot_claim_to_be_prepared(own):
    video = own(VIDEO)
    for view in (
        video[:1],
        video[3:],
        video.swapaxes(3, 4),
        VIDEO[:1].numpy(),
        np.asarray(memoryview(VIDEO.numpy())[:1]),
    ):
        with pytest.raises(InvalidArgument, match=r"^prepared_for_transport is True"):
            VideoMedia(view, prepared_for_transport=True)


def test_validate_sees_a_tensor_changed_in_place():
    media = VideoMedia(VIDEO.clone())
    media.validate()
    media.tensor.unsqueeze_(0)
    with pytest.raises(InvalidArgument, match=r"^shape is"):
        media.validate()


def test_both_types_are_frozen_and_a_description_is_a_value():
    for instance, name in ((PENDING, "layout"), (VideoMedia(VIDEO), "tensor")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(instance, name, None)
    same = dataclasses.replace(PENDING, pending_float_consumers=("frame_interpolation", "guardrails"))
    assert {PENDING, same} == {PENDING}


@pytest.mark.parametrize("spec", [VideoSpec(), PENDING, VideoSpec.frames()])
def test_a_description_survives_the_wire(spec):
    assert wire.video_spec_from_message(wire.video_spec_to_message(spec)) == spec


def test_a_new_tensor_keeps_the_description_and_is_checked(own):
    prepared = VideoMedia(own(VIDEO), PENDING).prepare()
    whole, view = prepared.with_tensor(own(VIDEO[:2])), prepared.with_tensor(own(VIDEO)[:2])
    assert [(each.spec, each.prepared_for_transport) for each in (whole, view)] == [(PENDING, True), (PENDING, False)]
    with pytest.raises(InvalidArgument, match=r"^shape is"):
        prepared.with_tensor(own(FRAMES))


def test_moving_to_the_cpu_detaches_and_keeps_the_description():
    moved = VideoMedia(VIDEO.clone().requires_grad_() * 1, PENDING, True).to_cpu()
    assert (moved.tensor.requires_grad, moved.spec, moved.prepared_for_transport) == (False, PENDING, True)
    assert torch.equal(moved.tensor, VIDEO)


def test_preparing_keeps_floats_until_the_last_consumer_has_run(own):
    media = VideoMedia(own(VIDEO), PENDING).without_consumer("guardrails").prepare()
    assert (media.spec.pending_float_consumers, media.prepared_for_transport) == ({"frame_interpolation"}, True)
    assert np.array_equal(media.tensor, VIDEO)
    reduced = media.without_consumer("frame_interpolation").prepare()
    assert (reduced.spec, reduced.prepared_for_transport) == (VideoSpec(**UINT8), True)
    assert type(reduced.tensor) is type(media.tensor)
    assert np.array_equal(reduced.tensor, floats.reference(VIDEO, "zero_to_one"))


def test_preparing_counts_nans():
    count = torch.zeros((), dtype=torch.int64)
    VideoMedia(torch.full((1, 3, 1, 2, 2), torch.nan)).prepare(nan_count=count)
    assert count == 12


@pytest.mark.parametrize(("tensor", "spec"), [(VIDEO, PENDING), (FRAMES, VideoSpec.frames())])
def test_preparing_copies_only_what_does_not_own_its_storage(own, tensor, spec):
    media = VideoMedia(own(tensor), spec)
    assert media.prepare().tensor is media.tensor
    assert np.shares_memory(media.slice(0, 4).prepare().tensor, media.tensor)
    for start in (0, 3):
        part = media.prepare().slice(start, start + 1)
        assert (part.prepared_for_transport, np.shares_memory(part.tensor, media.tensor)) == (False, True)
        assert not np.shares_memory(part.prepare().tensor, media.tensor)
        assert np.array_equal(part.prepare().tensor, tensor[start : start + 1])


@pytest.mark.parametrize(("start", "stop", "name"), [(-1, 2, "start"), (4, 5, "start"), (2, 2, "stop"), (0, 5, "stop")])
def test_a_slice_lies_within_the_batch(start, stop, name):
    with pytest.raises(InvalidArgument, match=f"^{name} is"):
        VideoMedia(VIDEO).slice(start, stop)


@pytest.mark.parametrize("protocol", [4, 5])
def test_pickling_keeps_everything(own, protocol):
    for media in (VideoMedia(own(VIDEO), PENDING), VideoMedia(own(VIDEO)).prepare()):
        copy = pickle.loads(pickle.dumps(media, protocol))
        assert (copy.spec, copy.prepared_for_transport) == (media.spec, media.prepared_for_transport)
        assert np.array_equal(copy.tensor, media.tensor)
