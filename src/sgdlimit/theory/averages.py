"""A model's Gaussian averages: closed forms where its activations have them, else quadrature."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from sgdlimit.problem import activations, algorithm
from sgdlimit.problem.activations import AnyActivation
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import Array
from sgdlimit.theory import polynomials, quadrature

_WORTH_THREADS = 10**7  # Terms in ψ_var: some milliseconds of work.


def correlation(
    f: AnyActivation, g: AnyActivation, covariance: Array, first: Array, second: Array
) -> Array:
    """E[f(u_i) g(v_j)] over the last two axes, from the variances of the u and of the v."""
    moments = covariance, first[..., None], second[..., None, :]
    of_f, of_g = activations.find(f), activations.find(g)
    if f == g and of_f.correlation:
        return of_f.correlation(*moments)
    if of_f.coefficients and of_g.coefficients:
        return polynomials.correlation(of_f.coefficients, of_g.coefficients, *moments)
    return quadrature.correlation(f, g, *moments)


class Averages:
    """The `learning_term` and the `variance_term` of an activation's `Definition`, for any pair."""

    def __init__(self, model: Model, rule: int = 0, threads: int = 1) -> None:
        self._model, self._threads = model, threads
        self._sampled = quadrature.Sampled(model, rule)
        self._learning_term: Callable[[Array, Array, int], Array] | None = None
        self._variance_term: Callable[[Array, Array, float, Array], Array] | None = None
        of = algorithm.of(model)
        student, teacher = activations.find(of.student), activations.find(of.teacher)
        if student.coefficients and teacher.coefficients:
            wick = polynomials.Polynomials(student.coefficients, teacher.coefficients, model.k)
            self._learning_term = wick.learning_term
            self._variance_term = wick.variance_term
        elif of.student == of.teacher:
            self._learning_term = student.learning_term
            self._variance_term = student.variance_term
        self.exact = bool(self._learning_term and self._variance_term)

    def terms(
        self, omega: Array, weight: Array, pair_weight: Array, pairs: Array
    ) -> tuple[Array, Array]:
        if not self.exact:
            learning, variance = self._sampled.terms(omega, weight, pairs)
        if self._learning_term:
            learning = self._learning_term(omega, weight, len(omega) - self._model.k)
        if closed_form := self._variance_term:
            variance = self._in_threads(
                lambda some: closed_form(omega, pair_weight, self._model.noise, some),
                pairs,
                work=len(pairs) * omega.size,
            )
        return learning, variance

    def _in_threads(self, term: Callable[[Array], Array], pairs: Array, work: int) -> Array:
        if self._threads == 1 or work < _WORTH_THREADS:
            return term(pairs)
        with ThreadPoolExecutor(self._threads) as pool:
            return np.concatenate(list(pool.map(term, np.array_split(pairs, self._threads))))
