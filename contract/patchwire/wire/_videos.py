"""The description of a Reduce call as a message."""

import math
from dataclasses import asdict

from patchwire._packing import Packing
from patchwire._tensors import stored_dtype
from patchwire.media import VideoSpec
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.wire._fields import present


def video_spec_to_message(spec: VideoSpec) -> pb.VideoSpec:
    fields = asdict(spec)
    return pb.VideoSpec(pending_float_consumers=sorted(fields.pop("pending_float_consumers")), **fields)


def video_spec_from_message(message: pb.VideoSpec) -> VideoSpec:
    fields = present(message)
    fields["pending_float_consumers"] = tuple(message.pending_float_consumers)
    return VideoSpec(**fields)


def packing_to_message(packing: Packing) -> pb.Reduction:
    return pb.Reduction(
        spec=video_spec_to_message(packing.spec),
        dtype=packing.dtype,
        shape=packing.shape,
        outputs_per_request=packing.outputs_per_request,
        batch_frames=packing.batch_frames,
    )


def packing_from_message(message: pb.Reduction) -> Packing:
    spec = video_spec_from_message(message.spec)
    return Packing(spec, message.dtype, tuple(message.shape), message.outputs_per_request, message.batch_frames)


def upload_bytes(packing: Packing) -> int:
    return math.prod(packing.shape) * stored_dtype(packing.dtype).itemsize
