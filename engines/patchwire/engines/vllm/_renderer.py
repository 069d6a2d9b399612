"""Makes vLLM's renderer try patchwire first, and take its own path when that cannot be done."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from http import HTTPStatus
from typing import Any

from vllm.exceptions import GracefulHTTPError, VLLMClientError
from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY, MediaConnector
from vllm.multimodal.media.connector import global_thread_pool
from vllm.renderers import BaseRenderer
from vllm.renderers.registry import RendererRegistry
from vllm.utils.torch_utils import set_default_torch_num_threads

from patchwire.engines import _environment
from patchwire.engines.vllm._check import check
from patchwire.engines.vllm._loading import Connector, Mismatch, deferred, encoded_of, logger
from patchwire.engines.vllm._processors import Rendering, current, run
from patchwire.errors import DeadlineExceeded, InvalidArgument, Unavailable
from patchwire.recipes import Recipe

_MODALITIES = ("image", "video")
_SECONDS_OFF_AFTER_A_TIMEOUT = 30.0

MediaByModality = Mapping[str, Any]


@cache
def install() -> None:
    """Whichever renderer a model has, it gets `Renderer` in front of it."""
    load = RendererRegistry.load_renderer_cls

    def load_with_patchwire(registry: Any, renderer_mode: str) -> type:
        kind = load(registry, renderer_mode)
        return type(kind.__name__, (Renderer, kind), {})

    RendererRegistry.load_renderer_cls = load_with_patchwire
    # Another plugin's connector stays. patchwire then gets the pixels that it decodes.
    if MEDIA_CONNECTOR_REGISTRY.name2class["http"] is MediaConnector:
        MEDIA_CONNECTOR_REGISTRY.register("http")(Connector)


class Renderer(BaseRenderer):  # type: ignore[misc]
    """vLLM processes all prompts on one thread, which guards its cache, so that thread never waits for patchwire.

    An attempt that needs a result is interrupted, and made again once the calls that it started are done.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._process_multimodal_async = self._process_side_by_side
        limits = self.mm_processor.info.allowed_mm_limits if self.mm_processor else {}
        self._dtypes = {modality: "" for modality in _MODALITIES if limits.get(modality)}
        """Until `_is_checked`, the modalities that the model has. From then on, those that patchwire takes."""
        self._is_checked = self._is_out = False
        self._off_until = 0.0
        self._last_recipe: dict[str, Recipe] = {}
        """That of the last prompt's pictures, by what it followed from."""
        if self._dtypes:
            self._note_uncached()

    def warmup_mm(self) -> None:
        super().warmup_mm()
        if not self._is_out:
            try:
                with set_default_torch_num_threads(1):
                    self._check_once()
            except Exception as error:
                self._note_outage(error)

    def render_messages(self, *arguments: Any, **options: Any) -> Any:
        with self._deferring():
            return super().render_messages(*arguments, **options)

    async def render_messages_async(self, *arguments: Any, **options: Any) -> Any:
        with self._deferring():
            return await super().render_messages_async(*arguments, **options)

    def _process_multimodal(self, prompt: list[int], media: MediaByModality, *arguments: Any, **options: Any) -> Any:
        own = partial(super()._process_multimodal, prompt)
        with _rendering(may_block=True) as rendering:
            try:
                return self._attempt(rendering, media, lambda: own(media, *arguments, **options))
            except Exception as error:
                cause = error
        with self._falling_back(cause):
            return own(_with(media, {id(each): _decoded(each) for each in _placeholders(media)}), *arguments, **options)

    async def _process_side_by_side(self, prompt: list[int], media: MediaByModality, **options: Any) -> Any:
        own = partial(super()._process_multimodal, prompt, **options)
        submit = asyncio.get_running_loop().run_in_executor
        with _rendering(may_block=False) as rendering:
            try:
                attempt = partial(self._attempt, rendering, media, partial(own, media))
                while not (rendered := await submit(self._mm_executor, attempt)):
                    await asyncio.gather(*map(asyncio.wrap_future, rendering.calls.values()))
                return rendered
            except Exception as error:
                cause = error
        with self._falling_back(cause):
            placeholders = _placeholders(media)
            decoded = await asyncio.gather(*(submit(global_thread_pool, _decoded, each) for each in placeholders))
            by_id = dict(zip(map(id, placeholders), decoded, strict=True))
            return await submit(self._mm_executor, own, _with(media, by_id))

    def _attempt(self, rendering: Rendering, media: MediaByModality, process: Callable[[], Any]) -> Any:
        """None if calls are in flight."""
        if not media.keys() & self._dtypes:
            return process()
        if time.monotonic() < self._off_until:
            raise Unavailable("a recent call timed out")
        self._check_once()
        rendering.dtypes, rendering.has_decoded_video = self._dtypes, "video" in media.keys() - self._dtypes
        rendered = run(rendering, process)
        if rendered and rendering.calls:
            self._last_recipe = rendering.recipe_to_expect()
        if rendered and rendering.calls and self._is_out:
            self._is_out = False
            logger.info("patchwire (%s) is back", _environment.address())
        return rendered

    def _check_once(self) -> None:
        """Raises only in an outage."""
        if self._is_checked:
            return
        taken, said = {}, []
        for modality in self._dtypes:
            try:
                name, taken[modality] = check(self.mm_processor, modality)
                said.append(f"takes {modality}s in place of {name}")
            except Exception as error:
                if _environment.is_outage(error):
                    raise
                said.append(f"leaves {modality}s to vLLM: {_reason(error)}")
        self._dtypes, self._is_checked = taken, True
        doing = "; and ".join(said) or "is idle: the model takes no images or videos"
        logger.info("For %s, patchwire (%s) %s", self.model_config.model, _environment.address(), doing)

    @contextmanager
    def _falling_back(self, cause: Exception) -> Iterator[None]:
        """Around vLLM's own path. It is tried even for bad media, since vLLM's decoders take some of that."""
        if isinstance(cause, VLLMClientError):
            raise cause
        if _environment.is_outage(cause):
            self._note_outage(cause)
            if _environment.is_required():
                message = f"patchwire is unavailable, and PATCHWIRE_REQUIRED is set: {cause}"
                raise GracefulHTTPError(message, HTTPStatus.SERVICE_UNAVAILABLE) from None
            yield
            return
        try:
            yield
        except ValueError:
            if isinstance(cause, InvalidArgument) and cause.reason != "LIMIT_EXCEEDED":
                raise cause from None  # A ValueError too, and so a 400.
            raise
        logger.warning_once("patchwire leaves some requests to vLLM: %s", _reason(cause))

    def _note_outage(self, error: Exception) -> None:
        if isinstance(error, DeadlineExceeded) and not _environment.is_required():
            self._off_until = time.monotonic() + _SECONDS_OFF_AFTER_A_TIMEOUT  # Or every request would wait as long.
        if not self._is_out:
            self._is_out = True
            outcome = "requests with media fail" if _environment.is_required() else "vLLM does the work"
            logger.warning("patchwire (%s) is unavailable, so %s: %s", _environment.address(), outcome, error)

    def _note_uncached(self) -> None:
        """vLLM gives this method just the items that its cache lacks."""
        own = self.mm_processor._apply_hf_processor_main

        def apply(mm_items: Any, hf_kwargs: Any) -> Any:
            if (rendering := current.get()) is not None:
                items = [each for name in rendering.dtypes if name in mm_items for each in mm_items[name].get_all()]
                rendering.uncached = [encoded for each in items if (encoded := encoded_of(each))]
                rendering.options = f"{mm_items.get_all_counts()} {hf_kwargs}"
                if len(rendering.uncached) == len(items) and (recipe := self._last_recipe.get(rendering.options)):
                    rendering.start_early(recipe)
            return own(mm_items, hf_kwargs)

        self.mm_processor._apply_hf_processor_main = apply

    @contextmanager
    def _deferring(self) -> Iterator[None]:
        is_unified = getattr(self, "use_unified_vision_chunk", False)  # Such a renderer reads pixels as it parses.
        token = deferred.set(() if is_unified else self._dtypes)
        try:
            yield
        finally:
            deferred.reset(token)


@contextmanager
def _rendering(may_block: bool) -> Iterator[Rendering]:
    rendering = Rendering(may_block)
    try:
        yield rendering
    finally:
        for call in list(rendering.calls.values()):
            call.cancel()


def _placeholders(media: MediaByModality) -> list[Any]:
    return [each for items in media.values() if isinstance(items, list) for each in items if encoded_of(each)]


def _decoded(placeholder: object) -> Any:
    encoded = encoded_of(placeholder)
    assert encoded is not None
    return encoded.decode_in_vllm()


def _with(media: MediaByModality, by_id: Mapping[int, Any]) -> MediaByModality:
    return {
        modality: [by_id.get(id(each), each) for each in items] if isinstance(items, list) else items
        for modality, items in media.items()
    }


def _reason(error: BaseException) -> str:
    """vLLM wraps a processor's error in a message that quotes all its inputs."""
    while not isinstance(error, Mismatch | InvalidArgument) and error.__cause__ is not None:
        error = error.__cause__
    return str(error) if isinstance(error, Mismatch | InvalidArgument) else f"{type(error).__name__}: {error!s:.200}"
