"""The jobs that fill the cache."""

import json
import logging
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from sgdlimit.analysis.result import Result
from sgdlimit.costs import batches, durations
from sgdlimit.costs.jobs import Jobs
from sgdlimit.execution import sequential, tasks
from sgdlimit.execution.cluster.execute import Task
from sgdlimit.execution.jobs.job import Job
from sgdlimit.execution.jobs.request import Request, cached_source
from sgdlimit.execution.jobs.workers import Workers
from sgdlimit.execution.tasks import Missing
from sgdlimit.runs.case import Case, Span
from sgdlimit.storage import contents
from sgdlimit.storage.cache_index import CachedCase, CacheIndex

_WORTH_OTHER_MACHINES = 15  # Seconds of ODEs.

_log = logging.getLogger(__name__)


def _is_bundled(request: Request, case: Case) -> bool:
    return request.study.layout == "grid" and batches.is_small_case(case)


def integrate(job: Job) -> None:
    """Its output has the place in the cache of each case's ODEs, by the case's name."""
    request = Request(job)
    cache_index = CacheIndex(request.cache)
    places, pending = {}, {}
    for case in request.study.cases:
        in_cache = CachedCase(cache_index, case)
        # A small case's ODEs are solved with its runs, unless it has some already.
        if case.shares_odes and not (in_cache.is_empty and _is_bundled(request, case)):
            places[case.identity.name] = str(in_cache.odes.on_disk.relative_to(request.cache))
            if in_cache.odes.read() is None:
                pending[in_cache.odes] = case
    costs = [durations.ode_seconds(case) for case in pending.values()]
    is_local = request.cluster.kind == "local"
    is_small = request.threads == 1 if is_local else sum(costs) < _WORTH_OTHER_MACHINES
    # A few wide ODEs are better served by threads inside the drift than by a worker each.
    here = is_small or 2 * max(costs, default=0) > sum(costs)
    threads = request.threads if here else 1
    work = [
        Task(tasks.integrate, (case, entry, threads), cost, str(case))
        for (entry, case), cost in zip(pending.items(), costs, strict=True)
    ]
    with Workers(request, job.events, job.rule) as workers:
        workers.run(work, here)
    job.output.write_text(json.dumps(places, indent=1) + "\n")


def simulate(job: Job) -> None:
    """Its output says how many runs of each case it has in the cache, by the case's name."""
    request = Request(job)
    with Workers(request, job.events, job.rule) as workers:

        def run(cases: list[Case]) -> list[Result]:
            _fill_cache(request, workers, cases)
            source = cached_source(request.cache)
            return [Result(case, contents.arrays(case, source)) for case in cases]

        if request.study.analyses == 1:
            runs = _fill_cache(request, workers, request.study.cases, job.part)
        else:
            results = sequential.settle(request.study, run)
            runs = {result.case.identity.name: result.case.seeds for result in results}
    job.output.write_text(json.dumps(runs, indent=1) + "\n")


def _fill_cache(
    request: Request, workers: Workers, cases: Sequence[Case], part: str = "1of1"
) -> dict[str, int]:
    """Run what the cache lacks of this part of the cases' batches, and count the part's runs."""
    number, count = map(int, part.split("of"))
    spans: dict[Case, list[Span]] = {case: [] for case in cases}
    for case, span in Jobs(cases, math.inf).batches(number - 1, count):
        spans[case].append(span)

    # Cases that differ only in their labels have one key, and are run once.
    cache_index, wanted, lacking = CacheIndex(request.cache), set(), {}
    runs: Counter[str] = Counter()
    for case in filter(spans.get, spans):
        in_cache = CachedCase(cache_index, case)
        for batch in spans[case]:
            runs[case.identity.name] += len(batch.seeds)
            wanted.add((case.identity.key, batch))
            for span, earlier in in_cache.missing(batch, verified=True):
                lacking[case.identity.key, span] = Missing(case, span, in_cache.odes, earlier)
    total = sum(len(span.seeds) for _, span in wanted)
    _log.info("%s: %s", workers.title, _summary(lacking.values(), total))
    if kernel_seconds := workers.run(list(_tasks(request, lacking.values(), workers.most))):
        inside = f"{sum(kernel_seconds):.1f} s inside the kernels"
        _log.info("%s: %s, on %d workers", workers.title, inside, workers.count)
    return runs


def _tasks(request: Request, lacking: Collection[Missing], workers: int) -> Iterator[Task]:
    small = [missing for missing in lacking if _is_bundled(request, missing.case)]
    for some in batches.bundles([missing.case for missing in small], workers):
        bundle = small[some]
        cost = sum(durations.computing_seconds(missing.case) for missing in bundle)
        label = f"{len(bundle)} small batches, from {bundle[0].case}"
        yield Task(tasks.simulate_small, (request.cache, bundle), cost, label)
    longest = batches.longest_task_seconds(sum(missing.seconds for missing in lacking), workers)
    for missing in lacking:
        if not _is_bundled(request, missing.case):
            for span in batches.split_batch(missing.case, missing.span, missing.seconds / longest):
                piece = missing._replace(span=span)
                arguments = request.cache, piece, request.cluster.checkpoint_seconds
                label = f"seeds {span.first} to {span.stop - 1} of {missing.case}"
                groups = math.ceil(len(span.seeds) / missing.case.backend.group)
                yield Task(tasks.simulate, arguments, piece.seconds, label, groups)


def _summary(lacking: Collection[Missing], total: int) -> str:
    new = sum(len(each.span.seeds) for each in lacking if each.earlier is None)
    words = f"{new:,} of {total:,} runs are new"
    if reused := sum(len(each.span.seeds) for each in lacking if each.earlier):
        words += f" and {reused:,} go on from cached ones"
    return f"{words}, in {len(lacking):,} batches"
