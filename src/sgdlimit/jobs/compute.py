"""The jobs that fill the cache."""

import json
import math
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from sgdlimit import cost, currency, machine, planning
from sgdlimit.cluster import tasks
from sgdlimit.cluster.execute import Task, execute
from sgdlimit.cluster.settings import ClusterSettings
from sgdlimit.data import cache
from sgdlimit.kernels import cuda

_WORTH_A_CLUSTER = 30  # Seconds of ODEs.


class Request:
    """What a job was asked: its first path is the study's settings.json."""

    def __init__(self, arguments: Namespace) -> None:
        site = json.loads(arguments.site)
        self.folder: Path = arguments.paths[0].parent
        self.name = self.folder.name
        self.study = currency.asked(self.folder)
        self.cache = Path(site.get("cache", "")).expanduser().resolve()
        self.cluster = ClusterSettings.model_validate(site.get("cluster", {}))
        self.threads: int = min(arguments.threads, machine.cores())

    def distribute(
        self, work: list[Task], title: str, gpus: Sequence[str] = ()
    ) -> tuple[float, int]:
        """Run the tasks on a cluster. Returns the sum of their results, and the threads it had."""
        from sgdlimit.cluster.connect import connect

        workers = min(len(work), self.threads if self.cluster.kind == "local" else len(work))
        memory = max(map(cost.batch_bytes, self.study.cases))
        self.cache.mkdir(parents=True, exist_ok=True)
        with connect(self.cluster, workers, memory, self.cache, gpus) as pool:
            if self.cluster.kind != "local":
                print(f"{title}: waiting for a worker to connect", file=sys.stderr)
            return sum(execute(work, title, pool)), pool.threads()


def integrate(arguments: Namespace) -> None:
    request = Request(arguments)
    shared = {case.key: case for case in request.study.cases if case.shares_odes}
    pending = [
        x for key, x in shared.items() if cache.read(request.cache / key / cache.ODES) is None
    ]
    seconds = [cost.ode_seconds(case) for case in pending]
    # A few wide ODEs are better served by threads inside the drift than by a worker each.
    here = sum(seconds) < _WORTH_A_CLUSTER or 2 * max(seconds) > sum(seconds)
    work = [
        Task(
            tasks.integrate,
            (case, request.cache / case.key, request.threads if here else 1),
            s,
            str(case),
        )
        for case, s in zip(pending, seconds, strict=True)
    ]
    if here:
        execute(work, f"integrate {request.name}")
    else:
        request.distribute(work, f"integrate {request.name}")


def simulate(arguments: Namespace) -> None:
    began, request = time.monotonic(), Request(arguments)
    cluster, (index, count) = request.cluster, map(int, arguments.part.split("of"))
    batches = list(planning.Jobs(request.study.cases, math.inf).batches(index - 1, count))
    shelves = {case: cache.Shelf(request.cache, case) for case in dict(batches)}
    work = {
        (case.key, span): Task(
            tasks.simulate,
            (case, shelves[case].folder, span, cluster.checkpoint_seconds),
            planning.span_seconds(case, span),
            f"seeds {span.first} to {span.stop - 1} of {case}",
        )
        for case, batch in batches
        for span in shelves[case].missing(batch, verified=True)
    }
    title = f"simulate {request.name}"
    new = sum(span.stop - span.first for _, span in work)
    total = sum(span.stop - span.first for _, span in {(c.key, s) for c, s in batches})
    print(f"{title}: {new:,} of {total:,} runs are new, in {len(work):,} batches", file=sys.stderr)
    if work:
        gpus = cuda.visible() if request.study.device == "cuda" and cluster.kind == "local" else []
        inside, threads = request.distribute(list(work.values()), title, gpus)
        took = time.monotonic() - began
        share = inside / took / max(threads, 1)
        print(
            f"{title}: {took:.0f} s on {threads} workers, {share:.0%} in the kernels",
            file=sys.stderr,
        )
