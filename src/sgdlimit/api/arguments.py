"""Checks that the functions on one model share."""

from collections.abc import Mapping
from typing import TypeAlias

import xarray as xr
from numpy.typing import ArrayLike

from sgdlimit import checks
from sgdlimit.problem import starts
from sgdlimit.problem.keys import time_of_alpha
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model, in_dimension
from sgdlimit.problem.starts import AnyStart
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array
from sgdlimit.runs import description, observables
from sgdlimit.storage import variables
from sgdlimit.theory.odes import LIMITS, term_weights

GivenStart: TypeAlias = AnyStart | str | xr.Dataset  # A start, its name, or a result at one time.


def _require_no_running_clock(model: Model, result: xr.Dataset) -> None:
    """A start is at time 0. So a result of this very model would have its schedule begin again."""
    keys = variables.netcdf_attributes(description.model_parameters(model))
    is_own = all(result.attrs.get(name) == value for name, value in keys.items())
    if is_own and graph_of(model).time_inputs and float(result.get("time", 0)):
        raise ValueError(
            "this model reads the time, which begins again at 0 from any start. sl.extend takes a "
            "result on with its clock; to begin the clock again, give result.drop_vars('time')"
        )


def _start_at(model: Model, result: xr.Dataset) -> Overlaps:
    """The state of a result at one time, with each of the model's variables that it holds."""
    result = result.squeeze([x for x in ("seed", "time") if result.sizes.get(x) == 1])
    names = ("Q", "M", "P") if model.spectrum is None else ("Q_band", "M_band", "P_band")
    if lacking := [name for name in names if name not in result]:
        advice = "" if model.spectrum is None else "; with a spectrum, make it with bands=True"
        raise ValueError(f"this result cannot be a start, since it has no {lacking[0]}{advice}")
    own = {name: result[name] for name in graph_of(model).first_values if name in result}
    start = Overlaps(*(result[name] for name in names), variables=own)
    _require_no_running_clock(model, result)
    return start


def checked_start(model: Model, start: object) -> AnyStart:
    variables.check_model_names(checks.instance("model", model, Model, "a Model"))
    if isinstance(start, xr.Dataset):
        start = _start_at(model, start)
    return starts.validate(start, model)


def with_dimension(model: Model, d: object) -> tuple[Model, int]:
    """The checked d, and the model with the bands that it has there."""
    whole = checks.integer("d", d)
    return in_dimension(checks.instance("model", model, Model, "a Model"), whole), whole


def horizon_time(model: Model, horizon: object, horizon_alpha: object) -> float:
    if (horizon is None) == (horizon_alpha is None):
        raise ValueError("give one of horizon and horizon_alpha")
    if horizon is None:
        horizon = checks.real("horizon_alpha", horizon_alpha, 1e-100) * time_of_alpha(model)
    return checks.real("horizon", horizon, 1e-100)


def shared_start(model: Model, start: object) -> AnyStart:
    """A start that is the same for every seed."""
    found = checked_start(model, start)
    if starts.is_random(found):
        raise ValueError("a random start differs from seed to seed; give the Overlaps of one run")
    return found


def ode_name(limit: str | None, of_overlaps: bool = False) -> str:
    """`of_overlaps` asks for an equation in all of Q and M."""
    name = "full" if limit is None else checks.choice("limit", limit, LIMITS)
    if name == "mean_field" and of_overlaps:
        raise ValueError("the mean field follows only M and Q's diagonal; sl.integrate solves it")
    return name


def times(model: Model, t: ArrayLike | None, alpha: ArrayLike | None, ode: str = "full") -> Array:
    """The times t, from themselves or from samples over d."""
    if (t is None) == (alpha is None):
        raise ValueError("give the times as one of t and alpha")
    if t is not None:
        return checks.times(t)
    return checks.times(checks.times(alpha, "alpha") * term_weights(model, ode).time_of_alpha)


def checked_observables(model: Model, given: object) -> dict[str, str]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or len(given) > observables.MAX_OBSERVABLES:
        raise ValueError(
            f"observables must map up to {observables.MAX_OBSERVABLES} names to formulas, as in "
            "{'size': 'trace(Q)'}"
        )
    variables.check_names_in_a_call(model, given)
    own = graph_of(model).first_values
    return {name: observables.canonical_text(formula, own) for name, formula in given.items()}
