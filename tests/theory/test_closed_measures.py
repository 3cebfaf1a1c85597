"""Measures from closed forms agree with sampled ones, and keep their digits as learning ends."""

import math

import numpy as np
import pytest
from scipy.integrate import quad

import sgdlimit as sl
from sgdlimit.theory.means import recognition, risk
from sgdlimit.theory.means.measures import methods

import against_samples
from helpers import SIGMAS

pytestmark = pytest.mark.filterwarnings("ignore:the numerical error")

PERCEPTRON = "y0 = sign(z1); risk = step(-y0*h[0]); dw = gamma*y0*risk"
BIASES = "b(0) = [0.3, -0.2]; db = -grad(loss, b); "
SPIKES = "x = ([2, 1]*normal(k)) @ W_star + input(); "


def model_with(lines=None, **keys):
    return sl.Model(**{"p": 2, "k": 2, "gamma": 0.5} | keys, equations=lines)


def states_of_each_shape(seed=0):
    """Return P, and states of two students. All but the first are singular."""
    rng = np.random.default_rng(seed)
    students, teachers = 0.6 * rng.standard_normal((2, 2, 4))
    rows = np.array(
        [
            students,
            rng.standard_normal((2, 2)) @ teachers,
            teachers,
            [-teachers[0], 2 * teachers[0]],
            students[[0, 0]],
            0 * students,
        ]
    )
    state = {"Q": rows @ rows.swapaxes(1, 2), "M": rows @ teachers.T}
    return teachers @ teachers.T, state | {"b": rng.uniform(-1, 1, (len(rows), 2))}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("lines", "keys"),
    [
        (PERCEPTRON, {}),
        (BIASES + "f = mean(relu(h + b)); y0 = mean(sigma(z - 0.5))", {}),
        ("m = outer(sigma(h), z^3)*alpha; risk = (y0 - f)^2*schedule", {"measures": ["m"]}),
        (None, {"target": "z1 + z1*z2"}),
        slow(None, {"activation": "relu", "teacher_activation": "erf"}),
        slow(None, {"activation": "linear", "target": "step(z1 + 0.3*zeta)", "loss": "logistic"}),
        slow("f = mean(bernoulli(0.7*ones(p))*sigma(h))/0.7", {}),
        slow("x = input(3)", {}),
        slow(SPIKES + "g = x - sigma(h) @ W; loss = g @ g/2; risk = g @ g - x @ x", {}),
    ],
)
def test_closed_measures_agree_with_the_other_methods(lines, keys, closed_forms_off):
    model = model_with(lines, schedule="1/(1 + alpha)", **keys)
    P, state = states_of_each_shape()
    if "b(0)" not in (lines or ""):
        del state["b"]
    alpha = np.arange(6.0)
    closed = risk.measures(model, P, state, alpha)
    assert any(methods.is_wholly_closed(methods.method_for(model, name)) for name in closed)
    assert not methods.has_sampled_measures(model)
    with closed_forms_off():
        assert not any(methods.is_wholly_closed(methods.method_for(model, x)) for x in closed)
        others = risk.measures(model, P, state, alpha)
    for name, (values, errors) in closed.items():
        assert errors.max() < 1e-6
        # A sampled error is 4 standard errors, as estimated from only eight scrambles.
        assert (np.abs(values - others[name].value) <= errors + 2 * others[name].error).all()


def check_random_measure(number):
    """Hold a random line against plain samples. Half of the lines get an unreached summand.
    Return False if the line is sampled whole, and so tests nothing here."""
    lines, rng = against_samples.RandomLine(number).lines(), np.random.default_rng(number)
    if number % 2 and "grad" not in lines:
        lines += f" + 0.1*tanh(h[{'0, ' * ('input(2)' in lines)}0] + b[1])"
    model = model_with(f"{lines}; b(0) = [1, 1]; db = -b; dw = -h; risk = 1", measures=["m"])
    if methods.method_for(model, "m") == "sampled":
        return False
    for shape in against_samples.SHAPES:
        rows, b = against_samples.loadings_of(shape, rng), rng.choice([0, 1, -0.5, 0.75], size=2)
        omega, count = rows @ rows.T, 2**14
        state = {"Q": omega[:2, :2], "M": omega[:2, 2:], "b": b}
        value, error = risk.measures(model, omega[2:, 2:], state)["m"]
        drawn = against_samples.samples(lines, rows, b, count)[0]
        # The last part allows for events so rare that the samples have few of them or none.
        allowed = SIGMAS * drawn.std() / math.sqrt(count) + 10 * (1 + np.abs(drawn).max()) / count
        assert abs(value - drawn.mean()) <= error + allowed, (lines, shape, b)
    return True


@pytest.mark.parametrize(
    "numbers",
    [range(6), slow(range(6, 16)), pytest.param(range(16, 200), marks=pytest.mark.exhaustive)],
)
def test_random_measures_agree_with_plain_samples(numbers):
    assert sum(map(check_random_measure, numbers)) >= len(numbers) / 2


def test_runs_and_measure_give_the_perceptrons_angle():
    model = model_with(PERCEPTRON, p=1, k=1, spectrum=[0.5, 2])
    runs = sl.simulate(model, d=100, alpha=[0, 1, 30], seeds=3)
    angles = np.arccos(runs.M[..., 0, 0] / np.sqrt(runs.Q[..., 0, 0] * runs.P.item())).values
    np.testing.assert_allclose(runs.risk, angles / math.pi, atol=1e-13)
    other = model_with("risk = sign(h[0]*z1); dw = h", p=1, k=1, spectrum=[0.5, 2])
    np.testing.assert_allclose(sl.measure(runs, other).risk, 1 - 2 * angles / math.pi, atol=1e-13)


def test_a_closed_measure_reads_the_bands_and_the_mean_eigenvalue():
    model = model_with("m = h^2*xx/norm2", spectrum=[0.5, 2.5], measures=["m"])
    runs = sl.simulate(model, d=100, alpha=[0, 1], seeds=2, bands=True)
    lengths = np.diagonal(runs.Q_band.sum("band"), axis1=-2, axis2=-1)
    np.testing.assert_allclose(runs.m, 1.5 * np.diagonal(runs.Q, 0, -2, -1) / lengths, rtol=1e-13)


@pytest.mark.parametrize("angle", [1e-1, 1e-3, 1e-5, 1e-7, 1e-9, 0])
def test_the_error_covers_the_rounding_of_a_small_angle(angle):
    state = {"Q": np.array([[9.0]]), "M": np.array([[3 * math.cos(angle)]])}
    value, error = risk.risk(model_with(PERCEPTRON, p=1, k=1), np.eye(1), state)
    assert value >= 0
    assert abs(value - angle / math.pi) <= error < 1e-14 / max(angle, 1e-8)


@pytest.mark.parametrize(
    ("lines", "factor"),
    [
        ("risk = (z1 + 1 - h[0] - b)^2", 1),
        (
            "risk = 3*sum([sigma(z1 + 1) - sigma(h[0] + b), 0]^2)",
            6 / math.pi / 3**0.5 / math.e ** (1 / 3),
        ),
        ("risk = ((z1 + 1e3) - (h[0] + 999 + b))^2", 1),
    ],
)
def test_a_risk_near_zero_keeps_its_digits(lines, factor):
    """The student is the teacher, but for a gap in its bias."""
    model, gaps = (
        model_with(f"b(0) = 1; db = -b; dw = -h; {lines}", p=1, k=1),
        np.logspace(-10, -4, 13),
    )
    ones = np.ones((len(gaps), 1, 1))
    values, errors = risk.risk(model, np.eye(1), {"Q": ones, "M": ones, "b": 1 + gaps})
    assert not methods.has_sampled_measures(model)
    np.testing.assert_allclose(values, factor * gaps**2, rtol=0.1)
    assert (np.abs(values - factor * gaps**2) <= errors + 1e-3 * values).all()
    assert errors.max() < 1e-11


def test_no_state_depends_on_those_beside_it():
    model = model_with(BIASES + "f = mean(relu(h + b)); y0 = mean(relu(z)); risk = 2*(y0 - f)^2")
    P, state = states_of_each_shape()
    state["b"][2] = 1e-9  # The closed form cancels here,
    state["b"][1] = np.nan  # and has no value here.
    state["Q"][3] = np.inf
    together = risk.risk(model, P, state)
    assert 0 <= together.value[2] <= together.error[2] < 1e-6
    assert np.isnan(together.value).tolist() == [False, True, False, True, False, False]
    for index in range(6):
        alone = risk.risk(model, P, {name: block[index] for name, block in state.items()})
        np.testing.assert_array_equal(alone, np.array(together)[:, index])


def mean_square_of_tanh():
    return quad(lambda x: math.tanh(x) ** 2 * math.exp(-x * x / 2), -9, 9)[0] / math.sqrt(math.tau)


def test_only_the_unreached_summand_is_sampled():
    model = model_with("dw = -h; risk = step(-h[0]*z1) + 0.01*tanh(h[0])^2", p=1, k=1)
    value, error = risk.risk(model, np.eye(1), {"Q": np.eye(1), "M": np.full((1, 1), 0.5)})
    assert abs(value - 1 / 3 - 0.01 * mean_square_of_tanh()) <= error < 2e-5
    assert not risk.is_rough(model, np.eye(1), "risk")


def test_summands_that_cancel_are_sampled_together():
    assert (
        methods.method_for(model_with(target="step(z1)", loss="logistic"), "population_loss")
        == "sampled"
    )
    # At a typical state these summands do not cancel, but they do where h = z.
    model = model_with(
        "dw = -h; risk = 3*abs(h[0]) - 3*sqrt(z1^2 + 1e-20)/b; b(0) = 9; db = 0", p=1, k=1
    )
    assert methods.method_for(model, "risk") != "sampled"
    state = {"Q": np.eye(1), "M": np.eye(1), "b": np.array(1 + 1e-6)}
    value, error = risk.risk(model, np.eye(1), state)
    assert abs(value - 3e-6 * math.sqrt(2 / math.pi)) <= error < 1e-7


def test_wide_networks_keep_their_sums_over_pairs_and_their_series():
    wide, labelled = model_with(p=100), model_with(p=100, target="z1*z2")
    assert isinstance(methods.method_for(wide, "risk"), recognition.SquaredCombination)
    assert isinstance(methods.method_for(labelled, "risk"), recognition.LabelMeasure)
