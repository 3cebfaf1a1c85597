"""The functions on one model: its drift, its ODE and its SGD runs, each as a Dataset."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from sgdlimit import checks, cost, machine, runs, starts
from sgdlimit.case import Case, nearest_steps
from sgdlimit.data import provenance, variables
from sgdlimit.model import Array, Model
from sgdlimit.starts import AnyStart
from sgdlimit.theory.drift import Drift

_LIMITS = ("gradient_flow", "variance")


def checked_start(model: Model, start: object, shared: bool = False) -> AnyStart:
    checks.instance("model", model, Model, "a Model")
    found = starts.checked(start, model)
    if shared and starts.is_random(found):
        raise ValueError("a random start differs from seed to seed; give the Overlaps of one run")
    return found


def ode_name(limit: str | None) -> str:
    return "full" if limit is None else checks.choice("limit", limit, _LIMITS)


def _attributes(model: Model, ode: str) -> dict[str, Any]:
    return provenance.model_parameters(model) | {"ode": ode}


def _require_odes(model: Model, start: AnyStart, t: Array, count: int = 1) -> None:
    """Refuse ODEs that this machine could not solve."""
    distinct = cost.distinct_students(model, start)
    if isinstance(start, starts.Overlaps):  # Its symmetry may leave no more than this many.
        distinct = min(distinct, 4 * len(np.unique(start.M, axis=0)))
    seconds = cost.solution_seconds(model, distinct, len(t), float(t[-1]))
    results = 4 * 8 * len(t) * model.p * (model.p + model.k)
    what = f"the ODE at p={model.p}, k={model.k} up to t={t[-1]:g}"
    cost.require(what, count * seconds, count * results + starts.bytes_to_build(model))


def drift(model: Model, start: AnyStart | str = "fixed", *, limit: str | None = None) -> xr.Dataset:
    """ψ at `start`: the time derivatives of Q, M and any a.

    Where ψ has no closed form, the attribute `quadrature_error` bounds its error.

    `limit` keeps one term: "gradient_flow" (ψ_GF, for γ_eff → 0) or "variance" (ψ_var, for ∞).
    """
    start, ode = checked_start(model, start, shared=True), ode_name(limit)
    machine.require_memory(f"ψ at p={model.p}, k={model.k}", starts.bytes_to_build(model))
    at = starts.resolve(start, model)
    psi = Drift(model, at, ode, threads=machine.threads())
    change = psi(psi.start)
    result = variables.dataset(psi.unpack(change), _attributes(model, ode))
    for name in result.data_vars:
        result[name].attrs["long_name"] = f"d{name}/dt"
    if not psi.exact:
        from sgdlimit.theory.ode import rivals

        gap = max(np.abs(rival(psi.start) - change).max() for rival in rivals(model, at, ode))
        result.attrs["quadrature_error"] = float(gap)
    return result


def integrate(
    model: Model,
    start: AnyStart | str = "fixed",
    *,
    t: ArrayLike,
    limit: str | None = None,
    d: int | None = None,
    seeds: Iterable[int] | int | None = None,
) -> xr.Dataset:
    """The ODE's Q, M and risk at the times `t`, from `start` at time 0.

    `limit` is as in `drift`. With `d`, the result also has the coordinates `step` and `alpha`. A
    random start needs `d` and `seeds`, and gives the ODE of each run that `simulate` would make.
    """
    from sgdlimit.theory.ode import solve

    start, t, ode = checked_start(model, start), checks.times(t), ode_name(limit)
    coords: dict[str, Any] = {"time": t}
    if d is not None:
        d = checks.whole("d", d)
        coords |= {"step": t / model.dt(d), "alpha": t / model.dt(d) / d}
    if not starts.is_random(start):
        _require_odes(model, start, t)
        arrays = solve(model, starts.resolve(start, model), t, ode, machine.threads())
    elif d is None or seeds is None:
        raise ValueError("each seed of a random start has its own ODE: give d and seeds too")
    else:
        case = Case(model=model, start=start, d=d, steps=(0,))
        coords["seed"] = checks.seeds(seeds)
        _require_odes(model, start, t, len(coords["seed"]))
        own = [
            solve(model, case.first_overlaps(s), t, ode, machine.threads()) for s in coords["seed"]
        ]
        arrays = {name: np.array([each[name] for each in own]) for name in own[0]}
    return variables.dataset(arrays | coords, _attributes(model, ode))


def simulate(
    model: Model,
    start: AnyStart | str = "fixed",
    *,
    d: int,
    t: ArrayLike,
    seeds: Iterable[int] | int = 1,
    engine: str = "auto",
    device: str = "cpu",
) -> xr.Dataset:
    """One-pass SGD in dimension `d`: Q, M and the risk, at the step nearest each of the times `t`.

    `seeds` are the runs' numbers, or their count. A run depends on the model, the start, `d`, the
    engine and its number, and on nothing else. A run that has `diverged` is NaN from then on.
    With `device="cuda"`, a GPU makes the same runs, up to rounding.
    """
    return simulate_case(_case(model, start, d, t, engine, device), checks.seeds(seeds))


def _case(model: Model, start: object, d: int, t: ArrayLike, engine: str, device: str) -> Case:
    at, d = checked_start(model, start), checks.whole("d", d)
    steps = nearest_steps(checks.times(t), model.dt(d))
    return Case(model=model, start=at, d=d, steps=steps, engine=engine, device=device)


def simulate_case(case: Case, seeds: Sequence[int]) -> xr.Dataset:
    case = replace(case, odes=(), predictions=())
    memory = 2 * len(seeds) * cost.result_bytes(case, True) + starts.bytes_to_build(case.model)
    memory += cost.group(case) * cost.state_bytes(case)
    what = f"simulating {case} with the engine {case.engine!r}"
    cost.require(what, cost.seconds(case, len(seeds)), memory)
    results = runs.run(case, seeds, True, {})
    risk, steps = results["runs/risk"], np.array(case.steps)
    arrays = {path[4:]: x for path, x in results.items() if path.startswith("sgd/")} | {
        "risk": risk
    }
    coords = {"seed": seeds, "time": case.time, "step": steps, "alpha": steps / case.d}
    diverged = {"diverged": np.isnan(risk[:, -1]), "diverged_at": case.diverged_at(risk)}
    return variables.dataset({**arrays, **diverged, **coords}, provenance.attributes(case))


def compare(
    model: Model,
    start: AnyStart | str = "fixed",
    *,
    d: int,
    t: ArrayLike,
    seeds: Iterable[int] | int = 1,
    engine: str = "auto",
    device: str = "cpu",
) -> xr.Dataset:
    """`simulate`, with the ODE from the same start at the same times as `Q_ode`, `M_ode` and
    `risk_ode`, and each run's `error`: its largest distance from the ODE."""
    case, seeds = _case(model, start, d, t, engine, device), checks.seeds(seeds)
    _require_odes(model, case.start, case.time, len(seeds) if starts.is_random(case.start) else 1)
    sgd = simulate_case(case, seeds)
    ode = integrate(model, case.start, t=sgd.time, d=d, seeds=seeds)
    gaps = [np.abs(sgd[name].values - ode[name].values).max(axis=(1, 2, 3)) for name in "QM"]
    error = np.where(np.isnan(gaps).any(axis=0), np.inf, np.max(gaps, axis=0))
    added = {f"{name}_ode": ode[name].values for name in ("Q", "M", "a", "risk") if name in ode} | {
        "error": error
    }
    return sgd.assign(variables.dataset(added, {}))
