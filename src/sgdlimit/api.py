"""The functions on one model: its drift, its ODE and its SGD runs, each as a Dataset."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from sgdlimit import checks, cost, machine, runs, starts
from sgdlimit.case import Case, nearest_steps
from sgdlimit.data import provenance, variables
from sgdlimit.model import Model
from sgdlimit.starts import AnyStart
from sgdlimit.theory.drift import Drift

_LIMITS = ("gradient_flow", "variance")


def checked_start(model: Model, start: object, shared: bool = False) -> AnyStart:
    if not isinstance(model, Model):
        raise ValueError(f"model must be a Model, not {model!r}")
    found = starts.checked(start, model)
    if shared and starts.is_random(found):
        raise ValueError("a random start differs from seed to seed; give the Overlaps of one run")
    return found


def ode_name(limit: str | None) -> str:
    return "full" if limit is None else checks.choice("limit", limit, _LIMITS)


def _attributes(model: Model, ode: str) -> dict[str, Any]:
    return provenance.model_parameters(model) | {"ode": ode}


def drift(model: Model, start: AnyStart | str = "fixed", *, limit: str | None = None) -> xr.Dataset:
    """ψ at `start`: the time derivatives of Q, M and any a.

    Where ψ has no closed form, the attribute `quadrature_error` bounds its error.

    `limit` keeps one term: "gradient_flow" (ψ_GF, for γ_eff → 0) or "variance" (ψ_var, for ∞).
    """
    at, ode = starts.resolve(checked_start(model, start, shared=True), model), ode_name(limit)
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
        coords |= {"step": t / model.dt(d), "alpha": t / model.dt(d) / d}
    if not starts.is_random(start):
        arrays = solve(model, starts.resolve(start, model), t, ode, machine.threads())
    elif d is None or seeds is None:
        raise ValueError("each seed of a random start has its own ODE: give d and seeds too")
    else:
        case = Case(model=model, start=start, d=checks.whole("d", d), steps=(0,))
        coords["seed"] = checks.seeds(seeds)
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
    start, d = checked_start(model, start), checks.whole("d", d)
    steps = nearest_steps(checks.times(t), model.dt(d))
    case = Case(model=model, start=start, d=d, steps=steps, engine=engine, device=device)
    return simulate_case(case, checks.seeds(seeds))


def simulate_case(case: Case, seeds: list[int]) -> xr.Dataset:
    case = replace(case, odes=(), predictions=())
    needed = 2 * len(seeds) * cost.result_bytes(case, True) + cost.group(case) * cost.state_bytes(
        case
    )
    machine.require_memory(f"simulating {case} with the engine {case.engine!r}", needed)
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
    sgd = simulate(model, start, d=d, t=t, seeds=seeds, engine=engine, device=device)
    ode = integrate(model, start, t=sgd.time, d=d, seeds=sgd.seed.values)
    gaps = [np.abs(sgd[name].values - ode[name].values).max(axis=(1, 2, 3)) for name in "QM"]
    error = np.where(np.isnan(gaps).any(axis=0), np.inf, np.max(gaps, axis=0))
    added = {f"{name}_ode": ode[name].values for name in ("Q", "M", "a", "risk") if name in ode} | {
        "error": error
    }
    return sgd.assign(variables.dataset(added, {}))
