"""The Gaussian averages of activations. A stated error must cover the true one, which comes from an
independent quadrature, from a closed form or from sampled steps."""

import itertools

import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import sgdlimit as sl
from sgdlimit.problem.activations.pieces import smooth_pieces
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.theory.means.step_means import step_method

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
    """Return a row of two weights for each unit."""
    return np.transpose([np.cos(angles), np.sin(angles)]) * np.reshape(lengths, (-1, 1))


def assert_covered(model, rows):
    """Assert that the stated errors of the drift and of the risk cover the true ones at these
    weights, and return both as shares of the sizes that they are errors of."""
    p, omega = model.p, rows @ rows.T
    start = sl.Overlaps(omega[:p, :p], omega[:p, p:], omega[p:, p:])
    Q, M, risk = plain_quadrature.drift_and_risk(model, rows)
    drift, at_start = sl.drift(model, start), sl.integrate(model, start, t=0)
    size = max(np.abs(Q).max(), omega.max(), 1)
    stated = drift.attrs.get("quadrature_error", 1e-9 * size)
    slack = 2e-12  # The other quadrature's own error.
    assert max(abs(drift.Q - Q).max(), abs(drift.M - M).max()) <= stated + slack * size
    assert abs(drift.M - M).max() < 1e-7 * size
    assert abs(at_start.risk - risk) <= at_start.risk_error + slack * risk
    scale = plain.ACTIVATIONS[model.activation][0](np.sqrt(omega.max()) + 3) ** 2 + risk + 1
    return stated / size, at_start.risk_error.item() / scale


@pytest.mark.parametrize(("student", "teacher"), PAIRS)
@pytest.mark.slow
@pytest.mark.usefixtures("no_closed_forms")
def test_errors_are_covered_at_any_norm_and_correlation(student, teacher):
    model = sl.Model(p=1, k=1, gamma=1, noise=0.1, activation=student, teacher_activation=teacher)
    for length, rho in itertools.product([0.01, 0.3, 1, 4, 30, 1000], [-0.4, 0.99, 1 - 1e-6, 1]):
        drift_error, risk_error = assert_covered(
            model, in_a_plane([length, 1.3 * length], [np.arccos(rho), 0])
        )
        assert drift_error < 2e-3
        assert risk_error < 1e-7


@pytest.mark.parametrize(("student", "teacher"), PAIRS)
@pytest.mark.slow
@pytest.mark.usefixtures("no_closed_forms")
def test_errors_are_covered_at_singular_overlaps(student, teacher):
    model = sl.Model(p=3, k=2, gamma=3, noise=0.1, activation=student, teacher_activation=teacher)
    for length, second in (0.1, 2.1), (1, 0.401), (1, 0.4), (20, 2.1):
        lengths = length * np.array([1.1, 0.7, 1, 1, 0.9])
        assert_covered(model, in_a_plane(lengths, [0.4, second, 0, 0, 1.3]))


@pytest.mark.parametrize(
    ("student", "teacher"),
    [("erf", "sign"), ("relu", "erf"), ("relu", "sign"), ("erf", "hermite2")],
)
def test_the_closed_forms_of_mixed_activations_cover_their_errors(student, teacher):
    model = sl.Model(p=3, k=2, gamma=3, noise=0.1, activation=student, teacher_activation=teacher)
    assert step_method(graph_of(model)) == "closed"
    for length, second in (0.1, 2.1), (1, 0.401), (1, 0.4), (20, 2.1):
        lengths = length * np.array([1.1, 0.7, 1, 1, 0.9])
        drift_error, _ = assert_covered(model, in_a_plane(lengths, [0.4, second, 0, 0, 1.3]))
        assert drift_error < 1e-6


@pytest.mark.parametrize(("student", "teacher"), [PAIRS[0], PAIRS[3], PAIRS[5], PAIRS[6]])
@pytest.mark.usefixtures("no_closed_forms")
def test_the_drift_at_full_rank_is_the_mean_of_sampled_steps(student, teacher):
    model = sl.Model(p=3, k=2, gamma=9, noise=0.1, activation=student, teacher_activation=teacher)
    against_plain.drift_and_risk(model, sl.Overlaps(*plain.overlaps(*weights(3, 2, 7))))


@pytest.mark.usefixtures("no_closed_forms")
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(seed=st.integers(0, 10**6), d=st.integers(2, 9), length=st.sampled_from([0.2, 1, 1.5, 8]))
@example(seed=743, d=5, length=1.5)  # Long weights, whose series converge slowly.
def test_erf_as_a_formula_against_its_closed_form(seed, d, length):
    start = sl.Overlaps(*plain.overlaps(*(length * w for w in weights(3, 2, d, seed=seed))))
    exact, general = (
        sl.drift(sl.Model(p=3, k=2, gamma=3, noise=0.1, activation=sigma), start)
        for sigma in ("erf", "erf(x/sqrt(2))")
    )
    assert abs(general.Q - exact.Q).max() < general.quadrature_error
    assert general.quadrature_error < (2e-5 if start.omega.max() < 3 else 1e-2)
    assert abs(general.M - exact.M).max() < 1e-9


def test_four_fields_of_abs_against_a_closed_form():
    """The teachers are independent of the students, so the mean falls into factors."""
    model = sl.Model(p=2, k=2, gamma=1, activation="abs(x)")
    start = sl.Overlaps([[1, 0.6], [0.6, 1]], np.zeros((2, 2)))
    drift = sl.drift(model, start, limit="variance")
    # E[s₁s₂ (T − S)²], where S is the students' mean of |λ| and T the teachers'.
    rho, size = 0.6, np.sqrt(2 / np.pi)
    signs = 2 / np.pi * np.arcsin(rho)
    signs_times_square = 2 / np.pi * (np.arcsin(rho) + rho * np.sqrt(1 - rho**2))
    teachers_term = signs * (1 + size**2) / 2
    expected = teachers_term - 2 * size * rho * size + (signs_times_square + rho) / 2
    assert drift.Q[0, 1] == pytest.approx(expected, abs=drift.quadrature_error)
    assert drift.quadrature_error < 1e-8


@pytest.mark.parametrize("activation", ["tanh", "relu", CLIPPED])
@pytest.mark.usefixtures("no_closed_forms")
def test_a_symmetric_start_gives_the_drift_of_one_that_is_nearly_so(activation):
    model = sl.Model(p=7, k=1, gamma=7, noise=0.1, activation=activation)
    for private in 0.5, 0:
        Q, M = 0.3 + private * np.eye(7), np.full((7, 1), 0.25)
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
    pieces = smooth_pieces(activation)
    np.testing.assert_allclose(pieces.jumps, jumps, atol=1e-12)
    np.testing.assert_allclose(pieces.slope_jumps, slope_jumps, atol=1e-12)
    assert pieces.two_slopes == two_slopes


def test_a_risk_does_not_depend_on_the_runs_beside_it():
    model = sl.Model(p=3, k=2, gamma=3, activation=CLIPPED)
    together = sl.simulate(model, d=8, t=[1, 30], seeds=12).risk
    assert sl.simulate(model, d=8, t=[30], seeds=[11]).risk.item() == together[-1, -1]
