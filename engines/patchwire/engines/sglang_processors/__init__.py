"""SGLang's plugin. PATCHWIRE_SERVER switches it on, and so does naming this in SGLANG_EXTERNAL_MM_PROCESSOR_PACKAGE."""

import functools
import logging
import os
from importlib.metadata import version
from typing import Any

_VERSIONS = {"sglang": "1.0.", "transformers": "5.19."}
"""The plugin overrides private methods of the one, and its families are tested against the other."""


def register() -> None:
    """SGLang calls this in each of its processes."""
    if _is_on():
        hook()


@functools.cache
def hook() -> None:
    """Asks SGLang to hand over each processor that it builds."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register("sglang.srt.managers.multimodal_processor.get_mm_processor", _adopt, HookType.AFTER)


def _is_on() -> bool:
    named = os.environ.get("SGLANG_EXTERNAL_MM_PROCESSOR_PACKAGE")
    return bool(os.environ.get("PATCHWIRE_SERVER", "").strip()) or named == __name__


def _adopt(processor: Any, /, *_: object, skip_mm_pool: bool = False, **__: object) -> None:
    if skip_mm_pool or not _is_on():  # The scheduler builds one too, only to compute positions.
        return
    for name, known in _VERSIONS.items():
        if not version(name).startswith(known):
            logging.getLogger(__name__).warning(
                f"patchwire leaves this model to SGLang: {name} is {version(name)}, and it matches only {known}x"
            )
            return
    from patchwire.engines.sglang_processors._adoption import adopt

    adopt(processor)
