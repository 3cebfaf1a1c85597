"""Every variable's dimensions and meaning, by its exact name."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sgdlimit import checks
from sgdlimit.problem.equations import MEASURES
from sgdlimit.problem.keys import OPTIONS
from sgdlimit.problem.state import BAND_BLOCKS, BLOCKS, OVERLAPS
from sgdlimit.runs import names
from sgdlimit.theory import odes

if TYPE_CHECKING:
    import xarray as xr


class Variable(NamedTuple):
    dimensions: tuple[str, ...]
    meaning: str


_SEED = ("seed",)
_TIME = ("time",)
_SEED_AND_TIME = ("seed", "time")

_COORDINATES = {
    "seed": Variable(_SEED, "seed number"),
    "time": Variable(_TIME, "time t"),
    "step": Variable(_TIME, "SGD steps ν"),
    "alpha": Variable(_TIME, "samples per dimension α"),
    "band_eigenvalue": Variable(("band",), "eigenvalue of the inputs' covariance"),
    "band_share": Variable(("band",), "share of the coordinates"),
    "quantile": Variable(("quantile",), "probability"),
}
_OF_RUNS = {
    "risk": Variable(_SEED_AND_TIME, "risk R"),
    "risk_ode": Variable(_SEED_AND_TIME, "risk R, for the ODE"),
    "error": Variable(_SEED, "largest entry of |Ω - ODE's Ω| at any step"),
    "diverged": Variable(_SEED, "whether the run diverged"),
    "diverged_at": Variable(
        _SEED, "time of divergence, or NaN; for SGD, the first record after it"
    ),
    "solver_error": Variable(_SEED, "estimate, from above, of the theory's numerical error"),
    "risk_error": Variable(_SEED, "estimate, from above, of the risk's numerical error"),
    "P": Variable(("teacher", "teacher2"), "teacher-teacher overlaps P"),
    "P_band": Variable(
        ("band", "teacher", "teacher2"), "each band's teacher-teacher overlaps W*_nᵀW*_n/d"
    ),
    "Q_own": Variable(("time", "student_kind"), "Q_jj for each kind of student"),
    "Q_between": Variable(
        ("time", "student_kind", "student_kind2"), "Q_jl for two students of these kinds"
    ),
    "kind": Variable(("student",), "each student's kind"),
    "step_error": Variable(_SEED, "estimate of the error of the diffusion's step, in any entry"),
    "W": Variable(("seed", "input", "student"), "student's weights W at the last time"),
    "W_teacher": Variable(("seed", "input", "teacher"), "teacher's weights W*"),
    "passage_step": Variable(_SEED, "first step at the level, or infinity if there was none"),
    "passage_time": Variable(_SEED, "time t of that step"),
    "passage_alpha": Variable(_SEED, "samples per dimension α up to that step"),
    "crossed": Variable(_SEED, "whether the run reached the level"),
}
_OF_PREDICTIONS = {
    "risk_std": Variable(_TIME, "standard deviation of the risk, over √δt"),
    "distance_mean": Variable(_TIME, "C(t): mean of the largest entry of |Ω - ODE's Ω|, over √δt"),
    "running_error_mean": Variable(_TIME, "mean error up to each time, over √δt"),
    "error_mean": Variable((), "mean error, over √δt"),
    "error_shortfall": Variable(_TIME, "how far finite steps lower running_error_mean, over √δt"),
    "error_se": Variable((), "standard error of error_mean, from sampling paths"),
    "error_quantile": Variable(("quantile",), "quantiles of the error, over √δt"),
    "std_relative_error": Variable(
        (), "quadrature's error in Q_std and M_std, over their largest value"
    ),
    "eigenvalue": Variable(("mode",), "eigenvalues of Dψ"),
    "eigenvalue_error": Variable((), "estimate, from above, of the eigenvalues' numerical error"),
}


def _of_blocks() -> dict[str, Variable]:
    found = {}
    for block in *BLOCKS, *BAND_BLOCKS:
        name, dimensions = block.name, block.dimensions
        found[name] = Variable(_SEED_AND_TIME + dimensions, block.meaning)
        found[f"{name}_ode"] = Variable(
            _SEED_AND_TIME + dimensions, f"{block.meaning}, for the ODE"
        )
        found[f"{name}_std"] = Variable(
            _TIME + dimensions, f"standard deviation of {name}, over √δt"
        )
    for name in OVERLAPS:
        meaning = f"largest entry of |{name} - ODE's {name}| at the checks since the record before"
        found[names.peak(name)] = Variable(_SEED_AND_TIME, meaning)
        for ode in odes.NAMES:
            meaning = f"largest entry of |{name} - ODE's {name}|"
            if ode != "full":
                meaning += f", for the ODE {ode}"
            found[names.distance(name, ode)] = Variable(_SEED_AND_TIME, meaning)
    return found


def _of_measures() -> dict[str, Variable]:
    found = {}
    for name, meaning in MEASURES.items():
        found[name] = Variable(_SEED_AND_TIME, meaning)
        found[f"{name}_ode"] = Variable(_SEED_AND_TIME, f"{meaning}, for the ODE")
        error = f"estimate, from above, of the numerical error of {name}"
        found[f"{name}_error"] = Variable(_SEED, error)
    return found


_VARIABLES = _COORDINATES | _OF_RUNS | _OF_PREDICTIONS | _of_blocks() | _of_measures()

# The columns of cases.csv and claims.json whose names do not say enough.
_COLUMNS = {
    "d": "input dimension d",
    "p": "student units p",
    "k": "teacher units k",
    "gamma": "learning rate γ",
    "gamma_eff": "effective learning rate γ_eff",
    "noise": "variance Δ of the labels' noise",
    "dt": "time δt of one step",
    "confidence": "level of the interval",
    "low": "lower end of the interval",
    "high": "upper end of the interval",
}
_OTHERS: tuple[str, ...] = (
    "activation",
    "start",
    "engine",
    "device",
    "outside_theorem",
    "role",
    "replicate",
    "approximation",
    "case",
    "record",
)
_OTHERS += ("nominal_time", "P_teachers")


def describe(name: str, axes: int, observables: Mapping[str, str] | None = None) -> Variable:
    """A variable with fewer axes lacks the first of its dimensions: an ODE has no seed."""
    if observables and name in observables:
        dimensions, meaning = Variable(_SEED_AND_TIME, observables[name])
    else:
        dimensions, meaning = _VARIABLES[name]
    return Variable(dimensions[len(dimensions) - axes :], meaning)


def check_new_names(new: Sequence[object]) -> None:
    """Refuse observables' names that are not safe in a store, a table or a Dataset."""
    dimensions = [each for variable in _VARIABLES.values() for each in variable.dimensions]
    taken = {name.lower() for name in (*_VARIABLES, *_COLUMNS, *OPTIONS, *dimensions, *_OTHERS)}
    for name in new:
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w{0,39}", name, re.ASCII)):
            raise ValueError(
                f"{checks.shown(name)} is not a name: use up to 40 letters, digits and _, and "
                "begin with a letter"
            )
        if name.lower() in taken or re.search(r"_(ode|prediction|rule|value)(_|$)", name.lower()):
            raise ValueError(f"results use the name {name} themselves; choose another")
        taken.add(name.lower())


def column(name: str) -> str:
    """A column's long name."""
    if name in _COLUMNS:
        return _COLUMNS[name]
    if name.endswith("_se"):
        name = name.removesuffix("_se") + "'s standard error"
    return name.replace("_", " ")


def attributes(values: Mapping[Any, Any]) -> dict[Any, Any]:
    """netCDF has no true and false among its attributes, so they are 1 and 0."""
    return {key: int(x) if isinstance(x, bool) else x for key, x in values.items()}


def dataset(
    arrays: Mapping[str, Any],
    attrs: Mapping[str, Any],
    observables: Mapping[str, str] | None = None,
) -> "xr.Dataset":
    import xarray as xr

    variables = {}
    for name, values in arrays.items():
        dimensions, meaning = describe(name, np.ndim(values), observables)
        variables[name] = xr.Variable(dimensions, values, {"long_name": meaning})
    coords = {name: variables.pop(name) for name in _COORDINATES if name in variables}
    result = xr.Dataset(variables, coords, attributes(attrs))
    if "time" in result.indexes and not result.indexes["time"].is_unique:
        from sgdlimit.storage.times import RepeatedTimes

        return result.drop_indexes("time").set_xindex("time", RepeatedTimes)
    return result
