"""What the theory says of a case, by the paths that it has in a store."""

import json
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model, bands
from sgdlimit.problem.starts import band_overlaps
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import COMPACT_PARTS, Arrays, select_times, with_whole_Q
from sgdlimit.runs import names, observables
from sgdlimit.runs.case import Case
from sgdlimit.theory import sizes
from sgdlimit.theory.odes import CONTROLS
from sgdlimit.theory.progress import Report, ignore_progress, part_of
from sgdlimit.theory.solving.paths import Path, Places

if TYPE_CHECKING:
    from sgdlimit.theory.solving.solver import Solution

_SHARE_OF_NOISE = 1 / 300  # The error that a sampled ODE should have, over √(δt/b).
_PATH = "path/"  # Solutions hold the ODE between the records under this. Stores do not keep it.


def path_of(solutions: Arrays) -> Path | None:
    if f"{_PATH}begins" not in solutions:
        return None
    places = Places(*(solutions[_PATH + name] for name in Places._fields))
    return Path._make([*(solutions[_PATH + name] for name in Path._fields[:-1]), places])


def without_path(solutions: Arrays) -> Arrays:
    return {name: x for name, x in solutions.items() if not name.startswith(_PATH)}


def _form(case: Case) -> str:
    if case.is_compact:
        return "compact"
    return "with_bands" if case.bands else "whole"


def _wanted_error(case: Case, ode: str) -> float:
    """A control's ODE is wrong on purpose, so it may have a larger one."""
    share = _SHARE_OF_NOISE * (10 if ode in CONTROLS else 1)
    return share * math.sqrt(case.dt / case.model.batch)


def solve(case: Case, seed: int = 0, threads: int = 1, report: Report = ignore_progress) -> Arrays:
    """The case's ODEs and predictions, from this seed's start, at exactly the recorded times."""
    from sgdlimit.theory.solving import (
        solver,  # SciPy takes long to import, and SGD can do without.
    )

    case.check_schedule()
    model, start = case.model, case.first_overlaps(seed)
    odes = []
    for number, ode in enumerate(case.odes):
        of_ode = part_of(report, number, len(case.odes) + len(case.predictions))
        keeps_path = ode == "full" and case.is_checked
        odes.append(
            solver.solve(
                model,
                start,
                case.time,
                ode,
                threads,
                of_ode,
                _form(case),
                keeps_path,
                _wanted_error(case, ode),
            )
        )
    return _with_the_rest(case, start, odes)


def _with_the_rest(case: Case, start: Overlaps, odes: Sequence["Solution"]) -> Arrays:
    groups: dict[str, Arrays] = {}
    for ode, (found, path) in zip(case.odes, odes, strict=True):
        if path:
            fields: dict[str, Any] = path._asdict() | path.places._asdict()
            groups["path"] = {name: x for name, x in fields.items() if name != "places"}
        for name, formula in case.observables.items():
            blocks = "Q", *COMPACT_PARTS, "M", "Q_band", "M_band"
            state = {
                x: found[x] for x in (*blocks, *graph_of(case.model).first_values) if x in found
            }
            each = (with_whole_Q(select_times(state, i)) for i in range(len(case.steps)))
            found[name] = np.array(
                [observables.evaluate(formula, case.model, start.P, x) for x in each]
            )
        groups[names.ode_group(ode)] = found
    for name in case.predictions:
        from sgdlimit.theory.noise.fluctuations import predict

        paths = case.prediction_paths or sizes.prediction_paths(
            case.model, len(case.steps), case.time[-1]
        )
        groups[name] = predict(case.model, start, case.time, paths, feedback=name == "prediction")
    return {
        f"{group}/{name}": values
        for group, arrays in groups.items()
        for name, values in arrays.items()
    }


def solve_together(cases: Iterable[Case]) -> dict[Case, Arrays]:
    """`solve` for cases with shared ODEs. Those that differ only in d or in their times share the
    solver's work."""
    from sgdlimit.theory.solving import solver

    alike: dict[Hashable, list[Case]] = {}
    for case in cases:
        case.check_schedule()
        start = json.dumps(case.identity.problem["start"])
        alike.setdefault((case.model, start, case.odes, _form(case), case.is_checked), []).append(
            case
        )
    found = {}
    for group in alike.values():
        first, times = group[0], [case.time for case in group]
        overlaps = first.first_overlaps(0)
        by_ode = [
            solver.solve_each(
                first.model,
                overlaps,
                times,
                ode,
                _form(first),
                ode == "full" and first.is_checked,
                [_wanted_error(case, ode) for case in group],
            )
            for ode in first.odes
        ]
        for case, *odes in zip(group, *by_ode, strict=True):
            found[case] = _with_the_rest(case, overlaps, odes)
    return found


def solve_shared(case: Case, threads: int = 1, report: Report = ignore_progress) -> Arrays:
    """The solutions that all of the case's seeds have in common. With a random start there are
    none."""
    return solve(case, threads=threads, report=report) if case.shares_odes else {}


def band_constants(model: Model, start: Overlaps) -> Arrays:
    """What no step changes of the bands."""
    eigenvalues, shares, _, _ = bands(model)
    P = band_overlaps.band_omegas(start)[:, model.p :, model.p :]
    return {"P_band": P, "band_eigenvalue": eigenvalues, "band_share": shares}


def stacked(each: list[Arrays]) -> Arrays:
    """Several seeds' solutions, with the seed as a new first axis."""
    return {name: np.array([arrays[name] for arrays in each]) for name in without_path(each[0])}
