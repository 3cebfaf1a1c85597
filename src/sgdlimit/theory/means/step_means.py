"""Choosing how to take the means of an SGD step, and sampling those that have no better method.

`step_protocol.py` defines the means, and `best_averager` chooses among three methods.

- A step is *factored* if each student's update is a sum of activations times σ′(h_j). Its means
  come from Gaussian averages of the activations, which serve any width.
- A step is *closed* if the rules of `closed_forms` reach all of its means, in few enough terms.
  A small factored step is closed too if its activations' averages would need series or samples.
- Any other step is *sampled* at Sobol' points, in independently randomised *scrambles*. Those of
  its means that have closed forms still come from them.
"""

import math
from collections.abc import Container, Sequence
from typing import Literal

import numpy as np

from sgdlimit.problem.formulas.tree import Formula
from sgdlimit.problem.keys import update_unit
from sgdlimit.problem.language import equations, inputs
from sgdlimit.problem.language.graph import Graph
from sgdlimit.problem.model import Model, mean_eigenvalue
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory.means import recognition
from sgdlimit.theory.means.averages import has_own_closed_forms
from sgdlimit.theory.means.averages.protocol import Accuracy, Bounded
from sgdlimit.theory.means.closed_averager import ClosedAverager, fixed_inputs
from sgdlimit.theory.means.closed_step import (
    ClosedStep,
    Part,
    closed_step,
    parts_of,
    variance_entry,
)
from sgdlimit.theory.means.factored_averager import FactoredAverager
from sgdlimit.theory.means.quadrature import points, roughness, sums, surveys
from sgdlimit.theory.means.quadrature.integrand import Integrand, integrand_for
from sgdlimit.theory.means.step_protocol import StepAverager, StepMeans
from sgdlimit.theory.odes import TermWeights
from sgdlimit.theory.symmetry import Reduction

# A sampled step's stated error, in standard errors. It misses the true error about once in 100.
_STANDARD_ERRORS = 3.5
# A scramble's default points take at most so many operations, unless even the fewest take more.
_MIN_DEFAULT_POINTS, _MAX_DEFAULT_POINTS = 2**10, 2**13
_MAX_DEFAULT_OPERATIONS = 2e8
# A closed form is derived only if each mean has at most so many terms, which takes about a second.
_MAX_TERMS = 30_000
_MAX_TERMS_IF_FACTORED = 12_000  # Such a step has another good method, so its limit is lower.
_RANK_TOLERANCE = 1e-14  # An eigenvalue of the fields' correlations below this counts as 0.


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
        # A closed form gains only where a factored step needs a lattice or samples. That is in its
        # variance term, for activations that have no closed averages of their own.
        if not has_variance or recognition.has_python_activation(graph):
            return None
        if has_own_closed_forms(*recognition.activations_of(graph)):
            return None
        return closed_step(graph, has_variance, _MAX_TERMS_IF_FACTORED, needs_all=True)
    # A few points give all of a cubic step's means exactly, so closing only some gains nothing.
    is_cubic = integrand_for(graph, tuple(graph.step.formulas[1:]), 1 + has_variance).is_cubic
    return closed_step(graph, has_variance, _MAX_TERMS, needs_all=is_cubic)


def whole_closed_step(graph: Graph, has_variance: bool) -> ClosedStep | None:
    """Return the closed forms of all of the step's means, if they are its best method."""
    closed = _closed_parts(graph, has_variance)
    return closed if closed and closed.is_whole else None


def closed_beside_samples(graph: Graph, has_variance: bool) -> ClosedStep | None:
    """Return the closed forms of some of the step's means, if its other means are sampled."""
    closed = _closed_parts(graph, has_variance)
    return closed if closed and not closed.is_whole else None


def step_integrand(model: Model, has_variance: bool = True) -> Integrand:
    """Return what is averaged for a sampled step, which leaves out each mean that is closed. Its
    formulas are among each variable's change, any decay, and the parts of A, in that order."""
    graph = equations.graph_of(model)
    closed = closed_beside_samples(graph, has_variance)
    left = [x for x in parts_of(graph, has_variance) if not (closed and x in closed.parts)]
    formulas = tuple(part for part in left if isinstance(part, Formula))
    dw_moments = 2 if "variance" in left else int("learning" in left)
    return integrand_for(graph, formulas, dw_moments)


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
        self._closed = closed_beside_samples(self._integrand.graph, len(pairs) > 0)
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
        """Return each closed mean's entries, with the largest of their errors."""
        if self._closed is None:
            return {}
        means = self._closed(omega[..., None], fixed_inputs(self._model) | known)
        return {part: Bounded(x.value[:, 0], np.max(x.error)) for part, x in means.items()}

    def _arrange(self, omega: Array, known: Arrays, sampled: sums.PointMeans) -> StepMeans:
        """Put the closed means together with the sampled ones, whose errors have no bound."""
        integrand, means = self._integrand, self._closed_means(omega, known)
        step, unit, (j, l) = integrand.graph.step, update_unit(self._model), self._pairs.T
        for formula, mean in zip(integrand.formulas, sampled.formula_means, strict=True):
            means[formula] = Bounded(mean.ravel())
        if closed := means.get("learning"):
            H = closed.value.reshape(self._model.p, -1)
            H_error = closed.error * np.abs(omega).sum(axis=0).max()
        else:
            # By Stein's lemma H is dw's mean slope in each field, and so it is 0 for an unread one.
            H, H_error, units = np.zeros((self._model.p, len(omega))), 0.0, integrand.units
            covariance = omega.take(units, axis=0).take(units, axis=1)
            H[:, units] = _times_inverse(sampled.learning, covariance)
        if closed := means.get("variance"):
            V, V_error = closed.value[variance_entry(j, l)], closed.error
        else:
            V, V_error = sampled.variance[j, l], 0.0
        return StepMeans(
            Bounded(H / unit, H_error / unit),
            Bounded(V / unit**2, V_error / unit**2),
            means[step.decay].value if step.decay else None,
            {name: means[change] for name, change in step.changes.items()},
            {name: means[part].value / unit for name, part in step.along_rows.items()},
        )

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
        return {part: Bounded(np.zeros_like(x.value)) for part, x in means.items()}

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
