"""The functions on one model: its drift, its ODE and its SGD runs, each as a Dataset."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from sgdlimit import checks, machine
from sgdlimit.api import notices
from sgdlimit.api.arguments import checked_start, ode_name, shared_start, times
from sgdlimit.costs import batches, refusals
from sgdlimit.problem import starts
from sgdlimit.problem.model import Model, update
from sgdlimit.problem.overlaps import Overlaps
from sgdlimit.problem.starts import AnyStart
from sgdlimit.problem.state import BLOCKS, OVERLAPS, Array, Arrays
from sgdlimit.runs import description, doubts, errors, solutions
from sgdlimit.runs.batch import Batch
from sgdlimit.runs.case import Case, nearest_steps
from sgdlimit.storage import provenance, variables
from sgdlimit.theory import effort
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


def _solve(model: Model, each: Iterable[Overlaps], count: int, t: Array, ode: str) -> list[Arrays]:
    from sgdlimit.theory.solver import solve

    with notices.progress("ODE") as report:
        return [
            solve(model, start, t, ode, machine.threads(), part_of(report, number, count))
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
) -> xr.Dataset:
    """The ODE's Q, M and risk at the times `t`, from `start` at time 0.

    Here and elsewhere, `alpha` may take the place of `t`. It counts samples, over d.
    `solver_error` covers the numerical error of them all, and `risk_error` that of the risk.
    `limit` is as in `drift`. With `d`, the result also has the coordinates `step` and `alpha`. A
    random start needs `d` and `seeds`, and gives the ODE of each run that `simulate` would make.
    """
    start = checked_start(model, start)
    ode = ode_name(limit)
    t = times(model, t, alpha, ode)
    coords: dict[str, Any] = {"time": t}
    if alpha is not None:
        coords["alpha"] = checks.times(alpha)
    elif d is not None:
        coords["alpha"] = t / term_weights(model, ode).time_of_alpha
    if d is not None:
        d = checks.whole("d", d)
        coords["step"] = coords["alpha"] * d / update(model).samples
    if not starts.is_random(start):
        refusals.require_odes(model, start, t, ode)
        (arrays,) = _solve(model, [starts.resolve(start, model)], 1, t, ode)
    elif d is None or seeds is None:
        raise ValueError("each seed of a random start has its own ODE: give d and seeds too")
    else:
        case = Case(model=model, start=start, d=d, steps=(0,))
        coords["seed"] = checks.seeds(seeds)
        refusals.require_odes(model, start, t, ode, len(coords["seed"]))
        own_starts = (case.first_overlaps(seed) for seed in coords["seed"])
        arrays = solutions.stacked(_solve(model, own_starts, len(coords["seed"]), t, ode))
    notices.warn(doubts.large_error("the ODE", arrays["solver_error"].max(), arrays["Q"]))
    arrays["P"] = starts.teacher_overlaps(start, model.k)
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
) -> xr.Dataset:
    """One-pass SGD in dimension `d`: Q, M and the risk, at the step nearest each of the times `t`.

    `seeds` are the runs' numbers, or their count. A run depends on the model, the start, `d`, the
    engine and its number, and on nothing else. A run that has `diverged` is NaN from then on.
    With `device="cuda"`, a GPU makes the same runs, up to rounding.
    """
    case = _case(model, start, d, t, alpha, engine, device)
    return simulate_case(case, checks.seeds(seeds))


def _case(
    model: Model,
    start: object,
    d: int,
    t: ArrayLike | None,
    alpha: ArrayLike | None,
    engine: str,
    device: str,
) -> Case:
    at = checked_start(model, start)
    d = checks.whole("d", d)
    t = times(model, t, alpha)
    steps = nearest_steps(t, model.dt(d))
    if steps[-1] == 0 and t[-1] > 0:
        notices.warn(f"no step is taken: one step is δt = {model.dt(d):g}, and t ends at {t[-1]:g}")
    return Case(model=model, start=at, d=d, steps=steps, engine=engine, device=device)


def simulate_case(case: Case, seeds: Sequence[int]) -> xr.Dataset:
    case = replace(case, odes=(), predictions=())
    refusals.require_runs(case, len(seeds))
    size = batches.batch_size(case, kept=True)
    parts = [
        Batch(case, seeds[first : first + size], kept=True, shared={}).run()
        for first in range(0, len(seeds), size)
    ]
    arrays: dict[str, Any] = {}
    for path in [*(f"sgd/{block.name}" for block in BLOCKS), "runs/risk", "runs/risk_error"]:
        if path in parts[0]:
            _, name = path.split("/")
            arrays[name] = np.concatenate([part[path] for part in parts])
    arrays["diverged"] = errors.diverged(arrays["risk"])
    arrays["diverged_at"] = errors.diverged_at(arrays["risk"], case.time)
    arrays["P"] = starts.teacher_overlaps(case.start, case.model.k)
    risk_error = np.max(arrays.get("risk_error", 0))
    notices.warn(
        doubts.rounding(case),
        doubts.parted_students(case, lambda: arrays["Q"]),
        doubts.large_error("the risk", risk_error, arrays["risk"], doubts.LARGE_RISK_ERROR),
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
) -> xr.Dataset:
    """`simulate`, with the ODE from the same start at the same times as `Q_ode`, `M_ode` and
    `risk_ode`, its `solver_error`, and each run's `error`: its largest distance from the ODE."""
    case = _case(model, start, d, t, alpha, engine, device)
    seeds = checks.seeds(seeds)
    ode_count = len(seeds) if case.has_random_start else 1
    refusals.require_odes(model, case.start, case.time, "full", ode_count)
    sgd = simulate_case(case, seeds)
    ode = integrate(model, case.start, t=sgd.time, d=d, seeds=seeds)
    names = [*(block.name for block in BLOCKS), "risk"]
    added = {f"{name}_ode": ode[name].values for name in names if name in ode}
    distances = [errors.distance(sgd[block].values, ode[block].values) for block in OVERLAPS]
    added["error"] = errors.error(distances)
    added["solver_error"] = ode.solver_error.values
    if case.steps[-1] > 0 and model.gamma > 0:
        notices.warn(doubts.rough_ode(added["solver_error"].max(), added["error"].mean()))
    return sgd.assign(variables.dataset(added, {}))
