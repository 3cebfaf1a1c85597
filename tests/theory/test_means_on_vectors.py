"""The drift and the measures of steps on vectors, against closed forms and against twins that take
another road through the theory."""

import numpy as np
import pytest

import sgdlimit as sl
from sgdlimit.problem.keys import time_of_alpha
from sgdlimit.theory.drift import flows
from sgdlimit.theory.means import recognition, risk
from sgdlimit.theory.means.step_means import step_integrand

pytestmark = pytest.mark.filterwarnings("ignore:the numerical error")

SPECTRUM = {"spectrum": [0.5, 2]}
PENALTY = "loss = (y - f)^2/2 + 0.2*sum(norm2)"


def start_in(dimensions, p=2, k=2):
    """Return random overlaps, which are singular if `dimensions` is below p + k."""
    rows = np.random.default_rng(dimensions).normal(size=(p + k, dimensions))
    omega = rows @ rows.T / dimensions
    return sl.Overlaps(omega[:p, :p], omega[:p, p:], omega[p:, p:])


def model(equations=None, **keys):
    return sl.Model(**{"p": 2, "k": 2, "gamma": 0.7} | keys, equations=equations)


def rates_in_alpha(model, start="fixed"):
    """Return the rates of the rows [Q M], and their stated error."""
    drift, factor = sl.drift(model, start), time_of_alpha(model)
    return factor * np.hstack([drift.Q, drift.M]), factor * drift.attrs.get("quadrature_error", 0)


@pytest.mark.parametrize("dimensions", [2, 3, 9])
@pytest.mark.parametrize("keys", [{}, {"batch": 3, "momentum": 0.5}])
@pytest.mark.usefixtures("with_and_without_closed_forms")
def test_sangers_rule_has_its_exact_drift(dimensions, keys):
    lines = """x = ([2, 1] * normal(k)) @ W_star + input(); risk = -sum(h^2)
               dW = gamma * (outer(h, x) - tril(outer(h, h)) @ W)"""
    start = start_in(dimensions)
    omega, rate = start.omega, 0.7 / (1.5 if keys else 1)
    with_h = (omega + omega[:, 2:] * [4, 1] @ omega[2:])[:2]  # The mean of h times each field.
    expected = rate * (with_h - np.tril(with_h[:, :2]) @ omega[:2])
    expected[:, :2] += expected[:, :2].T + rate**2 * with_h[:, :2]
    rates, error = rates_in_alpha(model(lines, **keys), start)
    assert np.abs(rates - expected).max() <= error < 1e-11


@pytest.mark.parametrize(
    ("keys", "start"),
    [
        (SPECTRUM, "fixed"),
        ({"spherical": True, "p": 1, "k": 1, "activation": "relu"}, sl.Overlaps(1, 0.3)),
        ({}, start_in(2)),
    ],
)
@pytest.mark.usefixtures("with_and_without_closed_forms")
def test_a_mean_gradient_over_three_inputs_is_a_batch(keys, start):
    lines = """x = input(3); gaps = mean(sigma(z), axis=1) - mean(sigma(h), axis=1)
               loss = mean(gaps^2)/2"""
    rates, error = rates_in_alpha(model(lines, **keys), start)
    by_sample, _ = rates_in_alpha(model(batch=3, **keys), start)
    assert np.abs(rates - 3 * by_sample).max() <= error < 2e-3


@pytest.mark.usefixtures("with_and_without_closed_forms")
def test_an_input_whose_fields_are_not_read_only_adds_variance():
    lines = "dW = 0.3*gamma*input(p) - gamma*grad(loss, W)"
    assert not recognition.has_factored_step(model(lines))
    assert step_integrand(model(lines)).dimensions == 4
    rates, error = rates_in_alpha(model(lines))
    expected = rates_in_alpha(model())[0] + 0.21**2 * np.eye(2, 4)
    assert np.abs(rates - expected).max() <= error < 1e-3


def test_a_step_along_the_rows_keeps_the_closed_forms():
    A, start = np.array([[0.1, -0.4, 0.3, 0], [0.7, 0.2, -0.5, 0.6]]), start_in(9)
    lines = "dW = gamma*(B @ W + C @ W_star - grad(loss, W))"
    moved = model(lines, parameters={"B": A[:, :2].tolist(), "C": A[:, 2:].tolist()})
    assert recognition.has_closed_drift(moved)
    expected = 0.7 * A @ start.omega
    expected[:, :2] += expected[:, :2].T
    gap = rates_in_alpha(moved, start)[0] - rates_in_alpha(model(), start)[0]
    np.testing.assert_allclose(gap, expected, atol=1e-13)


@pytest.mark.parametrize("keys", [SPECTRUM, {"p": 12}])
def test_a_penalty_on_the_lengths_is_a_weight_decay(keys):
    penalised, decayed = model(PENALTY, **keys), model("decay = 0.28", **keys)
    assert recognition.is_reducible(penalised)
    np.testing.assert_allclose(rates_in_alpha(penalised)[0], rates_in_alpha(decayed)[0], atol=1e-13)


@pytest.mark.parametrize(
    ("lines", "twin"), [(PENALTY, "decay = 0.28"), ("f = mean(sigma(W @ x))", None)]
)
def test_the_mean_field_knows_a_gradient_in_the_weights(lines, twin):
    start = sl.Overlaps(np.eye(3), np.zeros((3, 2)))
    drift, expected = (
        flows.drift_for_ode(model(x, p=3), start, "mean_field") for x in (lines, twin)
    )
    np.testing.assert_allclose(drift(drift.start), expected(expected.start)[:9], atol=1e-14)


def test_the_fields_of_another_input_are_not_taken_for_those_of_x():
    lines = "other = input(); risk = (y0 - mean(sigma(W @ other)))^2"
    start = start_in(9)
    value, error = risk.risk(model(lines), start.P, {"Q": start.Q, "M": start.M})
    independent = risk.risk(model(), start.P, {"Q": start.Q, "M": 0 * start.M}).value
    assert abs(value - independent) <= error < 2e-3


@pytest.mark.parametrize(
    "lines",
    [
        "f = where(c > 0, u/c, u)",
        "f = u + where(c > 0, log(c)*u, 0*u)",
        "f = where(c > 0, u + u/c, u)",
        "f = where(c > 0, sum(sigma(h)/c), u)",
    ],
)
def test_a_mask_may_hide_a_coefficient_that_has_no_value(lines):
    masked, start = model(f"u = mean(sigma(h)); {lines}", parameters={"c": 0}), start_in(9)
    assert recognition.has_closed_risk(masked)
    assert recognition.has_closed_drift(masked)
    ours, plain = (sl.drift(x, start) for x in (masked, model()))
    for name in "Q", "M":
        np.testing.assert_allclose(ours[name], plain[name], atol=1e-14)
    state = {"Q": start.Q, "M": start.M}
    ours, plain = (risk.risk(x, start.P, state).value for x in (masked, model()))
    assert ours == pytest.approx(plain, abs=1e-14)


def test_a_mask_may_hide_a_whole_line():
    lines = """
        loss = where(c > 0, (y - f/c)^2, 0); da = -grad(loss, a)
        b(0) = 1; risk = grad(where(c > 0, b*(y0 - f/c)^2, 0), b)
    """
    masked = model(lines, parameters={"c": 0})
    assert recognition.has_closed_risk(masked)
    assert recognition.has_closed_drift(masked)
    ode = sl.integrate(masked, t=[0, 1])
    assert (ode.risk == 0).all()
    for name in "Q", "M", "a":
        np.testing.assert_array_equal(*ode[name].values)


def test_a_target_on_a_single_teacher_has_an_exact_risk():
    """For a linear student, E[(z² − h)²] = 3 + Q, and E[step(z + cζ)·h] = M/√(2π(1 + c²))."""
    state = {"Q": np.full((1, 1), 0.8), "M": np.full((1, 1), 0.5)}
    noisy_step = 0.5 + 0.8 - 2 * 0.5 / np.sqrt(2 * np.pi * 1.09)
    for target, expected in ("z1^2", 3.8), ("step(z1 + 0.3*zeta)", noisy_step):
        own = model(p=1, k=1, activation="linear", target=target)
        assert risk.risk(own, np.eye(1), state).value == pytest.approx(expected, abs=1e-9)


def test_a_summed_draw_has_the_fields_of_the_entries_that_are_not_read():
    """The two fields are exchangeable, so the chance is one half."""
    own = model("m = bernoulli(h^2/(h^2 + z^2)); risk = m[0]")
    value, error = risk.risk(own, np.eye(2), {"Q": np.eye(2), "M": np.zeros((2, 2))})
    assert abs(value - 0.5) <= error < 2e-3


def test_a_label_may_be_written_with_array_functions():
    start = start_in(9)
    state = {"Q": start.Q, "M": start.M}
    expected = risk.risk(model(target="tanh(relu(z1))"), start.P, state).value
    for label in "tanh(where(z1 > 0, z1, 0))", "stop_gradient(tanh(relu(z1)))":
        value, error = risk.risk(model(f"y0 = {label}"), start.P, state)
        assert abs(value - expected) <= error + 1e-8 < 2e-3


def test_categorical_draws_are_summed_and_measures_keep_their_shapes():
    lines = """c = categorical([[1, 2, 5], [1e-9, 0, 1]]); pairs = outer(h, z) * (c[0] @ [1, 0, 3])
               among_teachers = P + 0*M"""
    start = start_in(9)
    state = {"Q": np.stack([start.Q] * 3), "M": np.stack([start.M] * 3)}
    means = risk.measures(model(lines, measures=["c", "pairs", "among_teachers"]), start.P, state)
    chances = np.array([[1, 2, 5], [1e-9, 0, 1]]) / [[8], [1 + 1e-9]]
    for name, expected in ("c", chances), ("pairs", 2 * start.M), ("among_teachers", start.P):
        assert means[name].value.shape == (3, *expected.shape)
        assert (np.abs(means[name].value - expected) <= means[name].error).all()
        assert means[name].error.max() < 1e-12


def test_a_measure_of_unweighted_overlaps_refuses_a_state_with_no_bands():
    lengths = model("risk = sum(W @ W_star.T)", **SPECTRUM)
    with pytest.raises(ValueError, match="needs M in each band"):
        risk.risk(lengths, np.eye(2), {"Q": np.eye(2), "M": np.eye(2)})
