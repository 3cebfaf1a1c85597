"""Taking a result's runs or its ODE further."""

from dataclasses import replace

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from sgdlimit import checks
from sgdlimit.api.arguments import times
from sgdlimit.api.odes import OdeRequest
from sgdlimit.api.runs import ENDING, simulate_case
from sgdlimit.api.sameness import are_the_same_runs, require_the_same_runs
from sgdlimit.problem.state import Arrays
from sgdlimit.runs import reuse
from sgdlimit.runs.batch import setup
from sgdlimit.runs.case import Case, nearest_steps
from sgdlimit.storage import provenance
from sgdlimit.theory.odes import term_weights


def _held(run: xr.Dataset, case: Case, seeds: list[int], last: int) -> Arrays:
    """The runs' states and their engine's last one, if the result still has them."""
    ending = run.encoding.get(ENDING)
    if ending is None or ending.family != case.identity.family:
        return {}
    if ending.runs["step"][-1] != last or not are_the_same_runs(run, ending.runs):
        return {}
    rows = {seed: row for row, seed in enumerate(ending.runs["seed"].values.tolist())}
    layout = setup(case, seeds[:1]).layout
    for name, shape in layout.shapes.items():
        if name not in run or run[name].shape != (len(seeds), run.sizes["time"], *shape):
            return {}
    if not rows.keys() >= set(seeds):
        return {}
    chosen = [rows[seed] for seed in seeds]
    end = {reuse.END + name: values[chosen] for name, values in ending.state.items()}
    for name, largest in ending.peaks.items():
        end[f"runs/{name}"] = largest[chosen, None].repeat(run.sizes["time"], axis=1)
    return end | {f"sgd/{name}": run[name].to_numpy() for name in layout.shapes}


def _extended_ode(given: xr.Dataset, t: ArrayLike | None, alpha: ArrayLike | None) -> xr.Dataset:
    """An ODE is solved again from its start, so that its stated errors cover the whole way."""
    request = OdeRequest.recorded_in(given)
    if "time" not in given.coords:
        raise ValueError("extend takes a result of integrate with its times")
    before, later = np.ravel(given["time"]), times(request.model, t, alpha, request.ode)
    if later[0] < before.max():
        raise ValueError(f"the ODE has reached t = {before.max():g}; give later times")
    alphas = None
    if "alpha" in given.coords:
        later_alpha = later / term_weights(request.model, request.ode).time_of_alpha
        alphas = np.append(given["alpha"], later_alpha if alpha is None else checks.times(alpha))
    if request.seeds:
        request = request._replace(seeds=np.ravel(given["seed"]).tolist())
    longer = request.solved(checks.times(np.append(before, later)), alphas)
    again = longer["M"].variable.isel(time=slice(len(before)))
    allowed = float(longer["solver_error"].max()) + float(np.max(given.get("solver_error", 0)))
    if "M" in given and (abs(given["M"].variable - again) > 10 * allowed).any():
        raise ValueError(
            "this ODE's values are not those that its provenance gives. If it was joined from "
            "several results, give each of them apart"
        )
    return longer.isel(seed=0) if request.seeds and "seed" not in given.dims else longer


def extend(
    run: xr.Dataset, *, t: ArrayLike | None = None, alpha: ArrayLike | None = None
) -> xr.Dataset:
    """Take runs or an ODE on to later times, bit for bit as if those had been asked for at first.

    Runs take only the new steps. But a result that was read from a file, or whose last time was
    dropped, no longer has its engine's state, and its runs are then made again from their start.
    So are those of `compare` for a model whose ODE is sampled, and so is an ODE.

    Parameters
    ----------
    run
        A result of `simulate`, `compare` or `integrate`. If its σ is Python code, that code must
        have been given to `Activation` in this process.
    t, alpha
        The later times: give one.

    Returns
    -------
    xarray.Dataset
        The same result, with those times appended.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> model = sl.Model(p=2, k=1, gamma=1)
    >>> sl.extend(sl.simulate(model, d=100, t=[0, 1]), t=[2]).time.values
    array([0., 1., 2.])
    """
    checks.instance("run", run, xr.Dataset, "a result of simulate, compare or integrate")
    if "ode" in run.attrs:
        return _extended_ode(run, t, alpha)
    case = provenance.case_to_run(run.attrs)
    if not {"seed", "step"} <= set(run.coords) or "time" not in run.dims:
        raise ValueError("extend takes a result of simulate or compare, with its seeds and times")
    later = nearest_steps(times(case.model, t, alpha), case.dt)
    before = tuple(run["step"].to_numpy().tolist())
    if not before or list(before) != sorted(before):
        raise ValueError("the run's times must be in their order")
    if later[0] < before[-1]:
        raise ValueError(f"the runs have reached t = {before[-1] * case.dt:g}; give later times")
    case, seeds = replace(case, steps=before + later), np.ravel(run["seed"]).tolist()
    by_seed = run if "seed" in run.dims else run.expand_dims("seed")
    is_solved_anew = "error" in run and replace(case, odes=("full",)).has_sampled_odes
    earlier = {} if is_solved_anew else _held(by_seed, case, seeds, before[-1])
    longer = simulate_case(case, seeds, "W" in run, before, earlier, with_ode="error" in run)
    require_the_same_runs(run, longer)
    return longer if "seed" in run.dims else longer.isel(seed=0)
