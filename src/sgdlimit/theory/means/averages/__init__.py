"""Gaussian averages of activations, each with a bound on its error.

The functions here choose the best method that a pair of activations has. `erf`, `polynomials`
and `two_slopes` have closed forms, and `general` serves any other pair. It takes its averages over
two fields from `two_fields`, which uses the Hermite `series` of each, and the rest of its variance
term from a `lattice` or from samples. `label` averages a label that is a formula of the teachers'
fields, with the help of `label_expansion`. `four_signs` has an integral that `two_slopes` shares
with `closed_forms`, and `protocol` has the types that all of them share.
"""

from sgdlimit.problem.activations import AnyActivation, coefficients
from sgdlimit.problem.activations.pieces import smooth_pieces
from sgdlimit.problem.state import Array
from sgdlimit.theory.means.averages import erf, polynomials, two_fields, two_slopes
from sgdlimit.theory.means.averages.general import GeneralAverages
from sgdlimit.theory.means.averages.protocol import Averages, Bounded
from sgdlimit.theory.means.averages.series import FieldFunction


def has_exact_correlation(f: AnyActivation, g: AnyActivation) -> bool:
    """Return whether `correlation` needs no series for f with g, nor for either with itself."""
    if f == g == "erf" or (coefficients(f) and coefficients(g)):
        return True
    return bool(smooth_pieces(f).two_slopes and smooth_pieces(g).two_slopes)


def correlation(
    f: AnyActivation, g: AnyActivation, covariance: Array, u_variances: Array, v_variances: Array
) -> Bounded:
    """Return E[f(u_i) g(v_j)] over (..., i, j), for normal fields u and v with mean 0.

    `covariance` is over (..., i, j), and the variances are over (..., i) and (..., j).
    """
    moments = covariance, u_variances[..., None], v_variances[..., None, :]
    if f == g == "erf":
        return Bounded(erf.correlation(*moments))
    if coefficients(f) and coefficients(g):
        return Bounded(polynomials.correlation(coefficients(f), coefficients(g), *moments))
    f_slopes, g_slopes = smooth_pieces(f).two_slopes, smooth_pieces(g).two_slopes
    if f_slopes and g_slopes:
        return Bounded(two_slopes.correlation(f_slopes, g_slopes, *moments))
    return two_fields.mean(FieldFunction(f), FieldFunction(g), covariance, u_variances, v_variances)


def has_own_closed_forms(student: AnyActivation, teacher: AnyActivation) -> bool:
    """Return whether `best_averages` has closed forms for these activations."""
    return not isinstance(best_averages(student, teacher, 1, 0, 1), GeneralAverages)


def best_averages(
    student: AnyActivation, teacher: AnyActivation, k: int, perturbation: int, threads: int
) -> Averages:
    """Return the best method for the ODE's terms, with these activations and k teachers.

    A `perturbation` above 0 asks for another lattice or other samples, to show their error.
    """
    if student == teacher == "erf":
        return erf.ErfAverages(k, threads)
    if coefficients(student) and coefficients(teacher):
        return polynomials.PolynomialAverages(coefficients(student), coefficients(teacher), k)
    student_slopes = smooth_pieces(student).two_slopes
    teacher_slopes = smooth_pieces(teacher).two_slopes
    if student_slopes and teacher_slopes:
        return two_slopes.TwoSlopeAverages(student_slopes, teacher_slopes, k)
    return GeneralAverages(student, teacher, k, perturbation)
