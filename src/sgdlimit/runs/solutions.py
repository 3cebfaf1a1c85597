"""Solving a case's ODEs and predicting its fluctuations, at exactly the times that it records.

The *solutions* of a case are arrays under the paths that they have in a store, such as "ode/Q" or
"prediction/Q_std". They also hold the true ODE's *path*, a piecewise polynomial in time, against
which runs are checked between their records. Stores do not keep that path. The true ODE is called
"full", and a *control* is an ODE that is wrong on purpose. An ODE is *sampled* if its means over
the inputs come from random points.

The solver is imported only when it is used, since SciPy is slow to import and SGD can do without.
"""

import json
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model, bands
from sgdlimit.problem.starts import band_overlaps
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import COMPACT_PARTS, Array, Arrays, select_times, with_whole_Q
from sgdlimit.runs import names, observables
from sgdlimit.runs.case import Case, OdeTarget
from sgdlimit.theory import sizes
from sgdlimit.theory.odes import CONTROLS
from sgdlimit.theory.progress import Report, ignore_progress, part_of
from sgdlimit.theory.solving.paths import Path, Places

if TYPE_CHECKING:
    from sgdlimit.theory.solving.solver import Solution

# A sampled ODE aims at an error of this share of √(δt/b), which is the scale of SGD's distance from
# it. δt is the time of one step, and b the number of samples in a step.
_SHARE_OF_NOISE = 1 / 300
_CONTROL_LOOSENESS = 10  # A control is wrong anyway, so its error may be this many times larger.
_PATH_PREFIX = "path/"


def _cached_name(field: str) -> str:
    """Return the name in caches of a field of a `Path`. One field keeps its former name there."""
    return _PATH_PREFIX + ("stretch_begins" if field == "last_changes" else field)


def _path_arrays(path: Path) -> Arrays:
    """Flatten a path, whose `places` say which of its polynomials each entry of Q and M follows."""
    fields: dict[str, Any] = path._asdict() | path.places._asdict()
    return {_cached_name(name): values for name, values in fields.items() if name != "places"}


def path_of(solutions: Arrays) -> Path | None:
    """Return the true ODE's path from a case's solutions, or None if they have none."""
    if f"{_PATH_PREFIX}begins" not in solutions:
        return None
    places = Places(*(solutions[_cached_name(name)] for name in Places._fields))
    return Path._make([*(solutions[_cached_name(name)] for name in Path._fields[:-1]), places])


def without_path(solutions: Arrays) -> Arrays:
    return {name: values for name, values in solutions.items() if not name.startswith(_PATH_PREFIX)}


def _output_form(case: Case) -> str:
    """Return the solver's name for the form in which the case stores the ODE's overlaps."""
    if case.is_compact:
        return "compact"  # Only Q's distinct entries, with no p × p matrix.
    return "with_bands" if case.bands else "whole"


def _ode_target(case: Case) -> OdeTarget:
    return case.ode_target or OdeTarget(float(case.time[-1]), case.dt)


def wanted_error(case: Case, ode: str) -> float:
    """Return the error that a sampled ODE aims at."""
    share = _SHARE_OF_NOISE * (_CONTROL_LOOSENESS if ode in CONTROLS else 1)
    return share * math.sqrt(_ode_target(case).dt / case.model.batch)


def prediction_paths(case: Case) -> int:
    """Return the number of random paths that a prediction of the case's fluctuations samples."""
    return case.prediction_paths or sizes.prediction_paths(
        case.model, len(case.steps), case.time[-1]
    )


def _problem(case: Case) -> Hashable:
    """Return what is equal among cases that have the same ODEs, at any d and any times."""
    return case.model, json.dumps(case.identity.problem["start"]), case.odes, _output_form(case)


def _grouped(cases: Iterable[Case], key: Callable[[Case], Hashable]) -> list[list[Case]]:
    groups: dict[Hashable, list[Case]] = {}
    for case in cases:
        groups.setdefault(key(case), []).append(case)
    return list(groups.values())


def with_common_ode_targets(cases: Sequence[Case]) -> list[Case]:
    """Return the cases, changed so that those with the same sampled ODEs need only one solve.

    That goes up to the latest of their horizons, and is accurate enough for their shortest steps.
    """
    changed: dict[Case, Case] = {}
    sampled = (case for case in cases if case.seeds_share_odes and case.has_sampled_odes)
    for group in _grouped(sampled, _problem):
        horizons, step_times = zip(*map(_ode_target, group), strict=True)
        target = OdeTarget(max(horizons), min(step_times))
        changed |= {x: replace(x, ode_target=target) for x in group if _ode_target(x) != target}
    return [changed.get(case, case) for case in cases]


def groups_with_one_solve(cases: Iterable[Case]) -> list[list[Case]]:
    """Return the cases in groups, in each of which `solve_together` solves every ODE only once."""

    def key(case: Case) -> Hashable:
        return _problem(case), _ode_target(case) if case.has_sampled_odes else case.time.tobytes()

    return _grouped(cases, key)


def _solve_group(group: Sequence[Case], seed: int, threads: int, report: Report) -> list[Arrays]:
    """Return the ODEs and predictions of cases that have one `_problem`, from this seed's start."""
    from sgdlimit.theory.solving import solver

    for case in group:
        case.check_schedule()
    first = group[0]
    start = first.first_overlaps(seed)
    part_count = len(first.odes) + max(len(case.predictions) for case in group)
    by_ode = [
        solver.solve_each(
            first.model,
            start,
            [solver.Wanted(x.time, wanted_error(x, ode), _ode_target(x).horizon) for x in group],
            ode,
            threads,
            part_of(report, number, part_count),
            form=_output_form(first),
            keeps_path=ode == "full",
        )
        for number, ode in enumerate(first.odes)
    ]
    return [_assemble(case, start, odes) for case, *odes in zip(group, *by_ode, strict=True)]


def solve(case: Case, seed: int = 0, threads: int = 1, report: Report = ignore_progress) -> Arrays:
    """Return the case's ODEs and predictions, from this seed's start."""
    return _solve_group([case], seed, threads, report)[0]


def solve_shared(case: Case, threads: int = 1, report: Report = ignore_progress) -> Arrays:
    """Return the solutions that all of the case's seeds share, or {} if they share no ODE."""
    return solve(case, threads=threads, report=report) if case.seeds_share_odes else {}


def solve_together(
    cases: Iterable[Case], threads: int = 1, report: Report = ignore_progress
) -> dict[Case, Arrays]:
    """Return what `solve` gives for each of these cases, none of which may have a random start.

    Cases that differ only in d or in their times have the same ODEs, and share the solver's work.
    """
    groups = _grouped(cases, _problem)
    solutions: dict[Case, Arrays] = {}
    for number, group in enumerate(groups):
        solved = _solve_group(group, 0, threads, part_of(report, number, len(groups)))
        solutions.update(zip(group, solved, strict=True))
    return solutions


def _observable_values(case: Case, formula: str, P: Array, solution: Arrays) -> Array:
    """Return an observable along one ODE. Only one record's whole Q is built at a time."""
    blocks = "Q", *COMPACT_PARTS, "M", "Q_band", "M_band", *graph_of(case.model).first_values
    states = {name: solution[name] for name in blocks if name in solution}
    records = (with_whole_Q(select_times(states, index)) for index in range(len(case.steps)))
    return np.array([observables.evaluate(formula, case.model, P, state) for state in records])


def _assemble(case: Case, start: Overlaps, odes: Sequence["Solution"]) -> Arrays:
    """Return a case's solutions: these solved ODEs, their observables, and its predictions."""
    solutions: Arrays = {}
    for ode, (solved, path) in zip(case.odes, odes, strict=True):
        if path:
            solutions |= _path_arrays(path)
        arrays = dict(solved)  # Other cases may have the same solution.
        for name, formula in case.observables.items():
            arrays[name] = _observable_values(case, formula, start.P, arrays)
        solutions |= {f"{names.ode_group(ode)}/{name}": values for name, values in arrays.items()}
    for group in case.predictions:
        from sgdlimit.theory.noise.fluctuations import predict

        feedback = group == "prediction"  # In the other, a control, the drift ignores deviations.
        arrays = predict(case.model, start, case.time, prediction_paths(case), feedback)
        solutions |= {f"{group}/{name}": values for name, values in arrays.items()}
    return solutions


def band_constants(model: Model, start: Overlaps) -> Arrays:
    """Return what no step changes in each band of the spectrum: its P, eigenvalue and share."""
    eigenvalues, shares, _, _ = bands(model)
    P = band_overlaps.band_omegas(start)[:, model.p :, model.p :]
    return {"P_band": P, "band_eigenvalue": eigenvalues, "band_share": shares}


def stack_seeds(by_seed: list[Arrays]) -> Arrays:
    """Join several seeds' arrays along a new first axis. The ODEs' paths are left out."""
    return {
        name: np.array([arrays[name] for arrays in by_seed]) for name in without_path(by_seed[0])
    }
