"""The ODE and its fluctuations follow all that a schedule does."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

import sgdlimit as sl
from sgdlimit.problem import schedules
from sgdlimit.theory.drift.psi import Drift

from helpers import assert_mean

GAMMA, NOISE = 0.5, 0.1


def linear(schedule):
    return sl.Model(p=1, k=1, gamma=GAMMA, noise=NOISE, activation="linear", schedule=schedule)


def reference_risk(factor, edges):
    """The linear student's own equation, from the fixed start, with a stop at each of the edges."""

    def rate(alpha, risk):
        gamma = GAMMA * factor(alpha)
        return gamma * gamma * (risk + NOISE) - 2 * gamma * risk

    risk = [17 / 16]
    for begin, end in itertools.pairwise(edges):
        inside = np.nextafter(begin, end), np.nextafter(end, begin)
        risk = solve_ivp(rate, inside, risk, "DOP853", rtol=1e-13, atol=1e-15).y[:, -1]
    return risk[0]


@pytest.mark.parametrize(
    ("schedule", "factor", "edges"),
    [
        ("1+2*step(alpha-300)*step(320-alpha)", lambda a: 1 + 2 * (300 < a < 320), [300]),
        ("1+2*step(638*alpha-alpha^2-101760.75)", lambda a: 1 + 2 * (abs(a - 319) < 0.5), None),
        ("1+2*exp(-100*(alpha-319)^2)", lambda a: 1 + 2 * np.exp(-100 * (a - 319) ** 2), None),
        ("1+2/(1+1e4*(t/0.5-319)^2)", lambda a: 1 + 2 / (1 + 1e4 * (a - 319) ** 2), None),
        ("max(1, 3-4*abs(alpha-319))", lambda a: max(1, 3 - 4 * abs(a - 319)), None),
        (
            "1+tanh(50*alpha-15925)-tanh(50*alpha-15975)",
            lambda a: 1 + np.tanh(50 * a - 15925) - np.tanh(50 * a - 15975),
            None,
        ),
    ],
)
def test_a_narrow_pulse_is_not_missed(schedule, factor, edges):
    found = sl.integrate(linear(schedule), alpha=[320, 1e4])
    expected = reference_risk(factor, [0, *(edges or [318, 318.5, 319, 319.5]), 320])
    assert expected > 1.05 * found.risk[1]
    assert abs(found.risk[0] - expected) < found.solver_error < 1e-8


@given(st.floats(0, 6), st.floats(-6, -1), st.sampled_from(["step", "bump", "tent", "ratio"]))
def test_a_pulse_is_seen_wherever_it_lies(log_place, log_share, shape):
    place = 10**log_place
    gap = f"((alpha - {place})/{place * 10**log_share})"
    pulse = {
        "step": f"step(1 - {gap}^2)",
        "bump": f"exp(-{gap}^2)",
        "tent": f"relu(1 - abs({gap}))",
        "ratio": f"1/(1 + {gap}^2)",
    }
    assert schedules.peak(linear(f"1 + {pulse[shape]}"), 2e6) == pytest.approx(2, abs=1e-5)


def test_a_pulse_leaves_no_gap_in_the_solution():
    pulse = "0.01+step(alpha-500)*step(502-alpha)"
    model = sl.Model(p=1, k=1, gamma=1, noise=0.1, schedule=pulse)
    runs = sl.compare(model, d=1000, alpha=[0, 510, 1000], seeds=16)
    assert_mean(runs.risk.values[:, 1:], runs.risk_ode.values[1:])


def test_a_late_jump_is_no_divergence():
    keys = {"p": 2, "k": 1, "gamma": 1, "noise": 0.1}
    late = sl.integrate(sl.Model(**keys, schedule="step(t-1e5)"), t=1e5 + np.array([0, 1, 100]))
    assert np.isnan(late.diverged_at)
    np.testing.assert_allclose(late.Q, sl.integrate(sl.Model(**keys), t=[0, 1, 100]).Q, atol=1e-9)


def test_a_failure_of_the_solver_is_no_divergence(monkeypatch):
    psi = Drift.__call__
    monkeypatch.setattr(Drift, "__call__", lambda *x: psi(*x) * (np.nan if x[-1] > 1 else 1))
    with pytest.raises(
        ValueError, match=r"cannot get past t = 1 though .* not diverged: the line dw"
    ):
        sl.integrate(sl.Model(p=2, k=1, gamma=1), t=2)


@pytest.mark.parametrize("d", range(1000, 1004))
def test_a_schedule_needs_no_value_where_no_step_starts(d):
    model = sl.Model(p=2, k=1, gamma=0.7, schedule="(1-t)^0.9")
    assert sl.compare(model, d=d, t=1).error < 5 * model.dt(d) ** 0.5


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ("1-2*exp(-1e4*(alpha-100)^2)", r"is -.* at alpha = 99\.9"),
        ("sqrt(abs(alpha-70)-0.001)", "is nan at alpha = (69.9|70)"),
        ("2+sin(1e6*t)", "over 100,000 times"),
    ],
)
def test_a_schedule_that_fails_however_briefly_is_refused(schedule, message):
    with pytest.raises(ValueError, match=message):
        sl.integrate(linear(schedule), alpha=1000)


@pytest.mark.parametrize("engine", ["overlaps", "diffusion"])
def test_the_fluctuations_and_the_diffusion_follow_a_pulse(engine):
    model, d, alpha = linear("0.1+3*step(alpha-7)*step(7.1-alpha)"), 4000, [7.1, 10]
    runs = sl.compare(
        model, d=d, alpha=alpha, seeds=1000 if engine == "overlaps" else 40, engine=engine
    )
    gaps = (runs.M - runs.M_ode).values / np.sqrt(model.dt(d))
    assert_mean(gaps, 0)
    assert_mean(gaps**2, sl.fluctuations(model, alpha=alpha).M_std.values ** 2)


@pytest.mark.parametrize(("place", "width", "height"), [(1e5, 1e-5, 1e3), (1e7, 1, 2)])
def test_the_stated_error_covers_the_rounding_of_a_late_time(place, width, height):
    model = linear(f"1 + {height}*exp(-((alpha - {place})/{width})^2)")
    found = sl.integrate(model, alpha=place + 2 * width)
    edges = [-100, -8 * width, 0, 2 * width]
    expected = reference_risk(lambda since: 1 + height * np.exp(-((since / width) ** 2)), edges)
    assert abs(found.risk.item() - expected) < found.solver_error < expected / 100
