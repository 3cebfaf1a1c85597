"""A model's drift and its ODE, each as a Dataset."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from sgdlimit import checks, machine
from sgdlimit.api import notices
from sgdlimit.api.arguments import (
    GivenStart,
    checked_observables,
    checked_start,
    ode_name,
    shared_start,
    times,
    with_dimension,
)
from sgdlimit.costs import refusals
from sgdlimit.problem import schedules, starts
from sgdlimit.problem.language.equations import graph_of, measure_names
from sgdlimit.problem.model import Model, describe
from sgdlimit.problem.starts import AnyStart
from sgdlimit.problem.starts.overlaps import Overlaps, Weights
from sgdlimit.problem.state import BAND_BLOCKS, OVERLAPS, Array, Arrays
from sgdlimit.runs import description, diagnostics, names, observables, solutions
from sgdlimit.runs.case import Case
from sgdlimit.runs.observables import kept_bands
from sgdlimit.storage import provenance, variables
from sgdlimit.theory.drift.errors import largest_error
from sgdlimit.theory.drift.psi import Drift
from sgdlimit.theory.means import recognition
from sgdlimit.theory.odes import term_weights
from sgdlimit.theory.progress import part_of


def _attributes(model: Model, ode: str) -> dict[str, Any]:
    return description.model_parameters(model) | {"ode": ode}


def drift(model: Model, start: GivenStart = "fixed", *, limit: str | None = None) -> xr.Dataset:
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
    change = psi(psi.start)
    if psi.switches or not recognition.has_factored_step(model):
        from sgdlimit.theory.solving import refinement, sliding

        if np.isfinite(change).all():
            psi, state = sliding.drift_onward(
                refinement.refined_at_state(psi, psi.start), psi.start, 0
            )
            psi = psi.changed(start=state)
            change = psi(state)
        else:  # This names the line, as `at_state` does for a finite ψ with no mean.
            refinement.require_means(psi, psi.start)
    if not np.isfinite(change).all():
        raise ValueError("ψ is not finite here: σ or a rate overflows at these overlaps")
    result = variables.dataset(psi.entries.unpack(change), _attributes(model, ode), model)
    for name in result.data_vars:
        result[name].attrs["long_name"] = f"d{name}/dt"
    if not recognition.has_closed_drift(model):
        error = largest_error(psi, psi.start)
        result.attrs["quadrature_error"] = error * float(psi.entries.units.max())
        notices.warn(diagnostics.large_error("ψ", error, change))
    return result


def _warn_of_large_errors(model: Model, ode: Arrays) -> None:
    error = ode.get("overlap_error", ode["solver_error"]).max()
    notices.warn(diagnostics.large_error("the ODE", error, ode["Q"]))
    for name in sorted(graph_of(model).first_values.keys() & ode.keys()):
        error = ode[names.stated_error(name)].max()
        notices.warn(diagnostics.large_error(f"the ODE's {name}", error, ode[name]))
    if "overlap_error" in ode or not recognition.has_network_risk(model):  # Or it was covered.
        notices.warn(diagnostics.large_error("the risk", ode["risk_error"].max(), ode["risk"]))


def beside_runs(case: Case, results: Arrays) -> Arrays:
    """What `compare` shows of the case's ODE, with a warning of any large error."""
    ode = {x.removeprefix("ode/"): y for x, y in results.items() if x.startswith("ode/")}
    _warn_of_large_errors(case.model, ode)
    of_bands, own = (block.name for block in BAND_BLOCKS), graph_of(case.model).first_values
    shown = [*OVERLAPS, *own, *of_bands, *measure_names(case.model), *case.observables]
    found = {f"{name}_ode": ode[name] for name in shown if name in ode}
    errors = ["solver_error", *map(names.stated_error, (*OVERLAPS, *own))]
    return found | {name: ode[name] for name in errors if name in ode}


def _solve(
    model: Model, each: Iterable[Overlaps], count: int, t: Array, ode: str, bands: bool
) -> list[Arrays]:
    from sgdlimit.theory.solving.solver import solve

    form = "with_bands" if bands else "whole"

    with notices.progress("ODE") as report:
        return [
            solve(
                model, start, t, ode, machine.threads(), part_of(report, number, count), form
            ).arrays
            for number, start in enumerate(each)
        ]


class OdeRequest(NamedTuple):
    """The checked arguments of `integrate`, but for the times. Its result records them."""

    model: Model
    start: AnyStart
    ode: str
    d: int | None
    seeds: list[int] | None  # Only a random start has any.
    bands: bool
    observables: dict[str, str]

    def _provenance(self) -> str:
        start = self.start
        if isinstance(start, Weights):  # The ODE sees only their overlaps.
            start = Overlaps(start.Q, start.M, start.P, variables=start.variables)
        plain = {"model": describe(self.model), "start": starts.describe(start)}
        return json.dumps({"ode": self._asdict() | plain, "versions": provenance.versions()})

    @classmethod
    def recorded_in(cls, result: xr.Dataset) -> Self:
        record = json.loads(result.attrs.get("provenance", "{}")).get("ode")
        if record is None:
            raise ValueError("this ODE does not record its start; give sl.integrate all the times")
        model, start = Model(**record["model"]), starts.from_description(record["start"])
        return cls(**record | {"model": model, "start": start})

    def _coordinates(self, t: Array, alpha: Array | None) -> dict[str, Any]:
        if alpha is None and self.d is not None:
            alpha = t / term_weights(self.model, self.ode).time_of_alpha
        step = None if alpha is None or self.d is None else alpha * self.d / self.model.batch
        coordinates = {"time": t, "alpha": alpha, "step": step, "seed": self.seeds}
        return {name: values for name, values in coordinates.items() if values is not None}

    def solved(self, t: Array, alpha: Array | None) -> xr.Dataset:
        """The solution at the times t, which may also be given as `alpha`."""
        model, start, ode, d, seeds, bands, formulas = self
        last_step = 0 if d is None else model.batch / d
        schedules.check(model, t[-1] / term_weights(model, ode).time_of_alpha - last_step)
        refusals.require_odes(model, start, t, ode, len(seeds or [0]))
        if seeds is None or d is None:
            first = starts.resolve(start, model)
            (arrays,) = _solve(model, [first], 1, t, ode, bands)
        else:
            case = Case(model=model, start=start, d=d, steps=(0,))
            own_starts, first = map(case.first_overlaps, seeds), case.first_overlaps(0)
            arrays = solutions.stacked(_solve(model, own_starts, len(seeds), t, ode, bands))
        _warn_of_large_errors(model, arrays)
        P = starts.teacher_overlaps(start, model)
        arrays |= {x: observables.evaluate(y, model, P, arrays) for x, y in formulas.items()}
        arrays["P"] = P
        if bands:
            arrays |= solutions.band_constants(model, first)
        attributes = _attributes(model, ode) | {"provenance": self._provenance()}
        return variables.dataset(arrays | self._coordinates(t, alpha), attributes, model, formulas)


def integrate(
    model: Model,
    start: GivenStart = "fixed",
    *,
    t: ArrayLike | None = None,
    alpha: ArrayLike | None = None,
    limit: str | None = None,
    d: int | None = None,
    seeds: Iterable[int] | int | None = None,
    bands: bool = False,
    observables: Mapping[str, str] | None = None,
) -> xr.Dataset:
    """Solve the ODE that SGD follows as d → ∞.

    Parameters
    ----------
    model, start, t, alpha, bands, observables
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
        `risk_error` that of the risk. A variable v is there too, with its own `v_error`, and
        `overlap_error` then covers Q and M alone.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> model = sl.Model(p=2, k=1, gamma=1)
    >>> sl.integrate(model, t=[0, 1, 10]).risk.values.round(3)
    array([0.283, 0.143, 0.003])
    """
    if d is not None:
        model, d = with_dimension(model, d)
    start, ode = checked_start(model, start), ode_name(limit)
    if starts.is_random(start) and (d is None or seeds is None):
        raise ValueError("each seed of a random start has its own ODE: give d and seeds too")
    formulas = checked_observables(model, observables)
    own_seeds = list(checks.seeds(seeds)) if starts.is_random(start) else None
    request = OdeRequest(
        model, start, ode, d, own_seeds, kept_bands(model, bands, formulas), formulas
    )
    t = times(model, t, alpha, ode)
    return request.solved(t, None if alpha is None else checks.times(alpha))
