"""What a job works from: the study that it was asked for, and that study's results in the cache.

The cache holds the solved ODEs of each *case* (one model, start and dimension), and its runs of SGD
in *batches* of seeds. Where the start is random, each seed has its own ODEs, which its batch holds.
"""

import json
from collections.abc import Iterator

from sgdlimit import checks, machine
from sgdlimit.config import canonical
from sgdlimit.config.cluster import ClusterSettings
from sgdlimit.costs.batches import batches
from sgdlimit.execution.jobs import Job
from sgdlimit.problem.state import Arrays
from sgdlimit.runs.case import Case
from sgdlimit.storage.cache_index import CachedCase, CacheIndex
from sgdlimit.storage.contents import Source


class Request:
    """A job's study, its folder of results, and the cache, cluster and threads that it may use.

    The job's first input must be the file of the study's settings that `execution.requests` wrote.
    Its output must be in `results/<study>/.work/<version>/`, which is how the folder is found.
    """

    def __init__(self, job: Job) -> None:
        site = json.loads(job.site)  # The config's settings that no result depends on.
        self.folder = job.output.parents[2]
        self.name = self.folder.name
        self.study = canonical.read(job.inputs[0])
        # The user's own activation functions may run: the file was just made from their config.
        self.study.allow_own_code()
        self.cache = checks.path("cache", site.get("cache", "")).resolve()
        self.cluster = ClusterSettings.model_validate(site.get("cluster", {}))
        # Counting the cores imports Dask, which a job with one thread is spared.
        self.threads = min(job.threads, machine.cores()) if job.threads > 1 else 1

    def cached_results(self) -> Source:
        """Return a function that reads a case's ODEs and batches from the cache as it is now."""
        cache_index = CacheIndex(self.cache)

        def read_case(case: Case) -> tuple[Arrays, Iterator[Arrays]]:
            cached = CachedCase(cache_index, case)
            odes = _require(cached.odes.read(), case) if case.seeds_share_odes else {}
            return odes, _read_batches(cached, case)

        return read_case


def _read_batches(cached: CachedCase, case: Case) -> Iterator[Arrays]:
    """Yield the case's results in the order of their seeds, at most one batch at a time."""
    for batch in batches(case):
        for span, cached_batch in cached.cover(batch):
            yield _require(cached_batch.rows(span) if cached_batch else None, case)


def _require(arrays: Arrays | None, case: Case) -> Arrays:
    """Return what was read from the cache, and refuse to go on if it was not there."""
    if arrays is None:
        raise RuntimeError(f"the cache has lost results of {case}; another run will compute them")
    return arrays
