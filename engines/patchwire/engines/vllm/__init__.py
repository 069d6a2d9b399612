"""vLLM: a plugin that `PATCHWIRE_SERVER` switches on, and adapters that make ready Qwen-VL features."""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from patchwire.engines.vllm._adapters import LLMAdapter, ServerAdapter

__all__ = ["LLMAdapter", "ServerAdapter"]

_RELEASES = ("0.35",)
"""The plugin overrides private methods, so it takes only the releases that it was tested on."""


def __getattr__(name: str) -> Any:
    """Every process of every vLLM imports this module, so an idle plugin must not load the SDK."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from patchwire.engines.vllm import _adapters

    return getattr(_adapters, name)


def register() -> None:
    """The `vllm.general_plugins` entry point. It does nothing unless PATCHWIRE_SERVER is set."""
    if not os.environ.get("PATCHWIRE_SERVER", "").strip():
        return
    import multiprocessing

    import vllm

    if ".".join(vllm.__version__.split(".")[:2]) in _RELEASES:
        from patchwire.engines.vllm._renderer import install

        install()
    elif multiprocessing.parent_process() is None:  # vLLM's workers load plugins too.
        from vllm.logger import init_logger

        message = "patchwire is off: its plugin is for vLLM %s, and this is %s"
        init_logger("vllm.patchwire").warning(message, " or ".join(_RELEASES), vllm.__version__)
