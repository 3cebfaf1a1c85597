"""Where a job's tasks run: in its own process if they are quick, and else on one Dask cluster.

The job writes its progress as *events* to a file, from which `sgdlimit run` draws its bars.
"""

import contextlib
import logging
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from sgdlimit.costs.batches import batch_bytes
from sgdlimit.costs.jobs import QUICK_SECONDS
from sgdlimit.execution.cluster.execute import Pool, Task, execute
from sgdlimit.execution.events import Sender
from sgdlimit.execution.jobs.request import Request
from sgdlimit.kernels import gpu

_LOG_INTERVAL_SECONDS = 10

_log = logging.getLogger(__name__)


class _Reporter:
    """Sends an event at each further hundredth of the work, and now and then logs the time left."""

    def __init__(self, events: Sender, title: str) -> None:
        self._events, self._title = events, title
        self._percent = 0
        self._began = self._last_logged = time.monotonic()
        events.send("progress")

    def __call__(self, fraction: float) -> None:
        percent = int(100 * fraction + 1e-6)  # A rounded sum of fractions may fall just short of 1.
        if percent <= self._percent:
            return
        self._percent = percent
        now = time.monotonic()
        self._events.send("progress", fraction=percent / 100)
        if percent == 100 or now - self._last_logged > _LOG_INTERVAL_SECONDS:
            left = timedelta(seconds=round((now - self._began) * (100 / percent - 1)))
            _log.info("%s: %d%% done, about %s left", self._title, percent, left)
            self._last_logged = now


class Workers(contextlib.ExitStack):
    """Runs the tasks of one job of the rule `integrate` or `simulate`, in one round or several.

    With `seeds: auto`, there is a round each time that seeds are added. The cluster is started when
    a round first needs it, and kept until the `with` block ends.
    """

    def __init__(self, request: Request, events: Sender, rule: str) -> None:
        super().__init__()
        self._request, self._events = request, events
        self.title = f"{rule} {request.name}"
        self._is_local = request.cluster.kind == "local"
        self._on_gpus = rule == "simulate" and request.study.device == "cuda"
        self._has_several_rounds = rule == "simulate" and request.study.analyses > 1
        self._pool: Pool | None = None

    @property
    def max_count(self) -> int:
        """The number of workers that the job may use."""
        return self._request.threads if self._is_local else self._request.cluster.workers

    @property
    def count(self) -> int:
        """The number of workers that the job has now. Its own process counts as one."""
        return max(self._pool.threads(), 1) if self._pool else 1

    def _needs_a_cluster(self, seconds: float) -> bool:
        """Return whether work of this cost goes to a cluster. Even quick work does if it needs a
        GPU, which only the workers may have, or if the user's own scheduler is there already."""
        return seconds > QUICK_SECONDS or self._on_gpus or self._request.cluster.kind == "scheduler"

    def connect(self, task_count: int) -> Pool:
        """Start or join the config's cluster, with workers for this many tasks if it allows."""
        from sgdlimit.execution.cluster.connect import connect

        request = self._request
        count = task_count
        if self._is_local:  # A local cluster cannot grow for a later round.
            count = request.threads if self._has_several_rounds else min(count, request.threads)
        task_bytes = max(batch_bytes(case) for case in request.study.cases)
        gpus = gpu.visible_devices() if self._on_gpus and self._is_local else []
        request.cache.mkdir(parents=True, exist_ok=True)
        pool = self.enter_context(connect(request.cluster, count, task_bytes, request.cache, gpus))
        if not self._is_local:
            _log.warning("waiting for a worker to connect")
        return pool

    def run(self, work: Sequence[Task], in_process: bool = False) -> list[Any]:
        """Run a round of tasks, send an event with their times, and return their results.

        With `in_process`, no cluster is started for them, however long they take.
        """
        if not work:
            return []
        estimate = sum(task.seconds for task in work)
        if self._pool is not None:
            self._pool.grow(len(work))
        elif not in_process and self._needs_a_cluster(estimate):
            self._pool = self.connect(len(work))
        outcomes = execute(work, self._pool, _Reporter(self._events, self.title))
        pairs = zip(outcomes, work, strict=True)
        self._events.send(
            "tasks",
            work=sum(done.seconds for done in outcomes),
            longest=max(done.seconds / task.max_pieces for done, task in pairs),
            workers=self.count,
            estimate=estimate,
        )
        return [done.result for done in outcomes]
