"""The best method that a pair of activations has."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from sgdlimit.problem import activations, algorithm
from sgdlimit.problem.activations import AnyActivation
from sgdlimit.problem.activations._definition import ClosedForms
from sgdlimit.problem.activations._shape import shape
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import Array
from sgdlimit.theory.averages import polynomials, two_fields, two_slopes
from sgdlimit.theory.averages.general import General
from sgdlimit.theory.averages.protocol import Accuracy, Averages, Bounded, Residual
from sgdlimit.theory.averages.series import Factor

_WORTH_THREADS = 10**7  # Terms in ψ_var: some milliseconds of work.


def correlation(
    f: AnyActivation, g: AnyActivation, covariance: Array, first: Array, second: Array
) -> Bounded:
    """E[f(u_i) g(v_j)] over the last two axes, from the variances of the u and of the v."""
    moments = covariance, first[..., None], second[..., None, :]
    of_f, of_g = activations.find(f), activations.find(g)
    if f == g and of_f.closed_forms:
        return Bounded(of_f.closed_forms.correlation(*moments))
    if of_f.coefficients and of_g.coefficients:
        return Bounded(polynomials.correlation(of_f.coefficients, of_g.coefficients, *moments))
    slopes_of_f, slopes_of_g = shape(f).two_slopes, shape(g).two_slopes
    if slopes_of_f and slopes_of_g:
        return Bounded(two_slopes.correlation(slopes_of_f, slopes_of_g, *moments))
    return two_fields.mean(Factor(f), Factor(g), covariance, first, second)


class _Closed:
    """An activation's own closed forms."""

    learning_accuracy: Accuracy = "exact"
    variance_accuracy: Accuracy = "exact"
    has_sampled = False

    def __init__(self, forms: ClosedForms, k: int, threads: int) -> None:
        self._forms, self._k, self._threads = forms, k, threads

    def learning_term(self, omega: Array, residual: Residual) -> Bounded:
        return Bounded(self._forms.learning_term(omega, residual.weight, len(omega) - self._k))

    def variance_term(self, omega: Array, residual: Residual, pairs: Array) -> Bounded:
        def term(some: Array) -> Array:
            return self._forms.variance_term(omega, residual.pair_weight, residual.noise, some)

        if self._threads == 1 or len(pairs) * omega.size < _WORTH_THREADS:
            return Bounded(term(pairs))
        with ThreadPoolExecutor(self._threads) as pool:
            parts = list(pool.map(term, np.array_split(pairs, self._threads)))
        return Bounded(np.concatenate(parts))


def averages(model: Model, rule: int, threads: int) -> Averages:
    """`rule` numbers the points, where any are sampled."""
    of = algorithm.of(model)
    student, teacher = activations.find(of.student), activations.find(of.teacher)
    if of.student == of.teacher and student.closed_forms:
        return _Closed(student.closed_forms, model.k, threads)
    if student.coefficients and teacher.coefficients:
        return polynomials.Polynomials(student.coefficients, teacher.coefficients, model.k)
    of_student, of_teacher = shape(of.student).two_slopes, shape(of.teacher).two_slopes
    if of_student and of_teacher:
        return two_slopes.TwoSlopes(of_student, of_teacher, model.k)
    return General(of.student, of.teacher, model.k, rule)
