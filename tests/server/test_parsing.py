"""Seeded property tests of what patchwire parses itself: any input gives a result or a PatchwireError."""

import contextlib
import fcntl
import itertools
import json
import os
import random
import socket

import grpc
import numpy as np
import pytest
from google.protobuf.message import DecodeError
from PIL import Image

from patchwire import preprocessing, recipes, wire
from patchwire.client import Client
from patchwire.errors import InvalidArgument, PatchwireError
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.v1 import preprocessing_pb2_grpc, recipe_pb2
from patchwire.wire.transport import abstract_socket, decode_chunk, encode_chunk
from tests.support import media, models
from tests.support.calls import works
from tests.support.servers import serve, wait_until
from tests.support.vectors import picture

PIXELS = picture(24, 32)
ROUNDS = int(os.environ.get("PARSING_ROUNDS", "300"))


def mutated(data, draw):
    data = bytearray(data)
    for _ in range(draw.choice([1, 1, 2, 6])):
        at = draw.randrange(min(len(data), draw.choice([40, 300, len(data)])) or 1)
        patch = draw.choice([draw.randbytes(1), draw.randbytes(4), b"\xff" * 4, bytes(4), b"\x7f\xff\xff\xff"])
        data[at : at + draw.choice([len(patch), len(patch), 0, 9])] = patch
    return bytes(data[: draw.randrange(len(data))] if draw.random() < 0.2 else data)


def files():
    exif, image = Image.Exif(), Image.fromarray(PIXELS)
    exif[0x0112] = 6
    yield from ((name, media.encode(image, name, exif=exif.tobytes())) for name in ("JPEG", "PNG", "WebP", "AVIF"))
    yield from ((name, media.encode(image, name)) for name in ("BMP", "TIFF"))
    yield "GIF", media.encode(image, "GIF", save_all=True, append_images=[image.rotate(90)])
    yield "keyed PNG", media.encode(image, transparency=(1, 2, 3))
    for codec, container in (("libx264", "mp4"), ("libx265", "matroska"), ("libx264", "mpegts"), ("mpeg4", "avi")):
        yield container, media.video(media.moving_frames(6), codec, container)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", ["JPEG", "PNG", "WebP", "AVIF", "BMP", "TIFF", "GIF", "keyed PNG", "mp4", "matroska", "mpegts", "avi"]
)
@pytest.mark.slow
def test_a_damaged_header_is_planned_or_refused(name):
    original, recipe = dict(files())[name], recipes.frames(recipes.FrameSampling(2))
    for seed in range(ROUNDS):
        data = mutated(original, random.Random(f"{name} {seed}"))
        with contextlib.suppress(InvalidArgument):
            plan = preprocessing.plan(data, recipe)
            assert min(plan.output_size) > 0, seed
            if plan.output_bytes < 1e6 and plan.exact:
                assert preprocessing.process(data, recipe)["frames"].shape[1:3] == plan.output_size, seed


def some_recipes(parent):
    yield recipes.inkling(max_tokens=9)
    yield recipes.frames(recipes.FrameSampling(5, "uniform_dup4", window=9), recipes.Fit(recipes.VIDEO_BUCKETS))
    yield from (recipes.from_pretrained(models.folder(parent, name)) for name in ("clip", "qwen3_vl"))


ODD = [
    None,
    True,
    -1,
    0,
    1,
    3,
    2**31,
    2**70,
    0.5,
    -0.0,
    1e308,
    float("nan"),
    "",
    "none",
    "é",
    [],
    [[]],
    [1, 2],
    {},
    {"mode": 1},
]


def with_an_odd_value(document, draw):
    key = draw.choice([*document])
    if isinstance(document[key], dict) and document[key] and draw.random() < 0.8:
        return document | {key: with_an_odd_value(document[key], draw)}
    return document | {draw.choice([key] * 9 + ["other"]): draw.choice(ODD)}


def assert_is_whole(recipe):
    assert recipes.from_dict(json.loads(json.dumps(recipes.to_dict(recipe)))) == recipe
    assert wire.recipe_from_message(wire.recipe_to_message(recipe)).fingerprint == recipe.fingerprint
    for each in (PIXELS, np.stack([PIXELS] * 3)):
        with contextlib.suppress(InvalidArgument):
            if (plan := preprocessing.plan(each, recipe, seed=1)).output_bytes < 1e7:
                assert preprocessing.process(each, recipe, seed=1).plan.shapes == plan.shapes


def test_an_odd_recipe_is_whole_or_refused(tmp_path):
    accepted = 0
    for recipe in some_recipes(tmp_path):
        for seed in range(ROUNDS):
            draw, found = random.Random(seed), []
            (tmp_path / "recipe").write_bytes(mutated(json.dumps(recipes.to_dict(recipe)).encode(), draw))
            message = mutated(wire.recipe_to_message(recipe).SerializeToString(), draw)
            for parse, given in (
                (recipes.from_dict, with_an_odd_value(recipes.to_dict(recipe), draw)),
                (recipes.load, tmp_path / "recipe"),
                (lambda data: wire.recipe_from_message(recipe_pb2.Recipe.FromString(data)), message),
            ):
                with contextlib.suppress(InvalidArgument, DecodeError):
                    found.append(parse(given))
            for each in found:
                assert_is_whole(each)
            accepted += len(found)
    assert accepted > ROUNDS / 4, "too few got through for this to show anything"


def test_the_fast_reading_of_a_chunk_agrees_with_protobuf():
    for seed in range(10 * ROUNDS):
        draw = random.Random(seed)
        data = draw.randbytes(draw.choice([1, 5, 127, 128, 16383, 16384]))
        assert (encode_chunk(data), decode_chunk(encode_chunk(data))) == (
            pb.ProcessResponse(chunk=data).SerializeToString(),
            data,
        )
        if (chunk := decode_chunk(message := mutated(encode_chunk(data), draw))) is not None:
            assert pb.ProcessResponse.FromString(message) == pb.ProcessResponse(chunk=bytes(chunk))


@pytest.fixture(scope="module")
def stub(server):
    with grpc.insecure_channel(server.address) as channel:
        yield preprocessing_pb2_grpc.PreprocessingServiceStub(channel)


def cut(data, draw):
    edges = [0, *sorted(draw.choices(range(len(data) + 1), k=draw.randrange(6))), len(data)]
    return [data[start:stop] for start, stop in itertools.pairwise(edges)]


def test_chunks_cut_anywhere_join_to_the_same_and_a_broken_reply_is_an_error(stub):
    data, expected = media.clip(4), preprocessing.process(media.clip(4), "frames")
    for seed in range(ROUNDS // 5):
        draw = random.Random(seed)
        first = pb.ProcessUploadRequest(request={"media": {"upload_bytes": len(data)}, "preset": "frames"})
        header, *chunks, trailer = stub.ProcessUpload(
            iter([first, *(pb.ProcessUploadRequest(chunk=part) for part in cut(data, draw))])
        )
        reply = [
            header,
            *(pb.ProcessResponse(chunk=part) for each in chunks for part in cut(each.chunk, draw) if part),
            trailer,
        ]
        assert list(wire.read_results(reply)) == [expected]
        at = draw.randrange(len(reply))
        for broken in (reply[:at] + reply[at + 1 :], reply[: at + 1] + reply[at:]):
            with pytest.raises(PatchwireError, match="the reply"):
                list(wire.read_results(broken))
        for _ in range(20):
            with contextlib.suppress(DecodeError, PatchwireError):
                list(
                    wire.read_results(
                        [pb.ProcessResponse.FromString(mutated(header.SerializeToString(), draw)), *reply[1:]]
                    )
                )


def any_descriptor(draw, tmp_path):
    if draw.random() < 0.3:
        return os.open(draw.choice([tmp_path / "file", os.devnull]), os.O_RDWR | os.O_CREAT)
    fd = os.memfd_create("test", os.MFD_ALLOW_SEALING)
    os.ftruncate(fd, draw.choice([0, 5, 1 << 20]))
    extra = draw.choice([0, 0, fcntl.F_SEAL_GROW, fcntl.F_SEAL_WRITE])
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, draw.choice([fcntl.F_SEAL_SHRINK] * 4 + [0]) | extra)
    if draw.random() < 0.2:
        writable, fd = fd, os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)
        os.close(writable)
    return fd


@pytest.mark.parametrize("cache", ["0", "9Mi"])
@pytest.mark.slow
def test_any_offer_of_shared_memory_is_used_exactly_or_refused(tmp_path, cache):
    outcomes = set()
    with serve("--workers", 1, "--cache-bytes", cache) as server, grpc.insecure_channel(server.address) as channel:
        stub, client = preprocessing_pb2_grpc.PreprocessingServiceStub(channel), Client(server.address, "stream")
        for seed in range(ROUNDS // 2):
            draw = random.Random(seed)
            fds = [any_descriptor(draw, tmp_path) for _ in range(draw.choice([0, 1, 1, 1, 1, 3]))]
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(abstract_socket(client.info().instance_id))
                connection.recv(99)
                socket.send_fds(connection, [draw.randbytes(draw.choice([1, 1, 70]))], fds)
                try:
                    offer = {"token": connection.recv(16), "required": True}
                    (reply,) = stub.Process(
                        pb.ProcessRequest(media={"data": media.encode(PIXELS)}, preset="frames", shared_memory=offer)
                    )
                    assert os.pread(fds[0], PIXELS.size, reply.header.shared_memory_offsets[0]) == PIXELS.tobytes()
                    outcomes.add("OK")
                except grpc.RpcError as error:
                    outcomes.add(error.code().name)
                except ConnectionError:
                    pass
            for fd in fds:
                os.close(fd)
        assert outcomes == {"OK", "FAILED_PRECONDITION"}
        assert (works(client), client.info().worker_restarts, (tmp_path / "file").read_bytes()) == (True, 0, b"")
        wait_until(lambda: not any("memfd:test" in name for name in server.unnamed_files()))
