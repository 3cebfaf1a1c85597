"""The jobs `integrate` and `simulate`, which fill the cache with a study's ODEs and its runs.

Each finds what the cache lacks, cuts that into the tasks of `execution.tasks`, and hands them to
its `Workers`. Its output for Snakemake is only a short list of what the cache now holds.

A *case* is one model, start and dimension. Its seeds are run in *batches*, and a *span* is a range
of seeds. In a study with `layout: grid`, many small cases are *bundled* into one task. Where the
start is random, each seed has its own ODEs, and `simulate` solves those with the runs.

As a rule, quick tasks run in the job's own process and others on a Dask cluster. The job writes
its progress as *events* to a file, from which `sgdlimit run` draws its bars.
"""

import contextlib
import json
import logging
import math
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from datetime import timedelta
from typing import Any

from sgdlimit.analysis.result import Result
from sgdlimit.costs import batches, durations
from sgdlimit.costs.batches import batch_bytes, is_bundled
from sgdlimit.costs.jobs import QUICK_SECONDS, Jobs
from sgdlimit.execution import sequential, tasks
from sgdlimit.execution.cluster.execute import Pool, Task, execute
from sgdlimit.execution.events import Sender
from sgdlimit.execution.jobs import Job
from sgdlimit.execution.jobs.request import Request
from sgdlimit.execution.tasks import MissingRuns
from sgdlimit.kernels import gpu
from sgdlimit.runs.case import Case, Span
from sgdlimit.storage import contents
from sgdlimit.storage.cache_index import CachedCase, CacheIndex

_MIN_REMOTE_ODE_SECONDS = 15  # ODEs that take less in all are not sent to other machines.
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
        # From these times, `sgdlimit plan` predicts the round's time on any number of workers. With
        # more of them a task would be cut finer, so only its longest possible piece bounds that.
        self._events.send(
            "tasks",
            work=sum(done.seconds for done in outcomes),
            longest=max(done.seconds / task.max_pieces for done, task in pairs),
            workers=self.count,
            estimate=estimate,
        )
        return [done.result for done in outcomes]


def integrate(job: Job) -> None:
    """Solve the ODEs that the cache lacks. The output names the files that hold them."""
    request = Request(job)
    cache_index = CacheIndex(request.cache)
    ode_files = {}
    unsolved = {}
    for case in request.study.cases:
        cached = CachedCase(cache_index, case)
        # A bundled case's ODEs are solved with its runs, unless the cache has some of it already.
        if case.seeds_share_odes and not (
            cached.is_empty and is_bundled(case, request.study.layout)
        ):
            ode_files[case.identity.name] = str(cached.odes.on_disk.relative_to(request.cache))
            if cached.odes.read() is None:
                unsolved[cached.odes] = case
    entries = {case: entry for entry, case in unsolved.items()}
    groups = batches.ode_groups(entries)
    costs = [group.seconds for group in groups]
    is_local = request.cluster.kind == "local"
    needs_no_workers = request.threads == 1 if is_local else sum(costs) < _MIN_REMOTE_ODE_SECONDS
    # If one ODE is most of the work, then threads inside its solver gain more than workers would.
    in_process = needs_no_workers or max(costs, default=0) > sum(costs) / 2
    threads = request.threads if in_process else 1
    work = [
        Task(tasks.integrate, ({x: entries[x] for x in cases}, threads), cost, str(cases[0]))
        for cases, cost in groups
    ]
    with Workers(request, job.events, job.rule) as workers:
        workers.run(work, in_process)
    job.output.write_text(json.dumps(ode_files, indent=1) + "\n")


def simulate(job: Job) -> None:
    """Make this job's part of the runs. The output counts them, by each case's name."""
    request = Request(job)
    with Workers(request, job.events, job.rule) as workers:

        def run(cases: list[Case]) -> list[Result]:
            _fill_cache(request, workers, cases)
            source = request.cached_results()
            return [Result(case, contents.arrays(case, source)) for case in cases]

        if request.study.analyses == 1:  # The number of seeds is fixed, and not `auto`.
            run_counts = _fill_cache(request, workers, request.study.cases, job.part)
        else:
            results = sequential.run_until_decided(request.study, run)
            run_counts = {result.case.identity.name: result.case.seeds for result in results}
    job.output.write_text(json.dumps(run_counts, indent=1) + "\n")


def _fill_cache(
    request: Request, workers: Workers, cases: Sequence[Case], part: str = "1of1"
) -> dict[str, int]:
    """Run what the cache lacks of one part of the cases' batches, such as "2of3".

    Return the number of runs in that part, whether new or not, by each case's name.
    """
    part_number, part_count = map(int, part.split("of"))
    spans: dict[Case, list[Span]] = {case: [] for case in cases}
    # The number of parts is given, so no limit on a job's hours is needed to choose it.
    for case, span in Jobs(cases, max_hours=math.inf).batches(part_number - 1, part_count):
        spans[case].append(span)

    cache_index = CacheIndex(request.cache)
    # Both go by a case's key in the cache. Cases that differ only in their labels share one, and so
    # are run once.
    wanted, missing = set(), {}
    run_counts: Counter[str] = Counter()
    for case, case_batches in spans.items():
        if not case_batches:
            continue
        cached = CachedCase(cache_index, case)
        for batch in case_batches:
            run_counts[case.identity.name] += len(batch.seeds)
            wanted.add((case.identity.key, batch))
            for span, earlier in cached.missing(batch, verify=True):
                missing[case.identity.key, span] = MissingRuns(case, span, cached.odes, earlier)
    total = sum(len(span.seeds) for _, span in wanted)
    _log.info("%s: %s", workers.title, _summary(missing.values(), total))
    work = list(_simulation_tasks(request, missing.values(), workers.max_count))
    if kernel_seconds := workers.run(work):
        in_kernels = f"{sum(kernel_seconds):.1f} s inside the kernels"
        _log.info("%s: %s, on %d workers", workers.title, in_kernels, workers.count)
    return run_counts


def _simulation_tasks(
    request: Request, missing: Collection[MissingRuns], worker_count: int
) -> Iterator[Task]:
    """Yield tasks for the missing runs. Small cases of a grid are bundled together, and a batch
    that would keep the other workers waiting is split."""
    layout = request.study.layout
    small = [runs for runs in missing if is_bundled(runs.case, layout)]
    for members in batches.bundles([runs.case for runs in small], worker_count):
        bundle = small[members]
        cost = sum(durations.computing_seconds(runs.case) for runs in bundle)
        label = f"{len(bundle)} small batches, from {bundle[0].case}"
        yield Task(tasks.simulate_bundle, (request.cache, bundle), cost, label)
    max_seconds = batches.longest_task_seconds(sum(runs.seconds for runs in missing), worker_count)
    for runs in missing:
        if not is_bundled(runs.case, layout):
            for span in batches.split_batch(runs.case, runs.span, runs.seconds / max_seconds):
                piece = runs._replace(span=span)
                arguments = request.cache, piece, request.cluster.checkpoint_seconds
                label = f"seeds {span.first} to {span.stop - 1} of {runs.case}"
                # The engine steps a group of seeds together, so no cut is finer than that.
                groups = math.ceil(len(span.seeds) / runs.case.backend.group)
                yield Task(tasks.simulate, arguments, piece.seconds, label, max_pieces=groups)


def _summary(missing: Collection[MissingRuns], total: int) -> str:
    """Return a line for the log, which says how many of the `total` runs must be made."""
    new = sum(len(runs.span.seeds) for runs in missing if runs.earlier is None)
    text = f"{new:,} of {total:,} runs are new"
    if reused := sum(len(runs.span.seeds) for runs in missing if runs.earlier):
        text += f" and {reused:,} go on from cached ones"
    return f"{text}, in {len(missing):,} batches"
