"""The predicted fluctuations and single fixed points, against closed forms and against SGD."""

import numpy as np
import pytest
from scipy import stats

import sgdlimit as sl

from helpers import SIGMAS, assert_mean

# At the teacher, as γ_eff → 0, only the student's length moves: M - 1 is an Ornstein-Uhlenbeck
# process with the rate E[σ′(λ)² λ²] and the noise Δ times that, and Q - 1 is twice it.
ALIGNED = sl.Model(p=1, k=1, gamma=1e-9, noise=0.3), sl.Overlaps(1, 1)
RATE = 2 / np.pi / 3**1.5


def test_against_a_closed_form():
    t = np.array([0, 0.1, 1, 1, 5, 40])
    found, exact = sl.fluctuations(*ALIGNED, t=t), np.sqrt(0.3 / 2 * (1 - np.exp(-2 * RATE * t)))
    assert found.std_relative_error < 5e-3
    atol = SIGMAS * found.std_relative_error.item() * exact[-1]
    np.testing.assert_allclose(found.M_std[:, 0, 0], exact, rtol=0, atol=atol)
    np.testing.assert_allclose(found.Q_std[:, 0, 0], 2 * exact, rtol=0, atol=2 * atol)
    np.testing.assert_allclose(found.risk_std, 0, atol=1e-4)  # The risk is at its minimum.


def test_the_distance_at_one_time_is_half_normal():
    found = sl.fluctuations(*ALIGNED, t=3)
    law = stats.halfnorm(scale=found.Q_std.item())
    assert found.distance_mean.item() == pytest.approx(law.mean(), abs=SIGMAS * law.std() / 2**7.5)
    assert found.identical(sl.fluctuations(*ALIGNED, t=3))


@pytest.mark.parametrize("records", [2, 65])
def test_the_error_over_a_short_time_is_that_of_a_brownian_path(records):
    """The largest |W| up to time 1 has the mean √(π/2), and a known law. The prediction's grid
    leaves it within 1%."""
    found = sl.fluctuations(*ALIGNED, t=np.linspace(0, 1e-3, records))
    scale, odd = found.Q_std[-1].item(), np.arange(1, 40, 2)[:, None]
    assert found.error_mean.item() / scale == pytest.approx(np.sqrt(np.pi / 2), rel=0.01)
    x = found.error_quantile.values / scale
    terms = (-1) ** (odd // 2) / odd * np.exp(-((np.pi * odd / x) ** 2) / 8)
    np.testing.assert_allclose(4 / np.pi * terms.sum(axis=0), found["quantile"], atol=0.015)


def test_sgd_has_the_predicted_spread_from_a_singular_start():
    model, d = sl.Model(p=3, k=2, gamma=6, noise=0.1), 16_000
    runs = sl.compare(model, "span", d=d, t=[0.5, 3], seeds=1024)
    found = sl.fluctuations(model, "span", t=runs.time)
    for name in "Q", "M", "risk":
        squares = (runs[name] - runs[f"{name}_ode"]).values ** 2 / model.dt(d)
        assert_mean(squares, found[f"{name}_std"].values ** 2)


def test_the_required_dimension_keeps_95_percent_of_runs_close_at_every_step():
    model = sl.Model(p=2, k=1, gamma=4, noise=0.1)
    d = sl.required_dimension(model, horizon=1, error=0.02)
    every_step = np.arange(1 / model.dt(d)) * model.dt(d)
    assert len(every_step) > 500
    errors = sl.compare(model, d=d, t=every_step, seeds=2000).error.values
    assert_mean(1.0 * (errors < 0.02), 0.95)


@pytest.mark.parametrize("K", [2, 3, 5])
def test_the_symmetric_plateau_and_its_eigenvalue(K):
    model, near = (
        sl.Model(p=K, k=K, gamma=1),
        sl.Overlaps(np.full((K, K), 0.3), np.full((K, K), 0.2)),
    )
    found = sl.fixed_point(model, near, limit="gradient_flow")
    np.testing.assert_allclose(found.Q, 1 / (2 * K - 1), rtol=1e-6)
    np.testing.assert_allclose(found.M, (K * (2 * K - 1)) ** -0.5, rtol=1e-6)
    assert found.risk == pytest.approx(1 / (3 * K) - 2 / np.pi * np.arcsin(1 / (2 * K)))
    assert found.eigenvalue[0] == pytest.approx(2 / np.pi / np.sqrt(2 * K - 1) / (2 * K + 1) ** 1.5)


def test_the_fixed_point_on_a_continuum_is_the_guesss_own():
    """Every state whose students' mean is the teacher is a zero of the linear model's ψ."""
    model = sl.Model(p=2, k=1, gamma=1, activation="linear")
    rows = np.array([[1.2, 0.5], [0.8, -0.5], [1, 0]])
    omega = rows @ rows.T
    for offset in 1e-3, 0.03, 0.1:
        found = sl.fixed_point(model, sl.Overlaps(omega[:2, :2] + offset, omega[:2, 2:]))
        np.testing.assert_allclose(found.Q, omega[:2, :2], atol=offset)


def test_a_fixed_point_is_where_the_ode_ends_and_loses_stability_at_the_known_rate():
    model = sl.Model(p=2, k=2, gamma=2, noise=0.01)
    found = sl.fixed_point(model, sl.Overlaps(np.eye(2), np.eye(2)))
    np.testing.assert_allclose(found.Q, sl.integrate(model, t=3000).Q[0], atol=1e-9)
    edge = sl.fixed_point(sl.Model(p=1, k=1, gamma=np.pi * np.sqrt(5 / 3)), sl.Overlaps(1, 1))
    assert abs(edge.eigenvalue[0]) < 1e-8


def test_too_large_a_prediction_is_refused():
    with pytest.raises(ValueError, match="at most 1000 distinct entries"):
        sl.fluctuations(sl.Model(p=64, k=4, gamma=1), t=1)
    with pytest.raises(ValueError, match="the limit is one"):
        sl.fluctuations(sl.Model(p=4, k=4, gamma=1), t=1e9)
