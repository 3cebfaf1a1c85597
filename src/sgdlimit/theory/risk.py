"""The risk R, and any other measures that the model has.

R is the mean squared gap between the noiseless label and the prediction, with no ½.
"""

import functools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sgdlimit.problem import equations
from sgdlimit.problem.activations import AnyActivation
from sgdlimit.problem.equations import graph_of, measure_names
from sgdlimit.problem.formulas.tree import Formula
from sgdlimit.problem.keys import teacher_activation
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory import recognition
from sgdlimit.theory.averages.choice import correlation
from sgdlimit.theory.averages.protocol import Bounded, added
from sgdlimit.theory.recognition import QuadraticInLabel

if TYPE_CHECKING:
    from sgdlimit.theory.tasks.label import Label

_ROUNDING = 4e-15
_FIELDS_AT_ONCE = 2**11


class _Network(NamedTuple):
    activation: AnyActivation
    variances: Array
    weights: Array  # Each unit's weight, along the last axis. One number stands for all.


@functools.lru_cache(maxsize=256)
def _constant_weights(model: Model, formula: Formula) -> Array:
    return graph_of(model).evaluate([formula], equations.inputs(model, {}))[0][:, 0]


def _unit_weights(model: Model, formula: Formula, state: Arrays) -> Array:
    """The formula's value for each unit. It has the state's leading axes only if it reads the
    state."""
    variables = {
        x: state[x].reshape(-1, state[x].shape[-1]).T for x in formula.symbols if x in state
    }
    if not variables:
        return _constant_weights(model, formula)
    (weights,) = graph_of(model).evaluate([formula], equations.inputs(model, variables))
    return weights.T.reshape(*state["Q"].shape[:-2], -1)


def gap_weights(model: Model, state: Arrays) -> tuple[Array, Array]:
    """The students' and the teachers' weights, in the sum whose mean square is a network's risk."""
    gap = recognition.risk_gap(graph_of(model))
    assert gap is not None
    return _unit_weights(model, gap.students, state), _unit_weights(model, gap.teachers, state)


def measures(model: Model, P: Array, state: Arrays) -> dict[str, Bounded]:
    """The risk and the other measures by their names, each over the leading axes of the state's
    blocks."""
    found = _signed_measures(model, P, state)
    found[0] = found[0]._replace(value=np.asarray(np.maximum(found[0].value, 0)))
    shaped = (Bounded(value, np.broadcast_to(error, value.shape)) for value, error in found)
    return dict(zip(measure_names(model), shaped, strict=True))


def risk(model: Model, P: Array, state: Arrays) -> Bounded:
    return measures(model, P, state)["risk"]


def signed_risk(model: Model, P: Array, state: Arrays) -> Bounded:
    """The risk's formula, which is smooth. Rounding can take it below 0."""
    return _signed_measures(model, P, state)[0]


def rounding_error(model: Model, P: Array, state: Arrays) -> float:
    """The risk is a difference of terms as large as E[σ²]. An arcsine near 1 magnifies theirs."""
    graph, largest = graph_of(model), 0.0
    students = "f", model.activation, state["Q"], model.p
    for line, activation, overlaps, units in (
        students,
        ("y0", teacher_activation(model), P, model.k),
    ):
        variance, scale = np.full(1, np.nanmax(overlaps, initial=0)), 1.0
        if network := recognition.network_weights(graph, line):
            weights = _unit_weights(
                model, network.students if line == "f" else network.teachers, state
            )
            scale = units * np.nanmax(np.abs(weights), initial=0)
        square = correlation(activation, activation, variance[None], variance, variance).value
        largest = max(largest, (square.item() + 1) * scale**2 * np.sqrt(1 + variance.item()))
    return float(_ROUNDING * largest)


def _signed_measures(model: Model, P: Array, state: Arrays) -> list[Bounded]:
    if recognition.has_network_risk(model):
        return [_between_networks(model, P, state)]
    leading = state["Q"].shape[:-2]
    flat = {name: state[name].reshape(-1, *state[name].shape[len(leading) :]) for name in state}
    finite = np.flatnonzero(np.isfinite(flat["Q"]).all(axis=(1, 2)))
    values, errors = np.full((2, len(measure_names(model)), len(flat["Q"])), np.nan)
    at_once = max(_FIELDS_AT_ONCE // model.p, 1)
    for first in range(0, len(finite), at_once):
        some = finite[first : first + at_once]
        for number, found in enumerate(
            _general_measures(model, P, {x: flat[x][some] for x in flat})
        ):
            values[number, some], errors[number, some] = found
    return [
        Bounded(x.reshape(leading), y.reshape(leading)) for x, y in zip(values, errors, strict=True)
    ]


def _student(model: Model, state: Arrays, weights: Array) -> _Network:
    return _Network(model.activation, np.diagonal(state["Q"], axis1=-2, axis2=-1), weights)


def _between_networks(model: Model, P: Array, state: Arrays) -> Bounded:
    of_students, of_teachers = gap_weights(model, state)
    student = _student(model, state, of_students)
    teacher = _Network(teacher_activation(model), P.diagonal(), of_teachers)
    of_student = _mean_product(student, student, state["Q"])
    of_both = _mean_product(student, teacher, state["M"])
    return added([(1, of_student), (2, of_both), (1, _mean_product(teacher, teacher, P))])


def _sum(terms: Array) -> Array:
    """Sum over the last two axes as one contiguous axis, so that the order does not depend on the
    others."""
    return np.asarray(np.ascontiguousarray(terms).reshape(*terms.shape[:-2], -1).sum(axis=-1))


def _mean_product(first: _Network, second: _Network, covariance: Array) -> Bounded:
    """The mean of the product of two networks' outputs."""
    terms, error = correlation(
        first.activation, second.activation, covariance, first.variances, second.variances
    )
    weights = first.weights[..., None] * second.weights[..., None, :]
    bound = error if isinstance(error, float) else _sum(error * np.abs(weights))
    if weights.shape[-2:] == (1, 1):  # That saves a pass over the terms.
        return Bounded(_sum(terms) * weights[..., 0, 0], bound)
    return Bounded(_sum(terms * weights), bound)


def _general_measures(model: Model, P: Array, state: Arrays) -> list[Bounded]:
    """The measures of any model, over the blocks' first axis. Only where the output meets a
    nonlinear function, and is not itself normal, does a state need a quadrature of its own."""
    from sgdlimit.theory.tasks import label, sampled  # They import SciPy.

    graph, names = graph_of(model), measure_names(model)
    averages, output = label.averages(model, P), recognition.network_weights(graph, "f")
    if averages and output:
        weights = np.broadcast_to(
            _unit_weights(model, output.students, state), state["Q"].shape[:2]
        )
        if names == ["risk"] and recognition.risk_is_squared_error(graph):
            return [_squared_error(_student(model, state, weights), averages, state)]
        forms = [recognition.quadratic_in_label(graph, name) for name in names]
        if model.activation == "linear" and None not in forms:
            return [
                _mean_for_normal_output(form, averages, state, weights) for form in forms if form
            ]
    return sampled.means(model, P, state)


def _with_noise(M: Array) -> Array:
    """Rows of covariances with the teachers, and then with ζ."""
    return np.pad(M.reshape(-1, M.shape[-1]), [(0, 0), (0, 1)])


def _squared_error(student: _Network, label: "Label", state: Arrays) -> Bounded:
    """E[(y0 − f)²], in which the label meets one student at a time."""
    weights = student.weights
    each = label.times(student.activation, _with_noise(state["M"]), student.variances.ravel())
    value = (each.value.reshape(weights.shape) * weights).sum(axis=1)
    error = (np.reshape(each.error + 0 * each.value, weights.shape) * np.abs(weights)).sum(axis=1)
    of_student = _mean_product(student, student, state["Q"])
    return added([(1, of_student), (-2, Bounded(value, error)), (1, label.mean_square)])


def _mean_for_normal_output(
    measure: QuadraticInLabel, label: "Label", state: Arrays, weights: Array
) -> Bounded:
    """The output of linear students is one field."""
    from sgdlimit.theory.tasks.label import mean_of

    alone, times_label, times_square = measure
    variance = ((state["Q"] * weights[:, None]).sum(axis=2) * weights).sum(axis=1)
    covariances = _with_noise((state["M"] * weights[:, :, None]).sum(axis=1))
    with_label = label.times(times_label.function, covariances, variance)
    parts = [(alone.factor, mean_of(alone.function, variance)), (times_label.factor, with_label)]
    return added([*parts, (times_square, label.mean_square)])
