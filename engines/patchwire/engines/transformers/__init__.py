"""patchwire inside transformers' processors. It needs the [engines] extra."""

from patchwire.engines.transformers._accelerate import accelerate
from patchwire.engines.transformers._image_processor import ImageProcessor

__all__ = ["ImageProcessor", "accelerate"]
