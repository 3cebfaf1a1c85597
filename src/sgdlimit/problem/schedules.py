"""How a model's step changes over time: its schedule's values, and the stretches of time in which
the schedule and all else that reads the time are smooth."""

import bisect
import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from sgdlimit.problem import activations
from sgdlimit.problem.formulas import algebra, feature_points, printing
from sgdlimit.problem.formulas.tree import Call, Formula, Symbol, map_nodes, nodes, substitute
from sgdlimit.problem.keys import Keys, tables, time_of_alpha
from sgdlimit.problem.language import inputs
from sgdlimit.problem.language.equations import graph_of, tables_of
from sgdlimit.problem.state import Array, Arrays

_LEAST = -0.01  # One that is meant to end at 0 may pass a little below it.
_TIME = frozenset(["alpha", "t"])
_SAMPLES = 8  # The times in each stretch at which a schedule is checked.


class Interval(NamedTuple):
    """Times t between which no function of the time jumps, has a kink or turns."""

    begin: float
    end: float

    def inside(self, t: float) -> float:
        """The nearest time at which the schedule has this stretch's value, and not its
        neighbour's."""
        margin = 2 * feature_points.SAME_POINT_TOLERANCE
        return min(max(t, self.begin * (1 + margin), 1e-300), self.end * (1 - margin))


def _values(model: Keys, alpha: Array) -> Array:
    return np.array(inputs.time_values(model, alpha)["schedule"].reshape(alpha.shape))


def factors(model: Keys, alpha: Array) -> Array:
    """The factor on the learning rates after these numbers of samples, over d."""
    return _checked(model, alpha, _values(model, alpha))


def _checked(model: Keys, alpha: Array, found: Array) -> Array:
    bad = ~(np.isfinite(found) & (found >= _LEAST))
    if bad.any():
        at, written = alpha[bad][0], printing.as_text(graph_of(model).lines["schedule"])
        raise ValueError(
            f"the schedule {written} is {found[bad][0]:.3g} at alpha = "
            f"{at:g}, t = {at * time_of_alpha(model):g}; it must be finite and not negative, as "
            "min(1, 1/alpha) is"
        )
    return found


def inputs_of_steps(model: Keys, alpha: Array) -> Array:
    """Over (step that begins at this α, each of the graph's `of_time`)."""
    found = inputs.time_values(model, alpha)
    _checked(model, alpha, found["schedule"][0])
    return np.column_stack([found[name][0] for name in graph_of(model).time_inputs])


def inputs_of_ode(model: Keys, alpha: float) -> Arrays:
    """As `inputs.of_time`, with a factor of 0 where the schedule has no value. `check` allows that
    only inside a run's last step, which the ODE must cross though no step starts there."""
    if not functions_of_time(model):  # Only tables change, so all times in a stage are alike.
        stages = _stages(model)
        alpha = stages[bisect.bisect(stages, alpha * tables.ROUND_UP_FACTOR) - 1]
    return _inputs_of_ode(model, alpha)


@functools.lru_cache(maxsize=16)
def _inputs_of_ode(model: Keys, alpha: float) -> Arrays:
    found = inputs.time_values(model, np.array(alpha))
    has_value = _LEAST <= found["schedule"].item() < math.inf
    return found if has_value else found | {"schedule": np.zeros((1, 1))}


@functools.lru_cache(maxsize=256)
def functions_of_time(model: Keys) -> tuple[Formula, ...]:
    """The largest parts of a step that read alpha or t, and otherwise only tables, once the
    parameters have their values. A vector gives one for each entry."""
    graph, values = graph_of(model), inputs.parameters(model)
    schedule, of_time = graph.line("schedule"), _TIME.union(graph.tables)

    def rewrite(node: Formula) -> Formula:
        if isinstance(node, Symbol) and node.name in values:
            return algebra.call("vector", *values[node.name][:, 0].tolist())
        if isinstance(node, Call) and (sigma := graph.activations.get(node.name.rstrip("'"))):
            if not isinstance(sigma, str):  # Python's functions cannot be searched.
                return Symbol("σ")
            formula = activations.derivative(sigma, node.name.count("'"))
            return substitute(formula, Symbol("x"), node.operands[0])
        return node

    step = [substitute(each, Symbol("schedule"), schedule) for each in graph.step]
    whole = Call("vector", tuple(map_nodes(each, rewrite) for each in [schedule, *step]))
    parts = (
        operand
        for node in nodes([whole])
        if isinstance(node, Call) and (node is whole or node.symbols - of_time)
        for operand in node.operands
        if operand.symbols & _TIME and operand.symbols <= of_time
    )
    return tuple(dict.fromkeys(entry for part in parts for entry in algebra.entries(part)))


@functools.lru_cache(maxsize=64)
def _stages(model: Keys) -> list[float]:
    return list(tables.all_stage_starts(tables_of(model).values(), time_of_alpha(model)).tolist())


def stage_count(model: Keys, horizon: float) -> int:
    """How often a table moves on to its next value, up to this time t."""
    return max(bisect.bisect_left(_stages(model), horizon / time_of_alpha(model)) - 1, 0)


@functools.lru_cache(maxsize=64)
def _landmarks(
    formulas: tuple[Formula, ...],
    named: tuple[tuple[str, tables.Schedule], ...],
    t_of_alpha: float,
    last_alpha: float,
) -> Array:
    clocks = functools.partial(tables.values_at, dict(named), t_of_alpha)
    edges = tables.all_stage_starts(dict(named).values(), t_of_alpha)[1:]
    try:
        return feature_points.find(formulas, clocks, last_alpha, edges[edges < last_alpha])
    except ValueError as error:
        raise ValueError(f"the schedule, or a line that reads the time: {error}") from None


def smooth_intervals(model: Keys, horizon: float, t_of_alpha: float) -> list[Interval]:
    """The stretches that cover the times up to the horizon, in a time in which d samples take
    `t_of_alpha`. The last may end later. A longer horizon begins with the same ones."""
    if not graph_of(model).time_inputs:
        return [Interval(0.0, math.inf)]
    last_alpha = 2.0 ** math.ceil(math.log2(max(horizon / t_of_alpha, 1)))
    named = tuple(tables_of(model).items())
    found = _landmarks(functions_of_time(model), named, time_of_alpha(model), last_alpha)
    # Powers of 2 are edges too, so that where the search ended makes no difference.
    powers = 2.0 ** np.arange(round(math.log2(last_alpha)) + 1)
    edges = feature_points.distinct(np.union1d(found, powers)) * t_of_alpha
    pairs = itertools.pairwise([0.0, *edges.tolist()])
    return [Interval(begin, end) for begin, end in pairs if begin < horizon or begin == 0]


def sampled_times(model: Keys, last_alpha: float) -> Array:
    """Values of α, up to the last, that show all that the time does to a step."""
    each = smooth_intervals(model, last_alpha, 1.0)
    ends = [(x.inside(0), x.inside(last_alpha)) for x in each if x.inside(0) <= last_alpha]
    first, last = np.reshape(ends, (-1, 2)).T
    return np.append(0, np.linspace(first, last, _SAMPLES, axis=1))


def check(model: Keys, last_alpha: float) -> None:
    """Refuse a schedule that is negative or has no value at any time up to this α."""
    if graph_of(model).has_schedule:
        factors(model, sampled_times(model, max(last_alpha, 0)))


def peak(model: Keys, last_alpha: float) -> float:
    """The schedule's largest value up to this α."""
    if not graph_of(model).has_schedule:
        return 1.0
    values = _values(model, sampled_times(model, last_alpha))
    return float(values[np.isfinite(values)].max(initial=0))
