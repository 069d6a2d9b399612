"""One process's servers: which of them takes a call, and what is tried again.

No call changes anything on a server, so any may be repeated. Media is opened once, for all of its tries.
"""

import itertools
import random
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TypeVar

from patchwire import recipes
from patchwire.client._call import Call
from patchwire.client._connection import Connection
from patchwire.client._options import Options
from patchwire.client._reduction import Reduction
from patchwire.errors import PatchwireError
from patchwire.internal import checks
from patchwire.internal.inputs import Media, open_media, open_sample
from patchwire.recipes import Recipe, RecipeLike
from patchwire.results import Plan, Result, ServerInfo
from patchwire.wire.replies import only

_Value = TypeVar("_Value")
_Results = Generator[Result, None, None]

_FIRST_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.1, 2.0
_AVOID_SECONDS = 1.0
_jitter = random.SystemRandom()  # It leaves the caller's seeded generator alone, and differs after a fork.


@dataclass(slots=True)
class _Server:
    connection: Connection
    in_flight: int = 0
    avoid_until: float = 0.0


class Servers:
    def __init__(self, addresses: Sequence[str], options: Options) -> None:
        self._servers = [_Server(Connection(address, options)) for address in addresses]
        self._retries = options.retries
        self._turns = itertools.count(_jitter.randrange(len(addresses)))
        self._lock = threading.Lock()

    def process(self, media: Media, recipe: RecipeLike, seed: int | None, call: Call) -> Result:
        recipe = recipes.resolve(recipe)
        with open_media(media) as source:
            return self._retrying(lambda server: server.process(source, recipe, seed, call), call)

    def stream(self, media: Media, recipe: RecipeLike, seed: int | None, batch_frames: int, call: Call) -> _Results:
        recipe, batch_frames = recipes.resolve(recipe), checks.batch_frames(batch_frames)
        with open_media(media) as source:

            def start(server: Connection, drawn_seed: int | None) -> _Results:
                return server.stream(source, recipe, seed if drawn_seed is None else drawn_seed, batch_frames, call)

            yield from self._resuming(start, call)

    def plan(self, media: Media, recipe: RecipeLike, seed: int | None, call: Call) -> Plan:
        recipe = recipes.resolve(recipe)
        with open_media(media) as source:
            return self._retrying(lambda server: server.plan(source, recipe, seed, call), call)

    def sample(
        self, media: "tuple[Media, Media, Media | None]", text: str, recipe: Recipe, seed: int | None, call: Call
    ) -> Result:
        with open_sample(*media) as sources:
            return self._retrying(lambda server: server.sample(sources, text, recipe, seed, call), call)

    def reduce(self, reduction: Reduction, call: Call) -> Result:
        return only(self.reduce_stream(reduction, call))

    def reduce_stream(self, reduction: Reduction, call: Call) -> _Results:
        if reduction.stays_here:
            return reduction.run_here(call)
        return self._resuming(lambda server, _: server.reduce(reduction, call), call)

    def info(self, call: Call) -> ServerInfo:
        return self._retrying(lambda server: server.info(call), call)

    def close(self) -> None:
        for server in self._servers:
            server.connection.close()

    def leave_to_parent(self) -> None:
        for server in self._servers:
            server.connection.leave_to_parent()

    def _retrying(self, attempt: Callable[[Connection], _Value], call: Call) -> _Value:
        failures: list[PatchwireError] = []
        while True:
            with self._one_try(failures, call) as connection:
                return attempt(connection)

    def _resuming(self, start: Callable[[Connection, int | None], _Results], call: Call) -> _Results:
        """Another try makes the same batches from the same seed, and those that were given already are passed over."""
        failures: list[PatchwireError] = []
        given: list[int] = []
        seed = None
        while True:
            with self._one_try(failures, call) as connection, closing(start(connection, seed)) as batches:
                count = 0
                for count, batch in enumerate(batches, 1):
                    mark = hash((batch.plan.request_index, batch.plan.frame_indices))
                    if count > len(given):
                        given.append(mark)
                        seed = batch.plan.seed
                        failures.clear()
                        yield batch
                    elif mark != given[count - 1]:
                        raise _changed()
                if count < len(given):
                    raise _changed()
                return

    @contextmanager
    def _one_try(self, failures: list[PatchwireError], call: Call) -> Iterator[Connection]:
        """Swallows a failure that is to be tried again, after its delay."""
        server = self._take()
        try:
            yield server.connection
            return
        except PatchwireError as error:
            failures.append(error)
            if (delay := self._delay(server, failures, call)) is None:
                raise
        finally:
            with self._lock:
                server.in_flight -= 1
        call.pause(delay)

    def _take(self) -> _Server:
        """The least busy of those that have not failed lately, in turn among equals."""
        with self._lock:
            now, first = time.monotonic(), next(self._turns) % len(self._servers)
            in_turn = self._servers[first:] + self._servers[:first]
            server = min(in_turn, key=lambda each: (max(now, each.avoid_until), each.in_flight))
            server.in_flight += 1
            return server

    def _delay(self, server: _Server, failures: Sequence[PatchwireError], call: Call) -> float | None:
        """None if the last failure is final."""
        error, now = failures[-1], time.monotonic()
        if not _is_passing(error):
            return None
        server.avoid_until = now + (error.retry_after_seconds or _AVOID_SECONDS)
        # Media that has ended two workers would go on to end more.
        if len(failures) > self._retries or sum(each.reason == "WORKER_DIED" for each in failures) > 1:
            return None
        delay = 0.0
        if all(each.avoid_until > now for each in self._servers):
            backoff = min(_MAX_DELAY_SECONDS, _FIRST_DELAY_SECONDS * 2 ** min(len(failures) - 1, 10))
            delay = (error.retry_after_seconds or 0) + backoff * _jitter.uniform(0.5, 1)
        return delay if (left := call.seconds_left) is None or delay < left else None


def _is_passing(error: PatchwireError) -> bool:
    # gRPC's own RESOURCE_EXHAUSTED, which has no reason of patchwire's, is a message too large ever to pass.
    return error.code == "UNAVAILABLE" or (error.code == "RESOURCE_EXHAUSTED" and error.reason != error.code)


def _changed() -> PatchwireError:
    message = "a stream that was resumed chose other frames: the file changed, or the servers' versions differ"
    return PatchwireError(message, "STREAM_CHANGED")
