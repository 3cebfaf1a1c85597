"""The lines of cases.csv."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sgdlimit.analysis import learning_curves
from sgdlimit.analysis.result import Result
from sgdlimit.problem.language.equations import graph_of, measure_names
from sgdlimit.problem.state import Array
from sgdlimit.runs import description

_ERRORS: dict[str, tuple[str, ...]] = {"error": ("Q", "M"), "error_Q": ("Q",), "error_M": ("M",)}


def _mean_and_its_error(name: str, values: Array) -> dict[str, float]:
    spread = values.std(ddof=1) if len(values) > 1 else np.nan
    return {f"{name}_mean": values.mean(), f"{name}_se": spread / np.sqrt(len(values))}


def rows(results: Sequence[Result]) -> list[dict[str, Any]]:
    parameters = description.parameter_rows([result.case for result in results])
    return [
        {"case": result.case.identity.name} | own | _measured(result)
        for result, own in zip(results, parameters, strict=True)
    ]


def _measured(result: Result) -> dict[str, Any]:
    case = result.case
    found: dict[str, Any] = {"horizon": case.time[-1], "steps": case.steps[-1], "seeds": case.seeds}
    for name, blocks in (_ERRORS | {f"error_{x}": (x,) for x in result.variables}).items():
        errors = result.error(blocks=blocks) if case.odes else np.full(1, np.nan)
        found |= _mean_and_its_error(name, errors)
    numbers = (x for x in measure_names(case.model) if graph_of(case.model).line(x).size == 1)
    for name in *numbers, *case.observables:
        found |= _mean_and_its_error(f"late_{name}", result.window_mean(name=name))
    if case.passage:
        found["passage_step_median"] = np.median(result.passage_steps())
        found["never_crossed"] = int(np.isinf(result.passage_steps()).sum())
    if not case.backend.is_exact:
        found["step_error"] = result.step_error
    found["diverged"] = result.diverged
    if case.odes:
        found["late_risk_ode"] = learning_curves.ode_floor(result)
        mean_distance = result.distance_moments.mean
        found["error_max_of_mean"] = np.where(np.isnan(mean_distance), np.inf, mean_distance).max()
        found["error_over_sqrt_dt"] = found["error_mean"] / np.sqrt(case.dt)
        found["solver_error"] = result.solver_error
    return found
