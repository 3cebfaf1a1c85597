"""A sampled mean's error covers what its points could have missed, and a line with no mean is
refused. The true means are known in closed form."""

import math

import numpy as np
import pytest
from scipy.special import gamma, ndtr

import sgdlimit as sl
from sgdlimit.theory.means import risk

pytestmark = [
    pytest.mark.filterwarnings("ignore:the numerical error"),
    pytest.mark.usefixtures("no_closed_forms"),
]


def density(x):
    return math.exp(-x * x / 2) / math.sqrt(2 * math.pi)


def absolute_moment(power):
    return 2 ** (power / 2) * gamma((power + 1) / 2) / math.sqrt(math.pi)


def model_with(lines, **keys):
    return sl.Model(**{"p": 1, "k": 1, "gamma": 1} | keys, equations=lines)


def as_a_change(formula, p=1, **keys):
    """Return the formula's mean and stated error, when it is the change of a variable."""
    drift = sl.drift(model_with(f"v(0) = 0; dv = {formula}", p=p, **keys))
    return drift.v.item() / p, drift.quadrature_error / p  # A unit of t is p units of α.


def as_a_measure(formula, p=1, k=1, **keys):
    """Return the formula's mean and stated error, when it is the risk."""
    model = model_with(f"risk = {formula}", p=p, k=k, **keys)
    value, error = risk.risk(model, np.eye(k), {"Q": np.eye(p), "M": np.full((p, k), 0.1)})
    return value.item(), error.item()


@pytest.mark.parametrize("mean_of", [as_a_change, as_a_measure])
@pytest.mark.parametrize(
    ("formula", "mean", "useful_error"),
    [
        ("abs(z1)^(-0.5)", absolute_moment(-0.5), 0.05),
        ("1e12*step(z1 - 6.5)", 1e12 * ndtr(-6.5), 500),
        ("step(1e-7 - uniform())", 1e-7, 1e-5),
        ("sum(bernoulli(1e-7*ones(7)))", 7e-7, 1e-4),
        ("1e6*exp(-(1e6*(z1 - 0.3))^2)", math.sqrt(math.pi) * density(0.3), 20),
        ("step(z1 - 0.3) - step(z1 - 0.3000001)", 1e-7 * density(0.3), 1e-5),
        ("step(z1 - 3)*step(-zeta - 3)", ndtr(-3) ** 2, 1e-3),
        ("1/sqrt(z1^2 + zeta^2)", math.sqrt(math.pi / 2), 0.1),
        ("1e8*exp(-1e8*((z1 - 1)^2 + zeta^2))", math.exp(-0.5) / 2, 10),
        ("1/(z1^2 + zeta^2 + normal()^2)", 1, 0.5),
        ("1/(1e-8 + z1^2)", 1e4 * math.pi * density(0) - 1, 1e4),  # It only looks like a pole.
    ],
)
def test_the_error_covers_a_rare_part(mean_of, formula, mean, useful_error):
    value, error = mean_of(formula)
    assert abs(value - mean) <= error < useful_error


# For each formula, the range of its parameter c, and its mean as a function of c.
FAMILIES = {
    "abs(z1 + z2)^(-c)": ((0.1, 0.8), lambda c: 2 ** (-c / 2) * absolute_moment(-c)),
    "uniform()^(-c)": ((0.1, 0.7), lambda c: 1 / (1 - c)),
    "exp(c*z2)": ((0.5, 5), lambda c: math.exp(c * c / 2)),
    "z1 + 1e4*relu(z2 - c)": ((3, 7), lambda c: 1e4 * (density(c) - c * ndtr(-c))),
    "step(z1 - z2 - c)": ((4, 9), lambda c: ndtr(-c / math.sqrt(2))),
    "step(10^(-c) - abs(z1 - 1))": ((2, 9), lambda c: ndtr(1 + 10**-c) - ndtr(1 - 10**-c)),
    "step(-z1*(z1 + 10^(-c)*z2))": ((1, 8), lambda c: math.atan(10**-c) / math.pi),
}


@pytest.mark.parametrize("formula", FAMILIES)
def test_errors_cover_the_means_of_a_family(formula):
    (low, high), mean = FAMILIES[formula]
    misses = 0
    for c in np.random.default_rng(0).uniform(low, high, 20).tolist():
        value, error = as_a_measure(formula, p=2, k=2, parameters={"c": c})
        misses += abs(value - mean(c)) > error
    assert misses <= 1  # If one in a hundred is missed, more would happen in under 2% of families.


def test_a_perceptron_at_a_tiny_angle_states_its_risk():
    model = model_with("dw = gamma*sign(z1)*step(-h*z1); risk = sum(step(-h*z1))", gamma=1e-9)
    start = sl.Overlaps([[1.0]], [[math.cos(1e-5 * math.pi)]], [[1.0]])
    for result in (
        sl.simulate(model, start=start, d=1000, alpha=[0.01]),
        sl.integrate(model, start, alpha=[0.01]),
    ):
        assert abs(result.risk.item() - 1e-5) <= result.risk_error.item() < 1e-4


@pytest.mark.slow
def test_an_ode_covers_a_bump_that_no_point_hits():
    model = model_with("v(0) = 0; dv = 1e9*step(1e-11 - abs(z1 - 0.3))")
    ode = sl.integrate(model, alpha=[0.01])
    assert abs(ode.v.item() - 2e-4 * density(0.3)) <= ode.solver_error.item() < 2e-3


@pytest.mark.slow
def test_an_ode_covers_a_singular_change():
    ode = sl.integrate(model_with("v(0) = 0; dv = abs(z1)^(-0.5)"), alpha=[1])
    assert abs(ode.v.item() - absolute_moment(-0.5)) <= ode.solver_error.item() < 0.01


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("v(0) = 0; dv = 1/z1", "dv has no mean.*pole"),
        ("v(0) = 0; dv = zeta/(h - z1 - 1)^2", "dv has no mean.*pole"),
        ("v(0) = 0; dv = exp(z1^2)", "dv has no mean.*tail"),
        ("v(0) = 0; dv = exp(exp(z1))", "dv has no mean.*tail"),
        ("v(0) = 0; dv = log(z1 + 5)", "dv has no mean.*NaN"),
        ("v(0) = 0; dv = 1/(z1^2 + h^2)", "dv has no mean.*pole"),
        ("decay = 1/uniform()", "decay has no mean.*pole"),
        ("dw = abs(z1)^(-0.6)", "dw has no variance.*pole"),
        ("risk = 1/z1", "risk has no mean.*pole"),
    ],
)
def test_a_line_with_no_mean_is_refused(lines, message):
    with pytest.raises(ValueError, match=message):
        sl.integrate(model_with(lines), alpha=[1])


def test_a_run_refuses_a_measure_with_no_mean():
    with pytest.raises(ValueError, match="gain has no mean"):
        sl.simulate(model_with("gain = exp(z1^2)", measures=["gain"]), d=50, alpha=[0.1])


def test_a_target_is_searched_for_poles_and_peaks():
    state = {"Q": np.zeros((1, 1)), "M": np.zeros((1, 2))}  # The risk is the label's mean square.
    peak = sl.Model(p=1, k=2, gamma=1, target="1000*z2*step(1e-6 - abs(z1 - 0.3))")
    value, error = risk.risk(peak, np.eye(2), state)
    assert abs(value - 2 * density(0.3)) <= error
    with pytest.raises(ValueError, match="risk has no mean"):
        risk.risk(sl.Model(p=1, k=2, gamma=1, target="z2/z1"), np.eye(2), state)


def test_a_change_that_reads_no_sample_keeps_the_closed_forms():
    ode = sl.integrate(model_with("v(0) = [1, 2]; dv = -v", p=3), alpha=[1])
    assert np.abs(ode.v.values - np.array([1, 2]) / math.e).max() <= ode.solver_error < 1e-8
