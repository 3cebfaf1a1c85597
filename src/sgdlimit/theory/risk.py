"""The risk R = E[(f − f̂)²], with no ½ and no noise term."""

from typing import NamedTuple

import numpy as np

from sgdlimit.problem import algorithm
from sgdlimit.problem.activations import AnyActivation
from sgdlimit.problem.model import Model, update
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory.averages import sampling
from sgdlimit.theory.averages.choice import correlation
from sgdlimit.theory.averages.protocol import Bounded
from sgdlimit.theory.samples import sample_gaps

_ROUNDING = 4e-15


class _Network(NamedTuple):
    activation: AnyActivation
    variances: Array
    layer: Array | None
    scale: float  # Its output over the mean of its units.


def _scale(model: Model, units: int) -> float:
    return units / update(model).divisor(units)


def risk(model: Model, P: Array, state: Arrays) -> Bounded:
    """Over the leading axes of the state's blocks."""
    value, error = signed_risk(model, P, state)
    return Bounded(np.asarray(np.maximum(value, 0)), np.broadcast_to(error, np.shape(value)))


def rounding_error(model: Model, P: Array, state: Arrays) -> float:
    """The risk is a difference of terms as large as E[σ²]. An arcsine near 1 magnifies theirs."""
    of, largest = algorithm.of(model), 0.0
    students = of.student, state["Q"], state.get("a", 1.0)
    teachers = of.teacher, P, algorithm.target_table(model)
    for activation, overlaps, layer in students, teachers:
        variance = np.full(1, np.nanmax(overlaps, initial=0))
        square = correlation(activation, activation, variance[None], variance, variance).value
        size = (square.item() + 1) * np.nanmax(np.square(layer), initial=0)
        largest = max(largest, size * np.sqrt(1 + variance.item()))
    return float(_ROUNDING * largest * _scale(model, max(model.p, model.k)) ** 2)


def signed_risk(model: Model, P: Array, state: Arrays) -> Bounded:
    """The risk's formula, which is smooth. Rounding can take it below 0."""
    of = algorithm.of(model)
    if not of.target.is_network:
        return _sampled_risk(model, P, state)
    variances = np.diagonal(state["Q"], axis1=-2, axis2=-1)
    student = _Network(of.student, variances, state.get("a"), _scale(model, model.p))
    table = algorithm.target_table(model)
    teacher = _Network(of.teacher, P.diagonal(), table, _scale(model, model.k))
    of_student = _mean_product(student, student, state["Q"])
    of_both = _mean_product(student, teacher, state["M"])
    of_teacher = _mean_product(teacher, teacher, P)
    return Bounded(
        np.asarray(of_student.value - 2 * of_both.value + of_teacher.value),
        of_student.error + 2 * of_both.error + of_teacher.error,
    )


def _mean(terms: Array) -> Array:
    """Along one contiguous axis, so that the order of the sum does not depend on the others."""
    in_a_row = np.ascontiguousarray(terms).reshape(*terms.shape[:-2], -1)
    return np.asarray(in_a_row.mean(axis=-1))


def _mean_product(first: _Network, second: _Network, covariance: Array) -> Bounded:
    """The mean of the product of two networks' outputs."""
    terms, error = correlation(
        first.activation, second.activation, covariance, first.variances, second.variances
    )
    if first.layer is not None and second.layer is not None:
        terms = terms * first.layer[..., None] * second.layer[..., None, :]
        error = error * np.abs(first.layer[..., None] * second.layer[..., None, :])
    scale = first.scale * second.scale
    return Bounded(
        scale * _mean(terms), error if isinstance(error, float) else scale * _mean(error)
    )


def _sampled_risk(model: Model, P: Array, state: Arrays) -> Bounded:
    rules = 0, *sampling.RIVALS
    risks = np.empty((len(rules), *state["Q"].shape[:-2]))
    for index in np.ndindex(risks.shape[1:]):
        Q, M = state["Q"][index], state["M"][index]
        a = state["a"][index] if "a" in state else None
        for rule in rules:
            points = sampling.points(np.block([[Q, M], [M.T, P]]), model.k, rule)
            risks[rule, *index] = sample_gaps(model, points.fields, a) ** 2 @ points.probability
    return Bounded(risks[0], sampling.MARGIN * np.abs(risks[1:] - risks[0]).max(axis=0))
