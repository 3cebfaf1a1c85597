"""Measures whose means need only one or two fields at a time, and so suit networks of any width.

The squared gap between two networks is a sum of averages over pairs of units. A
`recognition.LabelMeasure` comes from the series of the label y0.
"""

import functools

import numpy as np

from sgdlimit.problem.formulas.algebra import ONE, ZERO, call
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import Array
from sgdlimit.theory.means import recognition
from sgdlimit.theory.means.averages import correlation, series
from sgdlimit.theory.means.averages.label import Label
from sgdlimit.theory.means.averages.protocol import Bounded, weighted_sum
from sgdlimit.theory.means.measures.states import MeasuredStates, Network
from sgdlimit.theory.means.quadrature import sums, surveys
from sgdlimit.theory.means.quadrature.integrand import integrand_for


def mean_square(states: MeasuredStates, square: recognition.SquaredCombination) -> Bounded:
    """Return factor · E[(S + T + cζ)²], where S is the output of the students' network, T is that
    of the teachers', and cζ is normal noise."""
    student_weights, teacher_weights, noise = square.combination
    students, teachers = states.students(student_weights), states.teachers(teacher_weights)
    factor, deviation = states.values(square.factor), states.values(noise)
    if not factor.all():  # A factor of 0 gives 0, even if a coefficient has no value there.
        students, teachers = (
            network._replace(weights=np.where(factor == 0, 0, network.weights))
            for network in (students, teachers)
        )
        deviation = np.where(factor == 0, 0, deviation)
    mean = weighted_sum(
        [
            (1, _mean_product(students, students, states.blocks["Q"])),
            (2, _mean_product(students, teachers, states.blocks["M"])),
            (1, _mean_product(teachers, teachers, states.P)),
        ]
    )
    if (square.factor, noise) == (ONE, ZERO):
        return mean
    factor, deviation = factor[..., 0], deviation[..., 0]
    return Bounded(np.asarray(factor * (mean.value + deviation**2)), np.abs(factor) * mean.error)


def _sum_over_pairs(terms: Array) -> Array:
    """Sum over the last two axes as one contiguous axis, so that the order of the additions does
    not depend on the other axes."""
    return np.asarray(np.ascontiguousarray(terms).reshape(*terms.shape[:-2], -1).sum(axis=-1))


def _mean_product(first: Network, second: Network, covariance: Array) -> Bounded:
    """Return the mean product of two networks' outputs, from their fields' covariance."""
    terms, error = correlation(
        first.activation, second.activation, covariance, first.variances, second.variances
    )
    weights = first.weights[..., None] * second.weights[..., None, :]
    bound = error if isinstance(error, float) else _sum_over_pairs(error * np.abs(weights))
    if weights.shape[-2:] == (1, 1):  # One weight for all saves a pass over the terms.
        return Bounded(_sum_over_pairs(terms) * weights[..., 0, 0], bound)
    return Bounded(_sum_over_pairs(terms * weights), bound)


def label_with_series(model: Model, P: Array) -> Label | None:
    """Return the label's averages, or None if they cost too much or cannot be trusted.

    They cannot be trusted if the label's square may have no mean, or if a grid could miss one of
    its peaks.
    """
    return _label_with_series(model, P.tobytes())


@functools.lru_cache(maxsize=32)
def _label_with_series(model: Model, P: bytes) -> Label | None:
    graph, p = graph_of(model), model.p
    omega = np.eye(p + model.k)[None]  # The label reads no student, so any will do.
    omega[0, p:, p:] = np.frombuffer(P).reshape(model.k, model.k)
    label = Label(model, omega[0, p:, p:])
    if not label.is_affordable:
        return None
    if label.needs_grid:
        with_square = integrand_for(graph, (graph.line("y0"), call("^", graph.line("y0"), 2)))
        state = sums.States(omega, inputs={}, mean_eigenvalue=1.0)
        if not surveys.suits_a_grid(model, with_square, state):
            return None
    # A tail with no mean leaves an error above the value. A label with no value far out, where the
    # series reach but no sample does, leaves NaN.
    with np.errstate(all="ignore"):
        square, error = label.mean_square
    return label if error <= square < np.inf else None


def mean_with_label(
    states: MeasuredStates, measure: recognition.LabelMeasure, label: Label
) -> Bounded:
    """Return the mean of A(f) + B(f)·y0 + c·y0², where f is the network's output and y0 the label.
    The `measure` holds the functions A and B and the number c. The states lie along one axis."""
    Q, M = states.blocks["Q"], states.blocks["M"]
    students = states.students(recognition.output_weights(states.graph) or ZERO)
    weights = np.broadcast_to(students.weights, Q.shape[:2])
    if measure.is_squared_error:  # E[f²] − 2 Σ_j weight_j E[y0 σ(h_j)] + E[y0²].
        students = students._replace(weights=weights)
        terms = label.times(students.activation, _with_noise(M), students.variances.ravel())
        values, errors = (x.reshape(weights.shape) for x in np.broadcast_arrays(*terms))
        with_label = Bounded((values * weights).sum(axis=1), (errors * np.abs(weights)).sum(axis=1))
        parts = [(1.0, _mean_product(students, students, Q)), (-2.0, with_label)]
    else:  # The students are linear, and so their output is one normal field.
        variances = ((Q * weights[:, None]).sum(axis=2) * weights).sum(axis=1)
        covariances = _with_noise((M * weights[:, :, None]).sum(axis=1))
        alone = series.one_field_mean(measure.alone.function, variances)
        with_label = label.times(measure.times_label.function, covariances, variances)
        parts = [(measure.alone.factor, alone), (measure.times_label.factor, with_label)]
    return weighted_sum([*parts, (measure.times_square, label.mean_square)])


def _with_noise(M: Array) -> Array:
    """Return a row for each field: its covariances with the teachers, and then a 0 for ζ."""
    return np.pad(M.reshape(-1, M.shape[-1]), [(0, 0), (0, 1)])
