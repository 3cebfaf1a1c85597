"""The risk R and a model's other measures, each with a bound on its error, for runs and ODEs.

A *line* is one of the model's equations, and a *measure* is a line whose mean over a fresh sample
is recorded. By default R is the mean squared gap between the noiseless label y0 and the prediction,
with no ½. A state has the overlaps Q and M and any variables, such as a bias. P holds the teachers'
overlaps, and `alpha` is the time in steps/d. A *band* is a set of input coordinates that share a
variance. If there are several, Q, M and P are the covariances of the fields, and "Q_band" and
"M_band" may hold the overlaps within each band.

`measures/methods.py` says how each measure is taken. No state's result depends on the states beside
it.
"""

import math

import numpy as np

from sgdlimit.problem.formulas.algebra import ONE, ZERO
from sgdlimit.problem.formulas.tree import Call, Constant
from sgdlimit.problem.language.axes import measure_dims
from sgdlimit.problem.language.equations import graph_of, measure_names
from sgdlimit.problem.model import Model, bands, measures_need_bands
from sgdlimit.problem.starts import band_overlaps
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory.means import recognition
from sgdlimit.theory.means.averages import correlation
from sgdlimit.theory.means.averages.protocol import Bounded
from sgdlimit.theory.means.measures import closed, methods, networks, sampled
from sgdlimit.theory.means.measures.methods import Method
from sgdlimit.theory.means.measures.sampled import MAX_POINT_COUNT, Sampling
from sgdlimit.theory.means.measures.states import MAX_FIELDS_AT_ONCE, MeasuredStates
from sgdlimit.theory.means.quadrature import roughness
from sgdlimit.theory.means.quadrature.integrand import integrand_for

_ROUNDING = 4e-15  # The error of a closed form, as a share of its largest terms.
_MAX_CLOSED_FIELDS_AT_ONCE = 8 * MAX_FIELDS_AT_ONCE  # Closed forms need less memory.
DEFAULT_POINT_COUNT = sampled.DEFAULT_POINT_COUNT


def teacher_overlaps(model: Model, start: Overlaps) -> Array:
    """Return P as `measures` takes it: for each band apart, if a measure needs that."""
    if measures_need_bands(model):
        return band_overlaps.band_omegas(start)[:, model.p :, model.p :]
    return start.P


def measures(
    model: Model,
    P: Array,
    state: Arrays,
    alpha: Array | float = 0.0,
    count: int = DEFAULT_POINT_COUNT,
    names: list[str] | None = None,
) -> dict[str, Bounded]:
    """Return the measures of these `names`, or by default the risk and all of the model's others.

    Each is over the leading axes that the state's blocks and `alpha` share, and then over its
    own `measure_dims`. Where a measure needs the bands apart, the state and P must have
    them. A sampled measure has `count` points in each scramble, or more if its error is large.
    """
    states = MeasuredStates(model, P, state, alpha)
    means = _unclipped_measures(
        states, names or measure_names(model), Sampling(count, MAX_POINT_COUNT)
    )
    for name, (values, errors) in means.items():
        match states.graph.line(name):
            case Call("^", (_, Constant(2))):  # Only rounding can take a square below 0.
                values = np.asarray(np.maximum(values, 0))
            case _ if square := recognition.squared_combination(states.graph, name):
                sign = np.sign(states.values(square.factor)[..., 0])
                sign = np.expand_dims(sign, tuple(range(sign.ndim, values.ndim)))
                values = np.where(sign * values < 0, 0.0, values)
        means[name] = Bounded(values, np.broadcast_to(errors, values.shape))
    return means


def risk(model: Model, P: Array, state: Arrays) -> Bounded:
    """Return the risk alone of `measures`, at the time 0."""
    return measures(model, P, state)["risk"]


def smooth_measure(model: Model, name: str, P: Array, state: Arrays, alpha: float) -> Array:
    """Return a variable or a measure, in a form that suits finite differences.

    Every state has the same points, and a square that rounding takes below 0 is left there.
    """
    if name in state:
        return state[name]
    sampling = Sampling(DEFAULT_POINT_COUNT, DEFAULT_POINT_COUNT, needs_error=False)
    return _unclipped_measures(MeasuredStates(model, P, state, alpha), [name], sampling)[name].value


def is_rough(model: Model, P: Array, name: str) -> bool:
    """Return whether `smooth_measure` jumps a little as the state moves, as it does if it is
    sampled and its points cross a jump."""
    graph = graph_of(model)
    P = P if P.ndim == 2 else band_overlaps.field_covariance(P, bands(model))
    part = methods.sampled_part(model, name, P) if name in graph else None
    return part is not None and roughness.is_rough(model, integrand_for(graph, (part,)))


def rounding_error(model: Model, P: Array, state: Arrays, alpha: Array) -> float:
    """Return a bound on what rounding does to the risk at any of these states.

    The risk is a difference of terms as large as E[σ²] times the square of a network's total
    weight. An arcsine near 1 magnifies their rounding, by about the norm of the fields.
    """
    states = MeasuredStates(model, P, state, alpha)
    gap = recognition.squared_combination(states.graph, "risk")
    output = recognition.Combination(recognition.output_weights(states.graph) or ZERO)
    students, teachers, _ = gap.combination if gap else output
    largest = 0.0
    for activation, variances, weights in states.students(students), states.teachers(teachers):
        variance = np.full(1, np.nanmax(variances, initial=0))
        largest_weight = np.abs(weights).max(initial=0, where=np.isfinite(weights))
        total_weight = variances.shape[-1] * largest_weight or 1.0
        square = correlation(activation, activation, variance[None], variance, variance).value
        largest = max(largest, (square.item() + 1) * total_weight**2 * np.sqrt(1 + variance.item()))
    factors = np.abs(states.values(gap.factor if gap else ONE))
    return float(_ROUNDING * largest * factors.max(initial=0, where=np.isfinite(factors)))


def _unclipped_measures(
    states: MeasuredStates, names: list[str], sampling: Sampling
) -> dict[str, Bounded]:
    """Return these measures by their names. Rounding may leave a square below 0."""
    for name in names:
        states.require_bands(name)
    means, others = {}, dict[str, Method]()
    for name in names:
        method = methods.method_for(states.model, name, states.P)
        if isinstance(method, recognition.SquaredCombination):
            means[name] = networks.mean_square(states, method)
        else:
            others[name] = method
    if others:
        means |= _means_chunk_by_chunk(states, others, sampling)
    return {name: _in_shape(means[name], states, name) for name in names}


def _in_shape(mean: Bounded, states: MeasuredStates, name: str) -> Bounded:
    """Return a measure over the states' leading axes and its own. One error may stand for all."""
    shape = *states.leading, *measure_dims(states.graph, name).values()
    error = np.reshape(mean.error, shape) if np.size(mean.error) > 1 else np.reshape(mean.error, ())
    return Bounded(mean.value.reshape(shape), error)


def _means_chunk_by_chunk(
    states: MeasuredStates, chosen: dict[str, Method], sampling: Sampling
) -> dict[str, Bounded]:
    """Return the measures over (state, entry), each by its chosen method. The states are taken a
    chunk at a time, and one whose Q is not finite gets NaN."""
    sizes = {name: states.graph.line(name).size for name in chosen}
    # Each is over (value or error, state, entry).
    results = {
        name: np.full((2, math.prod(states.leading), sizes[name]), np.nan) for name in chosen
    }
    is_finite = np.asarray(np.isfinite(states.blocks["Q"]).all(axis=(-2, -1)))
    is_closed = all(x == "evaluated" or methods.is_wholly_closed(x) for x in chosen.values())
    max_fields = _MAX_CLOSED_FIELDS_AT_ONCE if is_closed else MAX_FIELDS_AT_ONCE
    for chunk, some_states in states.in_chunks(is_finite, max_fields):
        for name, mean in _means_in_one_chunk(some_states, chosen, sampling).items():
            for result, part in zip(results[name], mean, strict=True):
                result[chunk] = np.atleast_2d(np.transpose(part)).T
    return {name: Bounded(*results[name]) for name in chosen}


def _means_in_one_chunk(
    states: MeasuredStates, chosen: dict[str, Method], sampling: Sampling
) -> dict[str, Bounded]:
    """Return measures that are not sums over pairs of units, for states along one axis."""
    parts = {name: methods.sampled_part(states.model, name, states.P) for name in chosen}
    means = sampled.sampled_means(states, {name: x for name, x in parts.items() if x}, sampling)
    for name, method in chosen.items():
        match method:
            case "evaluated":
                means[name] = Bounded(np.atleast_2d(states.values(states.graph.line(name))))
            case recognition.LabelMeasure():
                label = networks.label_with_series(states.model, states.P)
                assert label is not None
                means[name] = networks.mean_with_label(states, method, label)
            case closed.ClosedMeasure():
                means[name] = closed.closed_mean(states, name, method, means.get(name), sampling)
    return means
