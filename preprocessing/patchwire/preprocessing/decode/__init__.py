"""Reads media: first its headers, then only the pixels that are asked for."""

from patchwire.errors import InvalidArgument
from patchwire.internal.inputs import Payload
from patchwire.preprocessing.decode import formats
from patchwire.preprocessing.decode.animation import Animation
from patchwire.preprocessing.decode.frame_lists import FileFrames, RawFrames, RawImage
from patchwire.preprocessing.decode.image import ImageFile
from patchwire.preprocessing.decode.kinds import Clip, Still
from patchwire.preprocessing.job import Job


def probe(source: Payload, job: Job, instead_of_video: str | None = None) -> Still | Clip:
    """With `instead_of_video`, only an image will do, and that is the advice for a video."""
    media = _open(source, job, animate=job.recipe.sampling is not None and not instead_of_video)
    if isinstance(media, Clip) and instead_of_video:
        raise InvalidArgument(
            f"{source.label} is a video, but an image is needed here: {instead_of_video}", "WRONG_MEDIA_KIND"
        )
    job.limits.check_pixels(source.label, media.description.size)
    if isinstance(media, Clip):
        job.limits.check_frames(source.label, len(media.times))
        job.reserve(0, True)
    return media


def _open(source: Payload, job: Job, animate: bool) -> Still | Clip:
    if not source.size:
        raise InvalidArgument(f"{source.label} is empty (0 bytes): send an image or a video", "EMPTY_MEDIA")
    if source.pixel_shape:
        job.limits.check_frames(source.label, source.pixel_shape[0] if len(source.pixel_shape) == 4 else 1)
        return RawImage(source) if len(source.pixel_shape) == 3 else RawFrames(source)
    if source.frame_bytes:
        return FileFrames(source, job)
    if image_format := formats.image_format(source):
        image = ImageFile(source, image_format, job)
        return Animation(image, job) if animate and image.is_animated() else image
    formats.refuse_if_known(source)
    job.reserve(0, True)
    # PyAV costs an image-only process a tenth of a second and 20 MB.
    from patchwire.preprocessing.decode.video.clip import Video

    return Video(source, job)
