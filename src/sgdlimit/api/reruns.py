"""Taking a result's runs or its ODE further.

Whether a user's Dataset still holds the runs that its provenance describes.

xarray keeps the first Dataset's attributes when it joins several, so they may describe only a part.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from sgdlimit import checks
from sgdlimit.api.arguments import times
from sgdlimit.api.odes import OdeRequest
from sgdlimit.api.runs import ENDING, simulate_case
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.state import Arrays
from sgdlimit.runs import reuse
from sgdlimit.runs.batch import engine_setup
from sgdlimit.runs.case import Case, nearest_steps
from sgdlimit.storage import provenance
from sgdlimit.theory.odes import term_weights


def are_the_same_runs(given: xr.Dataset, made: xr.Dataset) -> bool:
    """Up to rounding, wherever both have the seed and the step."""
    if not {"seed", "step"} <= set(given.coords):
        return True
    given = given.expand_dims([each for each in ("seed", "time") if each not in given.dims])
    seeds = made.indexes["seed"].get_indexer(given["seed"].values)
    steps = np.ravel(given["step"])
    records = made["step"].values.searchsorted(steps).clip(max=made.sizes["time"] - 1)
    is_shared = made["step"].values[records] == steps

    def is_whole(name: str) -> bool:
        units = [axis for axis in made[name].dims if axis not in ("seed", "time")]
        return name in given and all(given.sizes.get(x) == made.sizes[x] for x in units)

    # The state is the run itself. A risk also depends on how its average was computed.
    state = ["Q", "M", *graph_of(provenance.read_case(made.attrs)[0].model).changes]
    for name in list(filter(is_whole, state)) or filter(is_whole, ["risk"]):
        other = made[name].variable.isel(seed=seeds[seeds >= 0], time=records[is_shared])
        own = given[name].variable.isel(seed=seeds >= 0, time=is_shared)
        values = own.transpose(..., *other.dims).values
        values = np.where(np.isnan(values), np.inf, values)  # Version 0.1 had NaN for divergence.
        if not np.allclose(values, other, rtol=1e-6, atol=1e-9):
            return False
    return True


def require_the_same_runs(given: xr.Dataset | xr.DataTree, made: xr.Dataset) -> None:
    """Refuse a result, or a study's case, whose runs differ from those that were made again."""
    if isinstance(given, xr.DataTree):
        kept = given["sgd"].to_dataset() if "sgd" in given.children else xr.Dataset()
        given = kept.assign_coords(step=given["step"].variable)
    if not are_the_same_runs(given, made):
        raise ValueError(
            "this result's values are not those that its provenance gives here. If it was joined "
            "from several results, give each of them apart. If it is from an earlier version, its "
            "step may have changed since, and on another machine rounding may lead to other runs "
            "of the same law; simulate them afresh"
        )


def _held(run: xr.Dataset, case: Case, seeds: list[int], last: int) -> Arrays:
    """The runs' states and their engine's last one, if the result still has them."""
    ending = run.encoding.get(ENDING)
    if ending is None or ending.family != case.identity.family:
        return {}
    if ending.runs["step"][-1] != last or not are_the_same_runs(run, ending.runs):
        return {}
    rows = {seed: row for row, seed in enumerate(ending.runs["seed"].values.tolist())}
    layout = engine_setup(case, seeds[:1]).layout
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


def rebuild(
    run: xr.DataTree | xr.Dataset, *, seeds: Iterable[int] | int | None = None
) -> xr.Dataset:
    """Run SGD again from a result's provenance.

    Parameters
    ----------
    run
        A study's case, or a result of `simulate`. If its σ is Python code, that code must have
        been given to `Activation` in this process, since stored code is never run.
    seeds
        By default, those whose Q and M it holds. Any other seed of the case may be asked for.

    Returns
    -------
    xarray.Dataset
        As from `simulate`.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> model = sl.Model(p=2, k=1, gamma=1)
    >>> runs = sl.simulate(model, d=100, t=[1], seeds=2)
    >>> sl.rebuild(runs).Q.equals(runs.Q)
    True
    """
    if not isinstance(run, xr.DataTree | xr.Dataset):
        raise ValueError(
            f"run must be a study's case or a result of simulate, not {checks.short_repr(run)}"
        )
    case = provenance.case_to_run(run.attrs)
    if seeds is None:
        seeds = np.ravel(run["seed"]) if "seed" in run.coords else max(case.keep, 1)
    made = simulate_case(replace(case, seeds=1), checks.seeds(seeds), weights="W" in run.data_vars)
    require_the_same_runs(run, made)
    return made
