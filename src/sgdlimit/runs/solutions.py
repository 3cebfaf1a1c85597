"""What the theory says of a case, by the paths that it has in a store."""

import numpy as np

from sgdlimit.problem import spreading
from sgdlimit.problem.model import Model, bands
from sgdlimit.problem.overlaps import Overlaps
from sgdlimit.problem.state import Arrays
from sgdlimit.runs import names, observables
from sgdlimit.runs.case import Case
from sgdlimit.theory import effort
from sgdlimit.theory.progress import Report, part_of, unwatched


def solve(case: Case, seed: int = 0, threads: int = 1, report: Report = unwatched) -> Arrays:
    """The case's ODEs and predictions, from this seed's start, at exactly the recorded times."""
    from sgdlimit.theory import solver  # SciPy takes long to import, and SGD can do without.

    model, start = case.model, case.first_overlaps(seed)
    groups = {}
    for number, ode in enumerate(case.odes):
        of_ode = part_of(report, number, len(case.odes) + len(case.predictions))
        found = solver.solve(model, start, case.time, ode, threads, of_ode, case.bands)
        for name, formula in case.observables.items():
            found[name] = observables.evaluate(formula, case.teacher_overlaps, found)
        groups[names.ode_group(ode)] = found
    for name in case.predictions:
        from sgdlimit.theory.fluctuations import predict

        paths = effort.prediction_paths(model, len(case.steps))
        groups[name] = predict(model, start, case.time, paths, feedback=name == "prediction")
    return {
        f"{group}/{name}": values
        for group, arrays in groups.items()
        for name, values in arrays.items()
    }


def shared(case: Case, threads: int = 1, report: Report = unwatched) -> Arrays:
    """Those that all of the case's seeds have in common. With a random start there are none."""
    return solve(case, threads=threads, report=report) if case.shares_odes else {}


def band_constants(model: Model, start: Overlaps) -> Arrays:
    """What no step changes of the bands."""
    eigenvalues, shares, _, _ = bands(model)
    P = spreading.band_omegas(start)[:, model.p :, model.p :]
    return {"P_band": P, "band_eigenvalue": eigenvalues, "band_share": shares}


def stacked(each: list[Arrays]) -> Arrays:
    """Several seeds' solutions, with the seed as a new first axis."""
    return {name: np.array([arrays[name] for arrays in each]) for name in each[0]}
