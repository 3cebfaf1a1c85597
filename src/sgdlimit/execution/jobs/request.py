"""What a job was asked to work on.

Reading a study's finished runs from the cache.
"""

import json
from collections.abc import Iterator
from pathlib import Path

from sgdlimit import checks, machine
from sgdlimit.config import canonical
from sgdlimit.config.cluster import ClusterSettings
from sgdlimit.costs.batches import batches
from sgdlimit.execution.jobs.job import Job
from sgdlimit.problem.state import Arrays
from sgdlimit.runs.case import Case
from sgdlimit.storage.cache_index import CachedCase, CacheIndex
from sgdlimit.storage.contents import Source


class Request:
    """For a job whose first input is a request, and whose output is in a study's folder of work."""

    def __init__(self, job: Job) -> None:
        site = json.loads(job.site)
        self.folder = job.output.parents[2]
        self.name = self.folder.name
        self.study = canonical.read(job.inputs[0])
        self.study.allow_own_code()  # The Snakefile has just written it from the config.
        self.cache = checks.path("cache", site.get("cache", "")).resolve()
        self.cluster = ClusterSettings.model_validate(site.get("cluster", {}))
        self.threads = min(job.threads, machine.cores()) if job.threads > 1 else 1


def _found(arrays: Arrays | None, case: Case) -> Arrays:
    if arrays is None:
        raise RuntimeError(f"the cache has lost results of {case}; another run will compute them")
    return arrays


def _parts(in_cache: CachedCase, case: Case) -> Iterator[Arrays]:
    """The case's results in the order of their seeds."""
    for batch in batches(case):
        for part, held in in_cache.cover(batch):
            yield _found(held.rows(part) if held else None, case)


def cached_source(cache: Path) -> Source:
    cache_index = CacheIndex(cache)

    def results(case: Case) -> tuple[Arrays, Iterator[Arrays]]:
        in_cache = CachedCase(cache_index, case)
        odes = _found(in_cache.odes.read(), case) if case.shares_odes else {}
        return odes, _parts(in_cache, case)

    return results
