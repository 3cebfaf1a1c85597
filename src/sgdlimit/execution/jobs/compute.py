"""The jobs that fill the cache."""

import math
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from sgdlimit.analysis.result import Result
from sgdlimit.costs import bundles, seconds
from sgdlimit.costs.batches import batch_bytes
from sgdlimit.costs.jobs import Jobs
from sgdlimit.engines.cuda import devices
from sgdlimit.execution import sequential
from sgdlimit.execution.cluster import tasks
from sgdlimit.execution.cluster.execute import Task, execute
from sgdlimit.execution.cluster.tasks import Missing
from sgdlimit.execution.jobs import cached
from sgdlimit.execution.jobs.arguments import Arguments
from sgdlimit.execution.jobs.request import Request
from sgdlimit.runs.case import Case
from sgdlimit.runs.span import Span
from sgdlimit.storage import contents
from sgdlimit.storage.cache_index import CachedCase, CacheIndex

_WORTH_A_CLUSTER = 15  # Seconds of ODEs.


class _Use(NamedTuple):
    """What a cluster did."""

    kernel_seconds: float
    threads: int


def _distribute(request: Request, work: list[Task], title: str, gpus: Sequence[str] = ()) -> _Use:
    from sgdlimit.execution.cluster.connect import connect

    is_local = request.cluster.kind == "local"
    workers = min(len(work), request.threads) if is_local else len(work)
    memory = max(batch_bytes(case) for case in request.study.cases)
    request.cache.mkdir(parents=True, exist_ok=True)
    with connect(request.cluster, workers, memory, request.cache, gpus) as pool:
        if not is_local:
            print(f"{title}: waiting for a worker to connect", file=sys.stderr)
        return _Use(sum(execute(work, title, pool)), pool.threads())


def _is_bundled(request: Request, case: Case) -> bool:
    return request.study.layout == "grid" and bundles.is_small(case)


def integrate(arguments: Arguments) -> None:
    request = Request(arguments)
    cache_index = CacheIndex(request.cache)
    pending = {}
    for case in request.study.cases:
        in_cache = CachedCase(cache_index, case)
        # A small case's ODEs are solved with its runs, unless it has some already.
        is_left = in_cache.is_empty and _is_bundled(request, case)
        if case.shares_odes and not is_left and in_cache.odes.read() is None:
            pending[in_cache.odes] = case
    costs = [seconds.of_odes(case) for case in pending.values()]
    # A few wide ODEs are better served by threads inside the drift than by a worker each.
    here = sum(costs) < _WORTH_A_CLUSTER or 2 * max(costs) > sum(costs)
    threads = request.threads if here else 1
    work = [
        Task(tasks.integrate, (case, entry, threads), seconds.of_odes(case), str(case))
        for entry, case in pending.items()
    ]
    title = f"integrate {request.name}"
    if here:
        execute(work, title)
    else:
        _distribute(request, work, title)


def _tasks(request: Request, lacking: Collection[Missing]) -> Iterator[Task]:
    small = []
    for missing in lacking:
        if _is_bundled(request, missing.case):
            small.append(missing)
        else:
            arguments = request.cache, missing, request.cluster.checkpoint_seconds
            label = f"seeds {missing.span.first} to {missing.span.stop - 1} of {missing.case}"
            yield Task(tasks.simulate, arguments, missing.seconds, label)
    workers = request.threads if request.cluster.kind == "local" else request.cluster.workers
    for some in bundles.bundles([missing.case for missing in small], workers):
        bundle = small[some]
        cost = sum(seconds.of_computing(missing.case) for missing in bundle)
        label = f"{len(bundle)} small batches, from {bundle[0].case}"
        yield Task(tasks.simulate_small, (request.cache, bundle), cost, label)


def _summary(lacking: Collection[Missing], total: int) -> str:
    new = sum(len(each.span.seeds) for each in lacking if each.earlier is None)
    words = f"{new:,} of {total:,} runs are new"
    if reused := sum(len(each.span.seeds) for each in lacking if each.earlier):
        words += f" and {reused:,} go on from cached ones"
    return f"{words}, in {len(lacking):,} batches"


def simulate(arguments: Arguments) -> None:
    request = Request(arguments)
    if request.study.analyses == 1:
        _fill_cache(request, request.study.cases, arguments.part)
        return

    def run(cases: list[Case]) -> list[Result]:
        _fill_cache(request, cases)
        source = cached.source(request)
        return [Result(case, contents.arrays(case, source)) for case in cases]

    cached.note_seeds(request, [result.case for result in sequential.settle(request.study, run)])


def _fill_cache(request: Request, cases: Sequence[Case], part: str = "1of1") -> None:
    began = time.monotonic()
    number, count = map(int, part.split("of"))
    spans: dict[Case, list[Span]] = {case: [] for case in cases}
    for case, span in Jobs(cases, math.inf).batches(number - 1, count):
        spans[case].append(span)

    # Cases that differ only in their labels have one key, and are run once.
    cache_index, wanted, lacking = CacheIndex(request.cache), set(), {}
    for case in filter(spans.get, spans):
        in_cache = CachedCase(cache_index, case)
        for batch in spans[case]:
            wanted.add((case.identity.key, batch))
            gaps = in_cache.missing(batch, verified=True)
            for span, earlier in gaps:
                lacking[case.identity.key, span] = Missing(case, span, in_cache.odes, earlier)
    title = f"simulate {request.name}"
    total = sum(len(span.seeds) for _, span in wanted)
    print(f"{title}: {_summary(lacking.values(), total)}", file=sys.stderr)
    if not lacking:
        return

    work = list(_tasks(request, lacking.values()))
    own_gpus = request.study.device == "cuda" and request.cluster.kind == "local"
    use = _distribute(request, work, title, devices.visible() if own_gpus else [])
    took = time.monotonic() - began
    share = use.kernel_seconds / took / max(use.threads, 1)
    print(
        f"{title}: {took:.0f} s on {use.threads} workers, {share:.0%} in the kernels",
        file=sys.stderr,
    )
