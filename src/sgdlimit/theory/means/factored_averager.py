"""The means of a *factored* step, where student j's update is a sum of activations times σ′(h_j).

They come from the Gaussian `averages` of the activations. `step_protocol.py` defines the means, and
`recognition.py` finds the step's factors.
"""

from collections.abc import Sequence

import numpy as np

from sgdlimit.problem.formulas.algebra import ZERO
from sgdlimit.problem.formulas.tree import Formula
from sgdlimit.problem.keys import update_unit
from sgdlimit.problem.language import equations, inputs
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory.means import recognition
from sgdlimit.theory.means.averages import best_averages, correlation
from sgdlimit.theory.means.averages.protocol import GAP_MARGIN, Bounded, Residual
from sgdlimit.theory.means.recognition import FactoredLine, FactoredStep
from sgdlimit.theory.means.step_protocol import StepMeans
from sgdlimit.theory.odes import TermWeights
from sgdlimit.theory.symmetry import Reduction

_FACTORED_PERTURBATIONS = (1, 2, 3, 4)  # One is enough unless the variance term is sampled.
_ZERO_MEAN = Bounded(np.zeros(()))


def _scaled(mean: Bounded, factor: Array) -> Bounded:
    return Bounded(factor * mean.value, np.abs(factor).max(initial=0) * mean.error)


class FactoredAverager:
    """The means of a factored step, from the Gaussian averages of its activations.

    `pairs` has a row (j, l) for each entry of the variance term that is wanted. Ω has only the
    students that the `reduction` keeps to stand for others like them. Its `counts` weight each unit
    in a sum over all, and its `pair_counts` each pair.
    """

    def __init__(
        self,
        model: Model,
        step: FactoredStep,
        weights: TermWeights,
        reduction: Reduction,
        pairs: Array,
        perturbation: int,
        threads: int,
    ) -> None:
        self._model, self._step, self._weights = model, step, weights
        self._graph, self._reduction, self._pairs = equations.graph_of(model), reduction, pairs
        self._activations = recognition.activations_of(self._graph)
        self._averages = best_averages(*self._activations, model.k, perturbation, threads)
        self._dw_coefficients = [step.dw.factor, *step.dw.combination]
        self._dw_reads = frozenset().union(*(formula.symbols for formula in self._dw_coefficients))
        self._fixed_residual: tuple[Residual, Array | None] | None = None
        self._fixed_along_rows: Arrays | None = None
        # The variance term is never the more accurate of the two.
        self.accuracy = self._averages.learning_accuracy
        if weights.variance:
            self.accuracy = self._averages.variance_accuracy

    @property
    def perturbations(self) -> Sequence[int]:
        if self.accuracy == "exact":
            return ()
        return _FACTORED_PERTURBATIONS if self._averages.has_sampled else (1,)

    def error_from(self, gaps: Sequence[float]) -> float:
        return (1 if self.accuracy == "exact" else GAP_MARGIN) * max(gaps, default=0.0)

    def _evaluate(self, formulas: list[Formula], known: Arrays) -> list[Array]:
        """Return the entries of each of some formulas that read no sample."""
        values = self._graph.evaluate(formulas, inputs.constants(self._model) | known)
        return [entries[:, 0] for entries in values]

    def _unit_weights(self, students: Array, teachers: Array) -> Array:
        """Return a weight for each kept student and then for each teacher. Either argument may be
        one number for all of its units."""
        weights = np.empty(len(self._reduction.counts))
        weights[: -self._model.k], weights[-self._model.k :] = students, teachers
        return weights

    def residual_and_factors(self, known: Arrays) -> tuple[Residual, Array | None]:
        """Return the residual E and the students' factors, where u_j = factor_j·E·σ′(h_j).

        A factor that all students share goes into E, and the factors are then None.
        """
        if self._fixed_residual:
            return self._fixed_residual
        factors, students, teachers, noise = self._evaluate(self._dw_coefficients, known)
        if not factors.any():  # Then dw is 0, even if another coefficient has no value.
            students = teachers = noise = np.zeros(1)
        factors = factors / update_unit(self._model)
        shared = factors.item() if factors.size == 1 else 1.0
        weights = shared * self._unit_weights(students, teachers)
        residual = Residual(
            weight=self._reduction.counts * weights,
            pair_weight=self._reduction.pair_counts * np.outer(weights, weights),
            noise=(shared * noise.item()) ** 2,
        )
        result = residual, None if factors.size == 1 else factors
        if self._dw_reads.isdisjoint(known):  # Then neither the state nor the time changes it.
            self._fixed_residual = result
        return result

    def decay(self, known: Arrays) -> Array | None:
        decay = self._graph.step.decay
        return self._evaluate([decay], known)[0] if decay else None

    def along_rows(self, known: Arrays) -> Arrays:
        """Return `StepMeans.along_rows`. In a factored step, no sample changes A."""
        if self._fixed_along_rows is not None:
            return self._fixed_along_rows
        parts, unit = self._graph.step.along_rows, update_unit(self._model)
        values = {name: self._evaluate([part], known)[0] / unit for name, part in parts.items()}
        if all(part.symbols.isdisjoint(known) for part in parts.values()):
            self._fixed_along_rows = values
        return values

    def __call__(self, omega: Array, known: Arrays) -> StepMeans:
        residual, factors = self.residual_and_factors(known)
        learning = variance = _ZERO_MEAN
        if self._weights.learning:
            learning = self._averages.learning_term(omega, residual)
        if self._weights.variance:
            variance = self._averages.variance_term(omega, residual, self._pairs)
        if factors is not None:
            j, l = self._pairs.T
            learning = _scaled(learning, factors[:, None])
            variance = _scaled(variance, factors[j] * factors[l])
        changes = {
            name: self._mean_change(line, omega, known) for name, line in self._step.changes.items()
        }
        return StepMeans(learning, variance, self.decay(known), changes, self.along_rows(known))

    def _mean_change(self, line: FactoredLine, omega: Array, known: Arrays) -> Bounded:
        """Return offset + factor·E[combination·σ(h_j)], the mean change of a variable."""
        if line.factor == ZERO:
            (offset,) = self._evaluate([line.offset], known)
            return Bounded(np.broadcast_to(offset, line.offset.size))
        formulas = [line.offset, line.factor, *line.combination]
        offset, factor, student_weights, teacher_weights, _ = self._evaluate(formulas, known)
        if not factor.any():  # Then the product is 0, even if a weight has no value.
            student_weights = teacher_weights = np.zeros(1)
        weights = self._reduction.counts * self._unit_weights(student_weights, teacher_weights)
        p = len(omega) - self._model.k
        sigma, teacher_sigma = self._activations
        variances, teacher_variances = np.split(omega.diagonal(), [p])
        students = correlation(sigma, sigma, omega[:p, :p], variances, variances)
        teachers = correlation(sigma, teacher_sigma, omega[:p, p:], variances, teacher_variances)
        mean = students.value @ weights[:p] + teachers.value @ weights[p:]
        error = max(np.max(students.error), np.max(teachers.error)) * np.abs(weights).sum()
        return Bounded(offset + factor * mean, np.abs(factor).max() * error)
