"""Each stated error covers the true one, which comes from another quadrature."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sgdlimit as sl
from sgdlimit.problem.activations.pieces import smooth_pieces

import against_plain
import plain
import plain_quadrature
from helpers import weights

pytestmark = pytest.mark.filterwarnings("ignore:the numerical error")

CLIPPED, LEAKY, STEPPED = "max(-1, min(x, 0.7))", "max(x, 0.2*x)", "x + step(x - 0.3)"
PAIRS = [
    ("tanh", "tanh"),
    ("erf", "sign"),
    ("softplus", "gelu"),
    ("relu", "relu"),
    ("relu", "sign"),
    (LEAKY, "abs(x)"),
    (CLIPPED, CLIPPED),
    (STEPPED, STEPPED),
    ("hermite2", "sigmoid"),
    ("hermite4", "hermite3"),
    ("erf", "erf"),
]


def in_a_plane(lengths, angles):
    return np.transpose([np.cos(angles), np.sin(angles)]) * np.reshape(lengths, (-1, 1))


def assert_covered(model, rows):
    """Returns the stated errors, over the size of what they are errors of."""
    p, omega = model.p, rows @ rows.T
    start = sl.Overlaps(omega[:p, :p], omega[:p, p:], omega[p:, p:])
    Q, M, risk = plain_quadrature.drift_and_risk(model, rows)
    found, at_start = sl.drift(model, start), sl.integrate(model, start, t=0)
    size = max(np.abs(Q).max(), omega.max(), 1)
    stated = found.attrs.get("quadrature_error", 1e-9 * size)
    slack = 2e-12  # The other quadrature's own error.
    assert max(abs(found.Q - Q).max(), abs(found.M - M).max()) <= stated + slack * size
    assert abs(found.M - M).max() < 1e-7 * size
    assert abs(at_start.risk - risk) <= at_start.risk_error + slack * risk
    scale = plain.ACTIVATIONS[model.activation][0](np.sqrt(omega.max()) + 3) ** 2 + risk + 1
    return stated / size, at_start.risk_error.item() / scale


@pytest.mark.parametrize(("student", "teacher"), PAIRS)
@pytest.mark.slow
def test_over_norms_and_correlations(student, teacher):
    model = sl.Model(p=1, k=1, gamma=1, noise=0.1, activation=student, teacher_activation=teacher)
    for length, rho in itertools.product([0.01, 0.3, 1, 4, 30, 1000], [-0.4, 0.99, 1 - 1e-6, 1]):
        of_drift, of_risk = assert_covered(
            model, in_a_plane([length, 1.3 * length], [np.arccos(rho), 0])
        )
        assert of_drift < 2e-3
        assert of_risk < 1e-7


@pytest.mark.parametrize(("student", "teacher"), PAIRS)
@pytest.mark.slow
def test_at_a_singular_omega(student, teacher):
    model = sl.Model(p=3, k=2, gamma=3, noise=0.1, activation=student, teacher_activation=teacher)
    for length, second in (0.1, 2.1), (1, 0.401), (1, 0.4), (20, 2.1):
        lengths = length * np.array([1.1, 0.7, 1, 1, 0.9])
        assert_covered(model, in_a_plane(lengths, [0.4, second, 0, 0, 1.3]))


@pytest.mark.parametrize(("student", "teacher"), [PAIRS[0], PAIRS[3], PAIRS[5], PAIRS[6]])
def test_at_full_rank_against_plain_steps(student, teacher):
    model = sl.Model(p=3, k=2, gamma=9, noise=0.1, activation=student, teacher_activation=teacher)
    against_plain.drift_and_risk(model, sl.Overlaps(*plain.overlaps(*weights(3, 2, 7))))


@given(seed=st.integers(0, 10**6), d=st.integers(2, 9), length=st.sampled_from([0.2, 1, 1.5, 8]))
def test_erf_as_a_formula_against_its_closed_form(seed, d, length):
    start = sl.Overlaps(*plain.overlaps(*(length * w for w in weights(3, 2, d, seed=seed))))
    exact, found = (
        sl.drift(sl.Model(p=3, k=2, gamma=3, noise=0.1, activation=each), start)
        for each in ("erf", "erf(x/sqrt(2))")
    )
    assert abs(found.Q - exact.Q).max() < found.quadrature_error
    assert found.quadrature_error < (2e-5 if start.omega.max() < 3 else 1e-2)
    assert abs(found.M - exact.M).max() < 1e-9


def test_four_fields_of_abs_against_a_closed_form():
    """The teachers are independent of the students, so the mean falls into factors."""
    model = sl.Model(p=2, k=2, gamma=1, activation="abs(x)")
    start = sl.Overlaps([[1, 0.6], [0.6, 1]], np.zeros((2, 2)))
    found = sl.drift(model, start, limit="variance")
    # E[s₁s₂ (T − S)²], where S is the students' mean of |λ| and T the teachers'.
    rho, size = 0.6, np.sqrt(2 / np.pi)
    signs = 2 / np.pi * np.arcsin(rho)
    signs_times_square = 2 / np.pi * (np.arcsin(rho) + rho * np.sqrt(1 - rho**2))
    of_teachers = signs * (1 + size**2) / 2
    expected = of_teachers - 2 * size * rho * size + (signs_times_square + rho) / 2
    assert found.Q[0, 1] == pytest.approx(expected, abs=found.quadrature_error)
    assert found.quadrature_error < 1e-8


@pytest.mark.parametrize("activation", ["tanh", "relu", CLIPPED])
def test_a_symmetric_start_gives_the_drift_of_one_that_is_nearly_so(activation):
    model = sl.Model(p=7, k=1, gamma=7, noise=0.1, activation=activation)
    for own in 0.5, 0:
        Q, M = 0.3 + own * np.eye(7), np.full((7, 1), 0.25)
        reduced = sl.drift(model, sl.Overlaps(Q, M))
        whole = sl.drift(model, sl.Overlaps(Q, M + 1e-13 * np.arange(7)[:, None]))
        allowed = reduced.quadrature_error + whole.quadrature_error
        assert abs(reduced.Q - whole.Q).max() < allowed < 0.02
        assert np.ptp(reduced.M.values) == 0


@pytest.mark.parametrize(
    ("activation", "jumps", "slope_jumps", "two_slopes"),
    [
        ("tanh", [], [], None),
        ("sign", [0], [], None),
        (CLIPPED, [], [-1, 0.7], None),
        (STEPPED, [0.3], [], None),
        (LEAKY, [], [0], (0.2, 1)),
    ],
)
def test_jumps_and_kinks_are_found(activation, jumps, slope_jumps, two_slopes):
    found = smooth_pieces(activation)
    np.testing.assert_allclose(found.jumps, jumps, atol=1e-12)
    np.testing.assert_allclose(found.slope_jumps, slope_jumps, atol=1e-12)
    assert found.two_slopes == two_slopes


def test_a_risk_does_not_depend_on_the_runs_beside_it():
    model = sl.Model(p=3, k=2, gamma=3, activation=CLIPPED)
    together = sl.simulate(model, d=8, t=[1, 30], seeds=12).risk
    assert sl.simulate(model, d=8, t=[30], seeds=[11]).risk.item() == together[-1, -1]
