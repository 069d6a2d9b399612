"""Seeded property tests of recipes and the protocol: any input gives a result or a PatchwireError."""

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

from patchwire import preprocessing, recipes, wire
from patchwire.client import Client
from patchwire.errors import InvalidArgument, PatchwireError
from patchwire.v1 import preprocessing_pb2 as pb
from patchwire.v1 import preprocessing_pb2_grpc, recipe_pb2
from patchwire.wire.transport import HEADER, FrameBuffer, abstract_socket, decode_chunk, encode_chunk, pack
from tests.support import media, models
from tests.support.calls import works
from tests.support.fuzzing import ROUNDS, mutated, seeds
from tests.support.servers import serve, wait_until
from tests.support.vectors import picture

PIXELS = picture(24, 32)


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
        for seed in seeds(ROUNDS):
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
    for seed in seeds(10 * ROUNDS):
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


def frames_in(pieces, max_payload_bytes):
    found, received = [], FrameBuffer(max_payload_bytes)
    try:
        for piece in pieces:
            received.feed(piece)
            found += iter(received.pop, None)
    except ValueError:
        return found, None
    return found, len(received)


def test_damaged_frames_are_read_alike_however_they_arrive_and_no_byte_is_lost():
    refused = 0
    for seed in seeds(5 * ROUNDS):
        draw = random.Random(seed)
        sent = [(draw.randrange(1, 256), draw.randbytes(draw.choice([0, 1, 40, 300]))) for _ in range(4)]
        data = b"".join(pack(*frame) for frame in sent)
        assert frames_in(cut(data, draw), 300) == (sent, 0), seed
        frames, left = frames_in([data := mutated(data, draw)], 300)
        assert frames_in(cut(data, draw), 300) == (frames, left), seed
        assert data.startswith(read := b"".join(pack(*frame) if frame[0] else b"\0" for frame in frames)), seed
        if left is None:
            refused += 1
            assert HEADER.unpack_from(data, len(read))[1] > 300, seed
        else:
            assert left == len(data) - len(read) < HEADER.size + 300, seed
    assert 0 < refused < 5 * ROUNDS


def test_chunks_cut_anywhere_join_to_the_same_and_a_broken_reply_is_an_error(stub):
    data, expected = media.clip(4), preprocessing.process(media.clip(4), "frames")
    for seed in seeds(ROUNDS // 5):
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
        for seed in seeds(ROUNDS // 2):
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
