"""What a server is started with."""

from dataclasses import dataclass

from patchwire.preprocessing._limits import Limits


@dataclass(frozen=True, slots=True)
class Settings:
    listen: tuple[str, ...]
    workers: int
    device: str
    """Either "cpu", or the torch device of the one worker that reduces video."""
    shared_memory: bool
    limits: Limits
    private_to: int | None
    """The id of a parent process. The server stops when that does, and removes its socket's folder."""
