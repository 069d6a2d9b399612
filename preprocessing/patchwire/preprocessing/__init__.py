"""The service's work with no server: the same Results and the same errors.

Pillow and PyAV load at the first call, so that the kernels can be imported without them.
"""

from collections.abc import Generator, Sequence
from functools import cache

from patchwire import prompts, recipes
from patchwire.internal import checks, extras
from patchwire.internal.inputs import Media, open_media, open_sample
from patchwire.preprocessing.job import MAX_THREADS, Job, Threads
from patchwire.preprocessing.reduction import reduce_video
from patchwire.recipes import Decode, FrameSampling, RecipeLike, Resampler
from patchwire.recipes.augmentation import RandomCropping
from patchwire.recipes.pairs import Buckets, checked_text, pair_recipe
from patchwire.results import Plan, Result

__all__ = ["plan", "process", "process_prompt", "reduce_video", "sample", "stream"]


def process(media: Media, recipe: RecipeLike, *, seed: int | None = None, threads: int = 1) -> Result:
    """The tensors that `recipe` makes of an image or a video. `seed` overrides the recipe's.

    Up to `threads` threads decode a video's runs between keyframes, and resize and lay out large pictures. The result
    is the same for any number.
    """
    (result,) = _run(media, _job(recipe, seed, threads), batch_frames=0)
    return result


def process_prompt(items: Sequence[Media], recipe: RecipeLike, *, threads: int = 1) -> Result:
    """The pictures of one prompt, or its videos, joined and padded as the model's processor does."""
    recipe = recipes.resolve(recipe)
    each = prompts.recipe_for(recipe, prompts.count(items))
    return prompts.join(recipe, [[process(media, each, threads=threads) for media in items]])


def stream(
    media: Media, recipe: RecipeLike, batch_frames: int = 16, *, seed: int | None = None, threads: int = 1
) -> Generator[Result, None, None]:
    """A video's frames in batches, each decoded when it is asked for, or with more `threads` a little ahead."""
    return _run(media, _job(recipe, seed, threads), checks.batch_frames(batch_frames))


def plan(media: Media, recipe: RecipeLike, *, seed: int | None = None) -> Plan:
    """What `process` would give, from an image's header or a video's packets."""
    job = _job(recipe, seed)
    from patchwire.preprocessing import pipeline

    with open_media(media, in_process=True) as source:
        return pipeline.plan(source, job)


def sample(
    source: Media,
    target: Media,
    *,
    reference: "Media | None" = None,
    text: str = "",
    sampling: FrameSampling | None = None,
    buckets: Buckets | None = None,
    resampler: Resampler = "pillow",
    decode: Decode | None = None,
    resize: RandomCropping | None = None,
    flip: float = 0.0,
    seed: int | None = None,
    threads: int = 1,
) -> Result:
    """A training sample from two images or, with `sampling`, from two videos.

    `resize`, a random crop in place of the buckets, and `flip` are drawn once for the source and the target.
    """
    job = _job(pair_recipe(sampling, buckets, resampler, decode, resize, flip), seed, threads)
    from patchwire.preprocessing import samples

    with open_sample(source, target, reference, in_process=True) as media:
        return samples.run(media["source"], media["target"], media.get("reference"), checked_text(text), job)


def _run(media: Media, job: Job, batch_frames: int) -> Generator[Result, None, None]:
    from patchwire.preprocessing import pipeline

    with open_media(media, in_process=True) as source:
        yield from pipeline.run(source, job, batch_frames)


def _job(recipe: RecipeLike, seed: int | None, threads: int = 1) -> Job:
    _require_decoders()
    threads = checks.whole("threads", threads, high=MAX_THREADS, reason="INVALID_REQUEST")
    return Job(recipes.resolve(recipe), checks.seed(seed), threads=Threads(threads, spare=threads - 1))


@cache
def _require_decoders() -> None:
    extras.require("server", "patchwire.preprocessing", "PIL", "av")
