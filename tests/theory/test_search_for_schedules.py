"""The search finds a minimum whatever the scales, the start and the jumps, or else refuses."""

from dataclasses import replace

import numpy as np
import pytest

import sgdlimit as sl
from sgdlimit.theory.drift import many_states
from sgdlimit.theory.drift.psi import Drift
from sgdlimit.theory.odes import term_weights
from sgdlimit.theory.optimal_control import objective, sensitivities

RATES = {"schedule": (0, 2)}
ERF = sl.Model(p=1, k=1, gamma=1, noise=0.5)
LINEAR = replace(ERF, activation="linear")


def linear_risk(rates, alpha=4, noise=0.5):
    """The exact last risk of a linear student, for equal stages: R′ = −2γR + γ²(R + Δ)."""
    risk = 17 / 16
    for rate in rates:
        floor = rate * noise / (2 - rate)
        risk = floor + (risk - floor) * np.exp(-rate * (2 - rate) * alpha / len(rates))
    return risk


@pytest.fixture(scope="module")
def usual():
    """The best two rates for the erf student."""
    return sl.optimize(ERF, alpha=4, over={"schedule": (0, 5)}, pieces=2).schedule.value


@pytest.mark.parametrize("cost", ["risk*1e-9", "risk + 1000"])
def test_the_measures_scale_and_offset_do_not_matter(cost):
    model = replace(LINEAR, equations=f"cost = {cost}", measures="cost")
    best = sl.optimize(model, alpha=4, over=RATES, pieces=4, measure="cost")
    assert linear_risk(best.schedule.value) == pytest.approx(0.1849, abs=1e-5)


@pytest.mark.parametrize(("unit", "first", "bounds"), [(1e-9, 0, (0, 1)), (1e9, 1, (-1e50, 1e50))])
def test_a_parameters_unit_does_not_matter(unit, first, bounds, usual):
    model = replace(ERF, equations=f"dw = -gamma*c/{unit}*grad(loss, h)", parameters={"c": first})
    best = sl.optimize(model, alpha=4, over={"c": bounds}, pieces=2)
    np.testing.assert_allclose(best.parameters["c"].value / unit, usual, rtol=0.01)


def test_a_search_finds_the_dip_at_the_edge_of_a_plateau(usual):
    model = replace(ERF, equations="dw = -gamma*max(c - 30, 0)*grad(loss, h)", parameters={"c": 9})
    best = sl.optimize(model, alpha=4, over={"c": (0, 50)}, pieces=2)
    np.testing.assert_allclose(best.parameters["c"].value - 30, usual, rtol=0.02)


@pytest.mark.slow
def test_a_search_leaves_a_saddle_in_only_some_stages(usual):
    first = sl.Schedule(alpha=[0, 2], value=[1, 0])
    lines, over = "dw = -gamma*u*v*grad(loss, h)", dict.fromkeys("uv", (-2, 2))
    model = replace(ERF, equations=lines, parameters={"u": first, "v": first})
    best = sl.optimize(model, alpha=4, over=over, pieces=2).parameters
    np.testing.assert_allclose(best["u"].value * best["v"].value, usual, rtol=0.02)


@pytest.mark.slow
def test_a_search_leaves_a_saddle():
    model = replace(LINEAR, equations="dw = -gamma*u*v*grad(loss, h)", parameters={"u": 0, "v": 0})
    best = sl.optimize(model, alpha=4, over=dict.fromkeys("uv", (-1, 1)), pieces=2).parameters
    assert linear_risk(best["u"].value * best["v"].value) == pytest.approx(0.1875, abs=5e-5)


@pytest.mark.slow
def test_a_tiny_risk_is_followed_down():
    best = sl.optimize(replace(LINEAR, gamma=0.6, noise=0), alpha=20, over=RATES, pieces=2)
    risk = linear_risk(0.6 * best.schedule.value, 20, noise=0)
    assert risk == pytest.approx(17 / 16 * np.exp(-20), rel=0.01)


@pytest.mark.slow
def test_a_risk_that_is_lost_in_its_error_is_refused():
    with pytest.raises(ValueError, match="numerical error"):
        sl.optimize(replace(ERF, noise=0), alpha=300, over={"schedule": (0.5, 2)}, pieces=1)


@pytest.mark.slow
def test_a_jump_in_a_variable_that_the_schedule_moves():
    """The sensitivities do not see that a faster clock meets the jump sooner."""
    model = replace(ERF, equations="c(0) = 0; dc = schedule; decay = 0.3*step(c - 1)")

    (best,) = sl.optimize(model, alpha=2, over={"schedule": (0, 5)}, pieces=1).schedule.value
    below, at, above = (
        sl.integrate(replace(model, schedule=share * best), alpha=2).risk.item()
        for share in (0.98, 1, 1.02)
    )
    assert at < min(below, above)


def test_sensitivities_give_up_soon_on_a_jump_that_holds_the_solution(monkeypatch):
    held = sl.Model(p=1, k=1, gamma=2, equations="decay = step(Q[0, 0] - 0.6)")
    calls, rates = [], many_states.rates
    monkeypatch.setattr(many_states, "rates", lambda *x: calls.append(1) or rates(*x))
    drift = Drift(held, sl.Overlaps(0.59, 0.5), term_weights(held, "full"))
    with pytest.raises(sensitivities.SensitivityError):
        sensitivities.solve(drift, [sensitivities.NudgedTable(drift, np.ones(1))], np.zeros(1), 2)
    assert len(calls) < 10_000  # Its whole budget is over 60,000.


def test_a_wrong_gradient_is_noticed(usual, monkeypatch):
    right = sensitivities.carry_back
    monkeypatch.setattr(sensitivities, "carry_back", lambda *given: right(*given) + 0.01)
    best = sl.optimize(ERF, alpha=4, over={"schedule": (0, 5)}, pieces=2)
    np.testing.assert_allclose(best.schedule.value, usual, rtol=0.01)


@pytest.mark.slow
def test_sensitivities_that_take_too_many_steps_give_way_to_differences(usual, monkeypatch):
    monkeypatch.setattr(sensitivities, "MAX_STEPS", 1)
    best = sl.optimize(ERF, alpha=4, over={"schedule": (0, 5)}, pieces=2)
    np.testing.assert_allclose(best.schedule.value, usual, rtol=0.01)
    with pytest.raises(ValueError, match="too slow for 200 pieces"):
        sl.optimize(ERF, alpha=4, over=RATES, pieces=200)


def test_a_search_has_a_budget(monkeypatch):
    monkeypatch.setattr(objective, "MAX_STEPS", 10)
    with pytest.raises(ValueError, match="has not converged in 10 steps"):
        sl.optimize(ERF, alpha=4, over=RATES, pieces=2)
