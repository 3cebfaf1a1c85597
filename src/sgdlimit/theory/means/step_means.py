"""The means of a sample's step, where u_j is student j's update with no learning rate."""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from sgdlimit.problem.formulas.algebra import ZERO, call
from sgdlimit.problem.formulas.tree import Formula
from sgdlimit.problem.keys import teacher_activation, update_unit
from sgdlimit.problem.language import equations, inputs
from sgdlimit.problem.model import Model, mean_eigenvalue
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory.means import recognition, sobol
from sgdlimit.theory.means.averages import choice
from sgdlimit.theory.means.averages.protocol import Accuracy, Bounded, Residual
from sgdlimit.theory.means.quadrature import points, roughness, sums, surveys
from sgdlimit.theory.means.quadrature.integrand import Integrand, integrand_for
from sgdlimit.theory.means.recognition import FactoredStep, Product
from sgdlimit.theory.odes import TermWeights
from sgdlimit.theory.symmetry import Reduction

# Times the standard error of the sets' mean. That misses the true error about once in a hundred.
_STANDARD_ERRORS = 3.5
_USUAL_POINTS, _FEWEST_POINTS = 2**13, 2**10
_USUAL_OPERATIONS = 2e8  # For one set.
_NOTHING = Bounded(np.zeros(()))
_FLAT = 1e-14  # An eigenvalue of the fields' correlations that rounding cannot tell from 0.


class StepMeans(NamedTuple):
    """One that has no weight in the ODE may be left at 0."""

    # H, with (HΩ)_jb = E[u_j·scale·g_b], where g_b is unit b's field with no shift or scale. Its
    # error is HΩ's.
    learning: Bounded
    variance: Bounded  # E[scale²·u_j·u_l], for each pair (j, l).
    decay: Array | None  # For each student, or one for all.
    changes: dict[str, Bounded]  # Each variable's change, times d.
    along_teachers: Array | None = None  # E[u_j·shift_r].

    @property
    def mean_changes(self) -> Arrays:
        return {name: change.value for name, change in self.changes.items()}


class StepAverager(Protocol):
    """The means for the students that a `Reduction` keeps, who come first in `omega`."""

    accuracy: Accuracy

    @property
    def perturbations(self) -> Sequence[int]:
        """Those that estimate its error, at the states that it has seen."""

    def error_from(self, gaps: Sequence[float]) -> float:
        """That of a result, from its largest gap to the same result of each replicate."""

    def __call__(self, omega: Array, of_bands: Array, known: Arrays) -> StepMeans:
        """`of_bands` has each band's own Ω. `known` has the inputs that the state and the time
        give."""


def _scaled(mean: Bounded, factor: Array) -> Bounded:
    return Bounded(factor * mean.value, np.abs(factor).max(initial=0) * mean.error)


class FactoredAverager:
    """The means of a plain step, from the activations' Gaussian averages."""

    def __init__(
        self,
        model: Model,
        step: FactoredStep,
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
    def perturbations(self) -> Sequence[int]:
        if self.accuracy == "exact":
            return ()
        return sobol.REPLICATES if self._averages.has_sampled else sobol.REPLICATES[:1]

    def error_from(self, gaps: Sequence[float]) -> float:
        return (1 if self.accuracy == "exact" else sobol.MARGIN) * max(gaps, default=0.0)

    def _values(self, formulas: list[Formula], known: Arrays) -> list[Array]:
        found = self._graph.evaluate(formulas, inputs.constants(self._model) | known)
        return [each[:, 0] for each in found]

    def _unit_weights(self, students: Array, teachers: Array) -> Array:
        weights = np.empty(len(self._reduction.counts))
        weights[: -self._model.k], weights[-self._model.k :] = students, teachers
        return weights

    def residual_and_factors(self, known: Arrays) -> tuple[Residual, Array | None]:
        """E, and each student's factor in u_j = factor_j E σ′(λ_j). One that all share goes into
        E."""
        if self._fixed_dw:
            return self._fixed_dw
        formulas = [self._step.dw.factor, *self._step.dw.combination]
        factor, students, teachers, noise = self._values(formulas, known)
        factor = factor / update_unit(self._model)
        shared = factor.item() if factor.size == 1 else 1.0
        weights = shared * self._unit_weights(students, teachers)
        pair_weights = self._reduction.pair_counts * np.outer(weights, weights)
        residual = Residual(
            self._reduction.counts * weights, pair_weights, (shared * noise.item()) ** 2
        )
        found = residual, None if factor.size == 1 else factor
        if self._inputs_of_dw.isdisjoint(known):
            self._fixed_dw = found
        return found

    def decay(self, known: Arrays) -> Array | None:
        if "decay" not in self._graph:
            return None
        return self._values([self._graph.line("decay")], known)[0]

    def __call__(self, omega: Array, of_bands: Array, known: Arrays) -> StepMeans:
        residual, factor = self.residual_and_factors(known)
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
            name: self._change(change, omega, known) for name, change in self._step.changes.items()
        }
        return StepMeans(learning, variance, self.decay(known), changes)

    def _change(self, change: Product, omega: Array, known: Arrays) -> Bounded:
        if change.factor == ZERO:
            (rest,) = self._values([change.rest], known)
            return Bounded(np.broadcast_to(rest, change.rest.size))
        formulas = [change.rest, change.factor, *change.combination]
        rest, factor, students, teachers, _ = self._values(formulas, known)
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
    values, vectors = np.linalg.eigh(omega / (lengths * lengths[:, None]))
    vectors /= lengths[:, None]
    return np.asarray(rows @ vectors / np.where(values > _FLAT, values, np.inf) @ vectors.T)


def step_integrand(model: Model, has_variance: bool = True) -> Integrand:
    """Its formulas are each dv, any decay, and dw times each entry of any shift."""
    graph = equations.graph_of(model)
    formulas = [*graph.changes.values(), *([graph.line("decay")] if "decay" in graph else [])]
    if graph.shift:
        formulas += [call("*", graph.dw, call("index", graph.shift, r)) for r in range(model.k)]
    return integrand_for(graph, tuple(formulas), 1 + has_variance)


class SamplingAverager:
    """For any step: the step itself, at so many fixed points in each set. Replicate 0 takes every
    set, and any other takes one. It needs every student."""

    perturbations = range(1, points.SCRAMBLES + 1)

    def __init__(self, model: Model, pairs: Array, replicate: int, count: int) -> None:
        self._model, self._pairs, self._count = model, pairs, count
        self._numbers = [replicate - 1] if replicate else range(points.SCRAMBLES)
        self._integrand = step_integrand(model, has_variance=len(pairs) > 0)
        is_rough = roughness.is_rough(model, self._integrand)
        self.accuracy: Accuracy = "rough" if is_rough else "sampled"
        self._sets: list[Array] = []

    def error_from(self, gaps: Sequence[float]) -> float:
        return _STANDARD_ERRORS * math.sqrt(np.mean(np.square(gaps)) / (points.SCRAMBLES - 1))

    def _state(self, omega: Array, of_bands: Array, known: Arrays) -> sums.States:
        model = self._model
        with_teachers, given = (
            of_bands[..., -model.k :].sum(axis=0),
            inputs.constants(model) | known,
        )
        return sums.States(omega[None], with_teachers[None], given, mean_eigenvalue(model))

    def _step_means(
        self, omega: Array, values: list[Array], learning: Array, variance: Array
    ) -> StepMeans:
        """Arrange the means of the integrand's formulas, of dw times each field, and of dw·dwᵀ."""
        graph, unit = self._integrand.graph, update_unit(self._model)
        changes = {name: Bounded(values.pop(0)) for name in graph.changes}
        decay = values.pop(0) if "decay" in graph else None
        return StepMeans(
            Bounded(_times_inverse(learning / unit, omega)),
            Bounded(variance[*self._pairs.T] / unit**2),
            decay,
            changes,
            np.transpose(values) / unit if values else None,
        )

    def __call__(self, omega: Array, of_bands: Array, known: Arrays) -> StepMeans:
        of, k = self._integrand, self._model.k
        if not self._sets:
            self._sets = [
                points.scramble(of, omega[-k:, -k:], x, self._count) for x in self._numbers
            ]
        loadings, given = sums.state_arrays(of, self._state(omega, of_bands, known))
        formula_means, learning, variance = sums.means_over_points(of, loadings, given, self._sets)
        return self._step_means(omega, [each[0] for each in formula_means], learning, variance)

    def missed(self, count: int, refused: Container[int]) -> "MissedMeansAverager":
        """Return what `count` points in each set could miss of these means."""
        return MissedMeansAverager(self._model, self._pairs, count, refused)


class MissedMeansAverager(SamplingAverager):
    """In place of each mean, the most that the points could miss of it. The signs are all + in
    `pattern` 0, and random in any other. It raises if a line has one of the `refused` faults."""

    def __init__(self, model: Model, pairs: Array, count: int, refused: Container[int]) -> None:
        super().__init__(model, pairs, 0, count)
        self.sign_pattern, self._refused = 0, refused
        self._surveys: dict[bytes, surveys.Survey] = {}

    def _survey(self, state: sums.States) -> surveys.Survey:
        of, graph = self._integrand, self._integrand.graph
        key = b"".join(x.tobytes() for x in sums.state_arrays(of, state))
        if key not in self._surveys:
            self._surveys[key] = surveys.survey(
                self._model, of, state, self._count, surveys.thorough(of)
            )
        names = [*(f"d{name}" for name in graph.changes), *["decay"] * ("decay" in graph)]
        names += ["dw"] * (len(of.results) - len(names))
        lines = np.repeat(names, [formula.size for formula in of.results])
        for line, fault in zip(lines, self._surveys[key].faults[0], strict=True):
            if fault in self._refused:
                raise surveys.refusal(line, fault, is_squared=line == "dw" and of.dw_moments == 2)
        return self._surveys[key]

    def __call__(self, omega: Array, of_bands: Array, known: Arrays) -> StepMeans:
        survey, p = self._survey(self._state(omega, of_bands, known)), self._model.p
        generator = np.random.default_rng(self.sign_pattern)

        def signs(count: int) -> Array:
            return generator.choice([-1.0, 1.0], count) if self.sign_pattern else np.ones(count)

        ends = np.cumsum([formula.size for formula in self._integrand.results])
        *values, dw = np.split(survey.unseen[0] * signs(ends[-1]), ends[:-1])
        fields = sobol.teachers_first_root(omega, self._model.k) @ signs(len(omega))
        deviations = np.sqrt(survey.unseen_magnitude[0, -p:]) * signs(p)
        variance = signs(1) * np.outer(deviations, deviations)
        return self._step_means(omega, values, np.outer(dw, fields), variance)


def best_averager(
    model: Model,
    weights: TermWeights,
    reduction: Reduction,
    pairs: Array,
    replicate: int,
    threads: int,
    count: int | None,
) -> StepAverager:
    """`count` is that of the points in a set, if any are sampled."""
    if step := recognition.factored_step(equations.graph_of(model)):
        return FactoredAverager(model, step, weights, reduction, pairs, replicate, threads)
    return SamplingAverager(model, pairs, replicate, count or default_point_count(model))


def default_point_count(model: Model) -> int:
    """In each set. A dear step has fewer."""
    affordable = 2 ** math.floor(math.log2(_USUAL_OPERATIONS / step_integrand(model).operations))
    return int(min(max(affordable, _FEWEST_POINTS), _USUAL_POINTS))
