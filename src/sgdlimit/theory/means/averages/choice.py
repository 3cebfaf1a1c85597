"""The best method that a pair of activations has."""

from sgdlimit.problem.activations import AnyActivation, coefficients
from sgdlimit.problem.activations.pieces import smooth_pieces
from sgdlimit.problem.keys import teacher_activation
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import Array
from sgdlimit.theory.means.averages import erf, polynomials, two_fields, two_slopes
from sgdlimit.theory.means.averages.general import General
from sgdlimit.theory.means.averages.protocol import Averages, Bounded
from sgdlimit.theory.means.averages.series import Factor


def correlation(
    f: AnyActivation, g: AnyActivation, covariance: Array, first: Array, second: Array
) -> Bounded:
    """E[f(u_i) g(v_j)] over the last two axes, from the variances of the u and of the v."""
    moments = covariance, first[..., None], second[..., None, :]
    if f == g == "erf":
        return Bounded(erf.correlation(*moments))
    if coefficients(f) and coefficients(g):
        return Bounded(polynomials.correlation(coefficients(f), coefficients(g), *moments))
    slopes_of_f, slopes_of_g = smooth_pieces(f).two_slopes, smooth_pieces(g).two_slopes
    if slopes_of_f and slopes_of_g:
        return Bounded(two_slopes.correlation(slopes_of_f, slopes_of_g, *moments))
    return two_fields.mean(Factor(f), Factor(g), covariance, first, second)


def averages(model: Model, replicate: int, threads: int) -> Averages:
    """`replicate` numbers the set of points, where any are sampled."""
    student, teacher = model.activation, teacher_activation(model)
    if student == teacher == "erf":
        return erf.ErfAverages(model.k, threads)
    if coefficients(student) and coefficients(teacher):
        return polynomials.Polynomials(coefficients(student), coefficients(teacher), model.k)
    of_student, of_teacher = smooth_pieces(student).two_slopes, smooth_pieces(teacher).two_slopes
    if of_student and of_teacher:
        return two_slopes.TwoSlopes(of_student, of_teacher, model.k)
    return General(student, teacher, model.k, replicate)
