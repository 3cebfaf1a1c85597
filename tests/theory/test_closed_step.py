"""A step's closed means against its sampled ones, and their solutions where learning ends."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp

import sgdlimit as sl
from sgdlimit.problem import starts
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.theory.drift.flows import drift_for_ode
from sgdlimit.theory.means.closed_forms.expansion import Expansion
from sgdlimit.theory.means.step_means import step_integrand, step_method

import plain
from helpers import weights

pytestmark = pytest.mark.filterwarnings("ignore:the numerical error")

PERCEPTRON = "y0 = sign(z1); dw = gamma*y0*step(-h*y0); risk = step(-h[0]*y0)"
BIASES = "b(0) = 0.1*ones(p); f = mean(sigma(h + b)); db = -grad(loss, b)"
ADAGRAD = "v(0) = 1; g = grad(loss, h); dv = sum(g^2); dw = -gamma*g/sqrt(v)"
DROPOUT = "f = mean(bernoulli(0.7*ones(p))*sigma(h))"
UNFACTORED = "f = mean(sigma(2*h - h))"  # It is the default, in a form that is not recognised.


def model(equations=None, **keys):
    return sl.Model(**{"p": 2, "k": 2, "gamma": 1} | keys, equations=equations)


def method(model):
    return step_method(graph_of(model))


def largest_gap(first, second):
    return max(abs(first[name] - second[name]).max().item() for name in "QM")


def assert_as_sampled(model, closed_forms_off, start="fixed"):
    """Assert that the drift is the sampled one within twice their errors, and return both errors.
    A sampled error is 3.5 standard errors of eight scrambles, and so misses once in a hundred."""
    ours = sl.drift(model, start)
    with closed_forms_off():
        sampled = sl.drift(model, start)
    errors = ours.quadrature_error, sampled.quadrature_error
    for name in ours:
        np.testing.assert_allclose(ours[name], sampled[name], rtol=0, atol=2 * sum(errors))
    return errors


@pytest.mark.parametrize(
    "closed",
    [
        model(BIASES, spectrum=[0.5, 2], batch=2, momentum=0.5, noise=0.1),
        model(ADAGRAD + "; decay = 0.1*h^2", activation="relu", gamma=3),
        model(DROPOUT, spherical=True, spectrum=[0.5, 2], schedule="2/(1 + alpha)"),
        model("x = input(2); dW = gamma*(sign(z).T @ x - h.T @ h @ W + h.T @ z @ W_star)"),
    ],
)
def test_a_closed_drift_is_the_sampled_one(closed, closed_forms_off):
    assert method(closed) == "closed"
    error, sampled_error = assert_as_sampled(closed, closed_forms_off)
    assert error < 1e-9 < sampled_error < 1e-2


@pytest.mark.parametrize(
    ("partly_closed", "dw_moments", "formulas"),
    [
        (model(BIASES, activation="relu", gamma=0.1), 2, 0),
        (model(BIASES + "; v(0) = 1; dv = tanh(z1)^2; decay = 0.1*v*z1^2", noise=0.1), 0, 1),
    ],
)
def test_a_partly_closed_step_samples_only_the_rest(
    partly_closed, dw_moments, formulas, closed_forms_off
):
    integrand = step_integrand(partly_closed)
    assert (integrand.dw_moments, len(integrand.formulas)) == (dw_moments, formulas)
    start = sl.Overlaps(*plain.overlaps(*weights(2, 2, 7)))
    error, sampled_error = assert_as_sampled(partly_closed, closed_forms_off, start)
    assert error < sampled_error / 2


def test_a_line_with_no_mean_is_named_beside_closed_ones():
    with pytest.raises(ValueError, match="dv has no mean"):
        sl.drift(model(BIASES + "; v(0) = 0; dv = 1/z1"))


def random_model_and_start(number):
    """Return a network with some random additions, and random overlaps of any rank from 2."""
    draws = np.random.RandomState(number)
    p, k = draws.randint(1, 4), draws.randint(1, 3)
    lines = [
        draws.choice(["x = input()", "x = (2*bernoulli(0.3) - 1)*W_star[0] + 0.8*input()"]),
        draws.choice(["u = h", "b(0) = 0.2*ones(p); u = h + b; db = -grad(loss, b)"]),
        draws.choice(["f = mean(sigma(u))", "f = mean(bernoulli(0.7*ones(p))*sigma(u))"]),
        draws.choice(["y0 = mean(sigma(z))", "y0 = sign(z1)", "y0 = z1^2", "y0 = tanh(z1)"]),
        draws.choice(["", ADAGRAD, "dW = -gamma*(grad(loss, W) + 0.2*outer(h, h) @ W)"]),
        draws.choice(["", "decay = 0.1*h^2", "c(0) = 1; dc = tanh(z1)^2 - c; decay = 0.1*c"]),
    ]
    options = {"batch": 2, "momentum": 0.5, "noise": 0.1, "schedule": "2/(1 + alpha)"}
    keys = {name: value for name, value in options.items() if draws.rand() < 0.3}
    keys["activation"] = str(draws.choice(["erf", "relu", "linear", "square"]))
    start = sl.Overlaps(*plain.overlaps(*weights(p, k, draws.randint(2, 7), seed=number)))
    return model("\n".join(lines), p=p, k=k, **keys), start


@pytest.mark.parametrize(
    "numbers",
    [
        pytest.param(range(16), marks=pytest.mark.slow),
        pytest.param(range(16, 100), marks=pytest.mark.exhaustive),
    ],
)
def test_random_networks_have_their_sampled_drifts(numbers, closed_forms_off):
    cases = [case for case in map(random_model_and_start, numbers) if method(case[0]) != "factored"]
    assert sum(method(network) == "closed" for network, _ in cases) >= len(numbers) / 5
    for network, start in cases:
        assert_as_sampled(network, closed_forms_off, start)


@pytest.mark.parametrize("private", [0, 0.5])
def test_a_few_students_stand_for_all_in_closed_forms(private):
    """There are two classes, whose students alternate. One is too large to be kept whole."""
    mixed = model(p=8, k=1, teacher_activation="square", gamma_second=1, weight_decay=0.1)
    assert method(mixed) == "closed"
    Q = 0.3 + private * np.eye(8)
    M = np.array([[0.2], [0.1], [0.2], [0.2], [0.1], [0.2], [0.2], [0.2]])
    reduced = sl.drift(mixed, sl.Overlaps(Q + M @ M.T, M))
    whole = sl.drift(mixed, sl.Overlaps(Q + M @ M.T, M + 1e-14 * np.arange(8)[:, None]))
    for name in "Q", "M", "a":
        np.testing.assert_allclose(reduced[name], whole[name], rtol=0, atol=1e-12)


def test_a_wide_network_is_refused_after_one_entry_of_each_formula(monkeypatch):
    sizes, entries = [], Expansion.entries
    monkeypatch.setattr(Expansion, "entries", lambda *x: sizes.append(x[1].size) or entries(*x))
    assert method(model(BIASES, p=200, k=4)) == "sampled"
    assert set(sizes) == {1}


def test_a_perceptron_follows_the_textbook_ode_until_its_angle_is_small():
    """The textbook's state is the length and the angle, which loses no digits at a small angle."""

    def rates(_, state):
        length, angle = state
        along, variance = (np.cos(angle) - 1) / np.sqrt(2 * np.pi), angle / np.pi
        turning = variance / (2 * length * np.tan(angle)) - np.sin(angle) / np.sqrt(2 * np.pi)
        return along + variance / (2 * length), turning / length

    alpha = [2, 100, 10_000]
    options = {"method": "DOP853", "t_eval": alpha, "rtol": 1e-13, "atol": 1e-14}
    length, angle = solve_ivp(rates, (0, alpha[-1]), [1, np.arccos(0.2)], **options).y
    ode = sl.integrate(model(PERCEPTRON, p=1, k=1), sl.Overlaps(1, 0.2), alpha=alpha)
    gaps = np.abs([ode.Q[:, 0, 0] - length**2, ode.M[:, 0, 0] - length * np.cos(angle)])
    assert gaps[:, 0].max() < 1e-8
    assert gaps.max() <= ode.solver_error < 1e-7 * ode.Q.max()
    assert np.abs(ode.risk - angle / np.pi).max() <= ode.risk_error < 1e-3 * ode.risk.min()


@pytest.mark.parametrize("length", [1, 1.7])
def test_a_perceptron_that_is_parallel_to_its_teacher_stays_so(length):
    ode = sl.integrate(model(PERCEPTRON, p=1, k=1), sl.Overlaps(length**2, length), alpha=[100])
    assert (ode.Q.item(), ode.M.item()) == (length**2, length)
    assert ode.solver_error < 1e-8


def test_hebbs_rule_from_no_weights():
    ode = sl.integrate(model("dw = gamma*sign(z1)", p=1, k=1), sl.Overlaps(0, 0), alpha=[3])
    np.testing.assert_allclose([ode.Q.item(), ode.M.item()], [3 + 18 / np.pi, np.sqrt(18 / np.pi)])


@pytest.mark.parametrize("size", [1, 2])
def test_relu_students_come_to_rest_at_their_teachers(size):
    start = sl.Overlaps(np.eye(size), 0.1 + 0.3 * np.eye(size))
    ode = sl.integrate(model(ADAGRAD, p=size, k=size, activation="relu"), start, alpha=[1e6])
    gap = max(np.abs(ode[name] - np.eye(size)).max() for name in "QM")
    assert gap <= ode.overlap_error < 1e-4


@pytest.mark.parametrize(("activation", "private"), [("erf", 0), ("erf", 0.5), ("relu", 0)])
def test_rounding_does_not_take_like_students_off_their_plateau(activation, private):
    """The factored twin holds one student's entries for both, so it cannot leave."""
    start = sl.Overlaps(0.3 + private * np.eye(2), np.full((2, 2), 0.1))
    closed, factored = (model(x, activation=activation, gamma=2) for x in (UNFACTORED, None))
    assert method(closed) == "closed"
    ours, expected = (sl.integrate(x, start, alpha=[5000]) for x in (closed, factored))
    assert largest_gap(ours, expected) <= ours.solver_error + expected.solver_error < 1e-5


def test_students_that_start_alike_part_once_the_lines_part_them():
    rule = "; dw = -gamma*(1 + step(alpha - 1)*[0, 0.5])*grad(loss, h)"
    start = sl.Overlaps(np.full((2, 2), 0.3), np.full((2, 2), 0.1))
    ours, expected = (
        sl.integrate(model(f + rule), start, alpha=[1, 3])
        for f in (UNFACTORED, "f = mean(sigma(h))")
    )
    assert ours.M[1, 1, 0] - ours.M[1, 0, 0] > 0.01
    assert largest_gap(ours, expected) < 1e-10


def test_a_tiny_overlap_is_not_taken_for_rounding():
    """Here a small M grows at the rate γ(2 − Q), and Q rests at 1 + γ/2."""
    oja = model("x = normal()*W_star[0] + input(); dW = gamma*h*(x - h*W); risk = 0*h", p=1, k=1)
    ode = sl.integrate(oja, sl.Overlaps(1.5, 1e-20), alpha=[100])
    assert ode.M.item() > 0.1


@pytest.mark.parametrize(("lines", "keys"), [(PERCEPTRON, {}), (BIASES, {"activation": "relu"})])
def test_a_state_just_outside_the_cone_has_the_drift_of_its_edge(lines, keys):
    own = model(lines, p=1, k=1, **keys)
    drift = drift_for_ode(own, starts.resolve(sl.Overlaps(1, 1), own), "full")
    outside = drift.start - 1e-6 * np.eye(len(drift.start))[0]
    np.testing.assert_allclose(drift(outside), drift(drift.start), rtol=0, atol=1e-5)
