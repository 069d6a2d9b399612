"""Puts patchwire into a processor that SGLang has built, or says why it cannot."""

import copy
from collections.abc import Mapping
from typing import Any

from sglang.srt.multimodal.processors.executor import MultimodalProcessorExecutor

from patchwire.engines.sglang_processors import _stand_ins
from patchwire.engines.sglang_processors._loading import Loading, LoadingForTransformersBackend
from patchwire.engines.sglang_processors._service import Service, log
from patchwire.engines.sglang_processors._videos import videos_for
from patchwire.errors import InvalidArgument
from patchwire.recipes import Decode, Recipe

_BACKEND = "TransformersAutoMultimodalProcessor"
_HAND_IMAGES_TO_TRANSFORMERS = (
    *("Cohere2VisionSGLangImageProcessor", "DiffusionGemmaSGLangProcessor"),
    *(
        "Gemma3SGLangImageProcessor",
        "Gemma3nSGLangProcessor",
        "Gemma4SGLangProcessor",
    ),
    *("Glm4vImageProcessor", "Lfm2VlImageProcessor", "LightOnOCRProcessor", "Mllama4ImageProcessor"),
    *("MllamaImageProcessor", "PaddleOCRVLImageProcessor", "PixtralProcessor"),
    *("QwenVLImageProcessor", _BACKEND),
)
"""SGLang's processors that do nothing to a picture between loading it and calling transformers."""


def adopt(processor: Any) -> None:
    """Logs one line, which says what patchwire does for this model."""
    if type(processor).__name__ == "InklingMultimodalProcessor":
        from patchwire.engines.sglang_processors.inkling import PatchwireInklingProcessor

        processor.__class__ = PatchwireInklingProcessor
        processor.use_patchwire()
    elif type(processor).__name__ != "PatchwireInklingProcessor":
        try:
            log.info(_adopt(processor))
        except Exception as error:  # transformers has many ways to refuse, and none may keep SGLang from starting.
            log.warning(f"patchwire leaves this model to SGLang: {error}")


def _adopt(processor: Any) -> str:
    kind, theirs = type(processor), processor._processor
    if kind.__name__ not in _HAND_IMAGES_TO_TRANSFORMERS or not hasattr(theirs, "image_processor"):
        raise InvalidArgument(f"its {kind.__name__} works on pictures in a way of its own", "UNSUPPORTED_MODEL")
    decode = Decode(
        apply_orientation=processor.apply_exif_orientation, composite_transparency=False, scale_16_bit=False
    )
    dtype: Any = processor._pixel_values_dtype and str(processor._pixel_values_dtype).removeprefix("torch.")
    part, recipes = theirs.image_processor, dict[str, Recipe]()

    def recipe_for(options: Mapping[str, Any]) -> Recipe:
        if (key := repr(options)) not in recipes:
            recipes[key] = _stand_ins.recipe_of(part, options, decode, dtype)
        return recipes[key]

    image_config = {} if kind.__name__ == _BACKEND else copy.deepcopy(processor.image_config)
    heard = _stand_ins.options_heard(theirs, text=[processor.mm_tokens.image_token], images_kwargs=image_config)
    body = {"service": (service := Service()), "image_recipe": recipe_for(heard), "videos": None}
    what, rest = "images", ""
    if hasattr(theirs, "video_processor"):
        try:
            body["videos"] = videos = videos_for(processor, decode, dtype)
            _stand_ins.stand_in_for_videos(theirs.video_processor, videos.recipe)
            what = "images and videos"
        except (TypeError, ValueError) as error:
            rest = f", and leaves videos to SGLang: {error}"
    _stand_ins.stand_in_for_images(part, recipe_for)
    # SGLang hashes the class's names into its features' identities, which are to be the same with and without this.
    body |= {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    base = LoadingForTransformersBackend if kind.__name__ == _BACKEND else Loading
    processor.__class__ = type(kind.__name__, (base, kind), body)
    if processor.mm_processor_executor is None and processor.supports_mm_processor_concurrency:
        # On a GPU SGLang has none, and would join the pictures and expand the prompt on its event loop.
        setup = {"initializer": processor._worker_thread_initializer(), "prepare_task": processor._worker_task_setup()}
        processor.mm_processor_executor = MultimodalProcessorExecutor(lambda: processor._processor, 1, **setup)
    return f"patchwire processes this model's {what} ({type(part).__name__}) {service.connect()}{rest}"
