"""Where a job's tasks run: in its own process if they are quick, and else on one cluster."""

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

_LOG_SECONDS = 10

_log = logging.getLogger(__name__)


class _Reporter:
    """Sends an event at each further hundredth of the work, and now and then logs a line."""

    def __init__(self, events: Sender, title: str) -> None:
        self._events, self._title, self._percent = events, title, 0
        self._began = self._logged = time.monotonic()
        events.send("progress")

    def __call__(self, fraction: float) -> None:
        if (percent := int(100 * fraction + 1e-6)) <= self._percent:
            return
        self._percent, now = percent, time.monotonic()
        self._events.send("progress", fraction=percent / 100)
        if percent == 100 or now - self._logged > _LOG_SECONDS:
            left = timedelta(seconds=round((now - self._began) * (100 / percent - 1)))
            _log.info("%s: %d%% done, about %s left", self._title, percent, left)
            self._logged = now


class Workers(contextlib.ExitStack):
    """The cluster is started when it is first needed, and kept until the job ends."""

    def __init__(self, request: Request, events: Sender, rule: str) -> None:
        super().__init__()
        self._request, self._events = request, events
        self.title = f"{rule} {request.name}"
        self._is_local = request.cluster.kind == "local"
        self._on_gpus = rule == "simulate" and request.study.device == "cuda"
        self._may_get_more = rule == "simulate" and request.study.analyses > 1
        self._pool: Pool | None = None

    @property
    def most(self) -> int:
        """How many there can be."""
        return self._request.threads if self._is_local else self._request.cluster.workers

    @property
    def count(self) -> int:
        """How many there are now."""
        return max(self._pool.threads(), 1) if self._pool else 1

    def _needs_a_cluster(self, seconds: float) -> bool:
        """A user's own scheduler is there already, and GPUs may be on the workers alone."""
        return seconds > QUICK_SECONDS or self._on_gpus or self._request.cluster.kind == "scheduler"

    def _connect(self, tasks: int) -> Pool:
        from sgdlimit.execution.cluster.connect import connect

        request = self._request
        count = tasks
        if self._is_local:
            count = request.threads if self._may_get_more else min(tasks, request.threads)
        memory = max(batch_bytes(case) for case in request.study.cases)
        gpus = gpu.visible_devices() if self._on_gpus and self._is_local else []
        request.cache.mkdir(parents=True, exist_ok=True)
        pool = self.enter_context(connect(request.cluster, count, memory, request.cache, gpus))
        if not self._is_local:
            _log.warning("waiting for a worker to connect")
        return pool

    def run(self, tasks: Sequence[Task], here: bool = False) -> list[Any]:
        """The tasks' results. With `here`, they run in this process however long they take."""
        if not tasks:
            return []
        estimate = sum(task.seconds for task in tasks)
        if self._pool is not None:
            self._pool.grow(len(tasks))
        elif not here and self._needs_a_cluster(estimate):
            self._pool = self._connect(len(tasks))
        done = execute(tasks, self._pool, _Reporter(self._events, self.title))
        self._events.send(
            "tasks",
            work=sum(each.seconds for each in done),
            longest=max(x.seconds / task.most_pieces for x, task in zip(done, tasks, strict=True)),
            workers=self.count,
            estimate=estimate,
        )
        return [task.result for task in done]
