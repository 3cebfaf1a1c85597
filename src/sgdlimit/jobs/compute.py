"""The jobs that fill the cache."""

import json
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from sgdlimit import cost, machine, planning, studies
from sgdlimit.case import NUMERICS, Case
from sgdlimit.cluster import tasks
from sgdlimit.cluster.execute import Task, execute
from sgdlimit.cluster.settings import ClusterSettings
from sgdlimit.data.cache import Shelf
from sgdlimit.kernels import cuda

_WORTH_A_CLUSTER = 30  # Seconds of ODEs.


class Request:
    """What a job was asked: its first path is the study's settings.json."""

    def __init__(self, arguments: Namespace) -> None:
        settings, site = arguments.paths[0], json.loads(arguments.site)
        self.name: str = settings.parent.name
        self.study = studies.parse(json.loads(settings.read_text(encoding="utf-8"))["study"])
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
        with connect(self.cluster, workers, memory, self.cache, gpus) as client:
            if self.cluster.kind != "local":
                print(f"{title}: waiting for a worker to connect", file=sys.stderr)
                client.wait_for_workers(1)
                with tempfile.NamedTemporaryFile(dir=self.cache) as marker:
                    client.run(tasks.check_worker, Path(marker.name), NUMERICS)
            return sum(execute(work, title, client)), sum(client.nthreads().values())


def integrate(arguments: Namespace) -> None:
    request = Request(arguments)
    shared = {case.key: case for case in request.study.cases if planning.shared_ode_seconds(case)}
    pending = [case for case in shared.values() if not Shelf(request.cache, case).has_odes]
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
    hours = cluster.job_cpu_hours if count > 1 else float("inf")
    batches = planning.jobs(request.study.cases, hours)[index - 1].batches
    shelves: dict[Case, Shelf] = {case: Shelf(request.cache, case) for case in dict(batches)}
    work = {
        (case.key, span): Task(
            tasks.simulate,
            (case, shelves[case].folder, span, cluster.checkpoint_seconds),
            planning.span_seconds(case, span),
            f"seeds {span.first} to {span.stop - 1} of {case}",
        )
        for case, batch in batches
        for span in shelves[case].missing([batch])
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
