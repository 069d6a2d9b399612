"""Which job runs on which worker and when, within which memory. It knows nothing of gRPC, media or processes."""

from patchwire.server.scheduler._admission import Cost, MemoryBudget, State, Worker
from patchwire.server.scheduler._job import Job
from patchwire.server.scheduler._scheduler import Scheduler

__all__ = ["Cost", "Job", "MemoryBudget", "Scheduler", "State", "Worker"]
