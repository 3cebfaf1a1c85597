"""The closed form of one line's mean, against plain samples, plain integrals and known values."""

import itertools
import math

import numpy as np
import pytest
from numpy.polynomial import hermite_e
from scipy import integrate, special

from sgdlimit.problem.formulas.algebra import call
from sgdlimit.problem.formulas.tree import Symbol
from sgdlimit.theory.means.averages.polynomials import correlation
from sgdlimit.theory.means.closed_forms.tape import Tape

from against_samples import ClosedLine, check, check_random_line, loadings_of

SPELLINGS = {
    "a comparison of a product": "m = (h[0] + b[0])*z[0] < 0",
    "the perceptron's loss": "m = max(0, -(h[0] + b[0])*(z[0] - 1))",
    "leaky relu": "m = where(h[0] > 0, h[0], 0.1*h[0])*max(z[1], b[0]*z[1])",
    "a window": "m = where((h[0] > -1)*(h[0] < 1), z[0], h[1])",
    "hard tanh": "m = (min(max(h[0], -1), 1) - min(max(z[0], -b[0]), b[0]))^2*(abs(h[0]) < 1)",
    "thresholds on squares": "m = (h[0]^2 > 1)*h[0]*z[0] + ((z[1] - b[1])^2 < b[0] - 0.5)",
    "a reversed wedge": "m = sign(z[0]*(z[0] - b[0])*(z[0] + b[0]))*sign(h[0] + b[1])",
    "a classifier's error": "m = abs((sigmoid(h[0] + b[0]) >= 0.5) - (sigmoid(z[0]) > 0.5))",
    "a bump": "m = exp(-(h[0] - b[0])^2/(2*(1 + b[1]^2)) - z[0]*z[0])*h[1]*sign(z[1])",
    "exponentials": "m = (exp(z[0]/2) - exp(h[0]/2 + b[0]))*exp(h[0]/2)*h[1]",
    "a mixture's exponential loss": "y = 2*bernoulli(0.5) - 1; m = y*exp(-y*(h[0] + y*b[0])/2)",
    "flipped labels": "y = sign(z[0])*where(uniform() < 0.2, -1, 1); m = y*step(-y*h[0])",
    "a chance past its range": "m = (uniform() >= b[0])*h[0] + bernoulli(2*b[1])",
    "a squared hinge's slope": "e = relu(1 - sign(z[0])*(h[0] + b[0]))^2; m = grad(e, b)[0]",
    "Huber's loss": "r = h[0] - z[0]; m = where(abs(r) < 1, r^2/2, abs(r) - 0.5)",
    "a committee's vote": "m = sign(sign(z[0]) + sign(z[1]))*sign(h[0])",
    "max pooling": "m = max(h[0], h[1])*max(z[0], z[1])",
    "four dependent signs": "m = sign(h[0])*sign(z[0])*sign(h[0] - z[0])*sign(h[0] + z[0])",
    "a mask of what has no value": "m = where(b[0] > 0, sigma(h[0]/b[0])*sqrt(b[0]), h[1])",
    "a mask of -1e30": "m = max(where(bernoulli(0.5), h[0], -1e30), z[0])^2",
    "no clipping at all": "m = min(max(h[0] - z[0], -1e9), 1e9)^2",
}
UNREACHED = {
    "a uniform draw beside its own threshold": "u = uniform(); m = u*(u < 0.3)",
    "two thresholds of one uniform draw": "u = uniform(); m = (u > 0.1)*(u < 0.3)",
    "a chance that the fields could push past 1": "m = bernoulli(0.6 + sigma(z[0])/2)",
    "three signs with a mean": "m = sign(h[0] + b[0])*sign(h[1])*sign(z[0])",
    "a bump that could be a well": "m = exp(-b[0]*h[0]^2)",
    "a tail of an exponential": "m = exp(min(h[0], 0))",
    "a mean of no units": "kept = bernoulli([0.5, 0.5]); m = kept @ h/sum(kept)",
    "a high power of a sum": "m = sum(normal(40))^8",
    "a thousand signs": "m = prod(sign(normal(1000) + h[0]))",
}
FULL_RANK = (rows := loadings_of("full", np.random.default_rng(0))) @ rows.T


@pytest.mark.filterwarnings("ignore:(invalid value|divide by zero):RuntimeWarning:literal")
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_usual_spelling_is_closed_and_has_the_sampled_mean(name):
    line = ClosedLine(SPELLINGS[name])
    assert line.means is not None
    check(line, np.random.default_rng(0))


@pytest.mark.parametrize("name", UNREACHED)
def test_what_has_no_safe_closed_form_is_left(name):
    assert ClosedLine(UNREACHED[name]).means is None


@pytest.mark.parametrize(
    "numbers", [range(80), pytest.param(range(80, 1200), marks=pytest.mark.exhaustive)], ids=str
)
def test_random_lines_have_their_sampled_means(numbers):
    assert np.mean([check_random_line(number) for number in numbers]) > 0.5


def _mean(lines, omega, b=(0, 0)):
    """Return the closed mean of the line m, and its stated error."""
    (value,), (error,) = ClosedLine(lines, has_slopes=False)(omega, b)
    return value, error


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("m = step(h[0]) + 2*sign(h[0])^2 + 4*(h[0] >= 0)", 4),
        ("m = grad(relu(h[0] + b[0]), b)[0]", 0.5),
        ("m = (z[0] > z[1]) + 2*(z[0] <= z[1])", 2),
        ("m = sign(b[0]*z[0] + h[0])^2", 0),
        ("m = step(h[0] + b[1]) + 2*step(h[0] - b[1])", 1),
        ("m = categorical([-b[1], 1, 3]) @ [1, 4, 8]", 7),
    ],
)
def test_a_tie_or_a_negative_chance_counts_as_it_does_in_a_run(lines, expected):
    twin_teachers_and_no_students = np.kron([[0, 0], [0, 1]], np.ones((2, 2)))
    assert _mean(lines, twin_teachers_and_no_students, b=(0, 1e-30))[0] == pytest.approx(expected)


def test_states_with_other_fixed_signs_share_a_call():
    line = ClosedLine("m = min(abs(h[0]), b[0])^2 + step(h[0])", has_slopes=False)
    variances, thresholds = np.array(list(itertools.product([0, 1, 4], [-1e9, 0, 1e9]))).T
    state = {"b": np.array([thresholds, thresholds]), "Ω": np.eye(4).reshape(-1, 1) * variances}
    expected = np.select([thresholds < 0, thresholds > 0], [1e18, variances]) + (variances > 0) / 2
    np.testing.assert_allclose(line.means(state, len(variances)).value[0], expected, rtol=1e-14)


@pytest.mark.parametrize("scale", [1e-150, 1e140])
def test_a_mean_of_relus_scales_with_the_overlaps(scale):
    lines = "m = relu(h[0])*relu(z[0])*step(h[1])*step(z[1])"
    expected = scale * _mean(lines, FULL_RANK)[0]
    assert _mean(lines, scale * FULL_RANK)[0] == pytest.approx(expected, rel=1e-13, abs=0)


LARGE_SCALES = [1e2, 1e4, 1e8, 1e12, 1e16, 1e20, 1e40, 1e100]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("sigma(h[0])^2", lambda Q: 2 / np.pi * np.arctan(Q / np.sqrt(1 + 2 * Q))),
        ("exp(-h[0]^2/2)^2", lambda Q: (1 + 2 * Q) ** -0.5),
        ("exp(-h[0]^2/2)^2*h[0]^2", lambda Q: Q * (1 + 2 * Q) ** -1.5),
        ("exp(-(h[0] + b[0])^2/2)^2*h[0]", lambda Q: -2 * Q * _bump(Q) / (1 + 2 * Q)),
    ],
)
def test_erfs_of_one_field_keep_their_digits_at_any_scale(lines, expected):
    line = ClosedLine(f"m = {lines}", has_slopes=False)
    for Q in LARGE_SCALES:
        (value,), (error,) = line(Q * np.eye(4), b=(1, 0))
        assert abs(value - expected(Q)) <= error < 1e-13 * abs(value)


def _bump(Q):
    """Return the mean of exp(−(h + 1)²), for a field h of the variance Q."""
    return np.exp(-1 / (1 + 2 * Q)) / np.sqrt(1 + 2 * Q)


@pytest.mark.parametrize("ratio", [1, 0.3, -1.7, 11 / 3])
def test_the_stated_error_holds_for_erfs_of_long_parallel_fields(ratio):
    two_erfs, two_slopes, four_erfs = (
        ClosedLine(f"m = {lines}", has_slopes=False)
        for lines in (
            "sigma(h[0])*sigma(z[0])",
            "exp(-h[0]^2/2 - z[0]^2/2)",
            "prod(sigma(h)*sigma(z))",
        )
    )
    for Q in np.outer(LARGE_SCALES, [1, 1.1, np.pi]).ravel():
        omega = Q * np.outer(*[[1, 1, ratio, ratio]] * 2)
        root = np.sqrt(1 + Q + Q * ratio**2)
        for line, expected in (
            (two_erfs, np.arctan(Q * ratio / root) * 2 / np.pi),
            (two_slopes, 1 / root),
        ):
            (value,), (error,) = line(omega)
            assert abs(value - expected) <= error <= 1e-14 * (1 + Q) * abs(value)
        (value,), (error,) = four_erfs(omega)
        assert abs(value - 1) <= error + 10 / np.sqrt(Q)  # Its factors are ±1 outside a narrow gap.


@pytest.mark.parametrize("orders", [(1, 3), (4, 4), (5, 7), (8, 8)])
def test_hermite_polynomials_have_the_means_of_their_own_method(orders):
    f, g = (tuple(hermite_e.herme2poly(np.eye(n + 1)[n])) for n in orders)
    expected = correlation(f, g, FULL_RANK[0, 2], FULL_RANK[0, 0], FULL_RANK[2, 2])
    value, error = _mean("m = hermite({}, h[0])*hermite({}, z[0])".format(*orders), FULL_RANK)
    assert abs(value - expected) <= 2 * error <= 1e-9 * abs(expected)


def _mean_in_a_plane(function, degree, angles):
    """Return the mean of a homogeneous function of four unit fields at these angles in a plane. The
    integral over the direction is cut wherever a field, or h₀ − z₀, is 0."""
    zeros = [*(angles + np.pi / 2), (angles[0] + angles[2]) / 2]
    cuts = np.sort(np.mod([*zeros, *np.add(zeros, np.pi)], 2 * np.pi))
    widths = np.diff(cuts, append=cuts[0] + 2 * np.pi)[:, None]
    nodes, weights = np.polynomial.legendre.leggauss(24)
    fields = np.cos(cuts[:, None] + widths * (nodes + 1) / 2 - angles[:, None, None])
    radial = 2 ** (degree / 2) * math.gamma(1 + degree / 2)
    return radial * (function(*fields) * widths * weights).sum() / (4 * np.pi)


@pytest.mark.parametrize(
    ("lines", "function", "degree"),
    [
        ("h[0]*z[0] < 0", lambda h0, h1, z0, z1: h0 * z0 < 0, 0),
        ("prod(sign(h*z))", lambda *fields: np.sign(np.prod(fields, 0)), 0),
        (
            "relu(z[0])*relu(z[1])*prod(step(h))",
            lambda h0, h1, z0, z1: z0 * z1 * (np.min([h0, h1, z0, z1], 0) > 0),
            2,
        ),
        (
            "max(h[0], z[0])*step(h[0])*step(z[0])",
            lambda h0, h1, z0, z1: np.maximum(h0, z0) * (h0 > 0) * (z0 > 0),
            1,
        ),
    ],
)
def test_the_stated_error_holds_as_the_students_turn_into_their_teachers(lines, function, degree):
    line = ClosedLine(f"m = {lines}", has_slopes=False)
    for gap, apart in itertools.product([*10.0 ** -np.arange(13), 0], [1.1, 1e-4, 0, np.pi]):
        angles = np.array([gap, apart - 2 * gap, 0, apart])
        (value,), (error,) = line(np.cos(angles - angles[:, None]))
        if "max" in lines and np.cos(gap) == 1:  # These overlaps say that h₀ − z₀ is 0.
            error += gap
        assert abs(value - _mean_in_a_plane(function, degree, angles)) <= error + 1e-14 < 1e-6


def test_four_signs_are_an_integral_over_what_they_share():
    line, rng = ClosedLine("m = prod(sign(h*z))", has_slopes=False), np.random.default_rng(0)
    for shares in rng.standard_normal((20, 4)) * 10 ** rng.uniform(-1, 2, (20, 4)):

        def integrand(x, shares=shares):
            return special.erf(shares * x / np.sqrt(2)).prod() * np.exp(-x * x / 2)

        cuts = 10.0 ** np.arange(-3, 1)
        integral, _ = integrate.quad(integrand, 0, 10, points=cuts, epsabs=1e-13, epsrel=0)
        (value,), (error,) = line(np.outer(shares, shares) + np.eye(4))
        assert abs(value - np.sqrt(2 / np.pi) * integral) <= error < 2e-11


def _on_tape(name, *operands):
    symbols = [Symbol(f"x{place}") for place in range(len(operands))]
    tape = Tape([call(name, *symbols)])
    return tape(np.array([operands[symbols.index(x)] for x in tape.inputs]))[0]


ANGLES = np.array([x * (np.pi / 2 - y) for x in (1, -1) for y in (1e-9, 1e-5, 0.01, 0.5, 1, 1.57)])


def test_an_angle_keeps_its_digits_near_a_right_angle():
    np.testing.assert_allclose(_on_tape("angle", np.sin(ANGLES), np.cos(ANGLES)), ANGLES, 1e-15)


def test_two_signs_are_the_integral_of_their_density_over_the_correlation():
    def expected(h, k, angle):
        side = np.sign(angle)

        def density(x):  # At the correlation ±cos x, in a form that keeps its digits at a small x.
            return np.exp(
                -((h - side * k) ** 2) / (2 * np.sin(x) ** 2) - side * h * k / (1 + np.cos(x))
            )

        first = np.arctan2(np.cos(angle), abs(np.sin(angle)))
        cuts = np.geomspace(first, np.pi / 2, 12)[1:-1]
        integral, _ = integrate.quad(density, first, np.pi / 2, points=cuts, epsabs=1e-13, epsrel=0)
        return math.erf(h / 2**0.5) * math.erf(k / 2**0.5) + side * 2 / np.pi * integral

    means = [-3, -0.7, 0, 1e-6, 0.7, 0.70001, 8, 1e3]
    cases = [
        (*pair, x) for pair in itertools.combinations_with_replacement(means, 2) for x in ANGLES
    ]
    h, k, angles = np.array(cases).T
    actual = _on_tape("two_signs", h, k, np.sin(angles), np.cos(angles))
    np.testing.assert_allclose(actual, list(itertools.starmap(expected, cases)), 0, 3e-15)
