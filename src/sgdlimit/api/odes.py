"""A model's drift and its ODE, each as a Dataset."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from sgdlimit import checks, machine
from sgdlimit.api import notices
from sgdlimit.api.arguments import (
    checked_start,
    ode_name,
    shared_start,
    times,
    with_dimension,
)
from sgdlimit.costs import refusals
from sgdlimit.problem import schedules, starts
from sgdlimit.problem.equations import graph_of, measure_names
from sgdlimit.problem.model import Model, kept_bands
from sgdlimit.problem.overlaps import Overlaps
from sgdlimit.problem.starts import AnyStart
from sgdlimit.problem.state import BAND_BLOCKS, OVERLAPS, Array, Arrays
from sgdlimit.runs import description, diagnostics, solutions
from sgdlimit.runs.case import Case
from sgdlimit.storage import variables
from sgdlimit.theory import recognition
from sgdlimit.theory.drift import Drift
from sgdlimit.theory.odes import term_weights
from sgdlimit.theory.progress import part_of


def _attributes(model: Model, ode: str) -> dict[str, Any]:
    return description.model_parameters(model) | {"ode": ode}


def drift(model: Model, start: AnyStart | str = "fixed", *, limit: str | None = None) -> xr.Dataset:
    """The right side ψ of the ODE, at `start` and time 0.

    Parameters
    ----------
    model, start
        As in `simulate`. The start must not be random.
    limit
        Keeps one term: "gradient_flow" (ψ_GF, for γ_eff → 0) or "variance" (ψ_var, for ∞).

    Returns
    -------
    xarray.Dataset
        The time derivatives of `Q`, `M` and any variables. Unless σ is erf or a polynomial, the
        attribute `quadrature_error` covers their error.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> model = sl.Model(p=2, k=1, gamma=1)
    >>> sl.drift(model).M.values.round(2)
    array([[0.27],
           [0.27]])
    """
    start = shared_start(model, start)
    ode = ode_name(limit, of_overlaps=True)
    machine.require_memory(f"ψ at p={model.p}, k={model.k}", starts.bytes_to_build(model))
    at = starts.resolve(start, model)
    psi = Drift(model, at, term_weights(model, ode), threads=machine.threads())
    if not np.isfinite(change := psi(psi.start)).all():
        raise ValueError("ψ is not finite here: σ or a rate overflows at these overlaps")
    if not recognition.is_plain(model):
        from sgdlimit.theory import refinement  # It imports SciPy.

        psi = refinement.at_state(psi, psi.start)
        change = psi(psi.start)
    result = variables.dataset(psi.entries.unpack(change), _attributes(model, ode), model)
    for name in result.data_vars:
        result[name].attrs["long_name"] = f"d{name}/dt"
    if not recognition.has_closed_drift(model):
        result.attrs["quadrature_error"] = error = psi.error(psi.start)
        notices.warn(diagnostics.large_error("ψ", error, change))
    return result


def _warn_of_large_errors(model: Model, ode: Arrays) -> None:
    notices.warn(diagnostics.large_error("the ODE", ode["solver_error"].max(), ode["Q"]))
    if not recognition.has_network_risk(model):  # Otherwise `solver_error` covers it.
        notices.warn(diagnostics.rough_risk(model, ode["risk_error"].max(), ode["risk"]))


def beside_runs(case: Case, results: Arrays) -> Arrays:
    """What `compare` shows of the case's ODE, with a warning of any large error."""
    ode = {x.removeprefix("ode/"): y for x, y in results.items() if x.startswith("ode/")}
    _warn_of_large_errors(case.model, ode)
    of_bands, own = (block.name for block in BAND_BLOCKS), graph_of(case.model).first_values
    shown = [*OVERLAPS, *own, *of_bands, *measure_names(case.model), *case.observables]
    found = {f"{name}_ode": ode[name] for name in shown if name in ode}
    return found | {"solver_error": ode["solver_error"]}


def _solve(
    model: Model, each: Iterable[Overlaps], count: int, t: Array, ode: str, bands: bool
) -> list[Arrays]:
    from sgdlimit.theory.solver import solve

    form = "with_bands" if bands else "whole"

    with notices.progress("ODE") as report:
        return [
            solve(
                model, start, t, ode, machine.threads(), part_of(report, number, count), form
            ).arrays
            for number, start in enumerate(each)
        ]


def integrate(
    model: Model,
    start: AnyStart | str = "fixed",
    *,
    t: ArrayLike | None = None,
    alpha: ArrayLike | None = None,
    limit: str | None = None,
    d: int | None = None,
    seeds: Iterable[int] | int | None = None,
    bands: bool = False,
) -> xr.Dataset:
    """Solve the ODE that SGD follows as d → ∞.

    Parameters
    ----------
    model, start, t, alpha, bands
        As in `simulate`. The start is at time 0.
    limit
        As in `drift`, or "mean_field" for the gradient flow of very wide students.
    d
        Adds the coordinates `step` and `alpha`. A spectrum takes its bands from it.
    seeds
        A random start needs these and `d`, and gives the ODE of each run of `simulate`.

    Returns
    -------
    xarray.Dataset
        `Q`, `M` and `risk` over `time`. `solver_error` covers the numerical error of them all, and
        `risk_error` that of the risk.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> model = sl.Model(p=2, k=1, gamma=1)
    >>> sl.integrate(model, t=[0, 1, 10]).risk.values.round(3)
    array([0.283, 0.143, 0.003])
    """
    if d is not None:
        model, d = with_dimension(model, d)
    start, bands = checked_start(model, start), kept_bands(model, bands)
    ode = ode_name(limit)
    t = times(model, t, alpha, ode)
    coords: dict[str, Any] = {"time": t}
    if alpha is not None:
        coords["alpha"] = checks.times(alpha)
    elif d is not None:
        coords["alpha"] = t / term_weights(model, ode).time_of_alpha
    if d is not None:
        coords["step"] = coords["alpha"] * d / model.batch
    last_step = 0 if d is None else model.batch / d
    schedules.check(model, t[-1] / term_weights(model, ode).time_of_alpha - last_step)
    if not starts.is_random(start):
        refusals.require_odes(model, start, t, ode)
        first = starts.resolve(start, model)
        (arrays,) = _solve(model, [first], 1, t, ode, bands)
    elif d is None or seeds is None:
        raise ValueError("each seed of a random start has its own ODE: give d and seeds too")
    else:
        case = Case(model=model, start=start, d=d, steps=(0,))
        coords["seed"] = checks.seeds(seeds)
        refusals.require_odes(model, start, t, ode, len(coords["seed"]))
        own_starts = (case.first_overlaps(seed) for seed in coords["seed"])
        arrays = solutions.stacked(_solve(model, own_starts, len(coords["seed"]), t, ode, bands))
        first = case.first_overlaps(0)
    _warn_of_large_errors(model, arrays)
    arrays["P"] = starts.teacher_overlaps(start, model)
    if bands:
        arrays |= solutions.band_constants(model, first)
    return variables.dataset(arrays | coords, _attributes(model, ode), model)
