"""The vLLM adapters beside vLLM's own render server, request parser and input processor. Run: make test-vllm."""

import asyncio
import json
import socket
import types

import pytest
import torch
from vllm import SamplingParams
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.scale_out.token_in_token_out.mm_features import extract_mm_features
from vllm.entrypoints.scale_out.token_in_token_out.mm_serde import decode_mm_kwargs_item
from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest
from vllm.entrypoints.scale_out.token_in_token_out.serving import ServingTokens
from vllm.model_executor.layers.fusion.mm_input_norm import build_mm_input_norm
from vllm.renderers import renderer_from_config
from vllm.v1.engine.input_processor import InputProcessor

from patchwire import recipes
from patchwire.engines.vllm import LLMAdapter, ServerAdapter
from patchwire.errors import PatchwireError
from tests.support import engine_media, engines, media, models, snippets, vectors

pytestmark = pytest.mark.timeout(600)

SETUPS = {
    **{name: (name, {}) for name in models.QWEN},
    "normalised on the host": ("qwen2_5_vl", {"mm_device_do_normalize": False, "dtype": "float16"}),
    "with options": (
        "qwen2_vl",
        {"mm_processor_kwargs": {"min_pixels": 8000, "max_pixels": 30000}, "media_io_kwargs": {"video": {"fps": 5}}},
    ),
}
JPEG = next(engine_media.images())


def as_flags(arguments):
    for name, value in arguments.items():
        flag = name.replace("_", "-")
        yield from (
            [f"--no-{flag}"] if value is False else [f"--{flag}", value if name == "dtype" else json.dumps(value)]
        )


@pytest.fixture(scope="module", params=SETUPS)
def engine(request, model, client):
    name, arguments = SETUPS[request.param]
    config = EngineArgs(str(model(name)), **arguments).create_engine_config()
    options = arguments.get("mm_processor_kwargs", {}) | arguments.get("media_io_kwargs", {}).get("video", {})
    with engines.vllm_render(model(name), *as_flags(arguments)) as (url, _):
        yield types.SimpleNamespace(
            url=url,
            model=model(name),
            config=config,
            options=options,
            over_http=ServerAdapter(url, model(name), client, **options),
            in_process=LLMAdapter(config, client),
        )


def comparable(token_ids, features):
    """Read by vLLM's own decoder, whose items compare their data and their way of batching."""
    items = {kind: [*map(decode_mm_kwargs_item, each)] for kind, each in features["kwargs_data"].items()}
    dtypes = {
        name: getattr(elem.data, "dtype", None)
        for each in items.values()
        for item in each
        for name, elem in item.items()
    }
    return token_ids, features["mm_placeholders"], dtypes, items


def assert_both_adapters_equal_the_render(engine, *parts):
    rendered = engines.render(engine.url, *parts)
    expected = comparable(rendered["token_ids"], rendered["features"])
    prompt = "".join(
        part if isinstance(part, str) else {"image": models.AN_IMAGE, "video": models.A_VIDEO}[part[0]]
        for part in parts
    )
    files = {f"{kind}s": [part[1] for part in parts if part[0] == kind] for kind in ("image", "video")}

    body = json.loads(json.dumps(engine.over_http.request(prompt, **files)))
    ready = engine.in_process.engine_input(prompt, **files)
    for found in (
        comparable(body["token_ids"], body["features"]),
        comparable(ready["prompt_token_ids"], extract_mm_features(ready).model_dump()),
    ):
        for ours, theirs in zip(found, expected, strict=True):
            assert ours == theirs
    assert body["features"]["mm_hashes"] == ready["mm_hashes"]


def test_images_equal_the_render(engine):
    for data in engine_media.images():
        assert_both_adapters_equal_the_render(engine, "What is ", ("image", data), "?")


@pytest.mark.parametrize("number", range(8))
def test_videos_equal_the_render(engine, number):
    assert_both_adapters_equal_the_render(engine, ("video", list(engine_media.videos())[number]), "What happens?")


def test_a_prompt_with_several_of_each_equals_the_render(engine):
    other = ("image", media.encode(vectors.picture(100, 60)))
    assert_both_adapters_equal_the_render(
        engine, ("video", media.clip()), ("image", JPEG), "and", other, ("video", media.clip(55))
    )


def test_the_model_sees_values_that_are_normalised_once(engine, client):
    ready = engine.in_process.engine_input(models.AN_IMAGE, [JPEG])
    patches = ready["mm_kwargs"]["image"][0]["pixel_values"].data
    with set_current_vllm_config(engine.config):
        first_layer = build_mm_input_norm(engine.config.model_config)
    seen = getattr(first_layer, "forward_native", first_layer.forward)(patches, torch.float32)
    expected = client.process(JPEG, recipes.from_pretrained(engine.model, **engine.options))["pixel_values"]
    assert seen.numpy() == pytest.approx(expected, abs=2e-3)


def test_the_engine_takes_both_forms_up_to_its_scheduler(engine):
    prompt, files = f"{models.AN_IMAGE}{models.A_VIDEO}Hi", {"images": [JPEG], "videos": [media.clip()]}
    body = engine.over_http.request(prompt, **files, sampling_params={"max_tokens": 3})
    handler = ServingTokens.__new__(ServingTokens)  # Building one needs a running engine, which parsing does not use.
    renderer = renderer_from_config(engine.config)
    handler.model_config, handler.online_renderer = engine.config.model_config, types.SimpleNamespace(renderer=renderer)
    parsed = asyncio.run(handler.build_engine_input(GenerateRequest.model_validate_json(json.dumps(body))))
    processor = InputProcessor(engine.config, renderer)
    for ready in (parsed, engine.in_process.engine_input(prompt, **files)):
        request = processor.process_inputs("id", ready, SamplingParams(max_tokens=3), ("generate",))
        assert [feature.modality for feature in request.mm_features] == ["image", "video"]
        assert request.prompt_token_ids == body["token_ids"]
        assert sum(feature.mm_position.get_num_embeds() for feature in request.mm_features) == sum(
            token in (261, 262) for token in body["token_ids"]
        )


@pytest.mark.parametrize("engine", ["qwen2_5_vl"], indirect=True)
def test_the_manuals_snippets_reach_the_scheduler(engine, server, model, tmp_path, monkeypatch):
    snippets.fill(tmp_path, model)
    monkeypatch.chdir(tmp_path)
    processor = InputProcessor(engine.config, renderer_from_config(engine.config))
    llm = types.SimpleNamespace(
        model_config=engine.config.model_config,
        generate=lambda ready: processor.process_inputs("id", ready, SamplingParams(max_tokens=3), ("generate",)),
    )
    names = snippets.run_python("vllm", server.address, llm=llm, vllm_url=engine.url)
    assert names["outputs"].prompt_token_ids == names["body"]["token_ids"]
    assert names["body"]["token_ids"].count(261) == 6


def test_a_hash_follows_the_content_and_the_recipe(engine, client):
    def hashes(adapter, *images):
        return adapter.engine_input(models.AN_IMAGE * len(images), images)["mm_hashes"]["image"]

    square = vectors.picture(56, 84)
    first, again, other, reshaped = hashes(engine.in_process, square, square.copy(), JPEG, square.reshape(84, 56, 3))
    (smaller,) = hashes(LLMAdapter(engine.config, client, max_tokens=2), square)
    assert (first == again, len({first, other, reshaped, smaller})) == (True, 4)


def test_there_is_no_way_to_choose_the_form(engine, client):
    with pytest.raises(PatchwireError, match="dtype='float32'"):
        ServerAdapter(engine.url, engine.model, client, dtype="float32")
    with pytest.raises(PatchwireError, match="makes other features"):
        ServerAdapter(engine.url, engine.model, client, **engine.options | {"resample": 2})
    normalised = client.process(JPEG, recipes.from_pretrained(engine.model))
    for tensors in (normalised, normalised["pixel_values"]):
        with pytest.raises(PatchwireError, match=r"must be (bytes|uint8)"):
            engine.over_http.request(models.AN_IMAGE, [tensors])


def test_a_prompt_and_its_media_must_agree(engine):
    for prompt, files, words in (
        (models.AN_IMAGE * 2, {"images": [JPEG]}, "has 2 of <|image_pad|>, but images has 1"),
        (models.AN_IMAGE, {"images": [media.clip()]}, "image 0 is a video"),
        (models.A_VIDEO, {"videos": [JPEG]}, "video 0 is an image"),
        (models.AN_IMAGE, {"images": JPEG}, "it must be a list"),
    ):
        with pytest.raises(PatchwireError) as caught:
            engine.over_http.request(prompt, **files)
        assert words in str(caught.value)
    assert engine.over_http.request("Hi") == {"token_ids": [39, 72], "features": None, "sampling_params": {}}


def test_a_server_that_cannot_be_asked_is_an_error(engine, client):
    with pytest.raises(PatchwireError, match="no telling whether it wants raw or normalised"):
        ServerAdapter(f"{engine.url}/elsewhere", engine.model, client)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(PatchwireError, match="no vLLM server answers"):
            ServerAdapter(f"http://127.0.0.1:{closed.getsockname()[1]}", engine.model, client)
