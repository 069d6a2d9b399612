"""Model folders: processor settings in the spellings that published models use, and tiny random weights."""

import json

CLIP_COLOURS = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
HALVES = {"image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]}
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}

_QWEN = {"temporal_patch_size": 2, "merge_size": 2}
_QWEN2 = {"min_pixels": 3136, "max_pixels": 12845056, "patch_size": 14, **_QWEN, **CLIP_COLOURS}
_QWEN2 |= {"image_processor_type": "Qwen2VLImageProcessor"}
_QWEN3 = {"patch_size": 16, **_QWEN, **HALVES, "processor_class": "Qwen3VLProcessor"}

IMAGE, VIDEO, MODEL = "preprocessor_config.json", "video_preprocessor_config.json", "config.json"
QWEN = {
    "qwen2_vl": {IMAGE: _QWEN2 | {"processor_class": "Qwen2VLProcessor"}},
    "qwen2_5_vl": {IMAGE: _QWEN2 | {"processor_class": "Qwen2_5_VLProcessor"}},
    "qwen3_vl": {
        IMAGE: {
            **_QWEN3,
            "size": {"longest_edge": 16777216, "shortest_edge": 65536},
            "image_processor_type": "Qwen2VLImageProcessorFast",
        },
        VIDEO: {
            **_QWEN3,
            "size": {"longest_edge": 25165824, "shortest_edge": 4096},
            "video_processor_type": "Qwen3VLVideoProcessor",
        },
    },
}
FIXED_SIZE = {
    "clip": {
        IMAGE: {
            **CLIP_COLOURS,
            "feature_extractor_type": "CLIPFeatureExtractor",
            "size": 224,
            "crop_size": 224,
            "do_center_crop": True,
            "resample": 3,
        },
        MODEL: {"model_type": "clip", "vision_config": {"patch_size": 32}},
    },
    "siglip": {
        IMAGE: {**HALVES, "image_processor_type": "SiglipImageProcessor", "size": {"height": 224, "width": 224}},
    },
    "vit": {IMAGE: {**HALVES, "size": 224}, MODEL: {"model_type": "vit", "patch_size": 16}},
    "dinov2": {
        IMAGE: {
            **IMAGENET,
            "image_processor_type": "BitImageProcessor",
            "size": {"shortest_edge": 256},
            "crop_size": {"height": 224, "width": 224},
            "rescale_factor": 0.00392156862745098,
        },
        MODEL: {"model_type": "dinov2", "patch_size": 14},
    },
}

SPECIAL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>")
SPECIAL += ("<|image_pad|>", "<|video_pad|>")
AN_IMAGE, A_VIDEO = (f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))
_TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    f"{{% if 'image' in part.type %}}{AN_IMAGE}{{% elif 'video' in part.type %}}{A_VIDEO}"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endfor %}"
)


def folder(parent, name, files=None):
    path = parent / name
    path.mkdir(parents=True, exist_ok=True)
    for file, settings in (files or {**QWEN, **FIXED_SIZE}[name]).items():
        (path / file).write_text(json.dumps(settings))
    return path


def qwen(parent, name):
    """With a tokenizer of single bytes, and the configuration of a model of two small layers."""
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    path = folder(parent, name)
    vocabulary = {token: number for number, token in enumerate([*sorted(ByteLevel.alphabet()), *SPECIAL])}
    tokenizer = transformers.Qwen2Tokenizer(vocabulary, [], extra_special_tokens=list(SPECIAL))
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(path)

    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [8, 12, 12]}
    text = {"vocab_size": 320, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 64}
    text |= {
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "rope_parameters": rope,
        "max_position_embeddings": 32768,
    }
    text |= {"bos_token_id": vocabulary["<|endoftext|>"], "eos_token_id": vocabulary["<|im_end|>"]}
    sizes = {"hidden_size": 64, "intermediate_size": 64, "out_hidden_size": 128}
    architecture, vision = {
        "qwen2_vl": ("Qwen2VL", {"embed_dim": 64, "hidden_size": 128}),
        "qwen2_5_vl": ("Qwen2_5_VL", sizes | {"fullatt_block_indexes": [1]}),
        "qwen3_vl": ("Qwen3VL", sizes | {"deepstack_visual_indexes": [0]}),
    }[name]
    tokens = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    transformers.AutoConfig.for_model(
        name,
        text_config=text,
        vision_config={"depth": 2, "num_heads": 2, **vision},
        architectures=[f"{architecture}ForConditionalGeneration"],
        dtype="bfloat16",
        **{f"{role}_token_id": vocabulary[f"<|{token}|>"] for role, token in tokens.items()},
    ).save_pretrained(path)
    return path
