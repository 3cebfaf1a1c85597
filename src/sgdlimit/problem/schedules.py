"""A model's schedule over time: its values, and the stretches of time in which it is smooth."""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from sgdlimit.problem.equations import graph_of
from sgdlimit.problem.formulas import arrays, landmarks, text
from sgdlimit.problem.formulas.tree import Formula
from sgdlimit.problem.keys import Keys, time_of_alpha
from sgdlimit.problem.state import Array

_LEAST = -0.01  # One that is meant to end at 0 may pass a little below it.
_SAMPLES = 8  # The times in each stretch at which a schedule is checked.


class Stretch(NamedTuple):
    """Times t between which the schedule neither jumps, nor has a kink, nor turns."""

    begin: float
    end: float

    def inside(self, t: float) -> float:
        """The nearest time at which the schedule has this stretch's value, and not its
        neighbour's."""
        margin = 2 * landmarks.CLOSE
        return min(max(t, self.begin * (1 + margin), 1e-300), self.end * (1 - margin))


def _formula(model: Keys) -> Formula:
    return graph_of(model).line("schedule")


def _values(model: Keys, alpha: Array) -> Array:
    found = arrays.evaluate(_formula(model), {"alpha": alpha, "t": alpha * time_of_alpha(model)})
    return np.array(np.broadcast_to(found, alpha.shape))


def factors(model: Keys, alpha: Array) -> Array:
    """The factor on the learning rates after these numbers of samples, over d."""
    found = _values(model, alpha)
    bad = ~(np.isfinite(found) & (found >= _LEAST))
    if bad.any():
        at = alpha[bad][0]
        raise ValueError(
            f"the schedule {text.written(_formula(model))} is {found[bad][0]:.3g} at alpha = "
            f"{at:g}, t = {at * time_of_alpha(model):g}; it must be finite and not negative, as "
            "min(1, 1/alpha) is"
        )
    return found


def factor_of_ode(model: Keys, alpha: float) -> float:
    """The factor, or 0 where it has no value. `check` allows that only inside a run's last step,
    which the ODE must cross though no step starts there."""
    found = _values(model, np.array([alpha])).item()
    return found if _LEAST <= found < math.inf else 0.0


@functools.lru_cache(maxsize=64)
def _landmarks(formula: Formula, t_of_alpha: float, last_alpha: float) -> Array:
    try:
        return landmarks.find(formula, {"alpha": 1, "t": t_of_alpha}, last_alpha)
    except ValueError as error:
        raise ValueError(f"the schedule {text.written(formula)}: {error}") from None


def stretches(model: Keys, horizon: float, t_of_alpha: float) -> list[Stretch]:
    """The stretches that cover the times up to the horizon, in a time in which d samples take
    `t_of_alpha`. The last may end later. A longer horizon begins with the same ones."""
    if model.schedule is None:
        return [Stretch(0.0, math.inf)]
    last_alpha = 2.0 ** math.ceil(math.log2(max(horizon / t_of_alpha, 1)))
    found = _landmarks(_formula(model), time_of_alpha(model), last_alpha)
    # Powers of 2 are edges too, so that where the search ended makes no difference.
    powers = 2.0 ** np.arange(round(math.log2(last_alpha)) + 1)
    edges = landmarks.distinct(np.union1d(found, powers)) * t_of_alpha
    pairs = itertools.pairwise([0.0, *edges.tolist()])
    return [Stretch(begin, end) for begin, end in pairs if begin < horizon or begin == 0]


def _sampled_times(model: Keys, last_alpha: float) -> Array:
    """Values of α, up to the last, that show all that the schedule does."""
    each = stretches(model, last_alpha, 1.0)
    ends = [(x.inside(0), x.inside(last_alpha)) for x in each if x.inside(0) <= last_alpha]
    return np.concatenate([[0], *(np.linspace(*pair, _SAMPLES) for pair in ends)])


def check(model: Keys, last_alpha: float) -> None:
    """Refuse a schedule that is negative or has no value at any time up to this α."""
    if model.schedule is not None:
        factors(model, _sampled_times(model, max(last_alpha, 0)))


def peak(model: Keys, last_alpha: float) -> float:
    """The schedule's largest value up to this α."""
    if model.schedule is None:
        return 1.0
    values = _values(model, _sampled_times(model, last_alpha))
    return float(values[np.isfinite(values)].max(initial=0))
