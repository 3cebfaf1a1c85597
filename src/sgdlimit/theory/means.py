"""The means of a sample's step, where u_j is student j's update with no learning rate."""

from typing import NamedTuple, Protocol

import numpy as np

from sgdlimit.problem import equations
from sgdlimit.problem.formulas.tree import Formula
from sgdlimit.problem.keys import teacher_activation
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory import recognition
from sgdlimit.theory.averages import choice, sampling
from sgdlimit.theory.averages.protocol import Accuracy, Bounded, Residual
from sgdlimit.theory.odes import TermWeights
from sgdlimit.theory.recognition import PlainStep, Product
from sgdlimit.theory.samples import sample_steps, update_unit
from sgdlimit.theory.symmetry import Reduction
from sgdlimit.theory.tasks import points

_NOTHING = Bounded(np.zeros(()))
_FLAT = 1e-14  # An eigenvalue of the fields' correlations that rounding cannot tell from 0.


class StepMeans(NamedTuple):
    """One that has no weight in the ODE may be left at 0."""

    learning: (
        Bounded  # H, with (HΩ)_jb = E[u_j λ_b] for a student j and a unit b. Its error is HΩ's.
    )
    variance: Bounded  # E[u_j u_l], for each pair (j, l).
    decay: Array | None  # For each student, or one for all.
    changes: dict[str, Bounded]  # Each variable's change, times d.

    @property
    def mean_changes(self) -> Arrays:
        return {name: change.value for name, change in self.changes.items()}


class Means(Protocol):
    """The means for the students that a `Reduction` keeps, who come first in `omega`."""

    accuracy: Accuracy

    @property
    def has_sampled(self) -> bool: ...

    def __call__(self, omega: Array, variables: Arrays, schedule: float) -> StepMeans: ...


def _scaled(mean: Bounded, factor: Array) -> Bounded:
    return Bounded(factor * mean.value, np.abs(factor).max(initial=0) * mean.error)


class FromAverages:
    """The means of a plain step, from the activations' Gaussian averages."""

    def __init__(
        self,
        model: Model,
        step: PlainStep,
        weights: TermWeights,
        reduction: Reduction,
        pairs: Array,
        replicate: int,
        threads: int,
    ) -> None:
        self._model, self._step, self._weights = model, step, weights
        self._graph, self._reduction, self._pairs = equations.graph_of(model), reduction, pairs
        self._averages = choice.averages(model, replicate, threads)
        self._inputs_of_dw = step.dw.factor.symbols.union(*(x.symbols for x in step.dw.combination))
        self._fixed_dw: tuple[Residual, Array | None] | None = None
        # ψ_var is never the more accurate of the two.
        self.accuracy = self._averages.learning_accuracy
        if weights.variance:
            self.accuracy = self._averages.variance_accuracy

    @property
    def has_sampled(self) -> bool:
        return self._averages.has_sampled

    def _values(self, formulas: list[Formula], variables: Arrays, schedule: float) -> list[Array]:
        inputs = equations.inputs(self._model, variables, schedule)
        return [each[:, 0] for each in self._graph.evaluate(formulas, inputs)]

    def _unit_weights(self, students: Array, teachers: Array) -> Array:
        weights = np.empty(len(self._reduction.counts))
        weights[: -self._model.k], weights[-self._model.k :] = students, teachers
        return weights

    def dw(self, variables: Arrays, schedule: float) -> tuple[Residual, Array | None]:
        """E, and each student's factor in u_j = factor_j E σ′(λ_j). One that all share goes into
        E."""
        if self._fixed_dw:
            return self._fixed_dw
        formulas = [self._step.dw.factor, *self._step.dw.combination]
        factor, students, teachers, noise = self._values(formulas, variables, schedule)
        factor = factor / update_unit(self._model)
        shared = factor.item() if factor.size == 1 else 1.0
        weights = shared * self._unit_weights(students, teachers)
        pair_weights = self._reduction.pair_counts * np.outer(weights, weights)
        residual = Residual(
            self._reduction.counts * weights, pair_weights, (shared * noise.item()) ** 2
        )
        found = residual, None if factor.size == 1 else factor
        if not self._inputs_of_dw & {"schedule", *variables}:
            self._fixed_dw = found
        return found

    def decay(self, variables: Arrays, schedule: float) -> Array | None:
        if "decay" not in self._graph:
            return None
        return self._values([self._graph.line("decay")], variables, schedule)[0]

    def __call__(self, omega: Array, variables: Arrays, schedule: float) -> StepMeans:
        residual, factor = self.dw(variables, schedule)
        learning = variance = _NOTHING
        if self._weights.learning:
            learning = self._averages.learning_term(omega, residual)
        if self._weights.variance:
            variance = self._averages.variance_term(omega, residual, self._pairs)
        if factor is not None:
            j, l = self._pairs.T
            learning = _scaled(learning, factor[:, None])
            variance = _scaled(variance, factor[j] * factor[l])
        changes = {
            name: self._change(change, omega, variables, schedule)
            for name, change in self._step.changes.items()
        }
        return StepMeans(learning, variance, self.decay(variables, schedule), changes)

    def _change(self, change: Product, omega: Array, variables: Arrays, schedule: float) -> Bounded:
        formulas = [change.rest, change.factor, *change.combination]
        rest, factor, students, teachers, _ = self._values(formulas, variables, schedule)
        weights, p = (
            self._reduction.counts * self._unit_weights(students, teachers),
            len(omega) - self._model.k,
        )
        sigma, teacher_sigma = self._model.activation, teacher_activation(self._model)
        of_students, of_teachers = np.split(omega.diagonal(), [p])
        with_students = choice.correlation(sigma, sigma, omega[:p, :p], of_students, of_students)
        with_teachers = choice.correlation(
            sigma, teacher_sigma, omega[:p, p:], of_students, of_teachers
        )
        mean = with_students.value @ weights[:p] + with_teachers.value @ weights[p:]
        error = (
            max(np.max(with_students.error), np.max(with_teachers.error)) * np.abs(weights).sum()
        )
        return Bounded(rest + factor * mean, np.abs(factor).max() * error)


def _times_inverse(rows: Array, omega: Array) -> Array:
    """Where Ω is singular, the rows have no part along its null space, and keep none."""
    if not np.isfinite(omega).all():
        return rows * np.nan
    lengths = np.sqrt(np.where(omega.diagonal() > 0, omega.diagonal(), 1))
    values, vectors = np.linalg.eigh(omega / np.outer(lengths, lengths))
    vectors = vectors[:, values > _FLAT] / lengths[:, None]
    return np.asarray(rows @ vectors / values[values > _FLAT] @ vectors.T)


class FromSamples:
    """For any step: the step itself, at fixed points in the fields and ζ. It needs every
    student."""

    has_sampled = True

    def __init__(self, model: Model, pairs: Array, replicate: int) -> None:
        self._model, self._pairs, self._replicate = model, pairs, replicate
        self.accuracy = sampling.accuracy(model.activation)

    def __call__(self, omega: Array, variables: Arrays, schedule: float) -> StepMeans:
        k, replicate = self._model.k, self._replicate
        normals = points.normals(self._model, omega[-k:, -k:], replicate, sampling.count(replicate))
        fields, zeta, probability = sampling.with_covariance(normals, omega, k)

        def mean(values: Array) -> Array:
            return values[:, 0] if values.shape[1] == 1 else values @ probability

        steps = sample_steps(self._model, fields, zeta, variables, schedule)
        weighted = steps.updates * probability
        return StepMeans(
            Bounded(_times_inverse(weighted @ fields.T, omega)),
            Bounded((weighted @ steps.updates.T)[*self._pairs.T]),
            None if steps.decay is None else mean(steps.decay),
            {name: Bounded(mean(change)) for name, change in steps.changes.items()},
        )


def best_means(
    model: Model,
    weights: TermWeights,
    reduction: Reduction,
    pairs: Array,
    replicate: int,
    threads: int,
) -> Means:
    if step := recognition.plain_step(equations.graph_of(model)):
        return FromAverages(model, step, weights, reduction, pairs, replicate, threads)
    return FromSamples(model, pairs, replicate)
