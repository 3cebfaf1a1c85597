"""Every variable's dimensions and meaning."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import xarray as xr

_Q, _M = ("student", "student2"), ("student", "teacher")

# A variable with fewer axes lacks the first of its dimensions: an ODE has no seed.
_VARIABLES = {
    "seed": (("seed",), "seed number"),
    "time": (("time",), "time t"),
    "step": (("time",), "SGD steps ν"),
    "alpha": (("time",), "samples per dimension ν/d"),
    "Q": (("seed", "time", *_Q), "student-student overlaps Q"),
    "M": (("seed", "time", *_M), "student-teacher overlaps M"),
    "a": (("seed", "time", "student"), "student's second layer a"),
    "a_std": (("time", "student"), "standard deviation of a, over √δt"),
    "diverged_at": (("seed",), "time of divergence, or NaN; for SGD, the first record after it"),
    "risk": (("seed", "time"), "risk R"),
    "solver_error": (("seed",), "bound on the ODE solver's error"),
    "distance_Q": (("seed", "time"), "largest entry of |Q - ODE's Q|"),
    "distance_M": (("seed", "time"), "largest entry of |M - ODE's M|"),
    "error": (("seed",), "largest entry of |Ω - ODE's Ω| at any recorded time"),
    "Q_std": (("time", *_Q), "standard deviation of Q, over √δt"),
    "M_std": (("time", *_M), "standard deviation of M, over √δt"),
    "risk_std": (("time",), "standard deviation of the risk, over √δt"),
    "distance_mean": (("time",), "C(t): mean of the largest entry of |Ω - ODE's Ω|, over √δt"),
    "running_error_mean": (("time",), "mean error up to each time, over √δt"),
    "error_mean": ((), "mean error, over √δt"),
    "error_se": ((), "standard error of error_mean, from sampling paths"),
    "error_quantile": (("quantile",), "quantiles of the error, over √δt"),
    "quantile": (("quantile",), "probability"),
    "std_relative_error": ((), "quadrature's error in Q_std and M_std, over their largest value"),
    "eigenvalue": (("mode",), "eigenvalues of Dψ"),
    "diverged": (("seed",), "whether the run diverged"),
}


COORDINATES = ("seed", "time", "step", "alpha", "quantile")

# The columns of cases.csv and claims.json whose names do not say enough.
_COLUMNS = {
    "d": "input dimension d",
    "p": "student units p",
    "k": "teacher units k",
    "gamma": "learning rate γ",
    "gamma_eff": "effective learning rate γ/p",
    "noise": "variance Δ of the labels' noise",
    "dt": "time δt of one step",
    "low": "lower end of the 95% interval",
    "high": "upper end of the 95% interval",
}


def describe(name: str, ndim: int) -> tuple[tuple[str, ...], str]:
    """A variable's dimensions and long name. An ending, as in ``Q_ode``, names an ODE."""
    base = max((known for known in _VARIABLES if name.startswith(known)), key=len)
    dims, meaning = _VARIABLES[base]
    if ode := name.removeprefix(base).removeprefix("_"):
        meaning += ", for the ODE" + f" {ode}" * (ode != "ode")
    return dims[len(dims) - ndim :], meaning


def column(name: str) -> str:
    return _COLUMNS.get(
        name, name.replace("_se", "'s standard error", name.endswith("_se")).replace("_", " ")
    )


def dataset(arrays: Mapping[str, Any], attrs: Mapping[str, Any]) -> "xr.Dataset":
    import xarray as xr

    variables = {}
    for name, values in arrays.items():
        dims, meaning = describe(name, np.ndim(values))
        variables[name] = xr.Variable(dims, values, {"long_name": meaning})
    coords = {name: variables.pop(name) for name in COORDINATES if name in variables}
    result = xr.Dataset(variables, coords, dict(attrs))
    if "time" in result.indexes and not result.indexes["time"].is_unique:
        from sgdlimit.data.times import RepeatedTimes

        return result.drop_indexes("time").set_xindex("time", RepeatedTimes)
    return result
