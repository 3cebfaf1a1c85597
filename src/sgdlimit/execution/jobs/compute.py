"""The jobs that fill the cache."""

import math
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

from sgdlimit.costs import seconds
from sgdlimit.costs.batches import batch_bytes, span_seconds
from sgdlimit.costs.jobs import Jobs
from sgdlimit.engines.cuda import devices
from sgdlimit.execution.cluster import tasks
from sgdlimit.execution.cluster.execute import Task, execute
from sgdlimit.execution.jobs.arguments import Arguments
from sgdlimit.execution.jobs.audit import audit
from sgdlimit.execution.jobs.request import Request
from sgdlimit.storage import cache

_WORTH_A_CLUSTER = 30  # Seconds of ODEs.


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


def integrate(arguments: Arguments) -> None:
    request = Request(arguments)
    for case in request.study.cases:
        audit(request.cache, case)
    by_folder = {
        request.cache / case.identity.key: case for case in request.study.cases if case.shares_odes
    }
    pending = {
        folder: case
        for folder, case in by_folder.items()
        if cache.read(folder / cache.ODES) is None
    }
    costs = [seconds.of_odes(case) for case in pending.values()]
    # A few wide ODEs are better served by threads inside the drift than by a worker each.
    here = sum(costs) < _WORTH_A_CLUSTER or 2 * max(costs) > sum(costs)
    threads = request.threads if here else 1
    work = [
        Task(tasks.integrate, (case, folder, threads), seconds.of_odes(case), str(case))
        for folder, case in pending.items()
    ]
    title = f"integrate {request.name}"
    if here:
        execute(work, title)
    else:
        _distribute(request, work, title)


def simulate(arguments: Arguments) -> None:
    began = time.monotonic()
    request = Request(arguments)
    number, count = map(int, arguments.part.split("of"))
    batches = list(Jobs(request.study.cases, math.inf).batches(number - 1, count))
    shelves = {case: cache.Shelf(request.cache, case) for case in dict(batches)}

    # Cases that differ only in their labels have one key, and are run once.
    wanted = {(case.identity.key, batch) for case, batch in batches}
    work = {}
    for case, batch in batches:
        for span in shelves[case].missing(batch, verified=True):
            work[case.identity.key, span] = Task(
                tasks.simulate,
                (case, shelves[case].folder, span, request.cluster.checkpoint_seconds),
                span_seconds(case, span),
                f"seeds {span.first} to {span.stop - 1} of {case}",
            )
    title = f"simulate {request.name}"
    new = sum(len(span.seeds) for _, span in work)
    total = sum(len(span.seeds) for _, span in wanted)
    print(f"{title}: {new:,} of {total:,} runs are new, in {len(work):,} batches", file=sys.stderr)
    if not work:
        return

    own_gpus = request.study.device == "cuda" and request.cluster.kind == "local"
    use = _distribute(request, list(work.values()), title, devices.visible() if own_gpus else [])
    took = time.monotonic() - began
    share = use.kernel_seconds / took / max(use.threads, 1)
    print(
        f"{title}: {took:.0f} s on {use.threads} workers, {share:.0%} in the kernels",
        file=sys.stderr,
    )
