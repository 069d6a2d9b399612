"""The prompts that the adapters for vLLM and SGLang take."""

import numpy as np
import pytest
import torch

from patchwire import recipes
from patchwire.engines._qwen import QwenPrompts, load_tokenizer
from patchwire.errors import InvalidArgument
from tests.support import media, models, vectors

JPEG = media.encode(vectors.picture(60, 90), "JPEG")
TEXT = f"What is {models.AN_IMAGE}?"


@pytest.fixture(scope="module")
def tokenizer(model):
    return load_tokenizer(model("qwen2_vl"), None)


@pytest.fixture(scope="module")
def prompts(model, tokenizer):
    return QwenPrompts(recipes.from_pretrained(model("qwen2_vl")), tokenizer, None)


@pytest.mark.parametrize("convert", [tuple, iter, np.array, torch.tensor, np.float64, torch.Tensor])
def test_token_ids_of_any_numeric_type_give_the_prompt_of_their_text(prompts, tokenizer, convert):
    given = convert(tokenizer.encode(TEXT, add_special_tokens=False))
    token_ids = prompts.build(given, [JPEG], [], None).token_ids
    assert (token_ids, {*map(type, token_ids)}) == (prompts.build(TEXT, [JPEG], [], None).token_ids, {int})


@pytest.mark.parametrize("prompt", [[{"role": "user", "content": "Hi"}], {"prompt": "Hi"}, ["Hi"], [[1, 2]], None])
def test_what_is_neither_text_nor_token_ids_is_refused_with_advice(prompts, prompt):
    with pytest.raises(InvalidArgument, match="it must be text or token ids"):
        prompts.build(prompt, [], [], None)
