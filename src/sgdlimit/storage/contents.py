"""The arrays that a case has in a store, from its results."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from sgdlimit.problem.state import Array, Arrays
from sgdlimit.runs import errors, reuse, solutions
from sgdlimit.runs.case import Case

# For a case: the ODEs that its seeds share, and its seeds' results, in order, some at a time.
Source = Callable[[Case], tuple[Arrays, Iterable[Arrays]]]


class Piece(NamedTuple):
    """The rows from `first` on of an array of this `shape`. Pieces of one array come in order."""

    path: str
    shape: tuple[int, ...]
    first: int
    values: Array


def _with_totals(case: Case, part: Arrays) -> Arrays:
    risk = part["runs/risk"]
    totals = {
        "runs/diverged": errors.diverged(risk),
        "runs/diverged_at": errors.diverged_at(risk, case.time),
    }
    if case.odes:
        totals["runs/error"] = errors.run_errors(part)
    return reuse.without_end_state(part) | totals | {"sgd/risk": risk}


def _constants(case: Case, kept_groups: Iterable[str]) -> Arrays:
    found = {f"{group}/seed": np.arange(case.keep) for group in kept_groups}
    of_teachers = {"P": case.teacher_overlaps}
    if case.bands:
        of_teachers |= solutions.band_constants(case.model, case.first_overlaps(0))
    for group in ("sgd", "ode") if case.odes else ("sgd",):
        found |= {f"{group}/{name}": values for name, values in of_teachers.items()}
    return found | {"time": case.time, "step": np.array(case.steps)}


def pieces(case: Case, source: Source) -> Iterator[Piece]:
    shared, parts = source(case)
    done, groups = 0, set()
    for part in (_with_totals(case, part) for part in parts):
        count = len(part["runs/risk"])
        for path, values in (part | {"runs/seed": np.arange(done, done + count)}).items():
            group = path.partition("/")[0]
            rows = case.seeds if group == "runs" else case.keep
            if done < rows:
                groups.add(group)
                yield Piece(path, (rows, *values.shape[1:]), done, values[: rows - done])
        done += count
    if done != case.seeds:
        raise RuntimeError(f"{case} has {done} runs, not {case.seeds}")
    for path, values in (
        solutions.without_path(shared) | _constants(case, sorted(groups - {"runs"}))
    ).items():
        yield Piece(path, np.shape(values), 0, values)


def arrays(case: Case, source: Source) -> Arrays:
    """All of them, in memory."""
    found: dict[str, list[Array]] = {}
    for piece in pieces(case, source):
        found.setdefault(piece.path, []).append(piece.values)
    return {path: np.concatenate(each) if each[0].ndim else each[0] for path, each in found.items()}
