"""Reading a study's finished runs from the cache."""

from collections.abc import Iterator
from pathlib import Path

from sgdlimit.costs.batches import batches
from sgdlimit.problem.state import Arrays
from sgdlimit.runs.case import Case
from sgdlimit.storage.cache_index import CachedCase, CacheIndex
from sgdlimit.storage.contents import Source


def _found(arrays: Arrays | None, case: Case) -> Arrays:
    if arrays is None:
        raise RuntimeError(f"the cache has lost results of {case}; another run will compute them")
    return arrays


def _parts(in_cache: CachedCase, case: Case) -> Iterator[Arrays]:
    """The case's results in the order of their seeds."""
    for batch in batches(case):
        for part, held in in_cache.cover(batch):
            yield _found(held.rows(part) if held else None, case)


def source(cache: Path) -> Source:
    cache_index = CacheIndex(cache)

    def results(case: Case) -> tuple[Arrays, Iterator[Arrays]]:
        in_cache = CachedCase(cache_index, case)
        odes = _found(in_cache.odes.read(), case) if case.shares_odes else {}
        return odes, _parts(in_cache, case)

    return results
