"""The ways in which one caller has tried to take a server's memory or workers, for the soak to mix in."""

import hashlib
import io
import random
import resource
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import av
import grpc
import numpy as np
import psutil
from google.rpc import status_pb2
from PIL import Image

from benchmarks import inputs
from patchwire import preprocessing, recipes, wire
from patchwire.errors import PatchwireError
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.v1.preprocessing_pb2_grpc import PreprocessingServiceStub
from tests.support import hostile, media, vectors
from tests.support.calls import PIXELS, SLOW
from tests.support.servers import Server

Abuse = Callable[[Server, threading.Event], Iterator[str]]
"""Makes one round, which it cuts short once the event is set, and gives each call's outcome."""

PASSING = {"QUEUE_FULL", "WORKER_DIED", "OUT_OF_DESCRIPTORS"}
THUMBNAIL = recipes.frames(resize=recipes.Resize((224, 224)))
FIRST_FRAME = recipes.frames(recipes.FrameSampling(1, "first"), recipes.Resize((224, 224)))
HOLD_SECONDS = 5


def prepare(scale: float) -> list[Abuse]:
    side = int(10_000 * max(scale, 0.2) ** 0.5)
    large = media.encode(Image.fromarray(vectors.picture(100, 100)).resize((side, side), 0), "JPEG")
    return [
        partial(stalled_readers, int(30 * scale), recipes.Resize((4400, 4400), "bilinear")),
        partial(equal_calls, int(300 * scale), media.endless_clip()),
        partial(bloated_requests, int(30e6 * scale)),
        partial(trickles, int(100 * scale)),
        partial(large_pictures, 12, large, expected(large, THUMBNAIL)),
        partial(odd_files, [(name, data, recipe, expected(data, recipe)) for name, data, recipe in _odd_files(scale)]),
        few_descriptors,
    ]


def expected(data: bytes, recipe: recipes.Recipe) -> bytes | str:
    """The digest of the tensors, or the reason that they fail with."""
    try:
        return hashlib.sha256(
            b"".join(each.tobytes() for each in preprocessing.process(data, recipe).values())
        ).digest()
    except PatchwireError as error:
        return "INTERNAL, in process too" if error.code == "INTERNAL" else error.reason


def judged(name: str, found: bytes | str, *right: bytes | str) -> str:
    if isinstance(found, bytes):
        return f"{name}: exact" if found in right else f"WRONG BYTES: {name}"
    return f"{name}: {found}" if found in (*PASSING, *right) else f"UNEXPECTED {found}: {name}"


def outcome(call: Any) -> bytes | str:
    """Reads the call to its end, and gives what `expected` does."""
    digest = hashlib.sha256()
    try:
        for response in call:
            digest.update(response.chunk)
    except grpc.RpcError as error:
        details = dict(error.trailing_metadata() or ()).get("grpc-status-details-bin")
        return wire.error_from_status(status_pb2.Status.FromString(details)).reason if details else error.code().name
    return digest.digest()


def stalled_readers(count: int, resize: recipes.Resize, server: Server, stop: threading.Event) -> Iterator[str]:
    """Each puts a result of 58 MB in the cache, asks for it again, and does not read it."""
    data, recipe, stalled = media.encode(PIXELS), recipes.frames(resize=resize), []
    right = expected(data, recipe)
    with hostile.narrow_channel(server.address) as narrow, _channel(server) as channel:
        for _ in range(count):
            request = _request(data, recipe, seed=random.getrandbits(32))
            # Once the unread replies fill the budget, this waits for them.
            found = outcome(PreprocessingServiceStub(channel).Process(request, timeout=2 * HOLD_SECONDS))
            yield judged("large result", found, right, "DEADLINE_EXCEEDED")
            stalled.append(PreprocessingServiceStub(narrow).Process(request))
            if stop.is_set() or found == "DEADLINE_EXCEEDED":
                break
        stop.wait(HOLD_SECONDS)
        for call in stalled[1:]:
            call.cancel()
        yield judged("stalled reader", outcome(stalled[0]), right, "CLIENT_STALLED")


def equal_calls(count: int, clip: bytes, server: Server, stop: threading.Event) -> Iterator[str]:
    """For one video that takes minutes, padded to 3 MB."""
    padding = max(8, 3_000_000 - len(clip))
    request = _request(clip + padding.to_bytes(4) + b"free" + bytes(padding - 8), SLOW).SerializeToString()
    with _channel(server) as channel:
        process, calls = channel.unary_stream(hostile.PROCESS, None, pb.ProcessResponse.FromString), []
        while len(calls) < count and not stop.wait(0.01):
            calls.append(process(request))
        stop.wait(HOLD_SECONDS)
        for call in reversed(calls):
            call.cancel()
            yield judged("equal call", outcome(call), "CANCELLED")


def bloated_requests(size: int, server: Server, stop: threading.Event) -> Iterator[str]:
    huge = {"upload_bytes": 7 << 30}
    with _channel(server) as channel:
        for make, _ in hostile.bloated_requests(max(size, 10_000_000)).values():
            yield judged("bloated request", outcome(channel.unary_stream(hostile.PROCESS)(make())), "LIMIT_EXCEEDED")
            stop.wait(0.5)
        first = pb.SampleUploadRequest(request={"source": huge, "target": huge, "reference": huge})
        call = PreprocessingServiceStub(channel).SampleUpload(iter([first]))
        yield judged("upload past the spool", outcome(call), "LIMIT_EXCEEDED")


def trickles(count: int, server: Server, stop: threading.Event) -> Iterator[str]:
    """Uploads that send nothing, or one byte, every 2 s."""
    first, done = [next(hostile.upload(bytes(1 << 20)))], threading.Event()
    with _channel(server) as channel:
        send = PreprocessingServiceStub(channel).ProcessUpload
        calls = [send(hostile.trickle(first, b"x" * (each % 2), 2, done)) for each in range(count)]
        stall_seconds = PreprocessingServiceStub(channel).Info(pb.InfoRequest()).limits["stall_seconds"]
        is_cut_short = stop.wait(stall_seconds + 15)
        done.set()
        for call in calls:
            yield judged("trickle", outcome(call), "CLIENT_STALLED", *["INVALID_UPLOAD"] * is_cut_short)


def large_pictures(count: int, data: bytes, right: bytes, server: Server, stop: threading.Event) -> Iterator[str]:
    with _channel(server) as channel:
        requests = (_request(inputs.unique(data, random.getrandbits(31)), THUMBNAIL) for _ in range(count))
        for call in [*map(PreprocessingServiceStub(channel).Process, requests)]:
            if stop.is_set():
                call.cancel()
            yield judged("large JPEG", outcome(call), right, "CANCELLED")


def odd_files(files: list[tuple[str, bytes, Any, Any]], server: Server, stop: threading.Event) -> Iterator[str]:
    with _channel(server) as channel:
        for name, data, recipe, right in files:
            request = _request(data, recipe, skip_cache=True)
            for call in [PreprocessingServiceStub(channel).Process(request) for _ in range(2)]:
                yield judged(name, outcome(call), right)


def few_descriptors(server: Server, stop: threading.Event) -> Iterator[str]:
    """A burst of calls while the server can open few more files."""
    stop.wait(HOLD_SECONDS)
    pid, data = server.process.pid, media.encode(PIXELS)
    limits, right = resource.prlimit(pid, resource.RLIMIT_NOFILE), expected(data, THUMBNAIL)
    with _channel(server) as channel:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (psutil.Process(pid).num_fds() + 32, limits[1]))
        try:
            calls = [
                PreprocessingServiceStub(channel).Process(_request(data, THUMBNAIL, skip_cache=True)) for _ in range(40)
            ]
            last = outcome(calls.pop())
        finally:
            resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
        for found in (last, *map(outcome, calls)):
            yield judged("burst", found, right)


def _channel(server: Server) -> grpc.Channel:
    return grpc.insecure_channel(server.address, [("grpc.use_local_subchannel_pool", 1)])


def _request(data: bytes, recipe: recipes.Recipe, **fields: Any) -> pb.ProcessRequest:
    return pb.ProcessRequest(media={"data": data}, recipe=wire.recipe_to_message(recipe), **fields)


def _odd_files(scale: float) -> Iterator[tuple[str, bytes, recipes.Recipe]]:
    side = int(4000 * scale) // 16 * 16
    jpeg = media.encode(Image.new("L", (2 * side, 2 * side)), "JPEG", progressive=True)
    yield "JPEG of 5,000 scans", jpeg[:-2] + jpeg[jpeg.rindex(b"\xff\xda") : -2] * 5000 + jpeg[-2:], THUMBNAIL
    yield "video of forty tracks", _tracks(40, side), FIRST_FRAME
    yield "GIF of large frames", _gif(side, 300), FIRST_FRAME
    yield "GIF of 1,000,001 frames", _gif(1, 1_000_001), FIRST_FRAME
    crop = recipes.Recipe(layout=recipes.Frames(), resize=recipes.ShortestEdge(224), crop=(224, 224))
    yield "PNG of one row", media.encode(Image.new("L", (10_000_000, 1))), crop


def _tracks(count: int, side: int) -> bytes:
    clip, file = media.video([np.zeros((side, side, 3), np.uint8)], options={"preset": "ultrafast"}), io.BytesIO()
    with av.open(io.BytesIO(clip)) as source, av.open(file, "w", format="mpegts") as output:
        streams = [output.add_stream_from_template(source.streams.video[0]) for _ in range(count)]
        data = bytes(next(source.demux(video=0)))
        for stream in streams:
            packet = av.Packet(data)
            packet.pts = packet.dts = 0
            packet.time_base, packet.stream, packet.is_keyframe = source.streams.video[0].time_base, stream, True
            output.mux(packet)
    return file.getvalue()


def _gif(side: int, frames: int) -> bytes:
    """Each frame draws one pixel."""
    screen = b"GIF89a" + side.to_bytes(2, "little") * 2 + b"\x80\0\0" + b"\0\0\0\xff\xff\xff"
    return screen + b"\x2c\0\0\0\0\x01\0\x01\0\0\x02\x02\x44\x01\0" * frames + b"\x3b"
