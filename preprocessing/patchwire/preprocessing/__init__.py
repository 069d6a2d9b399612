"""The service's work with no server: the same Results and the same errors.

Pillow and PyAV load at the first call, so that the kernels can be imported without them.
"""

import itertools
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, partial

from patchwire import batches, prompts, recipes
from patchwire.errors import InvalidArgument
from patchwire.internal import checks, extras
from patchwire.internal.inputs import Media, open_media, open_sample
from patchwire.preprocessing.job import MAX_THREADS, Job, Threads
from patchwire.preprocessing.reduction import reduce_video
from patchwire.recipes import Decode, FrameSampling, Recipe, RecipeLike, Resampler
from patchwire.recipes.augmentation import RandomCropping
from patchwire.recipes.pairs import Buckets, checked_text, pair_recipe
from patchwire.results import BatchResult, Outcome, Plan, Result

__all__ = ["plan", "process", "process_batch", "process_prompt", "process_windows", "reduce_video", "sample", "stream"]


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


def process_batch(
    items: Sequence[Media],
    recipe: RecipeLike,
    seed: batches.Seeds = None,
    *,
    on_error: batches.OnError = "raise",
    threads: int = 1,
) -> BatchResult:
    """As `Client.process_batch`. Up to `threads` items are processed side by side."""
    whole, skips = _job(recipe, None, threads), batches.skips(on_error)
    each, seed = batches.items_of(items, whole.recipe, seed)
    rows, outcomes = batches.Rows(len(each)), dict[int, Outcome]()
    groups = [[*group] for _, group in itertools.groupby(enumerate(each), lambda at: batches.identity(at[1].media))]
    is_shared = len({batches.identity(item.media) for item in each}) < len(groups)  # Such as one open file.

    def run(group: list[tuple[int, batches.Item]]) -> None:
        if not skips and any(index < group[0][0] for index in failed):
            return
        for index, outcome in _outcomes(group, whole.recipe, threads if len(groups) == 1 else 1, rows):
            outcomes[index] = outcome
            if not isinstance(outcome, Result) and not skips:
                failed[index] = outcome
                return

    failed: dict[int, InvalidArgument] = {}
    whole.threads.share((partial(run, group) for group in groups), 1 if is_shared else threads)
    if failed:
        raise failed[min(failed)]
    return batches.join(whole.recipe, outcomes, seed)


def process_windows(
    media: Media, recipe: RecipeLike, windows: Sequence[batches.Window], *, seed: batches.Seeds = None, threads: int = 1
) -> Generator[Result, None, None]:
    """As `Client.process_windows`."""
    recipe = recipes.resolve(recipe)
    for _, outcome in _outcomes([*enumerate(batches.windows_of(media, windows, recipe, seed))], recipe, threads):
        if not isinstance(outcome, Result):
            raise outcome
        yield outcome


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


def _outcomes(
    items: Sequence[tuple[int, batches.Item]], recipe: Recipe, threads: int, rows: batches.Rows | None = None
) -> Iterator[tuple[int, Result | InvalidArgument]]:
    """The items are of one media, which is opened and indexed once."""
    from patchwire.preprocessing import pipeline

    with ExitStack() as opened:
        source = video = None
        for index, (media, seed, sampling) in items:
            job = _job(batches.with_sampling(recipe, sampling), seed, threads)
            job.video = video
            if rows is not None:
                job.allocate = lambda specs, index=index: {spec.name: rows.empty(index, spec) for spec in specs}  # type: ignore[misc]
            outcome: Result | InvalidArgument
            try:
                source = source or opened.enter_context(open_media(media, in_process=True))
                (outcome,) = pipeline.run(source, job)
            except InvalidArgument as error:
                outcome = batches.named(error, index, is_window=sampling is not None)
            video = job.video
            yield index, outcome


def _job(recipe: RecipeLike, seed: int | None, threads: int = 1) -> Job:
    _require_decoders()
    threads = checks.whole("threads", threads, high=MAX_THREADS, reason="INVALID_REQUEST")
    return Job(recipes.resolve(recipe), checks.seed(seed), threads=Threads(threads, spare=threads - 1))


@cache
def _require_decoders() -> None:
    extras.require("server", "patchwire.preprocessing", "PIL", "av")
