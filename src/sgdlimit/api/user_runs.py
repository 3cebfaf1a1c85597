"""Runs from a user's own training code, held against the ODE and the predicted spread."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from sgdlimit import checks, machine
from sgdlimit.analysis import agreement, expected_errors
from sgdlimit.api import notices
from sgdlimit.api.odes import beside_runs
from sgdlimit.costs import durations, refusals
from sgdlimit.problem import starts
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model, measures_need_bands
from sgdlimit.problem.starts import AnyStart
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import OVERLAPS, Array, Arrays, divergence_limit
from sgdlimit.runs import description, diagnostics, errors, names, observables, solutions
from sgdlimit.runs.batch import Batch
from sgdlimit.runs.case import MAX_STEPS, Case
from sgdlimit.storage import variables
from sgdlimit.theory import sizes, time_scales
from sgdlimit.theory.means import risk
from sgdlimit.theory.progress import part_of

_SINGLE_ROUNDING = 1e-5
_MOST_PATHS = 2**12  # For each of several starts.
_RUNS_AT_THE_LONGEST_STEP = 16
# Our own runs: the most of them, of their estimated seconds and of the numbers that they record.
_EXACT_RUNS, _EXACT_SECONDS, _EXACT_NUMBERS = 1024, 60, 2**25
_FEWEST_EXACT_RUNS, _FEWEST_FROM_A_START = 256, 32
_OWN_REPLICATE = 10**6  # Its random numbers are not those of any runs that `simulate` gave a user.


def _by_seed_and_step(runs: object) -> xr.Dataset:
    found = checks.instance("runs", runs, xr.Dataset, "a Dataset with Q and M over seed and step")
    if "step" not in found.variables or found["step"].ndim != 1:
        raise ValueError(
            "runs needs the coordinate step, with the number of steps before each record, as in "
            "coords={'step': [0, 100, 200]}"
        )
    steps = checks.finite_array("step", found["step"], 1, checks.MAX_TIMES)
    if (steps != np.rint(steps)).any() or steps.min() < 0 or not 0 < steps.max() <= MAX_STEPS:
        raise ValueError("step must count steps: whole numbers from 0 on, and not only 0")
    found = found if "seed" in found.dims else found.expand_dims("seed")
    if not found.sizes["seed"]:
        raise ValueError("runs has no seeds")
    return found.sortby("step").transpose("seed", *found["step"].dims, ...)


def _block(runs: xr.Dataset, name: str, shape: tuple[int, ...]) -> Array:
    if name not in runs:
        raise ValueError(f"runs has no {name}, which this model's steps change")
    block, leading = runs[name], ("seed", *runs["step"].dims)
    if name == "M" and block.dims[2:] == ("teacher", "student"):
        block = block.transpose(..., "student", "teacher")
    is_a_number = math.prod(block.shape[2:]) == math.prod(shape) == 1
    if block.dims[:2] != leading or not (block.shape[2:] == shape or is_a_number):
        raise ValueError(
            f"{name} must be over seed and step, and then have the shape {shape}; it is over "
            f"{dict(block.sizes)}"
        )
    if block.dtype.kind not in "iuf":
        raise ValueError(f"{name} must hold real numbers, not {block.dtype}")
    return block.to_numpy().astype(float).reshape(*block.shape[:2], *shape)


def _states(runs: xr.Dataset, model: Model, start: AnyStart) -> Arrays:
    """Each block over (seed, record, …). A run is infinite once it has diverged."""
    found = {"Q": _block(runs, "Q", (model.p, model.p)), "M": _block(runs, "M", (model.p, model.k))}
    leading = found["Q"].shape[:2]
    for name, first in starts.initial_variables(start, model).items():
        if name in graph_of(model).changes:
            found[name] = _block(runs, name, first.shape)
        else:
            found[name] = np.tile(first, (*leading, *[1] * first.ndim))
    is_bounded = [
        np.abs(block).reshape(*leading, -1).max(axis=2) < divergence_limit(name)
        for name, block in found.items()
    ]
    has_diverged = np.logical_or.accumulate(~np.all(is_bounded, axis=0), axis=1)
    for block in found.values():
        block[has_diverged] = np.inf
    return found


def _own_starts(runs: xr.Dataset, states: Arrays, model: Model, start: AnyStart) -> list[Overlaps]:
    """Each run's record of step 0. Its teachers' overlaps are those of the runs, or of the
    start."""
    if runs["step"][0] != 0 or model.spectrum is not None:
        raise ValueError(
            "with a random start, each ODE begins at a run's record of step 0, so runs needs that "
            "record, and the model can have no spectrum; or else give the start as sl.Weights"
        )
    given = runs.get("P", xr.DataArray(starts.teacher_overlaps(start, model)))
    given, found = given.isel(dict.fromkeys(runs["step"].dims, 0), missing_dims="ignore"), []
    for seed in range(runs.sizes["seed"]):
        first = {name: block[seed, 0] for name, block in states.items()}
        P = given.isel(seed=seed, missing_dims="ignore").to_numpy()
        found.append(Overlaps(first.pop("Q"), first.pop("M"), P, variables=first))
    return found


def _theory(case: Case) -> Arrays:
    """The ODE and the predicted spreads, with a sample of the error's law."""
    from sgdlimit.theory.noise import fluctuations

    solved = solutions.solve(case, threads=machine.threads())
    found = beside_runs(case, solved)
    for name in case.compared_variables:
        stated = float(solved.get(f"ode/{names.stated_error(name)}", solved["ode/solver_error"]))
        ode_values = solved[f"ode/{name}"]
        of_records = _SINGLE_ROUNDING * np.abs(ode_values).max()
        allowance = expected_errors.noiseless_allowance(case, name, ode_values, stated + of_records)
        found[f"allowance/{name}"] = np.asarray(allowance)
    paths = case.prediction_paths or sizes.prediction_paths(
        case.model, len(case.steps), case.time[-1]
    )
    law = fluctuations.sample_paths(case.model, case.first_overlaps(0), case.time, paths)
    for name in *OVERLAPS, "risk":
        found[f"{name}_spread"] = law.moments[f"{name}_std"] * math.sqrt(case.dt)
    for name in case.compared_variables:
        found[f"spread/{name}"] = law.moments[f"{name}_std"] * math.sqrt(case.dt)
    return found | {"law": law.errors_at_records * math.sqrt(case.dt)}


def _missed_start(case: Case, states: Arrays, theory: Arrays) -> str:
    """A warning if the runs' first record is not the ODE's start, or ""."""
    for name in *OVERLAPS, *case.compared_variables:
        ode_values = np.broadcast_to(theory[f"{name}_ode"], states[name].shape)
        size = max(np.abs(ode_values).max(), name in OVERLAPS)
        if (missed := np.abs(states[name] - ode_values)[:, 0].max()) > _SINGLE_ROUNDING * size:
            return (
                f"at step 0 the runs are {missed:.2g} from the start, in {name}; give their own "
                "start, or 'random' if each has its own"
            )
    return ""


def _from_the_limit(case: Case, theory: Arrays) -> agreement.Expected:
    """Return what the Gaussian limit expects of the runs. The parts of `theory` that are only for
    this purpose are taken out of it."""
    longest_dt = time_scales.longest_dt(case.model, case.time[-1])
    return agreement.Expected(
        means={name: theory[f"{name}_ode"] for name in (*OVERLAPS, *case.compared_variables)},
        errors=np.atleast_2d(theory.pop("law")),
        spreads={name: theory.pop(f"spread/{name}") for name in case.compared_variables},
        allowances={x: float(theory.pop(f"allowance/{x}").max()) for x in case.compared_variables},
        most_runs=_RUNS_AT_THE_LONGEST_STEP * longest_dt / case.dt,
    )


def _from_exact_runs(cases: list[Case], limit: agreement.Expected) -> agreement.Expected | None:
    """Return what our own runs from each of these starts expect, or None if they are too dear."""
    own = [replace(case, odes=(), observables={}, replicate=_OWN_REPLICATE) for case in cases]
    numbers_in_a_run = sum(each.size for each in limit.means.values()) / len(cases)
    seconds_for_a_run = durations.seed_seconds(own[0])
    affordable = min(_EXACT_SECONDS / seconds_for_a_run, _EXACT_NUMBERS / numbers_in_a_run)
    if affordable < max(_FEWEST_EXACT_RUNS, _FEWEST_FROM_A_START * len(cases)):
        return None
    from_a_start = max(int(min(affordable, _EXACT_RUNS) / len(cases)), _FEWEST_FROM_A_START)
    seeds, made = range(from_a_start), []
    with notices.progress("exact runs") as report:
        for number, case in enumerate(own):
            made.append(Batch(case, seeds, True, {}).run(part_of(report, number, len(own))))
    states = {name: np.array([each[f"sgd/{name}"] for each in made]) for name in limit.means}
    return agreement.expected_from_runs(states, limit.allowances)


def _verdict(cases: list[Case], states: Arrays, limit: agreement.Expected) -> dict[str, Any]:
    """Judge the runs by the Gaussian limit. That limit can be poor at a finite d, as under momentum
    or just beside a jump. So runs that fail it are also held against our own exact runs."""
    verdict = agreement.judged(states, limit)
    if not verdict["agrees"] and (exact := _from_exact_runs(cases, limit)):
        second = agreement.judged(states, exact)
        return second if second["agrees"] else verdict
    return verdict


def _measured(case: Case, states: Arrays) -> Arrays:
    model, P = case.model, case.teacher_overlaps
    with np.errstate(all="ignore"):
        measures = risk.measures(model, P, states, case.alpha)
        found = {name: np.where(np.isnan(x), np.inf, x) for name, (x, _) in measures.items()}
    return found | {
        x: observables.evaluate(y, model, P, states) for x, y in case.observables.items()
    }


def compare(
    model: Model, start: AnyStart, d: int, given: object, formulas: dict[str, str]
) -> xr.Dataset:
    if measures_need_bands(model):
        raise ValueError("this model's measures need each band's overlaps, which runs cannot give")
    runs = _by_seed_and_step(given)
    steps, states = runs["step"].to_numpy().astype(np.int64), _states(runs, model, start)
    case = Case(model=model, start=start, d=d, steps=tuple(steps.tolist()), observables=formulas)
    cases, measured = [case], _measured(case, states)
    if case.has_random_start:
        own = _own_starts(runs, states, model, start)
        cases = [replace(case, start=each, prediction_paths=_MOST_PATHS) for each in own]
        measured = solutions.stacked(
            [_measured(x, {name: y[i] for name, y in states.items()}) for i, x in enumerate(cases)]
        )
    refusals.require_prediction(model, len(steps), case.time[-1])
    refusals.require_odes(model, cases[0].start, case.time, "full", len(cases))
    each = []
    with notices.progress("theory") as report:
        for one in cases:
            each.append(_theory(one))
            report(len(each) / len(cases))
    theory = solutions.stacked(each) if case.has_random_start else each[0]

    if steps[0] == 0:
        notices.warn(_missed_start(case, states, theory))
    limit = _from_the_limit(case, theory)
    if not limit.errors.any():
        raise ValueError(
            "this model's overlaps have no spread, so there is none to test runs against"
        )
    notices.warn(diagnostics.long_steps(model, d, case.time[-1], "the predicted spread"))
    arrays: dict[str, Any] = states | measured | theory | _verdict(cases, states, limit)
    arrays["error"] = np.abs(agreement.overlap_gaps(states, limit.means)).max(axis=1)
    arrays["diverged"] = errors.diverged(measured["risk"])
    arrays["diverged_at"] = errors.diverged_at(measured["risk"], case.time)
    if not case.has_random_start:
        arrays["P"] = case.teacher_overlaps
    arrays |= {
        "seed": runs["seed"].values,
        "time": case.time,
        "step": steps,
        "alpha": case.alpha,
    }
    attrs = {"d": d, **description.model_parameters(model), "dt": case.dt}
    found = variables.dataset(arrays, attrs, model, formulas)
    found["error"].attrs["long_name"] = "largest entry of |Ω - ODE's Ω| at any record"
    return found
