"""Jumps, kinks and narrow features that a variable or an overlap sets off."""

import numpy as np
import pytest
from scipy.integrate import quad, solve_ivp
from scipy.optimize import brentq

import sgdlimit as sl
from sgdlimit.problem import starts
from sgdlimit.theory.drift import flows
from sgdlimit.theory.drift.jacobian import Jacobian
from sgdlimit.theory.means import risk
from sgdlimit.theory.solving import trajectory

from helpers import assert_mean

START, RATE = sl.Overlaps(1, 0.3), 0.3
CLOCK = "c(0) = 0; dc = 1; "
BIASES = "b(0) = [0.3, -0.2]; f = mean(sigma(h + b)); "


def model(equations, **keys):
    return sl.Model(**{"p": 1, "k": 1, "gamma": 1} | keys, equations=equations)


def linear(equations, **keys):
    """Its M follows dM/dα = γ(1 − M) − decay·M."""
    return model(equations, gamma=RATE, activation="linear", **keys)


PULSES = {
    "step(x)*step(1 - x)": lambda x: 1.0 * (0 < x < 1),
    "x*(1 - x)/abs(x*(1 - x)) + 1": lambda x: 2.0 * (0 < x < 1),
    "relu(x)*relu(1 - x)": lambda x: max(x, 0) * max(1 - x, 0),
    "max(0, 1 - abs(x))": lambda x: max(0, 1 - abs(x)),
    "exp(-x^2)": lambda x: np.exp(-x * x),
    "x^2*exp(-x*x)": lambda x: x * x * np.exp(-x * x),
    "sigmoid(x)*sigmoid(-x)": lambda x: 1 / (2 + 2 * np.cosh(x)),
    "step(1 - x*x)": lambda x: 1.0 * (abs(x) < 1),
}


@pytest.mark.parametrize("seed", range(2 * len(PULSES)))
def test_a_narrow_feature_in_an_overlap_is_not_missed(seed):
    """The feature slows M down by a known share of its speed, which delays it by a known time."""
    draws, (formula, pulse) = np.random.default_rng(seed), list(PULSES.items())[seed % len(PULSES)]
    at, width, depth = draws.uniform(0.35, 0.55), 10 ** draws.uniform(-5, -3), 0.45
    lines = f"m = M[0, 0]; x = (m - {at})/{width}; decay = {depth}*({formula})*gamma*(1 - m)/m"

    def delay(x):
        return width * (1 / (1 - depth * pulse(x)) - 1) / (RATE * (1 - at - width * x))

    late = quad(delay, -40, 40, points=[-1, 0, 1], epsabs=1e-14, limit=200)[0]
    ode = sl.integrate(linear(lines), START, alpha=[3])
    assert late > 1000 * ode.solver_error
    assert abs(ode.M.item() - (1 - 0.7 * np.exp(-RATE * (3 - late)))) < ode.solver_error < 1e-8


@pytest.mark.parametrize("scale", [1, pytest.param(1e-6, marks=pytest.mark.slow)])
def test_a_pulse_that_a_variable_sets_off(scale):
    lines = f"c(0) = 0; dc = {scale}; decay = 50*step(c/{scale} - 1)*step(1.01 - c/{scale})"
    M = 0.3
    for length, decay in (1, 0), (0.01, 50), (0.99, 0):
        rest = RATE / (RATE + decay)
        M = rest + (M - rest) * np.exp(-(RATE + decay) * length)
    ode = sl.integrate(linear(lines), START, alpha=[2])
    assert abs(ode.M.item() - M) < ode.overlap_error < 1e-5
    assert abs(ode.c.item() - 2 * scale) < ode.c_error < 1e-5 * scale


def test_the_solution_slides_along_a_jump_and_leaves_it():
    """Q is held at 0.6 while the decay that it takes is from 0 to 1, and M feels that decay."""
    lines, start = "decay = step(Q[0, 0] - 0.6)", sl.Overlaps(0.6, 0.7)
    keys = {"gamma": 0.5, "activation": "linear", "schedule": "1 + alpha"}

    def needed(alpha, M):
        g = 0.5 * (1 + alpha)
        return (2 * g * (M - 0.6) + g * g * (1.6 - 2 * M)) / 1.2

    def rates(alpha, y):
        (Q, M), g = y, 0.5 * (1 + alpha)
        decay = min(needed(alpha, M), 1) if Q < 0.6 + 1e-12 else 1
        return [2 * g * (M - Q) + g * g * (1 - 2 * M + Q) - 2 * decay * Q, g * (1 - M) - decay * M]

    options = {"rtol": 1e-13, "atol": 1e-14, "method": "DOP853", "dense_output": True}
    held = solve_ivp(
        lambda t, M: 0.5 * (1 + t) * (1 - M) - needed(t, M) * M, (0, 4), [0.7], **options
    )
    leaves = brentq(lambda t: needed(t, held.sol(t)[0]) - 1, 0, 4, xtol=1e-14)
    free = solve_ivp(rates, (leaves, 4), [0.6 + 2e-12, held.sol(leaves)[0]], **options)
    ode = sl.integrate(model(lines, **keys), start, alpha=[leaves / 2, 4])
    expected = [[0.6, held.sol(leaves / 2)[0]], free.y[:, -1]]
    assert free.y[0, -1] > 0.7
    assert np.abs(np.hstack([ode.Q[:, 0], ode.M[:, 0]]) - expected).max() < ode.solver_error < 1e-8


def test_sliding_mixes_the_two_sides_steps_and_not_their_rates():
    """The variance term is a square of the rate, so a rate in between would give another M."""
    switched = model(
        "dw = -gamma*(1 + 3*step(0.7 - Q[0, 0]))*grad(loss, h); decay = 0.2", noise=0.1
    )
    both = sl.compare(switched, d=10**5, alpha=[2], seeds=32)
    assert both.Q_ode.item() == pytest.approx(0.7, abs=1e-9)
    assert_mean(both.M.values, both.M_ode.values)


@pytest.mark.slow
@pytest.mark.parametrize(
    "penalty",
    [
        "grad(0.5*sum(abs(b)), b)",
        "0.5*b/sqrt(b^2)",
        "grad(0.5*sqrt(sum(b^2)), b)",
    ],
)
def test_a_penalty_holds_the_biases_at_zero(penalty):
    penalised = model(f"{BIASES} db = -grad(loss, b) - {penalty}", p=2)
    both = sl.compare(penalised, d=10**5, alpha=[3], seeds=32)
    assert np.abs(both.b_ode).max() < 1e-6
    assert both.risk_ode.item() == pytest.approx(0.103, abs=5e-4)
    assert_mean(both.M.values, both.M_ode.values)


@pytest.mark.slow
def test_a_steep_penalty_is_stiff_and_no_chain_of_events():
    steep = model(f"{BIASES} db = -grad(loss, b) - 0.5*tanh(1e6*b)", p=2)
    drift = flows.drift_for_ode(steep, starts.resolve(sl.Start("fixed"), steep), "full")
    for each in drift, drift.with_one_scramble():
        last = each.entries.unpack(trajectory.states_at(each, np.array([1.5]), looser=3).values)
        assert np.abs(last["b"]).max() < 1e-6
        assert risk.risk(steep, np.eye(1), last).value.item() == pytest.approx(0.103, abs=5e-4)


def test_a_jump_that_holds_the_start():
    pinned = model("decay = sign(Q[0, 0] - 1)")
    assert np.abs(sl.integrate(pinned, START, alpha=[1, 3]).Q - 1).max() < 1e-10
    assert abs(sl.drift(pinned, START).Q.item()) < 1e-10
    point = sl.fixed_point(pinned, START)
    assert np.abs([point.Q.item() - 1, point.M.item() - 1]).max() < 1e-5
    assert point.sizes["mode"] == 1
    assert point.eigenvalue.real < 0


def test_a_variable_with_no_noise_stays_exactly_on_its_jump():
    """There sign(c) is 0, though it is 1 or −1 on either side."""
    ode = sl.integrate(linear("c(0) = 0; dc = -sign(c); decay = sign(c)^2"), START, alpha=[1])
    assert abs(ode.M.item() - (1 - 0.7 * np.exp(-RATE))) < ode.solver_error


@pytest.mark.parametrize(
    ("equations", "keys"),
    [
        ("decay = -2*step(M[0, 0] - 0.4)", {"activation": "linear", "gamma": RATE}),
        ("decay = step(Q[0, 0]^2 + M[0, 0]^2 - 0.6)", {}),
        ("decay = Q[0, 0] - 1", {}),
        pytest.param(
            "v(0) = 1e-8; dv = 1e-6*sum(u^2); u = grad(loss, h); dw = -gamma*u/sqrt(1e6*v)",
            {"gamma": 0.5, "activation": "relu"},
            marks=pytest.mark.slow,
        ),
        ("v(0) = 1e6; dv = 1e6*loss; decay = v/1e7", {}),
    ],
    ids=["crossing", "sliding", "an overlap", "a tiny variable", "a huge variable"],
)
def test_runs_have_the_predicted_spread(equations, keys):
    tried, d = model(equations, **keys), 8000
    both = sl.compare(tried, d=d, alpha=[1.2], seeds=512)
    law = sl.fluctuations(tried, alpha=[1.2])
    for name in {"Q", "M", "v"} & set(both):
        squares = (both[name] - both[f"{name}_ode"]).values ** 2 / tried.dt(d)
        assert_mean(squares, law[f"{name}_std"].values ** 2)


def test_a_line_that_reads_an_overlap_has_a_fixed_point_and_a_diffusion():
    soft = model("decay = Q[0, 0] - 1")
    assert sl.fixed_point(soft, START).M.item() == pytest.approx(1, abs=1e-6)
    paths = sl.compare(soft, d=10**10, alpha=[1], engine="diffusion")
    assert paths.error < 1e-4


@pytest.mark.parametrize(
    ("equations", "message"),
    [
        ("b(0) = 0; db = normal() + sign(b); decay = b", r"db = normal.*noise decides"),
        ("b(0) = 0; db = normal(); decay = step(b)", r"decay = step\(b\).*noise decides"),
        ("b(0) = 1; db = -1/b; decay = b", r"db = -1/b changes too abruptly"),
        ("b(0) = 1; db = -z1^2/b; decay = b", r"line db = .*changes too abruptly"),
        ("b(0) = 1; db = -tanh(z1)^2*3/b; decay = b", r"line db = .*without bound"),
        ("b(0) = 1; db = -1; decay = sqrt(b)", r"decay = sqrt\(b\) has no value"),
        (CLOCK + "decay = 1000*sin(1e7*c)", r"budget of [\d,]+ steps: the line decay"),
        (
            "b(0) = [0.1, 0.1]; db = normal(2) - sign(b); decay = step(b[0])*step(b[1])",
            "slides along it and another",
        ),
        ("v(0) = 1e31; dv = 1", "larger unit"),
    ],
)
def test_an_ode_that_cannot_be_solved_names_its_line(equations, message):
    with pytest.raises(ValueError, match=message):
        sl.integrate(model(equations), alpha=[2])


@pytest.mark.parametrize(
    "decay", ["sign(Q[0, 0] - 0.5)", "-0.2*exp(-((M[0, 0] - 0.4)/0.0001)^2)"], ids=["jump", "pulse"]
)
def test_the_diffusion_refuses_what_its_steps_would_miss(decay):
    with pytest.raises(ValueError, match=r"changes abruptly.*in the line decay.*exact engine"):
        sl.simulate(model(f"decay = {decay}"), d=10**6, alpha=[2], engine="diffusion")


def test_a_refusal_names_the_line_with_the_jump_and_not_one_that_only_reads_its_variable():
    lines = "b(0) = 0; db = z1 - sign(b); dw = -gamma*grad(loss, h)/sqrt(1 + b^2)"
    with pytest.raises(ValueError, match="in the line db"):
        sl.simulate(model(lines), d=10**6, alpha=[2], engine="diffusion")


def test_the_diffusion_refuses_steps_that_would_be_too_many():
    with pytest.raises(ValueError, match="far too many steps"):
        sl.simulate(model("decay = 1e6*(Q[0, 0] - 1)"), START, d=10**15, t=[2], engine="diffusion")


def test_a_measure_that_jumps_where_the_solution_slides_says_so():
    lines = "decay = sign(Q[0, 0] - 1); is_long = step(Q[0, 0] - 1)"
    ode = sl.integrate(model(lines, measures=["is_long"]), START, alpha=[1])
    assert ode.is_long_error >= 1
    assert ode.risk_error < 1e-8


def test_fluctuations_beside_a_variable_that_waits_on_its_jump():
    waiting = linear("c(0) = 0; dc = step(alpha - 5); decay = step(c)")
    expected = sl.fluctuations(sl.Model(p=1, k=1, gamma=RATE, activation="linear"), alpha=[1])
    np.testing.assert_allclose(sl.fluctuations(waiting, alpha=[1]).M_std, expected.M_std, rtol=0.01)


@pytest.mark.parametrize(
    ("first", "dc"),
    [(1e-30, "step(b) - step(b - 2e-30)"), (1e-200, "step(b)")],
    ids=["between two jumps", "a tiny switch"],
)
def test_the_jacobian_is_right_where_no_short_step_keeps_a_switchs_sign(first, dc):
    stepped = model(f"b(0) = {first}; db = 1 - b + Q[0, 0]; c(0) = 0; dc = {dc}")
    drift = flows.drift_for_ode(stepped, starts.resolve(START, stepped), "full")
    b = drift.entries.overlap_count + drift.entries.variable_places["b"][0]
    jacobian = Jacobian(drift)(drift.start)
    np.testing.assert_allclose(jacobian[b, [0, b]], [1, -1], rtol=1e-6)


@pytest.mark.parametrize(("activation", "is_sampled"), [("sigma", False), ("tanh", True)])
def test_a_line_with_no_value_is_put_down_to_sampling_only_if_there_is_some(activation, is_sampled):
    lines = f"b(0) = 1; db = -1; decay = sqrt(b); f = mean({activation}(h + b))"
    with pytest.raises(ValueError, match="has no value there") as refusal:
        sl.integrate(sl.Model(p=1, k=1, gamma=1, equations=lines), alpha=2)
    assert ("is sampled" in str(refusal.value)) == is_sampled
