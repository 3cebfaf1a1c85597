"""The means of an SGD step over one fresh sample, from which `theory.drift` assembles the ODE.

Ω is the covariance of one input's fields, for the p students and then the k teachers. A *line* is
one of the model's equations, and its *graph* holds them all. A step moves the students by dw along
each of the sample's fresh inputs, and by A along the units' own weights. Student j's *update* u_j
is dw_j with the learning rate left out. The ODE needs the mean of u_j times each field (the
*learning term*) and that of u_j·u_l (the *variance term*), both summed over the inputs. It also
needs the means of A, of the weight decay, and of the change of each *variable*, such as a bias.

`best_averager` chooses how to take them. If the step is factored, which means that u_j is a sum of
activations times σ′(h_j), they come from Gaussian averages of the activations. Otherwise the step
is *closed* if the rules of `closed_forms` reach all of its means. Any other step is sampled at
Sobol' points, in independently randomised *scrambles*. An averager with a `perturbation` above 0
makes other numerical errors than the true one does, so that the gap between their results shows the
size of those errors.
"""

import math
from collections.abc import Container, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np

from sgdlimit.problem.formulas.algebra import ZERO
from sgdlimit.problem.formulas.tree import Formula
from sgdlimit.problem.keys import update_unit
from sgdlimit.problem.language import equations, inputs
from sgdlimit.problem.language.graph import MEAN_EIGENVALUE, Graph
from sgdlimit.problem.model import Model, mean_eigenvalue
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory.means import recognition
from sgdlimit.theory.means.averages import best_averages, correlation, has_own_closed_forms
from sgdlimit.theory.means.averages.protocol import GAP_MARGIN, Accuracy, Bounded, Residual
from sgdlimit.theory.means.closed_step import ClosedStep, Part, closed_step, parts_of
from sgdlimit.theory.means.quadrature import points, roughness, sums, surveys
from sgdlimit.theory.means.quadrature.integrand import Integrand, integrand_for
from sgdlimit.theory.means.recognition import FactoredLine, FactoredStep
from sgdlimit.theory.odes import TermWeights
from sgdlimit.theory.symmetry import Reduction

# A sampled step's stated error, in standard errors. It misses the true error about once in 100.
_STANDARD_ERRORS = 3.5
# A scramble's default points take at most so many operations, unless even the fewest take more.
_MIN_DEFAULT_POINTS, _MAX_DEFAULT_POINTS = 2**10, 2**13
_MAX_DEFAULT_OPERATIONS = 2e8
_FACTORED_PERTURBATIONS = (1, 2, 3, 4)  # One is enough unless the variance term is sampled.
# The terms of a mean that is worth deriving, if it would otherwise be sampled or be factored. The
# larger number takes about a second.
_MAX_TERMS, _MAX_TERMS_IF_FACTORED = 30_000, 12_000
_ZERO_MEAN = Bounded(np.zeros(()))
_RANK_TOLERANCE = 1e-14  # An eigenvalue of the fields' correlations below this counts as 0.


class StepMeans(NamedTuple):
    """A step's means at one state. A term that has no weight in the ODE may be left at 0."""

    learning: Bounded  # H, with (HΩ)_jb = E[u_j·λ_b] for unit b's field. The error is that of HΩ.
    variance: Bounded  # E[u_j·u_l], for each pair (j, l).
    decay: Array | None  # For each student, or one for all.
    changes: dict[str, Bounded]  # Each variable's change, times d.
    # The flat parts of A, as `Step.along_rows` names them, with the learning rate left out. One
    # entry may stand for all.
    along_rows: Arrays

    def row_coefficients(self, eigenvalues: Array | None = None) -> Array:
        """Return H + A over (student, unit). On average, the students move by this matrix times the
        units' weights. With the `eigenvalues` s of a spectrum, return sH + A for each of those."""
        H = self.learning.value
        if eigenvalues is None and not self.along_rows:
            return H
        total, p = H.copy() if eigenvalues is None else np.multiply.outer(eigenvalues, H), len(H)
        for name, part in self.along_rows.items():
            if name == "along_self":
                np.einsum("...jj->...j", total[..., :p])[...] += part  # It is a view.
            else:
                block = total[..., :p] if name == "along_students" else total[..., p:]
                block += part.reshape(p, -1) if part.size > 1 else part
        return total

    @property
    def mean_changes(self) -> Arrays:
        return {name: change.value for name, change in self.changes.items()}


class StepAverager(Protocol):
    """A way to take a step's means."""

    accuracy: Accuracy

    @property
    def perturbations(self) -> Sequence[int]:
        """The perturbations that are needed to estimate the error at the states seen so far."""

    def error_from(self, gaps: Sequence[float]) -> float:
        """Return a result's error, from its largest gap to that result under each perturbation."""

    def __call__(self, omega: Array, known: Arrays) -> StepMeans:
        """Return the means at a state. `known` has what the lines read from the state and time."""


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
        """Return a weight for each kept student and each teacher. One may stand for a layer's."""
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
        if not factors.any():  # They mask the other coefficients, which may have no value.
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
        if not factor.any():  # It masks the weights, which may have no value.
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


def _arranged(
    model: Model, pairs: Array, omegas: Array, means: Mapping[Part, Bounded]
) -> StepMeans:
    """Return the means of a step's parts as `ClosedAverager.at_states` does. Each part and its
    error is over (entry, state), as a `ClosedStep` gives them."""
    step, unit, count = equations.graph_of(model).step, update_unit(model), omegas.shape[-1]
    H, H_error = (np.reshape(x, (model.p, -1, count)) / unit for x in means["learning"])
    learning = Bounded(H, np.einsum("jcs,cbs->jbs", H_error, np.abs(omegas)).max(axis=(0, 1)))
    variance = Bounded(np.zeros((len(pairs), count)), np.zeros(count))
    if "variance" in means:
        V, V_error = (np.asarray(x) / unit**2 for x in means["variance"])
        j, l = pairs.T
        variance = Bounded(V[j * (j + 1) // 2 + l], V_error.max(axis=0))
    changes = {
        name: Bounded(means[change].value, np.max(means[change].error, axis=0))
        for name, change in step.changes.items()
    }
    decay = means[step.decay].value if step.decay else None
    along_rows = {name: means[part].value / unit for name, part in step.along_rows.items()}
    return StepMeans(learning, variance, decay, changes, along_rows)


def _at_only_state(means: StepMeans) -> StepMeans:
    """Return means that have a last axis of one state without that axis."""

    def only(mean: Bounded) -> Bounded:
        return Bounded(mean.value[..., 0], np.asarray(mean.error).item())

    return StepMeans(
        only(means.learning),
        only(means.variance),
        None if means.decay is None else means.decay[:, 0],
        {name: only(change) for name, change in means.changes.items()},
        {name: part[:, 0] for name, part in means.along_rows.items()},
    )


def _fixed_inputs(model: Model) -> Arrays:
    """Return what a closed form reads unless the state or the time gives it."""
    return inputs.constants(model) | {MEAN_EIGENVALUE.name: np.full((1, 1), mean_eigenvalue(model))}


class ClosedAverager:
    """The means of a step that has closed forms for all. Its states and its results have only the
    students that the `reduction` keeps, as those of a `FactoredAverager` do."""

    def __init__(self, model: Model, step: ClosedStep, reduction: Reduction, pairs: Array) -> None:
        self._model, self._step, self._reduction = model, step, reduction
        self._pairs = np.sort(reduction.students[pairs], axis=1)[:, ::-1]
        self._keeps_all = np.array_equal(reduction.students, np.arange(model.p))
        self._fixed_inputs = _fixed_inputs(model)
        # A sign's mean loses up to half of its digits where the overlaps are singular.
        self.accuracy: Accuracy = "bounded" if step.has_signs else "exact"
        self.perturbations = (1,) if step.has_signs else ()

    def error_from(self, gaps: Sequence[float]) -> float:
        return (1 if self.accuracy == "exact" else GAP_MARGIN) * max(gaps, default=0.0)

    def at_states(self, omegas: Array, known: Arrays) -> StepMeans:
        """Return the means at many states, with the state as the last axis of every array and of
        every error. `omegas` is over (unit, unit, state), and `known` is over (entry, state)."""
        if self._keeps_all:
            return self._for_all_students(omegas, known)
        reduction, variables = self._reduction, equations.graph_of(self._model).first_values
        places = reduction.representatives(np.arange(self._model.p))
        known = {name: x[places] if name in variables else x for name, x in known.items()}
        means = self._for_all_students(reduction.whole_omegas(omegas), known)

        def kept(values: Array) -> Array:
            return values[reduction.students] if len(values) > 1 else values

        H = reduction.stand_ins().T @ kept(means.learning.value)
        return StepMeans(
            Bounded(H, means.learning.error),
            means.variance,
            None if means.decay is None else kept(means.decay),
            {name: Bounded(kept(x.value), x.error) for name, x in means.changes.items()},
            {name: kept(part) for name, part in means.along_rows.items()},
        )

    def _for_all_students(self, omegas: Array, known: Arrays) -> StepMeans:
        means = self._step(omegas, self._fixed_inputs | known)
        return _arranged(self._model, self._pairs, omegas, means)

    def __call__(self, omega: Array, known: Arrays) -> StepMeans:
        return _at_only_state(self.at_states(omega[..., None], known))


def _times_inverse(rows: Array, omega: Array) -> Array:
    """Return an H with HΩ = rows. If Ω is singular, the rows must lie in its range."""
    if not np.isfinite(omega).all():
        return rows * np.nan
    # The correlations are inverted, so that a short student is not taken for a null direction.
    lengths = np.sqrt(np.where(omega.diagonal() > 0, omega.diagonal(), 1))
    eigenvalues, eigenvectors = np.linalg.eigh(omega / (lengths * lengths[:, None]))
    eigenvectors /= lengths[:, None]
    divisors = np.where(eigenvalues > _RANK_TOLERANCE, eigenvalues, np.inf)
    return np.asarray(rows @ eigenvectors / divisors @ eigenvectors.T)


def _closed_parts(graph: Graph, has_variance: bool) -> ClosedStep | None:
    """Return the closed forms of those of the step's means for which they are the best method."""
    if recognition.factored_step(graph):
        # Only the variance term of general activations needs a lattice or samples.
        if not has_variance or has_own_closed_forms(*recognition.activations_of(graph)):
            return None
        return closed_step(graph, has_variance, _MAX_TERMS_IF_FACTORED, needs_all=True)
    # A few points give all of a cubic step's means exactly, so it gains nothing from a part.
    is_cubic = integrand_for(graph, tuple(graph.step.formulas[1:]), 1 + has_variance).is_cubic
    return closed_step(graph, has_variance, _MAX_TERMS, needs_all=is_cubic)


def whole_closed_step(graph: Graph, has_variance: bool) -> ClosedStep | None:
    """Return the closed forms of all of the step's means, if they are its best method."""
    closed = _closed_parts(graph, has_variance)
    return closed if closed and closed.is_whole else None


def _closed_beside_samples(graph: Graph, has_variance: bool) -> ClosedStep | None:
    closed = _closed_parts(graph, has_variance)
    return closed if closed and not closed.is_whole else None


def step_integrand(model: Model, has_variance: bool = True) -> Integrand:
    """Return what is averaged for a sampled step, which leaves out each mean that is closed. Its
    formulas are among each variable's change, any decay, and the parts of A, in that order."""
    graph = equations.graph_of(model)
    closed = _closed_beside_samples(graph, has_variance)
    left = [x for x in parts_of(graph, has_variance) if not (closed and x in closed.parts)]
    formulas = tuple(part for part in left if isinstance(part, Formula))
    return integrand_for(graph, formulas, 2 if "variance" in left else int("learning" in left))


class SamplingAverager:
    """The means of any step, from the compiled step itself at `count` points in each scramble.

    A mean that has a closed form is not sampled. Perturbation 0 takes every scramble, and any other
    takes a single one. No student may stand for another.
    """

    perturbations = range(1, points.SCRAMBLES + 1)

    def __init__(self, model: Model, pairs: Array, perturbation: int, count: int) -> None:
        self._model, self._pairs, self._count = model, pairs, count
        self._scramble_indices = [perturbation - 1] if perturbation else range(points.SCRAMBLES)
        self._integrand = step_integrand(model, has_variance=len(pairs) > 0)
        self._closed = _closed_beside_samples(self._integrand.graph, len(pairs) > 0)
        self._lower_triangle = np.tri(model.p, dtype=bool)
        is_rough = roughness.is_rough(model, self._integrand)
        self.accuracy: Accuracy = "rough" if is_rough else "sampled"
        self._scrambles: list[Array] = []
        self.turn_number = 0  # Above 0, it chooses a `points.turn` of the points.

    def error_from(self, gaps: Sequence[float]) -> float:
        # Each gap is that of one scramble from the mean of all, so this is the mean's error.
        return _STANDARD_ERRORS * math.sqrt(np.mean(np.square(gaps)) / (points.SCRAMBLES - 1))

    def _state(self, omega: Array, known: Arrays) -> sums.States:
        values = inputs.constants(self._model) | known
        return sums.States(omega[None], values, mean_eigenvalue(self._model))

    def _closed_means(self, omega: Array, known: Arrays) -> dict[Part, Bounded]:
        if self._closed is None:
            return {}
        return self._closed(omega[..., None], _fixed_inputs(self._model) | known)

    def _arrange(self, omega: Array, known: Arrays, sampled: sums.PointMeans) -> StepMeans:
        """Put the closed means together with the sampled ones, whose errors have no bound."""
        integrand, means = self._integrand, self._closed_means(omega, known)
        values: dict[Part, Array] = dict(
            zip(integrand.formulas, sampled.formula_means, strict=True)
        )
        if "learning" not in means:
            # By Stein's lemma H is dw's mean slope in each field, and so it is 0 for an unread one.
            H, units = np.zeros((self._model.p, len(omega))), integrand.units
            covariance = omega.take(units, axis=0).take(units, axis=1)
            H[:, units] = _times_inverse(sampled.learning, covariance)
            values["learning"] = H
        if integrand.dw_moments == 2:
            values["variance"] = sampled.variance[self._lower_triangle]
        for part, value in values.items():
            means[part] = Bounded(value.reshape(-1, 1), np.zeros((value.size, 1)))
        return _at_only_state(_arranged(self._model, self._pairs, omega[..., None], means))

    def __call__(self, omega: Array, known: Arrays) -> StepMeans:
        integrand, k = self._integrand, self._model.k
        if not self._scrambles:  # They need the teachers' overlaps, which never change.
            self._scrambles = [
                points.scramble(integrand, omega[-k:, -k:], index, self._count)
                for index in self._scramble_indices
            ]
        loadings, constants = sums.state_arrays(integrand, self._state(omega, known))
        if self.turn_number:
            loadings = loadings @ points.turn(integrand, self.turn_number)
        sampled = sums.means_over_points(integrand, loadings, constants, self._scrambles)
        return self._arrange(omega, known, sampled)

    def missed(self, count: int, refused: Container[int]) -> "MissedMeansAverager":
        """Return an averager of what `count` points in each scramble could miss of these means."""
        return MissedMeansAverager(self._model, self._pairs, count, refused)


class MissedMeansAverager(SamplingAverager):
    """An averager that gives, in place of each mean, a part of it that the points could miss.

    A *survey* searches the rare places where no point falls. It finds only the sizes of the parts,
    so a caller tries several `sign_pattern`s: all + for 0, and random for any other. It also finds
    *faults*, such as a pole, that leave a line no mean. One that is `refused` raises a ValueError.
    """

    def __init__(self, model: Model, pairs: Array, count: int, refused: Container[int]) -> None:
        super().__init__(model, pairs, perturbation=0, count=count)
        self.sign_pattern, self._refused = 0, refused
        self._surveys: dict[bytes, surveys.Survey] = {}

    def _closed_means(self, omega: Array, known: Arrays) -> dict[Part, Bounded]:
        """Return 0 for each closed mean, of which nothing is missed."""
        means = super()._closed_means(omega, known)
        return {part: Bounded(*np.zeros((2, *x.value.shape))) for part, x in means.items()}

    def _survey(self, state: sums.States) -> surveys.Survey:
        """Return the survey at this state, which is made once for all patterns of signs."""
        integrand, graph = self._integrand, self._integrand.graph
        key = b"".join(array.tobytes() for array in sums.state_arrays(integrand, state))
        if key not in self._surveys:
            effort = surveys.thorough_effort(integrand)
            self._surveys[key] = surveys.survey(self._model, integrand, state, self._count, effort)
        own_lines = {graph.step.decay: "decay"} | {
            x: f"d{v}" for v, x in graph.step.changes.items()
        }
        names = [own_lines.get(formula, graph.step_line) for formula in integrand.formulas]
        names += [graph.step_line] * bool(integrand.dw_moments)
        lines = np.repeat(names, [formula.size for formula in integrand.results])
        for entry, fault in enumerate(self._surveys[key].faults[0]):
            if fault in self._refused:
                is_in_dw = entry >= sum(formula.size for formula in integrand.formulas)
                raise surveys.refusal(lines[entry], fault, is_in_dw and integrand.dw_moments == 2)
        return self._surveys[key]

    def __call__(self, omega: Array, known: Arrays) -> StepMeans:
        integrand, p, state = self._integrand, self._model.p, self._state(omega, known)
        survey = self._survey(state)
        generator = np.random.default_rng(self.sign_pattern)

        def signs(count: int) -> Array:
            return generator.choice([-1.0, 1.0], count) if self.sign_pattern else np.ones(count)

        def summed_over_inputs(by_entry: Array) -> Array:
            return np.asarray(by_entry[0, ends[-1] :].reshape(-1, p).sum(axis=0))

        ends = np.cumsum([0, *(formula.size for formula in integrand.formulas)])
        formula_parts = np.split(survey.missed[0, : ends[-1]] * signs(ends[-1]), ends[1:])[:-1]
        dw = summed_over_inputs(survey.missed) * signs(p)
        # The survey has already multiplied dw by a normal's size, which leaves only its sign.
        (loadings,), _ = sums.state_arrays(integrand, state)
        fields = loadings[integrand.units] @ signs(len(integrand.units))
        deviations = np.sqrt(summed_over_inputs(survey.missed_magnitude)) * signs(p)
        variance = signs(1) * np.outer(deviations, deviations)
        missed = sums.PointMeans(formula_parts, np.outer(dw, fields), variance)
        return self._arrange(omega, known, missed)


def step_method(
    graph: Graph, has_variance: bool = True
) -> Literal["factored", "closed", "sampled"]:
    """Return how the step is averaged, in an ODE with or without the variance term. A step that is
    partly closed counts as sampled."""
    if whole_closed_step(graph, has_variance):
        return "closed"
    return "factored" if recognition.factored_step(graph) else "sampled"


def is_sampled(model: Model) -> bool:
    """Return whether the step is sampled in the model's full ODE."""
    return step_method(equations.graph_of(model)) == "sampled"


def best_averager(
    model: Model,
    weights: TermWeights,
    reduction: Reduction,
    pairs: Array,
    perturbation: int,
    threads: int,
    count: int | None,
) -> StepAverager:
    """Return the most accurate averager that the model's step allows.

    For a sampled step, `count` is the number of points in each scramble, or None for the default.
    """
    graph = equations.graph_of(model)
    if closed := whole_closed_step(graph, bool(weights.variance)):
        return ClosedAverager(model, closed, reduction, pairs)
    if step := recognition.factored_step(graph):
        return FactoredAverager(model, step, weights, reduction, pairs, perturbation, threads)
    return SamplingAverager(model, pairs, perturbation, count or default_point_count(model))


def default_point_count(model: Model) -> int:
    """Return the number of points in each scramble of a sampled step. A costly step has fewer."""
    operations = step_integrand(model).operations
    affordable = 2 ** math.floor(math.log2(_MAX_DEFAULT_OPERATIONS / operations))
    return int(min(max(affordable, _MIN_DEFAULT_POINTS), _MAX_DEFAULT_POINTS))
