"""Renders a small picture or clip with patchwire and without, which is how a model is found to be supported."""

import base64
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from vllm.transformers_utils.processor import get_video_processor_cls_name

from patchwire.engines.vllm._http import probe_picture
from patchwire.engines.vllm._loading import Connector, Mismatch, deferred, encoded_of
from patchwire.engines.vllm._processors import Rendering, run, stand_in
from patchwire.errors import PatchwireError


def check(mm_processor: Any, modality: str) -> tuple[str, str]:
    """Gives the name of the processor that patchwire equals, and the dtype for its floats. Raises Mismatch if none.

    vLLM's models each call transformers in their own way, or not at all, and its releases differ in their roundings.
    """
    info, config = mm_processor.info, mm_processor.info.ctx.model_config
    for kind in ("image", "video"):
        stand_in(getattr(info.get_hf_processor(), f"{kind}_processor", None), kind)

    connector, token = Connector(config.get_multimodal_config().media_io_kwargs), deferred.set([modality])
    try:
        if modality == "image":
            media = [connector.fetch_image(_data_url(probe_picture(*size))) for size in ((30, 44), (150, 68))]
        else:
            loader = {"video_processor": get_video_processor_cls_name(config)}
            media = [connector.fetch_video(_clip_url(), **loader, video_io_defaults=info.get_video_frame_limits())]
    finally:
        deferred.reset(token)
    media = media[: info.allowed_mm_limits[modality]]
    text = mm_processor.dummy_inputs.get_dummy_text({modality: len(media)})

    def render(items: list[Any]) -> Any:
        return mm_processor(text, info.parse_mm_data({modality: items}))

    # Most models cast floats to their own dtype at once, and then there are fewer bytes to move and none to cast.
    for dtype in dict.fromkeys([str(config.dtype).removeprefix("torch."), "float32"]):
        rendering = Rendering(may_block=True, dtypes={modality: dtype})
        try:
            ours = _described(run(rendering, lambda: render(media)))
        except (Mismatch, PatchwireError):
            raise
        except Exception:  # vLLM has tried to read a placeholder, or to give bfloat16 to NumPy.
            ours = None
        theirs = render([encoded.decode_in_vllm() if (encoded := encoded_of(each)) else each for each in media])
        if not rendering.calls:
            raise Mismatch("vLLM does not give them to a processor of transformers as they are")
        if ours == _described(theirs):
            return rendering.processor_name, dtype
    raise Mismatch(f"this release's {rendering.processor_name} gives other tensors than patchwire")


def _described(rendered: Any) -> list[Any]:
    items = [item for items in rendered["mm_kwargs"].values() for item in items]
    # vLLM's own comparison takes no note of a dtype.
    dtypes = [{name: torch.is_tensor(each.data) and each.data.dtype for name, each in item.items()} for item in items]
    return [rendered["prompt_token_ids"], rendered["mm_placeholders"], dtypes, items]


def _data_url(data: bytes) -> str:
    return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"


@cache
def _clip_url() -> str:
    scene = (np.arange(120 * 120 * 3) ** 2 // 7 % 256).astype(np.uint8).reshape(120, 120, 3)
    with tempfile.TemporaryDirectory() as folder:
        writer = cv2.VideoWriter(f"{folder}/clip.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 4, (96, 64))
        for start in range(12):
            writer.write(scene[start : start + 64, start : start + 96])
        writer.release()
        return _data_url(Path(folder, "clip.mp4").read_bytes())
