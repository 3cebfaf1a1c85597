"""The means of a step's random part, where u_j is student j's push with no learning rate."""

from typing import NamedTuple, Protocol

import numpy as np

from sgdlimit.problem import algorithm, numbers
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import Array
from sgdlimit.theory.averages import choice, sampling
from sgdlimit.theory.averages.protocol import Accuracy, Bounded, Residual
from sgdlimit.theory.odes import TermWeights
from sgdlimit.theory.samples import sample_steps
from sgdlimit.theory.symmetry import Reduction
from sgdlimit.theory.tasks import points


class StepMeans(NamedTuple):
    """One that has no weight in the ODE may be left at 0."""

    pull: Bounded  # H, with (HΩ)_jb = E[u_j λ_b] for a student j and a unit b. Its error is HΩ's.
    variance: Bounded  # E[u_j u_l], for each pair (j, l).
    layer: Bounded  # d times the mean gain of each a_j.


class Means(Protocol):
    accuracy: Accuracy

    @property
    def has_sampled(self) -> bool: ...

    def __call__(
        self, omega: Array, a: Array | None, reduction: Reduction, pairs: Array
    ) -> StepMeans:
        """For the students that `reduction` keeps, who come first in `omega`."""


_NOTHING = Bounded(np.zeros(()))
_FLAT = 1e-14  # An eigenvalue of the fields' correlations that rounding cannot tell from 0.


def _scaled(mean: Bounded, factor: Array) -> Bounded:
    return Bounded(factor * mean.value, np.abs(factor).max(initial=0) * mean.error)


class _FromAverages:
    """For a plain algorithm, in which u_j = E a_j σ′(λ_j) and E is linear in the activations."""

    def __init__(self, model: Model, weights: TermWeights, rule: int, threads: int) -> None:
        self._averages = choice.averages(model, rule, threads)
        self._weights, self._noise = weights, model.noise
        self._algorithm = algorithm.of(model)
        self._output_weight = self._algorithm.loss.output_weight or 0.0
        self._teacher_layer = algorithm.target_table(model)
        self._numbers = numbers.for_theory(model)
        # ψ_var is never the more accurate of the two.
        self.accuracy = self._averages.learning_accuracy
        if weights.variance:
            self.accuracy = self._averages.variance_accuracy

    @property
    def has_sampled(self) -> bool:
        return self._averages.has_sampled

    def __call__(
        self, omega: Array, a: Array | None, reduction: Reduction, pairs: Array
    ) -> StepMeans:
        residual = Residual(reduction.weight, reduction.pair_weight, self._noise)
        if a is not None or self._output_weight != 1:
            students = np.ones(len(reduction.students)) if a is None else a
            layers = np.concatenate([self._output_weight * students, self._teacher_layer])
            pair_weight = residual.pair_weight * np.outer(layers, layers)
            residual = Residual(residual.weight * layers, pair_weight, self._noise)
        pull = variance = _NOTHING
        if self._weights.learning:
            pull = self._averages.learning_term(omega, residual)
        if self._weights.variance:
            variance = self._averages.variance_term(omega, residual, pairs)
        if a is None:
            return StepMeans(pull, variance, _NOTHING)
        j, l = pairs.T
        layer = self._layer(omega, residual.weight, len(a))
        return StepMeans(_scaled(pull, a[:, None]), _scaled(variance, a[j] * a[l]), layer)

    def _layer(self, omega: Array, weight: Array, p: int) -> Bounded:
        if not self._algorithm.trains_second_layer:
            return _NOTHING
        student, teacher = self._algorithm.student, self._algorithm.teacher
        of_students, of_teachers = np.split(omega.diagonal(), [p])
        students = choice.correlation(student, student, omega[:p, :p], of_students, of_students)
        teachers = choice.correlation(student, teacher, omega[:p, p:], of_students, of_teachers)
        residual_times_value = students.value @ weight[:p] + teachers.value @ weight[p:]
        error = max(np.max(students.error), np.max(teachers.error)) * np.abs(weight).sum()
        return Bounded(self._gain(residual_times_value), np.abs(self._gain(np.asarray(error))))

    def _gain(self, residual_times_value: Array) -> Array:
        drifts = (rule.second_layer_drift for rule in self._algorithm.rules)
        gains = [drift(residual_times_value, self._numbers) for drift in drifts if drift]
        return np.asarray(np.sum(gains, axis=0))


def _times_inverse(rows: Array, omega: Array) -> Array:
    """Where Ω is singular, the rows have no part along its null space, and keep none."""
    if not np.isfinite(omega).all():
        return rows * np.nan
    lengths = np.sqrt(np.where(omega.diagonal() > 0, omega.diagonal(), 1))
    values, vectors = np.linalg.eigh(omega / np.outer(lengths, lengths))
    vectors = vectors[:, values > _FLAT] / lengths[:, None]
    return np.asarray(rows @ vectors / values[values > _FLAT] @ vectors.T)


class _FromSamples:
    """For any algorithm: the step itself, at the points of a fixed rule over the fields and ζ."""

    has_sampled = True

    def __init__(self, model: Model, rule: int) -> None:
        self._model, self._rule = model, rule
        continuous = all(part.continuous for part in algorithm.of(model).parts)
        self.accuracy = sampling.accuracy(model.activation) if continuous else "rough"

    def __call__(
        self, omega: Array, a: Array | None, reduction: Reduction, pairs: Array
    ) -> StepMeans:
        k, rule = self._model.k, self._rule
        normals = points.normals(self._model, omega[-k:, -k:], rule, sampling.count(rule))
        fields, zeta, probability = sampling.with_covariance(normals, omega, k)
        steps = sample_steps(self._model, fields, zeta, a)
        pull = _times_inverse((steps.pushes * probability) @ fields.T, omega)
        variance = (steps.pushes * probability) @ steps.pushes.T
        layer = _NOTHING if steps.layer_gains is None else Bounded(steps.layer_gains @ probability)
        return StepMeans(Bounded(pull), Bounded(variance[*pairs.T]), layer)


def of(model: Model, weights: TermWeights, rule: int, threads: int) -> Means:
    if algorithm.of(model).is_plain:
        return _FromAverages(model, weights, rule, threads)
    return _FromSamples(model, rule)
