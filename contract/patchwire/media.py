"""Generated video, with a description of what its values mean."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

import numpy as np

from patchwire.errors import InvalidArgument
from patchwire.internal import arrays, checks
from patchwire.internal.arrays import Tensor

__all__ = ["FloatConsumer", "FloatRange", "VideoMedia", "VideoSpec"]

FloatRange = Literal["negative_one_to_one", "zero_to_one"]
FloatConsumer = Literal["frame_interpolation", "guardrails"]

_SCHEMA_VERSION = 1
_REASON = "INVALID_MEDIA"


@dataclass(frozen=True, slots=True)
class _Encoding:
    layout: str
    axes: str
    dtypes: tuple[str, ...]
    value_ranges: tuple[str, ...]


_ENCODINGS = {
    "normalized_float": _Encoding("bcthw", "[B, 3, T, H, W]", arrays.FLOAT_DTYPES, get_args(FloatRange)),
    "uint8_frames": _Encoding("bthwc", "[B, T, H, W, 3]", ("uint8",), ("zero_to_255",)),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class VideoSpec:
    """Says what a video tensor's values mean. The defaults describe what a video autoencoder decodes to.

    Args:
        schema_version: The version of this description, which is 1.
        layout: The order of the axes: "bcthw" for floats, and "bthwc" for frames.
        encoding: "normalized_float" or "uint8_frames".
        value_range: "negative_one_to_one" or "zero_to_one" for floats, and "zero_to_255" for frames.
        color_model: Always "rgb".
        pending_float_consumers: The stages that have yet to run and need floats, of "frame_interpolation" and
            "guardrails".

    Raises:
        InvalidArgument: A value is unknown, or does not go with the encoding.
    """

    schema_version: int = _SCHEMA_VERSION
    layout: Literal["bcthw", "bthwc"] = "bcthw"
    encoding: Literal["normalized_float", "uint8_frames"] = "normalized_float"
    value_range: FloatRange | Literal["zero_to_255"] = "negative_one_to_one"
    color_model: Literal["rgb"] = "rgb"
    pending_float_consumers: Collection[FloatConsumer] = frozenset()

    def __post_init__(self) -> None:
        self.validate()
        object.__setattr__(self, "pending_float_consumers", frozenset(self.pending_float_consumers))

    @classmethod
    def frames(cls) -> "VideoSpec":
        """Gives the description of uint8 frames, [B, T, H, W, 3]."""
        return cls(layout="bthwc", encoding="uint8_frames", value_range="zero_to_255")

    @property
    def is_float(self) -> bool:
        """Whether it describes floats, and not uint8 frames."""
        return self.encoding == "normalized_float"

    def validate(self) -> None:
        """Raises an InvalidArgument that names the first field at fault."""
        if type(self.schema_version) is not int or self.schema_version != _SCHEMA_VERSION:
            raise _refuse("schema_version", self.schema_version, f"this patchwire reads version {_SCHEMA_VERSION}")
        _require_one_of("encoding", self.encoding, _ENCODINGS)
        _require_one_of("color_model", self.color_model, ("rgb",))
        encoding = _ENCODINGS[self.encoding]
        _require_one_of("layout", self.layout, (encoding.layout,), self.encoding)
        _require_one_of("value_range", self.value_range, encoding.value_ranges, self.encoding)
        pending = self.pending_float_consumers
        if not isinstance(pending, set | frozenset | list | tuple):
            raise _refuse("pending_float_consumers", pending, 'it must be a set of names, such as {"guardrails"}')
        for consumer in pending:
            _require_one_of("a name in pending_float_consumers", consumer, get_args(FloatConsumer))
        if pending and not self.is_float:
            raise _refuse("pending_float_consumers", sorted(pending), "uint8_frames has no floats left for them")

    def _check(self, dtype: str, shape: Sequence[int]) -> None:
        """Raises an InvalidArgument unless a tensor of this dtype and shape fits the description."""
        encoding = _ENCODINGS[self.encoding]
        if len(shape) != 5 or min(shape) < 1 or shape[self.layout.index("c")] != 3:
            rank = " (a video of the form [B, C, F, H, W], in RGB)" if self.is_float else ""
            raise _refuse("shape", list(shape), f"layout {self.layout} is {encoding.axes}{rank}, with no empty axis")
        _require_one_of("dtype", dtype, encoding.dtypes, self.encoding)


@dataclass(frozen=True, slots=True, eq=False)
class VideoMedia:
    """Generated video together with its description.

    Args:
        tensor: A torch tensor or a NumPy array.
        spec: What its values mean.
        prepared_for_transport: Says that the tensor owns its storage, so that nothing of another request's can travel
            with it. `prepare` sets this.

    Raises:
        InvalidArgument: The tensor does not fit the description.
    """

    tensor: Tensor = field(repr=False)
    spec: VideoSpec = field(default_factory=VideoSpec)
    prepared_for_transport: bool = False

    def __post_init__(self) -> None:
        self.validate()

    def validate(self) -> None:
        """Raises an InvalidArgument that names the first field at fault. A tensor can change in place."""
        if not isinstance(self.spec, VideoSpec):
            raise _refuse("spec", self.spec, "it must be a VideoSpec")
        if not isinstance(self.prepared_for_transport, bool):
            raise _refuse("prepared_for_transport", self.prepared_for_transport, "it must be True or False")
        if not arrays.is_dense(self.tensor):
            kind = type(self.tensor).__name__
            raise InvalidArgument(f"tensor is {kind}, but it must be a dense torch tensor or a NumPy array", _REASON)
        self.spec.validate()
        self.spec._check(arrays.dtype_name(self.tensor), self.tensor.shape)
        if not self.spec.is_float and not arrays.is_contiguous(self.tensor):
            raise InvalidArgument("tensor is not contiguous, but uint8_frames must be: copy it", _REASON)
        if self.prepared_for_transport and not arrays.owns_storage(self.tensor):
            rule = "the tensor is a view of storage that is larger or in another order: call prepare()"
            raise _refuse("prepared_for_transport", True, rule)

    def with_tensor(self, tensor: Tensor) -> "VideoMedia":
        """Gives the same description another tensor.

        Args:
            tensor: What a stage has made of the video.

        Returns:
            New media. Prepared media stays so if the new tensor owns its storage.

        Raises:
            InvalidArgument: The tensor does not fit the description.
        """
        media = VideoMedia(tensor, self.spec)
        is_prepared = self.prepared_for_transport and arrays.owns_storage(tensor)
        return replace(media, prepared_for_transport=True) if is_prepared else media

    def without_consumer(self, consumer: FloatConsumer) -> "VideoMedia":
        """Records that a stage which needs floats has run.

        Args:
            consumer: "frame_interpolation" or "guardrails".

        Returns:
            The same video, with that stage no longer pending.

        Raises:
            InvalidArgument: The name is unknown.
        """
        _require_one_of("consumer", consumer, get_args(FloatConsumer))
        pending = frozenset(self.spec.pending_float_consumers) - {consumer}
        return replace(self, spec=replace(self.spec, pending_float_consumers=pending))

    def to_cpu(self) -> "VideoMedia":
        """Gives the same video on the CPU, detached from any gradient."""
        return self if isinstance(self.tensor, np.ndarray) else self.with_tensor(self.tensor.detach().cpu())

    def slice(self, start: int, stop: int) -> "VideoMedia":
        """Takes some rows of the batch.

        Args:
            start: The first row.
            stop: The row after the last.

        Returns:
            A view of the whole batch's storage, which is therefore not prepared.

        Raises:
            InvalidArgument: The range is empty, or not within the batch.
        """
        rows = len(self.tensor)
        start = checks.whole("start", start, 0, rows - 1, _REASON)
        return VideoMedia(self.tensor[start : checks.whole("stop", stop, start + 1, rows, _REASON)], self.spec)

    def prepare(self, *, nan_count: "Tensor | None" = None) -> "VideoMedia":
        """Makes the video ready to leave its process: uint8 frames, unless a float consumer is pending.

        Args:
            nan_count: As for `preprocessing.reduce_video`.

        Returns:
            Media that owns its storage, on the same device.

        Raises:
            InvalidArgument: The tensor no longer fits the description, or `nan_count` is wrong.
        """
        self.validate()
        if self.spec.value_range == "zero_to_255" or self.spec.pending_float_consumers:
            return VideoMedia(arrays.owned(self.tensor), self.spec, True)
        from patchwire.preprocessing.reduction import reduce_video

        frames = reduce_video(self.tensor, self.spec.value_range, nan_count=nan_count)
        return VideoMedia(frames, VideoSpec.frames(), True)

    def __reduce__(self) -> tuple[Any, ...]:
        """torch pickles a view's whole storage, so a slice that nobody prepared is copied first."""
        return _unpickle, (arrays.owned(self.tensor), self.spec, self.prepared_for_transport)


def _unpickle(tensor: Tensor, spec: VideoSpec, is_prepared: bool) -> VideoMedia:
    # A transport may have put the tensor inside a buffer of its own.
    return VideoMedia(arrays.owned(tensor) if is_prepared else tensor, spec, is_prepared)


def _require_one_of(name: str, value: object, options: Collection[str], encoding: str = "") -> None:
    if not isinstance(value, str) or value not in options:
        subject = f"for encoding {encoding} it" if encoding else "it"
        raise _refuse(name, value, f"{subject} must be {' or '.join(options)}")


def _refuse(name: str, value: object, rule: str) -> InvalidArgument:
    return checks.refuse(name, value, rule, _REASON)
