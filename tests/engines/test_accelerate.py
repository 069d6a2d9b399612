"""An accelerated processor gives what the original does, and patchwire does the work."""

import base64
import copy
import functools
import http.server
import os
import pickle
import threading
import warnings
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers import AutoProcessor

from patchwire.engines.transformers import accelerate
from patchwire.errors import InvalidArgument
from patchwire.recipes import families
from tests.support import media, models, vectors
from tests.support.servers import calls, served

pytestmark = pytest.mark.filterwarnings("error:patchwire leaves")

PIXELS = vectors.picture(90, 130)
MEDIA = {"image": "photo.jpg", "video": "clip.mp4"}
IMAGE_CLASSES, VIDEO_CLASSES = ([name for name in families.REGISTRY if kind in name] for kind in ("Image", "Video"))


def assert_same(found, expected, where=""):
    """Down to which values are lists."""
    if isinstance(expected, transformers.video_utils.VideoMetadata):
        ours, theirs = (
            {**each, "video_backend": None, "frames_indices": [*map(int, each.frames_indices)]}
            for each in (found, expected)
        )
        assert ours == theirs
    elif hasattr(expected, "keys"):
        assert list(found) == [key for key in expected if expected[key] is not None], where
        for key in found:
            assert_same(found[key], expected[key], key)
    elif isinstance(expected, list | tuple):
        assert (isinstance(found, list | tuple), len(found)) == (True, len(expected)), where
        for ours, theirs in zip(found, expected, strict=True):
            assert_same(ours, theirs, where)
    elif isinstance(expected, torch.Tensor | np.ndarray):
        assert (type(found), found.dtype, found.shape) == (type(expected), expected.dtype, expected.shape), where
        assert (found == expected).all(), where
    else:
        assert found == expected, where


@pytest.fixture
def files(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "photo.jpg")
    Image.fromarray(vectors.picture(300, 200, 1)).save(tmp_path / "tall.png")
    (tmp_path / "clip.mp4").write_bytes(media.video(media.moving_frames(75), rate=Fraction(30000, 1001)))
    return tmp_path


@pytest.fixture
def url(files):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=files)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def counted():
    """A server whose calls can be counted, and a client."""
    with served("--workers", 1) as (server, client, _):
        yield server, client


def chat(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is this?"}]}]


def tokenized(processor, conversation, **options):
    return processor.apply_chat_template(
        copy.deepcopy(conversation), tokenize=True, return_dict=True, return_tensors="pt", processor_kwargs=options
    )


@pytest.mark.parametrize("name", IMAGE_CLASSES)
def test_every_image_processor_gives_the_same_for_prompts_of_several_pictures(name, files):
    theirs = getattr(transformers, name)()
    ours, batch = accelerate(theirs), [[str(files / "photo.jpg"), Image.open(files / "tall.png")], [PIXELS]]
    assert_same(ours(batch, return_tensors="pt"), theirs(batch, return_tensors="pt"))
    assert_same(ours(batch[0], return_tensors="pt"), theirs(batch[0], return_tensors="pt"))
    assert_same(ours(batch[0][0]), theirs(batch[0][0]))


@pytest.mark.parametrize("name", VIDEO_CLASSES)
def test_every_video_processor_gives_the_same_for_a_file(name, files):
    theirs, options = getattr(transformers, name)(), {"return_tensors": "pt", "return_metadata": True}
    if not theirs.do_sample_frames:
        options |= {"do_sample_frames": True, "num_frames": 4, "fps": 2 if "Smol" in name else None}
    path = str(files / "clip.mp4")
    assert_same(accelerate(theirs)([path], **options), theirs([path], **options))


@pytest.mark.parametrize("name", models.QWEN)
def test_a_chat_template_takes_paths_urls_images_and_videos(model, name, files, url, counted):
    server, client = counted
    theirs = AutoProcessor.from_pretrained(model(name))
    ours = accelerate(theirs, client)
    conversation = chat(
        {"type": "image", "path": str(files / "photo.jpg")},
        {"type": "image", "url": f"{url}/tall.png"},
        {"type": "image", "image": Image.fromarray(PIXELS).convert("LA")},
        {"type": "image", "base64": base64.b64encode(media.encode(PIXELS)).decode()},
        {"type": "video", "path": str(files / "clip.mp4")},
        {"type": "video", "url": f"{url}/clip.mp4"},
    )
    assert_same(tokenized(ours, conversation), tokenized(theirs, conversation))
    before = calls(server)
    tokenized(ours, conversation)
    assert calls(server) == before + 6


@pytest.mark.parametrize("backend", ["torchvision", "pil"])
def test_a_file_and_an_open_image_each_follow_transformers_rule(model, tmp_path, backend):
    theirs = transformers.AutoImageProcessor.from_pretrained(model("qwen2_vl"), backend=backend)
    ours = accelerate(theirs)
    for path in media.awkward_pictures(tmp_path):
        for picture in (str(path), Image.open(path)):
            assert_same(ours(picture, return_tensors="pt"), theirs(picture, return_tensors="pt"), picture)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"max_pixels": 4000},
        {"size": {"shortest_edge": 100, "longest_edge": 9000}},
        {"do_normalize": False},
        {"fps": 5, "do_sample_frames": True},
        {"num_frames": 6, "fps": None, "do_sample_frames": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
def test_options_for_one_call_are_followed(model, name, options, files):
    theirs = AutoProcessor.from_pretrained(model(name))
    conversation = chat(*({"type": kind, "path": str(files / file)} for kind, file in MEDIA.items()))
    assert_same(tokenized(accelerate(theirs), conversation, **options), tokenized(theirs, conversation, **options))


def test_an_assigned_setting_is_followed_and_the_original_is_left_alone(model):
    original = AutoProcessor.from_pretrained(model("qwen2_vl"))
    ours = accelerate(original)
    ours.image_processor.size["longest_edge"] = 4000
    grids = [each.image_processor(PIXELS)["image_grid_thw"].tolist() for each in (ours, original)]
    assert grids == [[[1, 2, 4]], [[1, 6, 10]]]


def test_it_saves_the_originals_files_and_survives_a_pickle(model, tmp_path, client):
    theirs = AutoProcessor.from_pretrained(model("qwen3_vl"))
    ours = accelerate(accelerate(theirs), client)
    saved = []
    for processor, folder in ((ours, tmp_path / "ours"), (theirs, tmp_path / "theirs")):
        processor.save_pretrained(folder)
        saved.append({path.name: path.read_bytes() for path in folder.iterdir()})
    assert saved[0] == saved[1]
    copied = pickle.loads(pickle.dumps(ours))
    assert copied.image_processor._client.address == client.address
    assert_same(*(each(text=models.AN_IMAGE, images=[PIXELS], return_tensors="pt") for each in (copied, theirs)))


class Own(transformers.SiglipImageProcessor):
    pass


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: transformers.DonutImageProcessor(), "DonutImageProcessor, which this patchwire lacks"),
        (lambda: transformers.SiglipImageProcessor(resample=0), "resample is 0"),
        (Own, "code of its own"),
    ],
)
def test_a_processor_with_no_equal_is_returned_as_it_is_with_a_warning(build, words):
    with pytest.warns(UserWarning, match=words):
        assert accelerate(processor := build()) is processor


def test_a_release_that_computes_otherwise_is_noticed(monkeypatch):
    monkeypatch.setattr(
        transformers.SiglipImageProcessor, "rescale_and_normalize", lambda self, images, *_: images * 1.0
    )
    with pytest.warns(UserWarning, match="makes other tensors of a trial picture"):
        assert accelerate(processor := transformers.SiglipImageProcessor()) is processor


def test_a_call_with_no_equal_is_left_to_transformers(files):
    theirs, path = transformers.SiglipImageProcessor(), str(files / "photo.jpg")
    ours = accelerate(theirs)
    with pytest.warns(UserWarning, match="resample is 0"):
        assert_same(*(each(ours.fetch_images(path) if each is ours else path, resample=0) for each in (ours, theirs)))
    with warnings.catch_warnings(action="ignore"):
        assert_same(ours(PIXELS / 255), theirs(PIXELS / 255))


@pytest.mark.parametrize(
    ("encoding", "words"), [({"pix_fmt": "yuv420p10le"}, "other pixels"), ({"container": "flv"}, "other frames")]
)
def test_a_video_that_torchcodec_may_decode_otherwise_is_left_to_it(tmp_path, encoding, words):
    (path := tmp_path / "clip").write_bytes(media.video(media.moving_frames(6), **encoding))
    theirs = transformers.Qwen2VLVideoProcessor()
    with pytest.warns(UserWarning, match=words):
        assert_same(accelerate(theirs)(str(path), return_tensors="pt"), theirs(str(path), return_tensors="pt"))


def test_a_videos_alpha_is_dropped_as_torchcodec_drops_it(tmp_path):
    frames = [np.dstack([frame, frame[..., 0]]) for frame in media.moving_frames(4)]
    (path := tmp_path / "clip.webm").write_bytes(media.transparent_video(frames, "libvpx-vp9", "webm", "yuva420p"))
    theirs, options = transformers.Qwen2VLVideoProcessor(), {"return_tensors": "pt", "return_metadata": True}
    assert_same(found := accelerate(theirs)(str(path), **options), theirs(str(path), **options))
    assert found["video_metadata"][0].video_backend == "patchwire"


def test_real_videos_give_what_transformers_does():
    if "PATCHWIRE_CORPUS" not in os.environ:
        pytest.skip("PATCHWIRE_CORPUS is not set")
    theirs = transformers.Qwen3VLVideoProcessor(size={"shortest_edge": 4096, "longest_edge": 100_000}, max_frames=4)
    ours, options, backends = accelerate(theirs), {"return_tensors": "pt", "return_metadata": True}, set()
    for path in sorted(Path(os.environ["PATCHWIRE_CORPUS"], "videos").iterdir()):
        try:
            expected = theirs(str(path), **options)
        except RuntimeError:  # torchcodec fails on it.
            continue
        with warnings.catch_warnings(action="ignore"):
            assert_same(found := ours(str(path), **options), expected, path.name)
        backends.add(found["video_metadata"][0].video_backend)
    assert "patchwire" in backends


def test_bad_media_names_its_file_and_the_cause(files):
    (files / "page.jpg").write_text("<!DOCTYPE html>")
    with pytest.raises(InvalidArgument, match=r"page\.jpg.*HTML"):
        accelerate(transformers.SiglipImageProcessor())(str(files / "page.jpg"))


@pytest.mark.hub
def test_smolvlm_generates_the_same_tokens_and_scores(files, counted):
    server, client = counted
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    theirs = AutoProcessor.from_pretrained(name, size={"longest_edge": 512})
    network = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)

    def generated(processor, colour):
        Image.new("RGB", (130, 90), colour).save(path := files / f"{colour}.jpg")
        question = [{"type": "image", "path": str(path)}, {"type": "text", "text": "Which colour is this?"}]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": question}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        output = network.generate(**inputs, max_new_tokens=3, output_scores=True, return_dict_in_generate=True)
        return output.sequences[0, -len(output.scores) :].tolist(), torch.cat(output.scores).tolist()

    ours = accelerate(theirs, client)
    red, before = generated(ours, "red"), calls(server)
    assert red == generated(theirs, "red")
    assert red[0] != generated(ours, "blue")[0]
    assert calls(server) == before + 1
