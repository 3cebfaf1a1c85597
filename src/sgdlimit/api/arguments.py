"""Checks that the functions on one model share."""

from collections.abc import Mapping

from numpy.typing import ArrayLike

from sgdlimit import checks
from sgdlimit.problem import starts
from sgdlimit.problem.equations import graph_of
from sgdlimit.problem.keys import time_of_alpha
from sgdlimit.problem.model import Model, in_dimension
from sgdlimit.problem.starts import AnyStart
from sgdlimit.problem.state import Array
from sgdlimit.runs import observables
from sgdlimit.storage import variables
from sgdlimit.theory.odes import LIMITS, term_weights


def checked_start(model: Model, start: object) -> AnyStart:
    variables.check_model_names(checks.instance("model", model, Model, "a Model"))
    return starts.checked(start, model)


def with_dimension(model: Model, d: object) -> tuple[Model, int]:
    """The checked d, and the model with the bands that it has there."""
    whole = checks.whole("d", d)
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
    if not isinstance(given, Mapping) or len(given) > observables.MOST:
        raise ValueError(
            f"observables must map up to {observables.MOST} names to formulas, as in "
            "{'size': 'trace(Q)'}"
        )
    variables.check_names_in_a_call(model, given)
    own = graph_of(model).first_values
    return {name: observables.spelling(formula, own) for name, formula in given.items()}
