"""Work that a client keeps in its own process, because sending the media would cost it more than the work."""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from types import ModuleType

from patchwire.client.transport import Call
from patchwire.errors import PatchwireError
from patchwire.results import Result


def run(work: Callable[[ModuleType], Result], call: Call) -> Result:
    """`work` is given `patchwire.preprocessing`."""
    from patchwire import preprocessing

    call.check()
    try:
        result = work(preprocessing)
    except PatchwireError as error:
        error.request_id = call.request_id or ""
        raise
    call.check()
    result.request_id, result.timings["total_seconds"] = call.request_id or "", call.elapsed_seconds
    return result


@cache
def is_possible() -> bool:
    """Whether the [server] extra is installed."""
    return all(map(find_spec, ("av", "deflate", "pillow_heif")))
