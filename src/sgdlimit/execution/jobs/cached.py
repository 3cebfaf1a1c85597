"""Reading a study's finished runs from the cache."""

import json
from collections.abc import Iterator, Sequence

from sgdlimit.costs.batches import batches
from sgdlimit.execution.jobs.request import Request
from sgdlimit.problem.state import Arrays
from sgdlimit.runs.case import Case
from sgdlimit.storage import files
from sgdlimit.storage.cache_index import CachedCase, CacheIndex
from sgdlimit.storage.contents import Source

_SEEDS = ".seeds.json"  # `simulate` tells `aggregate` in it where `seeds: auto` stopped.


def _found(arrays: Arrays | None, case: Case) -> Arrays:
    if arrays is None:
        raise RuntimeError(f"the cache has lost results of {case}; another run will compute them")
    return arrays


def _parts(in_cache: CachedCase, case: Case) -> Iterator[Arrays]:
    """The case's results in the order of their seeds."""
    for batch in batches(case):
        for part, held in in_cache.cover(batch):
            yield _found(held.rows(part) if held else None, case)


def source(request: Request) -> Source:
    cache_index = CacheIndex(request.cache)

    def of_case(case: Case) -> tuple[Arrays, Iterator[Arrays]]:
        in_cache = CachedCase(cache_index, case)
        odes = _found(in_cache.odes.read(), case) if case.shares_odes else {}
        return odes, _parts(in_cache, case)

    return of_case


def note_seeds(request: Request, cases: Sequence[Case]) -> None:
    seeds = {case.identity.name: case.seeds for case in cases}
    files.write_text(request.folder / _SEEDS, json.dumps(seeds) + "\n")


def cases(request: Request) -> list[Case]:
    """The study's, each with all of the seeds that were run."""
    study = request.study
    if study.analyses == 1:
        return study.cases
    seeds = json.loads((request.folder / _SEEDS).read_bytes())
    return [study.with_seeds(case, seeds[case.identity.name]) for case in study.cases]
