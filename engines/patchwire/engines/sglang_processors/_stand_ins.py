"""Stand-ins for decoded media, and for the transformers processors that would work on it.

They carry patchwire's results through SGLang's and transformers' own expansion of the prompt.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers
from PIL import Image
from transformers import BatchFeature
from transformers.video_utils import VideoMetadata

from patchwire import prompts
from patchwire.engines import _live_processors
from patchwire.recipes import Decode, Dtype, Recipe
from patchwire.recipes.settings import unsupported
from patchwire.results import Result

CHANGED_SINCE = ("JanusImageProcessor", "MiniCPMV4_6ImageProcessor")
"""These give other tensors in SGLang's transformers than in the later one that the families match."""

# On a GPU, SGLang subclasses some processors with kernels that give the bytes of the CPU.
_EQUAL_SUBCLASSES = "sglang.srt.multimodal.exact_gpu_image_preprocess"


class EncodedImage(Image.Image):
    """A file in the guise of an image. If anything reads its pixels, SGLang's loader decodes it after all."""

    def __init__(self, data: bytes, decode: Callable[[bytes], Any], obstacle: str = "") -> None:
        """An `obstacle` says why patchwire's result would not be SGLang's."""
        super().__init__()
        self.data, self.decode, self.obstacle = data, decode, obstacle
        self.result: Result | None = None
        self._mode = "RGB"

    def take(self, result: Result) -> "EncodedImage":
        self.result, (height, width) = result, result.plan.source_size
        self._size = width, height
        return self

    def load(self) -> Any:
        if self._im is None:
            image = self.decode(self.data)
            if isinstance(image, torch.Tensor):  # From a GPU's decoder.
                image = Image.fromarray(image.permute(1, 2, 0).numpy(force=True))
            self.im, self._size = image.im, image.size
        return super().load()


class EncodedVideo(str):
    """An empty string, since transformers counts a string as one video, and SGLang passes it on untouched."""

    source: bytes | str
    result: Result
    metadata: VideoMetadata


class _Heard(Exception):
    pass


def options_heard(processor: Any, **arguments: Any) -> dict[str, Any]:
    """What a processor passes to its image processor, given these arguments. It adds defaults of its own."""

    def hear(_: object = None, **options: Any) -> None:
        raise _Heard({key: value for key, value in options.items() if key != "images"})

    processor.image_processor.preprocess = hear
    try:
        processor(images=[Image.new("RGB", (224, 224))], **arguments)
    except _Heard as heard:
        return dict(heard.args[0])
    finally:
        del processor.image_processor.preprocess
    raise unsupported(f"{type(processor).__name__} does not call its image processor", "processor")


def recipe_of(part: Any, options: Mapping[str, Any], decode: Decode, dtype: Dtype | None, **before: Any) -> Recipe:
    """For an image or video processor that is called with `options`. `before` is what SGLang does to a video first."""
    theirs = next(kind for kind in type(part).__mro__ if kind.__module__ not in (__name__, _EQUAL_SUBCLASSES))
    if _live_processors.family_of(theirs).__name__ in CHANGED_SINCE:
        raise unsupported(f"{theirs.__name__} is the one of transformers {transformers.__version__}", "processor")
    settings = _live_processors.settings_of(part, options)
    family = _live_processors.read(theirs, part, settings | before | {"dtype": dtype})
    sampling = family.sampling_for("sglang", before) if before else None
    return family.as_recipe(resampler=_live_processors.resampler_of(theirs), sampling=sampling, decode=decode)


def stand_in_for_images(part: Any, recipe_for: Callable[[Mapping[str, Any]], Recipe]) -> None:
    """The state is in the class, since SGLang's threads make deep copies of the processor."""

    def preprocess(self: Any, images: Any, *args: Any, **options: Any) -> Any:
        results = [image.result if isinstance(image, EncodedImage) else None for image in _each(images)]
        if results and not args and (made := [each for each in results if each is not None]) == results:
            recipe = recipe_for(options)
            if all(each.fingerprint == recipe.fingerprint for each in made):  # The settings are those of start-up.
                return BatchFeature(_joined(recipe, made))
        return theirs.preprocess(self, images, *args, **options)

    theirs = type(part)
    part.__class__ = type(theirs.__name__, (theirs,), {"preprocess": preprocess, "__module__": __name__})


def stand_in_for_videos(part: Any, recipe: Recipe) -> None:
    def preprocess(self: Any, videos: Any, **options: Any) -> Any:
        if not isinstance(videos[0], EncodedVideo):
            return theirs.preprocess(self, videos, **options)
        results = [video.result for video in videos]
        features = BatchFeature({name: each for name, each in _joined(recipe, results).items() if name != "timestamps"})
        if options.get("return_metadata"):
            features["video_metadata"] = [video.metadata for video in videos]
        return features

    theirs = type(part)
    part.__class__ = type(theirs.__name__, (theirs,), {"preprocess": preprocess, "__module__": __name__})


def _joined(recipe: Recipe, results: Sequence[Result]) -> dict[str, torch.Tensor]:
    # SGLang passes a flat list. A processor that makes less of each of several pictures takes it for several prompts.
    batch = [results] if recipe.layout.among(2) is recipe.layout else [[each] for each in results]
    return prompts.join(recipe, batch).to_torch(contiguous=True)


def _each(images: Any) -> Iterator[Any]:
    if isinstance(images, list | tuple):
        for each in images:
            yield from _each(each)
    else:
        yield images
