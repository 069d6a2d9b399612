"""The SGLang adapters beside SGLang's own processors, loaded as its server loads them. Run: make test-sglang."""

import asyncio
import json
import types

import pytest
import torch
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.environ import envs
from sglang.srt.managers import multimodal_processor
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.managers.tokenizer_manager import get_processor_wrapper
from sglang.srt.multimodal.qwen_vl_media_processing import preprocess_video_sync
from sglang.srt.runtime_context import publish
from sglang.srt.server_args import ServerArgs
from sglang.srt.utils.video_decoder import VideoDecoderWrapper
from transformers import AutoVideoProcessor

from patchwire import recipes
from patchwire.engines.sglang import QwenAdapter, inkling_item, inkling_recipe
from patchwire.errors import PatchwireError
from tests.support import engine_media, media, models, snippets

pytestmark = pytest.mark.timeout(600)

PACKAGE = "patchwire.engines.sglang_processors"
JPEG = next(engine_media.images())


def load_processor(folder, package=None, **arguments):
    """The steps of TokenizerManager, whose other half needs a GPU."""
    server_args = ServerArgs(model_path=str(folder), device="cpu", host="127.0.0.1", **arguments)
    publish(server_args, role="tokenizer")
    multimodal_processor.PROCESSOR_MAPPING.clear()
    multimodal_processor.import_processors("sglang.srt.multimodal.processors")
    if package:
        multimodal_processor.import_processors(package, overwrite=True)
    config = ModelConfig.from_server_args(server_args)
    wrapper = None if server_args.skip_tokenizer_init else get_processor_wrapper()
    return multimodal_processor.get_mm_processor(config.hf_config, server_args, wrapper, "default", model_config=config)


async def process_async(processor, **fields):
    request = GenerateReqInput(**fields)
    request.normalize_batch_and_arguments()
    return await processor.process_mm_data_async(
        image_data=request.image_data,
        audio_data=None,
        input_text=request.text or request.input_ids,
        request_obj=request,
    )


def process(processor, **fields):
    return asyncio.run(process_async(processor, **fields))


def assert_same(ours, theirs):
    assert list(ours.input_ids) == list(theirs.input_ids)
    for mine, other in zip(ours.mm_items, theirs.mm_items, strict=True):
        assert (mine.modality, mine.offsets) == (other.modality, other.offsets)
        assert torch.equal(mine.feature.to(other.feature.dtype), other.feature)
    if theirs.mrope_positions is not None:
        assert torch.equal(ours.mrope_positions, theirs.mrope_positions)


@pytest.fixture(scope="module", params=models.QWEN)
def qwen(request, model, client):
    return load_processor(model(request.param)), QwenAdapter(model(request.param), client), request.param


def test_qwen_images_equal_sglangs_own(qwen):
    processor, adapter, _ = qwen
    every = list(engine_media.images())
    for images in (*([each] for each in every), every[:3]):
        text = f"Look: {' and '.join([models.AN_IMAGE] * len(images))}."
        assert_same(
            process(processor, **adapter.request(text, images)), process(processor, text=text, image_data=images)
        )


def test_the_sglang_rule_takes_sglangs_frames_at_its_times(model, client):
    recipe = recipes.from_pretrained(model("qwen3_vl"), frame_rule="sglang", max_tokens=64)
    for data in engine_media.videos():
        _, theirs = preprocess_video_sync(VideoDecoderWrapper(data), video_config={"min_pixels": 784})
        result = client.process(data, recipe)
        assert list(result.plan.frame_indices) == theirs["frames_indices"].tolist()
        times = theirs["frames_indices"] / theirs["fps"]
        assert result["timestamps"].tolist() == ((times[::2] + times[1::2]) / 2).tolist()


def test_the_transformers_rule_equals_transformers_on_its_default_decoder(model, client, tmp_path):
    """Here, since this environment has torchcodec."""
    for name in ("qwen2_vl", "qwen3_vl"):
        for data in engine_media.videos():
            (tmp_path / "clip").write_bytes(data)
            theirs = AutoVideoProcessor.from_pretrained(model(name))(
                str(tmp_path / "clip"), do_sample_frames=True, fps=2
            )
            ours = client.process(data, recipes.from_pretrained(model(name), fps=2)).to_torch()
            assert torch.equal(ours["pixel_values_videos"], theirs["pixel_values_videos"])


def test_a_video_that_sglang_does_not_shrink_first_gives_its_patches(qwen):
    processor, adapter, _ = qwen
    data, text = media.clip(90, 336, 448), f"{models.A_VIDEO} shows?"
    ours, theirs = (
        process(processor, **adapter.request(text, videos=[data])),
        process(processor, text=text, video_data=[data]),
    )
    patches = [torch.cat([item.feature for item in each.mm_items]) for each in (ours, theirs)]
    assert torch.equal(patches[0].to(patches[1].dtype), patches[1])
    assert ours.mrope_positions.shape == (3, len(ours.input_ids))


def test_images_and_videos_in_one_request_each_get_their_tokens(qwen):
    processor, adapter, _ = qwen
    text = f"{models.A_VIDEO} {models.AN_IMAGE} {models.A_VIDEO}"
    found = process(processor, **adapter.request(text, [JPEG], [media.clip(), media.clip(90)]))
    for item in found.mm_items:
        places = [place for start, end in item.offsets for place in range(start, end + 1)]
        assert len(places) == len(item.feature) // 4
        assert {found.input_ids[place] for place in places} == {261 if item.is_image() else 262}
    assert sum(len(item.feature) for item in found.mm_items) // 4 == sum(token > 260 for token in found.input_ids)
    assert found.mrope_positions.shape == (3, len(found.input_ids))


def test_the_manuals_python_reaches_the_scheduler(server, model, tmp_path, monkeypatch):
    snippets.fill(tmp_path, model)
    monkeypatch.chdir(tmp_path)
    processor = load_processor(model("qwen2_5_vl"))
    engine = types.SimpleNamespace(generate=lambda **fields: process(processor, **fields))
    names = snippets.run_python("sglang", server.address, engine=engine)
    theirs = process(processor, text=names["prompt"], image_data=[(tmp_path / "cat.jpg").read_bytes()])
    assert_same(names["output"], theirs)


def test_raw_patches_are_refused(model):
    with pytest.raises(PatchwireError, match="SGLang does not normalise"):
        QwenAdapter(model("qwen2_vl"), dtype="uint8")


@pytest.fixture
def inkling(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_INKLING_RS_MM_PREPROCESS", "0")
    config = {
        "model_type": "inkling_mm_model",
        "architectures": ["InklingForConditionalGeneration"],
        "image_token_id": 9,
    }
    config |= {"text_config": {}, "vision_config": {"decoder_dmodel": 64, "patch_size": 40}, "audio_config": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    # Inkling's prefix cache is refused without a GPU, and plays no part before the scheduler.
    return lambda package=None: load_processor(tmp_path, package, skip_tokenizer_init=True, disable_radix_cache=True)


@pytest.mark.parametrize("where", ["service", "in process", "ready"])
def test_the_inkling_package_equals_sglangs_python_processor(inkling, server, client, monkeypatch, where):
    if where == "service":
        monkeypatch.setenv("PATCHWIRE_SERVER", server.address)
    own, ours = inkling(), inkling(PACKAGE)
    assert type(ours).__module__.startswith(PACKAGE)
    every = list(engine_media.images())
    for images in (*([each] for each in every), every[:3]):
        given = (
            [inkling_item(client.process(each, inkling_recipe())) for each in images] if where == "ready" else images
        )
        ids = [1, *[9, 5] * len(images)]
        assert_same(process(ours, input_ids=ids, image_data=given), process(own, input_ids=ids, image_data=images))


def test_the_manuals_variables_load_the_package(inkling, own_server, monkeypatch):
    *exports, _ = snippets.commands("sglang")
    for line in exports:
        monkeypatch.setenv(*snippets.on_loopback(line, own_server.address).removeprefix("export ").split("="))
    processor = inkling(envs.SGLANG_EXTERNAL_MM_PROCESSOR_PACKAGE.get())
    assert type(processor).__module__.startswith(PACKAGE)
    assert len(process(processor, input_ids=[9], image_data=[JPEG]).mm_items) == 1


def test_without_the_package_inkling_takes_no_ready_patches(inkling, client):
    with pytest.raises((AttributeError, TypeError, ValueError)):
        process(inkling(), input_ids=[9], image_data=[inkling_item(client.process(JPEG, inkling_recipe()))])


def test_bad_inkling_input_is_the_value_error_that_sglang_answers_with_400(inkling):
    processor = inkling(PACKAGE)
    for item, words in (
        (b"<html>", "HTML"),
        ({"format": "processor_output", "vision_patches_bthwc": [1]}, "inkling_item"),
    ):
        with pytest.raises(ValueError, match=words):
            process(processor, input_ids=[9], image_data=[item])


def test_the_inkling_package_follows_a_recipe_that_fits_the_model(inkling, tmp_path, monkeypatch):
    monkeypatch.setenv("PATCHWIRE_RECIPE", str(path := tmp_path / "recipe.json"))
    recipes.save(recipes.inkling(max_tokens=4), path)
    assert len(process(inkling(PACKAGE), input_ids=[9], image_data=[JPEG]).input_ids) == 4
    recipes.save(recipes.inkling(32), path)
    with pytest.raises(PatchwireError, match="patches of 40 pixels"):
        inkling(PACKAGE)


def test_sglangs_loop_goes_on_while_the_service_works(inkling, own_server, monkeypatch):
    monkeypatch.setenv("PATCHWIRE_SERVER", own_server.address)
    processor, (worker,) = inkling(PACKAGE), own_server.workers

    async def with_the_worker_stopped():
        worker.suspend()
        request = asyncio.create_task(process_async(processor, input_ids=[9], image_data=[JPEG]))
        await asyncio.sleep(0.5)
        was_waiting = not request.done()
        worker.resume()
        return was_waiting, len((await request).mm_items)

    assert asyncio.run(with_the_worker_stopped()) == (True, 1)
