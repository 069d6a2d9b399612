"""Starts an RPC: in one message if its media fits, else as its twin that takes an upload."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from patchwire.client._call import Call
from patchwire.errors import PatchwireError
from patchwire.internal.inputs import Payload
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.wire.messages import describe_media
from patchwire.wire.replies import parse_response
from patchwire.wire.transport import CHUNK_BYTES, encode_chunk

SERVICE = "/" + pb.DESCRIPTOR.services_by_name["PreprocessingService"].full_name

ROUTING_KEY = "x-patchwire-key"
"""Lets a proxy send equal content to the same server, whose cache may have it."""

Metadata = tuple[tuple[str, str], ...]

_MAX_INLINE_BYTES = 3 << 20  # With room to spare under gRPC's usual 4 MiB.


@dataclass(frozen=True, slots=True)
class Method:
    """Requests go out as bytes, and an upload's reply has the same wire form as its twin's."""

    inline: Callable[..., Any]
    upload: Callable[..., Any]
    upload_request: Callable[..., Any]

    @classmethod
    def for_tensors(cls, channel: Any, name: str, upload_request: Callable[..., Any]) -> "Method":
        inline = channel.unary_stream(f"{SERVICE}/{name}", None, parse_response)
        return cls(inline, channel.stream_stream(f"{SERVICE}/{name}Upload", None, parse_response), upload_request)

    @classmethod
    def for_plans(cls, channel: Any) -> "Method":
        inline = channel.unary_unary(f"{SERVICE}/Plan", None, pb.PlanResponse.FromString)
        upload = channel.stream_unary(f"{SERVICE}/PlanUpload", None, pb.PlanResponse.FromString)
        return cls(inline.future, upload.future, pb.PlanUploadRequest)

    def start(self, request: Any, media: Mapping[str, Payload], call: Call, metadata: Metadata) -> Any:
        """`media` is by the name of its field in `request`."""
        metadata = (*metadata, (ROUTING_KEY, next(iter(media.values())).routing_key()))
        is_large = sum(source.size for source in media.values()) > _MAX_INLINE_BYTES
        for field, source in media.items():
            describe_media(message := getattr(request, field), source)
            if is_large:
                message.upload_bytes = source.size
            else:
                message.data = bytes(source.read())
        if not is_large:
            return call.watch(self.inline(request.SerializeToString(), timeout=call.seconds_left, metadata=metadata))
        chunks = (chunk for source in media.values() for chunk in source.chunks(CHUNK_BYTES))
        return start_upload(self.upload, self.upload_request(request=request), chunks, call, metadata)


def start_upload(
    rpc: Callable[..., Any], first: Any, chunks: Iterable[bytes | memoryview], call: Call, metadata: Metadata
) -> Any:
    return call.watch(rpc(_messages(first, chunks, call), timeout=call.seconds_left, metadata=metadata))


def _messages(first: Any, chunks: Iterable[bytes | memoryview], call: Call) -> Iterator[bytes]:
    yield first.SerializeToString()
    try:
        yield from map(encode_chunk, chunks)
    except PatchwireError as error:
        call.cancel(error)  # This runs on a thread of gRPC's, which would only log it.
