"""A Dask client's workers, as the loop that waits for them sees them."""

from pathlib import Path
from typing import Any

from sgdlimit.execution.cluster.progress import Progress

_ANSWER_SECONDS = 60


class Pool:
    """Workers that something else keeps alive: Dask on one machine, or the scheduler's owner."""

    def __init__(self, client: Any) -> None:
        self.client = client
        self.marker: Path | None = None  # A file that each worker must see.

    def threads(self) -> int:
        try:
            return sum(self.client.nthreads(callback_timeout=_ANSWER_SECONDS).values())
        except (OSError, AttributeError):  # A closed client has no scheduler to ask.
            raise RuntimeError("the Dask scheduler no longer answers") from None

    def grow(self, workers: int) -> None:
        """Ask for more workers, if it has fewer than these and can."""

    def tend(self, progress: Progress, unfinished: int) -> None:
        """Called every second. It replaces what is lost, or raises if that is no use."""

    def state(self) -> str:
        """What a run that does not advance is waiting for."""
        if threads := self.threads():
            return f"the workers have {threads} threads, which are busy with long or other tasks"
        return "waiting for a worker to connect"

    def last_log(self) -> str:
        """The log of a worker that was lost, to follow a message."""
        return ""
