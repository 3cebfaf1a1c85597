"""A model's SGD runs, as a Dataset."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from sgdlimit import checks, machine
from sgdlimit.api import notices, user_runs
from sgdlimit.api.arguments import (
    GivenStart,
    checked_observables,
    checked_start,
    horizon_time,
    times,
    with_dimension,
)
from sgdlimit.api.odes import beside_runs
from sgdlimit.costs import batches, memory, refusals
from sgdlimit.engines import DEVICES, ENGINES
from sgdlimit.engines.weights import weight_matrices
from sgdlimit.problem.model import Model
from sgdlimit.problem.starts.overlaps import Weights
from sgdlimit.problem.state import OVERLAPS, Arrays
from sgdlimit.runs import diagnostics, errors, names, reuse, solutions
from sgdlimit.runs.batch import Batch
from sgdlimit.runs.case import Case, nearest_steps
from sgdlimit.runs.passage import Passage
from sgdlimit.storage import provenance, variables
from sgdlimit.theory.progress import part_of

# A result holds its engine's last state in its `encoding`, which is not written to files.
ENDING = "sgdlimit_ending"
_MOST_HELD_BYTES = 2**28


class Ending(NamedTuple):
    family: str
    runs: xr.Dataset  # As they were made. The result that holds this may have been changed since.
    state: Arrays
    peaks: Arrays  # Each run's largest so far, if it was held against its ODE.


def simulate(
    model: Model,
    start: GivenStart = "fixed",
    *,
    d: int | None = None,
    t: ArrayLike | None = None,
    alpha: ArrayLike | None = None,
    seeds: Iterable[int] | int = 1,
    engine: str = "auto",
    device: str = "cpu",
    bands: bool = False,
    weights: bool = False,
    diffusion_step: float | None = None,
    observables: Mapping[str, str] | None = None,
) -> xr.Dataset:
    """Run one-pass SGD in dimension `d`.

    A run depends on the model, the start, `d`, the engine and its seed, and on nothing else.

    Parameters
    ----------
    model
        What learns, from what, and how.
    start
        "fixed", "span" or "random"; a `Start`, `Overlaps` or `Weights`; or a result at one time
        and seed, such as `runs.isel(time=-1, seed=0)`, which gives its variables too.
    d
        The input dimension. A start from `Weights` gives it.
    t, alpha
        The times to record: give one. `alpha` counts samples, over d. The nearest step is recorded.
    seeds
        The runs' numbers, or their count.
    engine
        "overlaps", "blocks" and "weights" are exact, and "auto" picks among them. "diffusion" only
        approximates SGD, at a cost that does not depend on d.
    device
        With "cuda", a GPU makes the same runs, up to rounding.
    bands
        With a spectrum, whether to keep each band's overlaps too.
    weights
        Whether to return the last `W` and `W_teacher`. That takes the engine "weights".
    diffusion_step
        The diffusion's longest step. Each run's `step_error` estimates what its steps leave.
    observables
        Formulas in Q, M, P and the variables, such as `{"size": "trace(Q)"}`. The result holds each
        under its name.

    Returns
    -------
    xarray.Dataset
        `Q`, `M`, `risk`, and the model's other variables and measures, over `seed` and `time`. A
        run that has `diverged` is infinite from then on, and so is any mean that holds it.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> model = sl.Model(p=2, k=1, gamma=1)
    >>> runs = sl.simulate(model, d=1000, t=[0, 1, 2], seeds=4)
    >>> runs.M.dims
    ('seed', 'time', 'student', 'teacher')
    >>> runs.step.values
    array([   0, 2000, 4000])
    """
    if weights := checks.flag("weights", weights):
        if checks.choice("engine", engine, ENGINES) not in ("auto", "weights"):
            raise ValueError(f"only the engine 'weights' has weights to return, not {engine!r}")
        engine = "weights"
    case = _case(model, start, d, t, alpha, engine, device, bands, diffusion_step, observables)
    return simulate_case(case, checks.seeds(seeds), weights)


def _dimension(start: object, d: int | None) -> int | None:
    return len(start.student) if d is None and isinstance(start, Weights) else d


def _case(
    model: Model,
    start: object,
    d: int | None,
    t: ArrayLike | None,
    alpha: ArrayLike | None,
    engine: str,
    device: str,
    bands: bool,
    diffusion_step: float | None,
    observables: object = None,
) -> Case:
    model, d = with_dimension(model, _dimension(start, d))
    if diffusion_step is not None:
        diffusion_step = checks.real("diffusion_step", diffusion_step, 1e-100)
    at = checked_start(model, start)
    t = times(model, t, alpha)
    steps = nearest_steps(t, model.dt(d))
    if steps[-1] == 0 and t[-1] > 0:
        notices.warn(f"no step is taken: one step is δt = {model.dt(d):g}, and t ends at {t[-1]:g}")
    return Case(
        model=model,
        start=at,
        d=d,
        steps=steps,
        engine=engine,
        device=device,
        bands=bands,
        diffusion_step=diffusion_step,
        observables=checked_observables(model, observables),
    )


def _run(case: Case, seeds: Sequence[int], steps: tuple[int, ...], earlier: Arrays) -> Arrays:
    """The seeds' results and their ODEs, going on from any `earlier` results at those steps."""
    with notices.progress("ODE") as report:
        shared = solutions.solve_shared(case, machine.threads(), report) if case.shares_odes else {}
    size, parts = batches.batch_size(case, kept=True), []
    with notices.progress("SGD") as report:
        for first in range(0, len(seeds), size):
            some = slice(first, first + size)
            batch = Batch(case, seeds[some], kept=True, shared=shared)
            if earlier:
                batch.take_over(steps, {path: values[some] for path, values in earlier.items()})
            parts.append(batch.run(part_of(report, first // size, math.ceil(len(seeds) / size))))
    return {path: np.concatenate([part[path] for part in parts]) for path in parts[0]} | shared


def _beside_the_ode(case: Case, results: Arrays) -> Arrays:
    """What `compare` adds to the runs."""
    added, error = beside_runs(case, results), errors.run_errors(results)
    if case.steps[-1] > 0 and case.model.gamma > 0:
        ode_error = added.get("overlap_error", added["solver_error"]).max()
        notices.warn(diagnostics.large_ode_error(ode_error, error.mean()))
    if results.get("runs/step_error", np.zeros(1)).mean() > diagnostics.LARGE_SHARE * error.mean():
        if case.diffusion_step:
            notices.warn("the diffusion's step is a large part of this error; lower diffusion_step")
        elif case.has_sampled_odes:
            notices.warn("the diffusion's sampled drift is a large part of this error; lower d")
    return added | {"error": error}


def _of_seeds(case: Case, seeds: Sequence[int]) -> Case:
    """For the provenance. Runs that go on from some of a result's seeds keep its count."""
    count = max(len(seeds), case.seeds)
    return replace(case, seeds=count, keep=count)


def simulate_case(
    case: Case,
    seeds: Sequence[int],
    weights: bool = False,
    earlier_steps: tuple[int, ...] = (),
    earlier: Arrays | None = None,
    with_ode: bool = False,
) -> xr.Dataset:
    resumable = weights or len(seeds) * memory.state_bytes(case) <= _MOST_HELD_BYTES
    odes = ("full",) if with_ode else ()
    case = replace(case, odes=odes, predictions=(), keep=max(case.keep, 1), resumable=resumable)
    if with_ode:
        ode_count = len(seeds) if case.has_random_start else 1
        refusals.require_odes(case.model, case.start, case.time, "full", ode_count)
    refusals.require_runs(case, len(seeds))
    notices.refuse(diagnostics.reason_not_to_run(case))
    results = _run(case, seeds, earlier_steps, earlier or {})
    end = reuse.end_state(results)
    peaks = {x: results[f"runs/{x}"] for x in map(names.peak, OVERLAPS) if case.is_checked}
    blocks = *OVERLAPS, *case.compared_variables
    hidden = {*peaks, "solver_error", *map(names.stated_error, blocks)}
    hidden |= {names.distance(block, "full") for block in blocks}
    arrays: dict[str, Any] = {}
    for path, values in results.items():
        group, _, name = path.partition("/")
        if group in ("runs", "sgd") and name not in hidden:
            arrays[name] = values
    arrays["diverged"] = errors.diverged(arrays["risk"])
    arrays["diverged_at"] = errors.diverged_at(arrays["risk"], case.time)
    arrays["P"] = case.teacher_overlaps
    if weights:
        arrays |= weight_matrices(end, case.model, case.d)
        arrays["W"][arrays["diverged"]] = np.inf
    if case.bands:
        arrays |= solutions.band_constants(case.model, case.first_overlaps(0))
    risk_error = np.max(arrays.get("risk_error", 0))
    rough_steps = diagnostics.rough_steps(
        errors.mean_step_error(arrays.get("step_error", np.zeros(1)))
    )
    notices.refuse(
        diagnostics.parted_students(case, lambda: arrays["Q"]),
        "" if case.diffusion_step else rough_steps,
    )
    notices.warn(
        diagnostics.rounding(case),
        rough_steps,
        diagnostics.rough_risk(case.model, risk_error, arrays["risk"]),
    )
    if with_ode:
        arrays |= _beside_the_ode(case, results)
    steps = np.array(case.steps)
    coords = {"seed": seeds, "time": case.time, "step": steps, "alpha": case.alpha}
    made = provenance.case_attributes(_of_seeds(case, seeds))
    result = variables.dataset(arrays | coords, made, case.model, case.observables)
    # A batch whose runs all diverged stopped early, so its state cannot join another's.
    firsts = np.arange(0, len(seeds), batches.batch_size(case, kept=True))
    is_uneven = len(firsts) > 1 and np.logical_and.reduceat(arrays["diverged"], firsts).any()
    if end and not is_uneven:
        result.encoding[ENDING] = Ending(
            case.identity.family,
            result.drop_encoding(),
            end,
            {x: y.max(axis=1) for x, y in peaks.items()},
        )
    return result


def compare(
    model: Model,
    start: GivenStart = "fixed",
    *,
    d: int | None = None,
    t: ArrayLike | None = None,
    alpha: ArrayLike | None = None,
    seeds: Iterable[int] | int = 1,
    engine: str = "auto",
    device: str = "cpu",
    bands: bool = False,
    diffusion_step: float | None = None,
    observables: Mapping[str, str] | None = None,
    runs: xr.Dataset | None = None,
) -> xr.Dataset:
    """Run SGD, and solve its ODE from the same start at the same times.

    With `runs`, it tests your own training code instead.

    Parameters
    ----------
    model, start, d, t, alpha, seeds, engine, device, bands, diffusion_step, observables
        As in `simulate`.
    runs
        Your own runs of this model: `Q`, `M` and any trained variables, over `seed` and `step`. The
        coordinate `step` counts the steps that were taken. With a random start, each run's ODE
        begins at its record of step 0.

    Returns
    -------
    xarray.Dataset
        That of `simulate`, with `Q_ode`, `M_ode`, `risk_ode` and the ODE's `solver_error`. Each
        run's `error` is its largest distance from the ODE, in any entry of Q or M at any step up to
        the last time, whichever times are recorded.

        For your own `runs`, the error is over their records. `Q_spread`, `M_spread` and
        `risk_spread` are the predicted standard deviations. `agrees` says whether `error_ratio`,
        the mean error over the predicted one, is 1, and whether the runs' mean follows the ODE.
        Each variable has a `<name>_misfit`, which is its distance from the ODE over the most that
        true runs would have, and `agrees` needs each to be at most 1.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> model = sl.Model(p=2, k=1, gamma=1)
    >>> both = sl.compare(model, d=10_000, t=[1, 2], seeds=64)
    >>> round(both.error.mean().item(), 3)
    0.004
    """
    if runs is None:
        case = _case(model, start, d, t, alpha, engine, device, bands, diffusion_step, observables)
        return simulate_case(case, checks.seeds(seeds), with_ode=True)
    choices = checks.choice("engine", engine, ENGINES), checks.choice("device", device, DEVICES)
    is_default = (checks.seeds(seeds), *choices) == (range(1), "auto", "cpu")
    is_given = [each is not None for each in (t, alpha, diffusion_step)]
    if not is_default or checks.flag("bands", bands) or any(is_given):
        raise ValueError(
            "your runs have their own times and seeds; with runs, give only start, d and "
            "observables"
        )
    model, d = with_dimension(model, _dimension(start, d))
    return user_runs.compare(
        model, checked_start(model, start), d, runs, checked_observables(model, observables)
    )


def first_passage(
    model: Model,
    start: GivenStart = "fixed",
    *,
    d: int,
    of: str = "risk",
    above: float | None = None,
    below: float | None = None,
    horizon: float | None = None,
    horizon_alpha: float | None = None,
    seeds: Iterable[int] | int = 1,
    engine: str = "auto",
    device: str = "cpu",
    diffusion_step: float | None = None,
) -> xr.Dataset:
    """Run SGD up to the first step at which something reaches a level.

    Parameters
    ----------
    model, start, d, seeds, engine, device, diffusion_step
        As in `simulate`, whose runs these are.
    of
        "risk", another measure or a variable; an entry such as "M[0,0]" or "b[1]"; or "Q" or "M",
        for the largest size of any entry.
    above, below
        The level that it must rise to, or fall to: give one.
    horizon, horizon_alpha
        When to give up, in t or in samples over d: give one.

    Returns
    -------
    xarray.Dataset
        `passage_step`, `passage_time` and `passage_alpha`, and Q, M and the risk at that step.
        For a run that has not `crossed`, the first three are infinite, and the rest are at the
        horizon.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> model = sl.Model(p=2, k=1, gamma=1)
    >>> runs = sl.first_passage(model, d=1000, below=0.01, horizon=50, seeds=8)
    >>> bool(runs.crossed.all()), bool((runs.risk <= 0.01).all())
    (True, True)
    """
    checks.instance("model", model, Model, "a Model")
    t = horizon_time(model, horizon, horizon_alpha)
    case = _case(model, start, d, t, None, engine, device, False, diffusion_step)
    case = replace(case, passage=Passage(of=of, above=above, below=below))
    runs = simulate_case(case, checks.seeds(seeds)).isel(time=0, drop=True)
    steps = runs["passage_step"].values
    added = {
        "passage_time": steps * case.dt,
        "passage_alpha": case.alpha_at(steps),
        "crossed": np.isfinite(steps),
    }
    return runs.drop_vars("diverged_at").assign(variables.dataset(added, {}))
