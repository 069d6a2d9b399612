"""Seeded fuzzing of the reader that measures a request before protobuf parses it."""

import random
from types import SimpleNamespace

from google.protobuf.message import DecodeError

from patchwire import recipes, wire
from patchwire.errors import InvalidArgument
from patchwire.preprocessing.job import Limits
from patchwire.server.transport._parsing import parse
from patchwire.v1 import preprocessing_pb2 as pb
from tests.support.fuzzing import ROUNDS, mutated, seeds

SETTINGS = SimpleNamespace(limits=Limits(), capacity=SimpleNamespace(max_metadata_bytes=1 << 20))


def test_a_damaged_request_is_read_as_protobuf_reads_it_or_refused():
    media = {"data": bytes(range(256)) * 20, "name": "a", "frame_bytes": [1, 300, 4819], "pixel_shape": [1, 2, 3]}
    sound = pb.ProcessRequest(media=media, recipe=wire.recipe_to_message(recipes.inkling()), seed=5, request_id="b")
    assert parse(sound.SerializeToString(), pb.ProcessRequest, SETTINGS)[:2] == (sound, 5120)
    read = 0
    for seed in seeds(5 * ROUNDS):
        draw, raw = random.Random(seed), sound.SerializeToString()
        start = draw.choice([0, len(raw) - 80])  # The fields lie on both sides of the content.
        raw = raw[:start] + mutated(raw[start:], draw)
        try:
            found = parse(raw, pb.ProcessRequest, SETTINGS)
        except (DecodeError, InvalidArgument):
            continue
        read += 1
        assert found.message == pb.ProcessRequest.FromString(raw), seed
        assert found.content_bytes + found.metadata_bytes >= len(found.message.media.data), seed
    assert 0 < read < 5 * ROUNDS
