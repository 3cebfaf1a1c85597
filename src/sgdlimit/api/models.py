"""The functions on one model: its drift, its ODE and its SGD runs, each as a Dataset."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from sgdlimit import checks, machine
from sgdlimit.api import notices
from sgdlimit.api.arguments import (
    checked_start,
    horizon_time,
    ode_name,
    shared_start,
    times,
    with_dimension,
)
from sgdlimit.costs import batches, refusals
from sgdlimit.problem import algorithm, starts
from sgdlimit.problem.model import Model, kept_bands, update
from sgdlimit.problem.overlaps import Overlaps
from sgdlimit.problem.starts import AnyStart
from sgdlimit.problem.state import BAND_BLOCKS, BLOCKS, OVERLAPS, Array, Arrays
from sgdlimit.runs import description, doubts, errors, solutions
from sgdlimit.runs.batch import Batch
from sgdlimit.runs.case import Case, nearest_steps
from sgdlimit.runs.passage import Passage
from sgdlimit.storage import provenance, variables
from sgdlimit.theory import effort, risk
from sgdlimit.theory.drift import Drift
from sgdlimit.theory.odes import term_weights
from sgdlimit.theory.progress import part_of


def _attributes(model: Model, ode: str) -> dict[str, Any]:
    return description.model_parameters(model) | {"ode": ode}


def drift(model: Model, start: AnyStart | str = "fixed", *, limit: str | None = None) -> xr.Dataset:
    """ψ at `start` and time 0: the time derivatives of Q, M and any a.

    Unless σ is erf or a polynomial, the attribute `quadrature_error` covers its error.

    `limit` keeps one term: "gradient_flow" (ψ_GF, for γ_eff → 0) or "variance" (ψ_var, for ∞).
    """
    start = shared_start(model, start)
    ode = ode_name(limit)
    machine.require_memory(f"ψ at p={model.p}, k={model.k}", starts.bytes_to_build(model))
    at = starts.resolve(start, model)
    psi = Drift(model, at, term_weights(model, ode), threads=machine.threads())
    change = psi(psi.start)
    if not np.isfinite(change).all():
        raise ValueError("ψ is not finite here: σ or a rate overflows at these overlaps")
    result = variables.dataset(psi.entries.unpack(change), _attributes(model, ode))
    for name in result.data_vars:
        result[name].attrs["long_name"] = f"d{name}/dt"
    if effort.is_sampled(model):
        result.attrs["quadrature_error"] = error = psi.error(psi.start)
        notices.warn(doubts.large_error("ψ", error, change))
    return result


def _solve(
    model: Model, each: Iterable[Overlaps], count: int, t: Array, ode: str, bands: bool
) -> list[Arrays]:
    from sgdlimit.theory.solver import solve

    with notices.progress("ODE") as report:
        return [
            solve(model, start, t, ode, machine.threads(), part_of(report, number, count), bands)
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
    """The ODE's Q, M and risk at the times `t`, from `start` at time 0.

    Here and elsewhere, `alpha` may take the place of `t`. It counts samples, over d.
    `solver_error` covers the numerical error of them all, and `risk_error` that of the risk.
    `limit` is as in `drift`. With `d`, the result also has the coordinates `step` and `alpha`. A
    random start needs `d` and `seeds`, and gives the ODE of each run that `simulate` would make.
    A spectrum takes its bands from `d`, and with `bands` the result holds each one's overlaps.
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
        coords["step"] = coords["alpha"] * d / update(model).samples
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
    notices.warn(doubts.large_error("the ODE", arrays["solver_error"].max(), arrays["Q"]))
    if not algorithm.of(model).has_network_risk:  # Otherwise `solver_error` covers it.
        notices.warn(doubts.rough_risk(model, arrays["risk_error"].max(), arrays["risk"]))
    arrays["P"] = starts.teacher_overlaps(start, model)
    if bands:
        arrays |= solutions.band_constants(model, first)
    return variables.dataset(arrays | coords, _attributes(model, ode))


def simulate(
    model: Model,
    start: AnyStart | str = "fixed",
    *,
    d: int,
    t: ArrayLike | None = None,
    alpha: ArrayLike | None = None,
    seeds: Iterable[int] | int = 1,
    engine: str = "auto",
    device: str = "cpu",
    bands: bool = False,
) -> xr.Dataset:
    """One-pass SGD in dimension `d`: Q, M and the risk, at the step nearest each of the times `t`.

    `seeds` are the runs' numbers, or their count. A run depends on the model, the start, `d`, the
    engine and its number, and on nothing else. A run that has `diverged` is NaN from then on.
    With `device="cuda"`, a GPU makes the same runs, up to rounding. With a spectrum and `bands`,
    the result also holds each band's overlaps.
    """
    case = _case(model, start, d, t, alpha, engine, device, bands)
    return simulate_case(case, checks.seeds(seeds))


def _case(
    model: Model,
    start: object,
    d: int,
    t: ArrayLike | None,
    alpha: ArrayLike | None,
    engine: str,
    device: str,
    bands: bool,
) -> Case:
    model, d = with_dimension(model, d)
    at = checked_start(model, start)
    t = times(model, t, alpha)
    steps = nearest_steps(t, model.dt(d))
    if steps[-1] == 0 and t[-1] > 0:
        notices.warn(f"no step is taken: one step is δt = {model.dt(d):g}, and t ends at {t[-1]:g}")
    return Case(model=model, start=at, d=d, steps=steps, engine=engine, device=device, bands=bands)


def simulate_case(case: Case, seeds: Sequence[int]) -> xr.Dataset:
    case = replace(case, odes=(), predictions=())
    refusals.require_runs(case, len(seeds))
    size = batches.batch_size(case, kept=True)
    parts = [
        Batch(case, seeds[first : first + size], kept=True, shared={}).run()
        for first in range(0, len(seeds), size)
    ]
    arrays: dict[str, Any] = {}
    for path in parts[0]:
        _, name = path.split("/")
        arrays[name] = np.concatenate([part[path] for part in parts])
    arrays["diverged"] = errors.diverged(arrays["risk"])
    arrays["diverged_at"] = errors.diverged_at(arrays["risk"], case.time)
    arrays["P"] = case.teacher_overlaps
    if case.bands:
        arrays |= solutions.band_constants(case.model, case.first_overlaps(0))
    risk_error = np.max(arrays.get("risk_error", 0))
    notices.warn(
        doubts.rounding(case),
        doubts.parted_students(case, lambda: arrays["Q"]),
        doubts.rough_risk(case.model, risk_error, arrays["risk"]),
    )
    steps = np.array(case.steps)
    coords = {"seed": seeds, "time": case.time, "step": steps, "alpha": case.alpha_at(steps)}
    return variables.dataset(arrays | coords, provenance.attributes(case))


def compare(
    model: Model,
    start: AnyStart | str = "fixed",
    *,
    d: int,
    t: ArrayLike | None = None,
    alpha: ArrayLike | None = None,
    seeds: Iterable[int] | int = 1,
    engine: str = "auto",
    device: str = "cpu",
    bands: bool = False,
) -> xr.Dataset:
    """`simulate`, with the ODE from the same start at the same times as `Q_ode`, `M_ode` and
    `risk_ode`, its `solver_error`, and each run's `error`: its largest distance from the ODE."""
    case = _case(model, start, d, t, alpha, engine, device, bands)
    model, seeds = case.model, checks.seeds(seeds)
    ode_count = len(seeds) if case.has_random_start else 1
    refusals.require_odes(model, case.start, case.time, "full", ode_count)
    sgd = simulate_case(case, seeds)
    ode = integrate(model, case.start, t=sgd.time, d=d, seeds=seeds, bands=bands)
    names = [*(block.name for block in (*BLOCKS, *BAND_BLOCKS)), *risk.names(model)]
    added = {f"{name}_ode": ode[name].values for name in names if name in ode}
    distances = [errors.distance(sgd[block].values, ode[block].values) for block in OVERLAPS]
    added["error"] = errors.error(distances)
    added["solver_error"] = ode.solver_error.values
    if case.steps[-1] > 0 and model.gamma > 0:
        notices.warn(doubts.rough_ode(added["solver_error"].max(), added["error"].mean()))
    return sgd.assign(variables.dataset(added, {}))


def first_passage(
    model: Model,
    start: AnyStart | str = "fixed",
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
) -> xr.Dataset:
    """The runs of `simulate`, each up to the first step at which `of` reaches a level.

    `of` is "risk" or another measure of the loss; an entry such as "M[0,0]"; or "Q" or "M", for the
    largest size of any entry. It must come to at least `above`, or to at most `below`.

    The result has `passage_step`, `passage_time` and `passage_alpha`, and Q, M and the risk at that
    step. For a run that has not `crossed` by the horizon, the first three are infinite, and the
    others are at the horizon.
    """
    checks.instance("model", model, Model, "a Model")
    t = horizon_time(model, horizon, horizon_alpha)
    case = _case(model, start, d, t, None, engine, device, bands=False)
    case = replace(case, passage=Passage(of=of, above=above, below=below))
    runs = simulate_case(case, checks.seeds(seeds)).isel(time=0, drop=True)
    steps = runs["passage_step"].values
    added = {
        "passage_time": steps * case.dt,
        "passage_alpha": case.alpha_at(steps),
        "crossed": np.isfinite(steps),
    }
    return runs.drop_vars("diverged_at").assign(variables.dataset(added, {}))
