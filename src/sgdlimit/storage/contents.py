"""Turning a case's batches of runs into the arrays that it has in a store.

A *case* is one model, start and dimension. An array goes by a path such as "runs/risk". The group
`runs` has a row for every seed. The group `sgd` has the overlaps of only the first `case.keep`
seeds, which are called *kept*, and so has `ode` if each seed has its own. docs/data.md lists the
arrays. They come in pieces, so that a case with many seeds need not be in memory all at once.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from sgdlimit.problem.state import Array, Arrays
from sgdlimit.runs import errors, reuse, solutions
from sgdlimit.runs.case import Case

# Returns the ODEs that a case's seeds share, and the results of its batches in the seeds' order.
Source = Callable[[Case], tuple[Arrays, Iterable[Arrays]]]


class Piece(NamedTuple):
    """Some rows, from row `first` on, of the array that has this path and this whole `shape`."""

    path: str
    shape: tuple[int, ...]
    first: int
    values: Array


def _batch_arrays(case: Case, batch: Arrays) -> Arrays:
    """Return what is stored of a batch: its records, and each run's error and divergence."""
    risk = batch["runs/risk"]
    totals = {
        "runs/diverged": errors.diverged(risk),
        "runs/diverged_at": errors.diverged_at(risk, case.time),
    }
    if case.odes:
        totals["runs/error"] = errors.run_errors(batch)
    # The engine's last state serves only to go on from. The kept seeds' risk is stored twice.
    return reuse.without_end_state(batch) | totals | {"sgd/risk": risk}


def _constants(case: Case, kept_groups: Iterable[str]) -> Arrays:
    """Return the arrays that depend on no run.

    They are the coordinates, the teachers' overlaps P, and any constants of the *bands* (the sets
    of an input's coordinates with one variance). The `kept_groups` have a row for each kept seed.
    """
    arrays = {f"{group}/seed": np.arange(case.keep) for group in kept_groups}
    fixed = {"P": case.teacher_overlaps}
    if case.bands:
        fixed |= solutions.band_constants(case.model, case.first_overlaps(0))
    for group in ("sgd", "ode") if case.odes else ("sgd",):
        arrays |= {f"{group}/{name}": values for name, values in fixed.items()}
    return arrays | {"time": case.time, "step": np.array(case.steps)}


def pieces(case: Case, source: Source) -> Iterator[Piece]:
    """Yield all of a case's arrays, a batch at a time. The pieces of one array come in order."""
    odes, batches = source(case)
    first_seed = 0
    groups = set()
    for batch in batches:
        seeds = np.arange(first_seed, first_seed + len(batch["runs/risk"]))
        for path, values in (_batch_arrays(case, batch) | {"runs/seed": seeds}).items():
            group = path.partition("/")[0]
            rows = case.seeds if group == "runs" else case.keep
            if first_seed < rows:
                groups.add(group)
                yield Piece(
                    path, (rows, *values.shape[1:]), first_seed, values[: rows - first_seed]
                )
        first_seed += len(seeds)
    if first_seed != case.seeds:
        raise RuntimeError(f"{case} has {first_seed} runs, not {case.seeds}")
    # The solver's own steps, its "path", are needed only while the runs are made.
    whole_arrays = solutions.without_path(odes) | _constants(case, sorted(groups - {"runs"}))
    for path, values in whole_arrays.items():
        yield Piece(path, np.shape(values), 0, values)


def arrays(case: Case, source: Source) -> Arrays:
    """Return all of a case's arrays, whole and in memory, by their paths."""
    by_path: dict[str, list[Array]] = {}
    for piece in pieces(case, source):
        by_path.setdefault(piece.path, []).append(piece.values)
    return {
        path: np.concatenate(values) if values[0].ndim else values[0]
        for path, values in by_path.items()
    }
