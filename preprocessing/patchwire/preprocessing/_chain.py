"""The one way a request flows: probe, plan, decode, resize, lay out."""

from collections.abc import Generator

from patchwire.internal.inputs import Payload
from patchwire.preprocessing._clips import run_clip
from patchwire.preprocessing._frames import choose_frames
from patchwire.preprocessing._planning import placement_of, plan_output
from patchwire.preprocessing._stills import run_still
from patchwire.preprocessing.decode import probe
from patchwire.preprocessing.decode.kinds import Clip, Still
from patchwire.preprocessing.job import Job
from patchwire.recipes import Frames, Planes
from patchwire.results import Plan, Result


def plan(source: Payload, job: Job) -> Plan:
    media = _probe(source, job)
    indices = [] if isinstance(media, Still) else choose_frames(media, job)
    placement = placement_of(media, job.recipe, job, len(indices))
    return plan_output(media, placement, job, indices, exact=isinstance(media, Still) or media.is_counted)


def run(source: Payload, job: Job, batch_frames: int = 0) -> Generator[Result, None, None]:
    """Gives one Result, or for a video and `batch_frames` above 0 one for each batch."""
    media = _probe(source, job)
    if isinstance(media, Still):
        yield run_still(media, job)
    else:
        yield from run_clip(media, job, batch_frames)


def _probe(source: Payload, job: Job) -> Still | Clip:
    recipe = job.recipe
    takes_video = isinstance(recipe.layout, Frames) or recipe.video or recipe.sampling
    advice = "give the recipe a sampling" if isinstance(recipe.layout, Planes) else "use a recipe for video"
    with job.timing("probe"):
        media = probe(source, job, None if takes_video else f"pass one frame, or {advice}")
    if isinstance(media, Clip) and recipe.video is not None:
        job.follow(recipe.video)
    return media
