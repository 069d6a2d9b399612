"""Reads media: first its headers, then only the pixels that are asked for."""

from patchwire.errors import InvalidArgument
from patchwire.internal.inputs import Payload
from patchwire.preprocessing.decode import formats
from patchwire.preprocessing.decode.frame_lists import FileFrames, PillowImage, RawFrames, RawImage
from patchwire.preprocessing.decode.image.animation import Animation
from patchwire.preprocessing.decode.image.delays import stated_png_frames
from patchwire.preprocessing.decode.image.file import ImageFile
from patchwire.preprocessing.decode.source import Clip, Still
from patchwire.preprocessing.job import Job


def identify(source: Payload, job: Job, animate: bool) -> Still | Clip:
    """A Clip is not yet open. Without `animate`, an animation is its first picture."""
    if not source.size:
        raise InvalidArgument(f"{source.label} is empty (0 bytes): send an image or a video", "EMPTY_MEDIA")
    if source.image is not None:
        return PillowImage(source, job)
    if source.pixel_shape:
        job.limits.check_frames(source.label, source.pixel_shape[0] if len(source.pixel_shape) == 4 else 1)
        return RawImage(source) if len(source.pixel_shape) == 3 else RawFrames(source)
    if source.frame_bytes:
        return FileFrames(source, job)
    if image_format := formats.image_format(source):
        if animate and image_format == "PNG":  # Its reader starts with a walk over every chunk.
            job.limits.check_frames(source.label, stated_png_frames(source))
        image = ImageFile(source, image_format, job)
        return Animation(image, job) if animate and image.is_animated() else image
    formats.refuse_if_known(source)
    # PyAV costs an image-only process a tenth of a second and 20 MB.
    from patchwire.preprocessing.decode.video.clip import Video

    return Video(source, job)
