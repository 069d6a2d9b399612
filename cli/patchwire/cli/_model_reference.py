"""What `verify` compares a model's recipe with: the model's own processors, in transformers."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from patchwire.cli._recipes import Choice
from patchwire.errors import FailedPrecondition
from patchwire.internal import arrays, extras
from patchwire.recipes import families
from patchwire.recipes.model_files import ModelFiles
from patchwire.recipes.pretrained import image_processor
from patchwire.results import Plan


class ModelReference:
    def __init__(self, choice: Choice) -> None:
        extras.require("verify", "comparing with a model's own processor", "transformers", "torch", "torchvision")
        import transformers

        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        backend = "torchvision" if choice.recipe.resampler == "torchvision" else "pil"
        self._model, self._options = choice.model, choice.model_options
        try:
            self._images = transformers.AutoImageProcessor.from_pretrained(self._model, backend=backend)
        except (OSError, ValueError) as error:
            raise FailedPrecondition(f"transformers cannot load {self._model}: {error}", "NO_REFERENCE") from None
        files = ModelFiles.read(self._model or "")
        self._passed = image_processor(files).passed_by(files)
        self.name = f"{type(self._images).__name__} of transformers {transformers.__version__}"

    def __call__(self, path: Path, plan: Plan) -> dict[str, NDArray[Any]]:
        import torch

        dtype = self._options.get("dtype")
        options = {"return_tensors": "pt", "do_convert_rgb": True}
        if dtype == "uint8":
            options |= {"do_rescale": False, "do_normalize": False}
        if plan.kind == "image":
            with Image.open(path) as image:
                found = self._images(image, **options | self._passed)
        else:
            sampling = {"do_sample_frames": True, "fps": self._options["fps"]} if "fps" in self._options else {}
            if sampling and not families.find(type(self._videos).__name__).takes_both:  # type: ignore[attr-defined]
                self._videos.num_frames = None
            found = self._process_video(path, options | sampling)
        tensors = {key: each if arrays.is_torch(each) else np.array(each) for key, each in found.items()}
        for spec in plan.tensors if dtype else ():
            if spec.dtype == dtype and arrays.is_torch(tensor := tensors.get(spec.name)):
                tensors[spec.name] = tensor.to(getattr(torch, dtype))
        return {key: arrays.as_stored(tensor) for key, tensor in tensors.items()}

    def _process_video(self, path: Path, options: dict[str, Any]) -> Any:
        if self._has_torchcodec:
            return self._videos(str(path), **options)
        from transformers.video_utils import load_video

        def choose(metadata: Any, **_: object) -> Any:
            is_sampled = options.get("do_sample_frames", self._videos.do_sample_frames)
            return (
                self._videos.sample_frames(metadata, fps=options.get("fps"))
                if is_sampled
                else range(metadata.total_num_frames)
            )

        frames, _ = load_video(str(path), backend="pyav", sample_indices_fn=choose)  # type: ignore[arg-type]
        return self._videos(frames, **options | {"do_sample_frames": False})

    @cached_property
    def _videos(self) -> Any:
        from transformers import AutoVideoProcessor

        return AutoVideoProcessor.from_pretrained(self._model)

    @cached_property
    def _has_torchcodec(self) -> bool:
        """It is transformers' default decoder. Without FFmpeg's libraries it fails as it is imported."""
        try:
            import torchcodec.decoders  # noqa: F401
        except (ImportError, RuntimeError, OSError):
            return False
        return True
