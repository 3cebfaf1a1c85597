"""`drift` and `integrate`: the ODE that SGD follows as d → ∞, and its solution, as Datasets.

The ODE's state is the overlaps Q (student with student) and M (student with teacher), and any
*variables*, which are other values that steps change, such as a bias. Its right side is the *drift*
ψ. The true ODE is called "full", and each of its limits has a name too. The ODE's time is t, and α
is the number of samples over d. γ_eff is the effective learning rate, which is γ/p in vanilla SGD
with p students. A *stated error* is the solver's own bound on a numerical error.

The solver is imported only when it is used, since it imports SciPy and `simulate` can do without.
"""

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
    as_observables,
    as_shared_start,
    as_start,
    ode_name,
    times,
    with_dimension,
)
from sgdlimit.costs import refusals
from sgdlimit.problem import schedules, starts
from sgdlimit.problem.language.equations import graph_of, measure_names
from sgdlimit.problem.model import Model, describe
from sgdlimit.problem.starts import AnyStart
from sgdlimit.problem.starts.overlaps import Overlaps, Weights, without_weights
from sgdlimit.problem.state import BAND_BLOCKS, OVERLAPS, Array, Arrays
from sgdlimit.runs import description, diagnostics, names, observables, solutions
from sgdlimit.runs.case import Case
from sgdlimit.runs.observables import should_keep_bands
from sgdlimit.storage import provenance, variables
from sgdlimit.theory.drift.errors import largest_error
from sgdlimit.theory.drift.psi import Drift
from sgdlimit.theory.means import recognition
from sgdlimit.theory.odes import term_weights
from sgdlimit.theory.progress import part_of


def _attributes(model: Model, ode: str) -> dict[str, Any]:
    return description.model_parameters(model) | {"ode": ode}


def drift(model: Model, start: GivenStart = "fixed", *, limit: str | None = None) -> xr.Dataset:
    """Return the right side ψ of the ODE, at `start` and time 0.

    Parameters
    ----------
    model, start
        As in `simulate`. The start must not be random.
    limit
        Keeps only one of ψ's two terms. "gradient_flow" keeps ψ_GF, which is the limit γ_eff → 0,
        and "variance" keeps ψ_var, which is the limit γ_eff → ∞.

    Returns
    -------
    xarray.Dataset
        The time derivatives of `Q`, `M` and any variables. The attribute `quadrature_error`
        covers their error. The usual step of erf or polynomial units is exact, and has none.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> model = sl.Model(p=2, k=1, gamma=1)
    >>> sl.drift(model).M.values.round(2)
    array([[0.27],
           [0.27]])
    """
    start = as_shared_start(model, start)
    ode = ode_name(limit, needs_whole_Q=True)
    machine.require_memory(f"ψ at p={model.p}, k={model.k}", starts.bytes_to_build(model))
    overlaps = starts.resolve(start, model)
    psi = Drift(model, overlaps, term_weights(model, ode), threads=machine.threads())
    rates = psi(psi.start)
    if psi.switches or psi.is_sampled:
        # Either ψ has switches, at which it jumps, or its means over the inputs are sampled. Refine
        # those means here, and take the rates at the state from which the solution would go on.
        from sgdlimit.theory.solving import refinement, sliding

        if np.isfinite(rates).all():
            refined = refinement.refined_at_state(psi, psi.start)
            psi, state = sliding.drift_onward(refined, psi.start, 0)
            psi = psi.changed(start=state)
            rates = psi(state)
        else:  # If one of the model's equations has no mean, name it, as refining would have.
            refinement.require_means(psi, psi.start)
    if not np.isfinite(rates).all():
        raise ValueError("ψ is not finite here: σ or a rate overflows at these overlaps")
    result = variables.dataset(psi.entries.unpack(rates), _attributes(model, ode), model)
    for name in result.data_vars:
        result[name].attrs["long_name"] = f"d{name}/dt"
    if not recognition.has_closed_drift(model):
        # ψ holds each variable divided by a unit of its own, and so do `error` and `rates`.
        error = largest_error(psi, psi.start)
        result.attrs["quadrature_error"] = error * float(psi.entries.units.max())
        notices.warn(diagnostics.large_error("ψ", error, rates))
    return result


def overlap_error(model: Model, solution: Arrays) -> float:
    """Return the stated error by which an ODE's Q and M are judged, or the largest over seeds.

    That is `solver_error`, unless a variable changes, whose own error must then be left out. A
    constant `a` in the state does not count, since the model is the same without it.
    """
    has_own_error = graph_of(model).step.changes and "overlap_error" in solution
    return float(solution["overlap_error" if has_own_error else "solver_error"].max())


def _warn_of_large_errors(model: Model, solution: Arrays) -> None:
    """Warn of each stated error that is large: in the overlaps, in a variable, or in the risk."""
    notices.warn(diagnostics.large_error("the ODE", overlap_error(model, solution), solution["Q"]))
    for name in sorted(graph_of(model).first_values.keys() & solution.keys()):
        error = solution[names.stated_error(name)].max()
        notices.warn(diagnostics.large_error(f"the ODE's {name}", error, solution[name]))
    # With no changing variable, the first warning was of `solver_error`. That already covers a risk
    # which is the squared gap between two networks.
    if graph_of(model).step.changes or not recognition.has_network_risk(model):
        error = solution["risk_error"].max()
        notices.warn(diagnostics.large_error("the risk", error, solution["risk"]))


def ode_for_comparison(case: Case, results: Arrays) -> Arrays:
    """Return what `compare` shows of the ODE, such as `Q_ode`, and warn if its error is large.

    `results` holds the case's solution under paths such as "ode/Q".
    """
    solution = {
        path.removeprefix("ode/"): values
        for path, values in results.items()
        if path.startswith("ode/")
    }
    _warn_of_large_errors(case.model, solution)
    blocks = *OVERLAPS, *graph_of(case.model).first_values
    band_blocks = (block.name for block in BAND_BLOCKS)
    shown = [*blocks, *band_blocks, *measure_names(case.model), *case.observables]
    arrays = {f"{name}_ode": solution[name] for name in shown if name in solution}
    errors = ["solver_error", *map(names.stated_error, blocks)]
    return arrays | {name: solution[name] for name in errors if name in solution}


class OdeRequest(NamedTuple):
    """The checked arguments of `integrate`, apart from the times.

    A result records them in its provenance, under these same names, so that `extend` can solve the
    ODE again.
    """

    model: Model
    start: AnyStart
    ode: str
    d: int | None
    seeds: list[int] | None  # Only a random start has any.
    bands: bool  # True to keep the overlaps within each group of inputs that share a variance.
    observables: dict[str, str]

    @property
    def _start_count(self) -> int:
        return len(self.seeds) if self.seeds else 1

    def _provenance(self) -> str:
        start = self.start
        if isinstance(start, Weights):  # The ODE sees only their overlaps.
            start = without_weights(start)
        as_data = {"model": describe(self.model), "start": starts.describe(start)}
        return json.dumps({"ode": self._asdict() | as_data, "versions": provenance.versions()})

    @classmethod
    def recorded_in(cls, result: xr.Dataset) -> Self:
        """Return the request that a result of `integrate` was made from."""
        record = json.loads(result.attrs.get("provenance", "{}")).get("ode")
        if record is None:
            raise ValueError("this ODE does not record its start; give sl.integrate all the times")
        model = Model(**record["model"])
        start = starts.from_description(record["start"])
        return cls(**record | {"model": model, "start": start})

    def _coordinates(self, t: Array, alpha: Array | None) -> dict[str, Any]:
        """Return `time`, with those of `alpha`, `step` and `seed` that the request gives."""
        if alpha is None and self.d is not None:
            alpha = t / term_weights(self.model, self.ode).time_of_alpha
        step = None if alpha is None or self.d is None else alpha * self.d / self.model.batch
        coordinates = {"time": t, "alpha": alpha, "step": step, "seed": self.seeds}
        return {name: values for name, values in coordinates.items() if values is not None}

    def _solve_from(self, start_overlaps: Iterable[Overlaps], t: Array) -> list[Arrays]:
        """Return the solution from each seed's start, or from the one start that they share."""
        from sgdlimit.theory.solving.solver import solve

        form = "with_bands" if self.bands else "whole"
        solved = []
        with notices.progress("ODE") as report:
            for number, start in enumerate(start_overlaps):
                part = part_of(report, number, self._start_count)
                solution = solve(self.model, start, t, self.ode, machine.threads(), part, form)
                solved.append(solution.arrays)
        return solved

    def solve(self, t: Array, alpha: Array | None) -> xr.Dataset:
        """Return the solution at the times t. `alpha` has them too, if the user gave that."""
        model, start, ode, d, seeds, bands, formulas = self
        # SGD does not read the schedule within its last step, so it need not be valid there.
        alpha_of_a_step = 0 if d is None else model.batch / d
        schedules.check(model, t[-1] / term_weights(model, ode).time_of_alpha - alpha_of_a_step)
        refusals.require_odes(model, start, t, ode, self._start_count)
        if seeds is None or d is None:
            overlaps = starts.resolve(start, model)
            (arrays,) = self._solve_from([overlaps], t)
        else:
            case = Case(model=model, start=start, d=d, steps=(0,))  # Only to draw the starts.
            overlaps = case.first_overlaps(0)
            arrays = solutions.stack_seeds(self._solve_from(map(case.first_overlaps, seeds), t))
        _warn_of_large_errors(model, arrays)
        P = starts.teacher_overlaps(start, model)
        arrays |= {
            name: observables.evaluate(formula, model, P, arrays)
            for name, formula in formulas.items()
        }
        arrays["P"] = P
        if bands:
            arrays |= solutions.band_constants(model, overlaps)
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
        The input dimension, which adds the coordinates `step` and `alpha`. A spectrum takes its
        bands from it.
    seeds
        For a random start, of the weights or of a variable, the seeds of `simulate` whose ODEs are
        wanted. They need `d` too.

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
    start = as_start(model, start)
    ode = ode_name(limit)
    differs_by_seed = starts.differs_by_seed(start, model)
    if differs_by_seed and (d is None or seeds is None):
        drawn = starts.drawn_variables(start, model)
        cause = f"the variable {drawn[0]} starts at random, and " if drawn else ""
        raise ValueError(
            f"{cause}each seed of a random start has its own ODE: give d and seeds too"
        )
    formulas = as_observables(model, observables)
    seed_list = list(checks.seeds(seeds)) if differs_by_seed else None
    keeps_bands = should_keep_bands(model, bands, formulas)
    request = OdeRequest(model, start, ode, d, seed_list, keeps_bands, formulas)
    t = times(model, t, alpha, ode)
    return request.solve(t, None if alpha is None else checks.times(alpha))
