"""Plans as messages."""

from patchwire.results import Plan, TensorSpec
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.wire._fields import size_from_message, size_to_message


def plan_to_message(plan: Plan) -> pb.Plan:
    return pb.Plan(
        tensors=map(tensor_to_message, plan.tensors),
        kind=plan.kind,
        format=plan.format,
        source_size=size_to_message(plan.source_size),
        output_size=size_to_message(plan.output_size),
        exact=plan.exact,
        num_tokens=plan.num_tokens,
        patch_grid=size_to_message(plan.patch_grid) if plan.patch_grid else None,
        frame_count=plan.frame_count,
        frame_indices=plan.frame_indices,
        seed=plan.seed,
        pixel_aspect_ratio=plan.pixel_aspect_ratio,
        steps=plan.steps,
        warnings=plan.warnings,
        normalized=plan.normalized,
        fingerprint=plan.fingerprint,
        request_index=plan.request_index,
        nan_count=plan.nan_count,
    )


def plan_from_message(message: pb.Plan) -> Plan:
    return Plan(
        tensors=tuple(map(tensor_from_message, message.tensors)),
        kind=message.kind,
        format=message.format,
        source_size=size_from_message(message.source_size),
        output_size=size_from_message(message.output_size),
        exact=message.exact,
        num_tokens=message.num_tokens if message.HasField("num_tokens") else None,
        patch_grid=size_from_message(message.patch_grid) if message.HasField("patch_grid") else None,
        frame_count=message.frame_count if message.HasField("frame_count") else None,
        frame_indices=tuple(message.frame_indices),
        seed=message.seed if message.HasField("seed") else None,
        pixel_aspect_ratio=message.pixel_aspect_ratio,
        steps=tuple(message.steps),
        warnings=tuple(message.warnings),
        normalized=message.normalized,
        fingerprint=message.fingerprint,
        request_index=message.request_index if message.HasField("request_index") else None,
        nan_count=message.nan_count if message.HasField("nan_count") else None,
    )


def sent_tensors(header: pb.Header) -> list[TensorSpec]:
    """What travels after this header, in order."""
    tensors = header.plan.tensors
    return [*map(tensor_from_message, [header.pixels, *tensors[1:]] if header.HasField("pixels") else tensors)]


def tensor_to_message(tensor: TensorSpec) -> pb.Tensor:
    return pb.Tensor(name=tensor.name, dtype=tensor.dtype, shape=tensor.shape, stored_shape=tensor.stored_shape)


def tensor_from_message(message: pb.Tensor) -> TensorSpec:
    return TensorSpec(message.name, message.dtype, tuple(message.shape), tuple(message.stored_shape))
