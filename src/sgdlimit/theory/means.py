"""The means of a step's random part, where u_j is student j's push with no learning rate."""

from typing import NamedTuple, Protocol

import numpy as np

from sgdlimit.problem import algorithm, numbers
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import Array
from sgdlimit.theory import quadrature
from sgdlimit.theory.averages import Averages, correlation
from sgdlimit.theory.samples import sample_steps
from sgdlimit.theory.symmetry import Reduction


class StepMeans(NamedTuple):
    pull: Array  # E[u_j λ_b], for each student j and each unit b.
    variance: Array  # E[u_j u_l], for each pair (j, l).
    layer: Array | None  # d times the mean gain of each a_j, if the second layer is trained.


class Means(Protocol):
    exact: bool

    def __call__(
        self, omega: Array, a: Array | None, reduction: Reduction, pairs: Array
    ) -> StepMeans:
        """For the students that `reduction` keeps, who come first in `omega`."""


class _FromAverages:
    """For a plain algorithm, in which u_j = E a_j σ′(λ_j) and E is linear in the activations."""

    def __init__(self, model: Model, rule: int, threads: int) -> None:
        self._averages = Averages(model, rule, threads)
        self.exact = self._averages.exact
        self._algorithm = algorithm.of(model)
        self._teacher_layer = algorithm.target_table(model)
        self._numbers = numbers.for_theory(model)

    def __call__(
        self, omega: Array, a: Array | None, reduction: Reduction, pairs: Array
    ) -> StepMeans:
        if a is None:
            terms = self._averages.terms(omega, reduction.weight, reduction.pair_weight, pairs)
            return StepMeans(*terms, layer=None)
        layers = np.concatenate([a, self._teacher_layer])
        weight = reduction.weight * layers
        pair_weight = reduction.pair_weight * np.outer(layers, layers)
        pull, variance = self._averages.terms(omega, weight, pair_weight, pairs)
        j, l = pairs.T
        layer = self._layer(omega, weight, len(a))
        return StepMeans(a[:, None] * pull, a[j] * a[l] * variance, layer)

    def _layer(self, omega: Array, weight: Array, p: int) -> Array | None:
        if not self._algorithm.trains_second_layer:
            return None
        student, teacher = self._algorithm.student, self._algorithm.teacher
        of_students, of_teachers = np.split(omega.diagonal(), [p])
        with_students = correlation(student, student, omega[:p, :p], of_students, of_students)
        with_teachers = correlation(student, teacher, omega[:p, p:], of_students, of_teachers)
        residual_times_value = with_students @ weight[:p] + with_teachers @ weight[p:]
        gain = np.zeros(p)
        for rule in self._algorithm.rules:
            if rule.second_layer_drift:
                gain += rule.second_layer_drift(residual_times_value, self._numbers)
        return gain


class _FromSamples:
    """For any algorithm: the step itself, at the points of a fixed rule over the fields and ζ."""

    exact = False

    def __init__(self, model: Model, rule: int) -> None:
        self._model, self._rule = model, rule

    def __call__(
        self, omega: Array, a: Array | None, reduction: Reduction, pairs: Array
    ) -> StepMeans:
        fields, zeta = quadrature.fields_and_noise(omega, self._rule)
        steps = sample_steps(self._model, fields, zeta, a)
        pull = steps.pushes @ fields.T / len(zeta)
        variance = steps.pushes @ steps.pushes.T / len(zeta)
        layer = None if steps.layer_gains is None else steps.layer_gains.mean(axis=1)
        return StepMeans(pull, variance[*pairs.T], layer)


def of(model: Model, rule: int, threads: int) -> Means:
    if algorithm.of(model).is_plain:
        return _FromAverages(model, rule, threads)
    return _FromSamples(model, rule)
