"""A model's best schedules."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from sgdlimit import checks
from sgdlimit.api import notices
from sgdlimit.api.arguments import GivenStart, shared_start, times
from sgdlimit.costs import refusals
from sgdlimit.problem import schedules, starts
from sgdlimit.problem.keys import time_of_alpha
from sgdlimit.problem.keys.tables import Schedule
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model
from sgdlimit.theory.optimal_control import optimal_schedules
from sgdlimit.theory.optimal_control.objective import Objective

_MOST_PIECES = 1000


def _bounds(model: Model, over: Any) -> dict[str, tuple[float, float]]:
    if not (isinstance(over, Mapping) and over):
        raise ValueError(
            f"over must give bounds by name, as in {{'schedule': (0, 5)}}, not {checks.short_repr(over)}"
        )
    found, known = {}, ["schedule", *(model.parameters or ())]
    for name, given in over.items():
        if name not in known:
            raise ValueError(
                f"over has {checks.short_repr(name)}, but it takes the schedule, which is a factor on "
                f"gamma, and the model's parameters; {checks.suggestion(name, known)}"
            )
        pair = checks.finite_array(f"the bounds of {name}", given, 1, maximum=1000)
        if len(pair) != 2 or pair[0] >= pair[1]:
            raise ValueError(f"the bounds of {name} must be a lower and a higher number")
        low = checks.real(
            f"the lower bound of {name}", pair[0], 0 if name == "schedule" else -1e100
        )
        found[name] = low, checks.real(f"the upper bound of {name}", pair[1], low)
    return found


def _measuring(model: Model, measure: object) -> Model:
    """The model, with this among its measures."""
    name = checks.instance("measure", measure, str, "the name of a line or a variable")
    model = dataclasses.replace(model, measures=[*(model.measures or ()), name])
    graph = graph_of(model)
    if (graph.first_values.get(name) or graph.line(name)).size > 1:
        raise ValueError(f"{name} is a vector; add a line that is its sum or mean, and name that")
    return model


def optimize(
    model: Model,
    start: GivenStart = "fixed",
    *,
    t: float | None = None,
    alpha: float | None = None,
    over: Mapping[str, tuple[float, float]],
    pieces: int = 50,
    measure: str = "risk",
) -> Model:
    """Find the schedules that make a measure of the ODE least at a given time.

    The search begins with the model's own values, and follows gradients to a local minimum. It
    leaves a saddle, and does not depend on the measure's scale or offset. It raises an error if it
    does not converge, or if the measure's changes are lost in its numerical error.

    Parameters
    ----------
    model, start
        As in `simulate`. The start must not be random.
    t, alpha
        The time at which the measure is to be least: give one.
    over
        The lower and the upper bound of each thing that may change: "schedule", or a parameter.
    pieces
        The number of equal stages in each `Schedule`, up to 1000.
    measure
        A line or a variable of the model, which must be one number.

    Returns
    -------
    Model
        The same model, with the best `Schedule` for each name in `over`.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> model = sl.Model(p=1, k=1, gamma=1, noise=0.5, activation="linear")
    >>> best = sl.optimize(model, alpha=4, over={"schedule": (0, 2)}, pieces=4)
    >>> best.schedule.value.round(1)
    array([0.6, 0.5, 0.4, 0.3])
    """
    start, bounds = shared_start(model, start), _bounds(model, over)
    horizon = times(model, t, alpha)
    if len(horizon) > 1 or horizon[0] == 0:
        raise ValueError("t or alpha must be one time, above 0")
    count = checks.integer("pieces", pieces, maximum=_MOST_PIECES)
    clock, last = ("alpha", alpha) if t is None else ("t", t)
    beginnings = np.arange(count) * checks.times(last)[0] / count
    stages = Schedule(**{clock: beginnings}, value=np.zeros(count))
    if "schedule" not in bounds:
        schedules.check(model, horizon[0] / time_of_alpha(model))
    refusals.require_optimization(model, start, horizon[0], count, len(bounds))
    objective = Objective(
        _measuring(model, measure),
        starts.resolve(start, model),
        measure,
        bounds,
        stages,
        horizon[0],
    )
    with notices.progress("search") as report:
        return objective.with_values(model, optimal_schedules.best_values(objective, report))
