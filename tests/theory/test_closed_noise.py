"""What closed forms give beside the ODE: a step's covariance Σ, the Jacobian Dψ, and ψ at many
states."""

import numpy as np
import pytest
from own_models import own_model, vector_model
from scipy.integrate import solve_ivp

import sgdlimit as sl
from sgdlimit.problem import starts
from sgdlimit.theory.drift import jacobian, many_states
from sgdlimit.theory.drift.psi import Drift
from sgdlimit.theory.noise.closed_covariance import closed_covariance
from sgdlimit.theory.noise.diffusion import DiffusionLimit
from sgdlimit.theory.noise.linearisation import Linearisation, transitions
from sgdlimit.theory.odes import term_weights

from helpers import SIGMAS, assert_mean, assert_same_mean

PERCEPTRON = "y0 = sign(z1); dw = gamma*y0*step(-h*y0); risk = sum(step(-h*z1))"
FLIPPED = PERCEPTRON.replace("y0 = sign(z1)", "y0 = sign(z1)*(1 - 2*bernoulli(0.1))")
# It has two inputs, all parts of A, a decay, a matrix variable, and a line that reads the time.
EVERY_PART = """
    x = input(2); B(0) = [[1, 0.5], [-0.5, 0.2]]; dB = h*(x[0] @ x[0]/d) - B
    dW = gamma*(h.T @ x - outer(h[0], h[1]) @ W + outer(t*h[0], z[1]) @ W_star)
    decay = h[1]*B[0]; risk = sum(h^2)
"""
MODELS = {
    "erf": lambda: sl.Model(p=2, k=1, gamma=3, noise=0.1, gamma_second=1),
    "relu": lambda: sl.Model(p=1, k=1, gamma=1, noise=0.1, activation="relu", batch=3),
    "flipped labels": lambda: sl.Model(p=1, k=1, gamma=1, equations=FLIPPED, spectrum=[0.5, 1.5]),
    "dropout": lambda: own_model("dropout", p=2, k=1, spherical=True, schedule="2 - t"),
    "Sanger": lambda: vector_model("Sanger", p=2, momentum=0.5),
    "every part": lambda: sl.Model(p=2, k=1, gamma=0.5, equations=EVERY_PART, spectrum=[0.5, 1.5]),
}


def random_model(number):
    """A rule with a random label, update, input and further line, under random keys."""
    generator = np.random.default_rng([number, 40])

    def one_of(*options):
        return options[generator.integers(len(options))]

    label = one_of("sign(z1)", "z1 + zeta", "sigma(z1)", "z1*(1 - 2*bernoulli(0.2))", "abs(z1)")
    lines = [
        f"y0 = {label}; risk = Q[0, 0]",
        "dw = gamma*" + one_of("y0*h", "(y0 - h)", "y0*step(h)", "(y0 - 2*uniform()*h)*sign(h)"),
        one_of("scale = 1", "scale = 0.5 + bernoulli(0.3)", "shift = normal()*ones(k)"),
        one_of("decay = h^2", "v(0) = 0.3; dv = y0*h[0] - v; decay = v", "decay = norm2*alpha"),
    ]
    keys = one_of(
        {}, {"batch": 2}, {"spherical": True}, {"spectrum": [0.3, 1.7]}, {"momentum": 0.4}
    )
    gamma = one_of(0.3, 2)
    return sl.Model(p=1, k=one_of(1, 2), gamma=gamma, equations="; ".join(lines), **keys)


def state_of_rank(drift, rank, generator):
    """A state whose students are random in so many directions, the teachers' among them."""
    p, k = drift.model.p, drift.model.k
    P = drift.band_omegas(drift.start)[:, p:, p:]
    teachers = np.pad(np.linalg.cholesky(P), [(0, 0), (0, 0), (0, rank - k)])
    students = generator.standard_normal((len(P), p, rank)) / np.sqrt(rank * len(P))
    variables = drift.entries.kept_variables(drift.start)
    return drift.entries.from_blocks(students @ students.mT, students @ teachers.mT, variables)


def linearisation(model, start=None):
    return Linearisation(model, start or starts.resolve(starts.Start("fixed"), model))


def assert_as_sampled(model):
    """Assert that Σ is the sampled one, at full rank and with students in the teachers' span. With
    far fewer points, their adaptive spread would bias the sampled one by about 1%."""
    linear, generator = linearisation(model), np.random.default_rng(0)
    for rank in model.p + model.k, model.k:
        state = state_of_rank(linear.drift, rank, generator)
        closed = closed_covariance(linear.drift, state, 0.4)
        sampled = [linear.step_covariance(state, 2**14, generator, 0.4) for _ in range(32)]
        standard_errors = np.std(sampled, axis=0, ddof=1) / np.sqrt(len(sampled))
        gaps = np.abs(np.mean(sampled, axis=0) - closed.value)
        assert (gaps <= SIGMAS * standard_errors + closed.error + 1e-20).all()
        assert closed.error.max() < 1e-4


@pytest.mark.parametrize("name", MODELS)
def test_the_closed_covariance_is_the_sampled_one(name):
    assert_as_sampled(MODELS[name]())


@pytest.mark.parametrize(
    "number", [*range(4), *(pytest.param(x, marks=pytest.mark.exhaustive) for x in range(4, 80))]
)
def test_the_closed_covariance_of_a_random_rule(number, monkeypatch):
    monkeypatch.setattr("sgdlimit.theory.noise.closed_covariance._MAX_SUMMANDS", 1000)
    assert_as_sampled(random_model(number))


@pytest.mark.parametrize("angle", [1, 1e-3, 1e-5])
def test_the_perceptrons_noise_at_any_angle(angle):
    """M gains |z| on a wedge of mistakes. At the least angle, no sampled point falls in that."""
    model = sl.Model(p=1, k=1, gamma=1, equations=PERCEPTRON)
    linear = linearisation(model, sl.Overlaps(1, np.cos(angle)))
    closed = closed_covariance(linear.drift, linear.drift.start, 0)
    mean, mean_square = (1 - np.cos(angle)) / np.sqrt(2 * np.pi), angle - np.sin(2 * angle) / 2
    exact = mean_square / np.pi - mean**2
    assert abs(closed.value[1, 1] - exact) <= closed.error[1, 1] < 1e-9
    # Q gains 1 − 2|h| on that wedge.
    exact = (angle + 4 * mean_square) / np.pi - 4 * mean - (angle / np.pi - 2 * mean) ** 2
    assert closed.value[0, 0] == pytest.approx(exact, rel=1e-4)


def test_a_perceptron_on_its_teacher_needs_no_short_transitions():
    """Dψ is infinite there, but no sample moves the student."""
    linear = linearisation(sl.Model(p=1, k=1, gamma=1, equations=PERCEPTRON), sl.Overlaps(1, 1))
    noises = [transition.W for transition in transitions(linear, np.array([1.0]), feedback=True)]
    assert len(noises) < 100
    assert not np.any(noises)


def test_points_take_over_where_the_closed_terms_cancel():
    """The residual has the variance 10⁻¹⁴, and the terms of the closed form are of order 1."""
    model = sl.Model(p=1, k=1, gamma=1, activation="linear")
    linear = linearisation(model, sl.Overlaps(1 + 1e-14, 1))
    generators = map(np.random.default_rng, [0, 1])
    estimates = linear.covariance_estimates(linear.drift.start, 0, generators)
    assert estimates[0, 1, 1] != estimates[1, 1, 1]
    np.testing.assert_allclose(estimates[:, 1, 1], 1e-14, rtol=0.1)


@pytest.mark.parametrize(
    "model", [sl.Model(p=3, k=2, gamma=1), sl.Model(p=1, k=1, gamma=1, activation="tanh")]
)
def test_a_long_or_unreached_step_has_no_closed_covariance(model):
    drift = linearisation(model).drift
    assert closed_covariance(drift, drift.start, 0) is None


def test_the_spread_of_hebbs_rule_to_its_stated_error():
    """M gains |z| whatever the state, and Q gains 1 + 2h·sign(z). A step is made only once in 10⁷
    samples, which sampled points would miss."""
    chance, c = 1e-7, np.sqrt(2 / np.pi)
    lines = f"dw = gamma*sign(z)*bernoulli({chance}); risk = -M[0, 0]"
    law = sl.fluctuations(sl.Model(p=1, k=1, gamma=1, equations=lines), sl.Overlaps(1, 0), t=[2])
    assert law.std_relative_error < 2e-5
    np.testing.assert_allclose(law.M_std, np.sqrt(2 * chance * (1 - chance * c**2)), rtol=1e-5)
    np.testing.assert_allclose(law.Q_std, np.sqrt(2 * chance * 5), rtol=1e-5)


def test_the_spread_of_a_linear_student_to_its_stated_error():
    """The risk e = Q − 2M + 1 gains Δζ² − u² at γ = 1, where the gap u = z − h has the variance e.
    So e′ = Δ − e, and the noise of e has the variance 2(e² + Δ²)."""
    noise, t = 0.3, [0.01, 0.5, 3]

    def rates(_, state):
        e, variance = state
        return noise - e, 2 * (e**2 + noise**2) - 2 * variance

    exact = solve_ivp(rates, (0, 3), [2, 0], t_eval=t, rtol=1e-11, atol=1e-13).y[1]
    model = sl.Model(p=1, k=1, gamma=1, noise=noise, activation="linear")
    law = sl.fluctuations(model, sl.Overlaps(1, 0), t=t)
    assert law.std_relative_error < 2e-5
    np.testing.assert_allclose(law.risk_std, np.sqrt(exact), rtol=law.std_relative_error.item())


@pytest.mark.parametrize(
    "model", [MODELS[name] for name in list(MODELS)[2:]] + [lambda: random_model(0)]
)
def test_the_closed_drift_of_many_states_is_that_of_each_alone(model):
    drift, generator = linearisation(model()).drift, np.random.default_rng(0)
    assert many_states.takes_all_at_once(drift)
    states = np.transpose([state_of_rank(drift, 4, generator) for _ in range(11)])
    together = many_states.rates(drift, states, 0.4)
    np.testing.assert_allclose(together.T, [drift(x, 0.4) for x in states.T], atol=1e-12)
    # A run of the diffusion must not depend on how many others there are.
    np.testing.assert_array_equal(together[:, 3:4], many_states.rates(drift, states[:, 3:4], 0.4))


def test_many_states_of_a_closed_drift_in_which_a_few_students_stand_for_all():
    keys = {"teacher_activation": "sign", "gamma_second": 1, "weight_decay": 0.1}
    model = sl.Model(p=5, k=1, gamma=2, activation="linear", **keys)
    drift = Drift(model, starts.resolve(starts.Start("fixed"), model), term_weights(model, "full"))
    assert many_states.takes_all_at_once(drift)
    assert len(drift.reduction.students) < model.p
    moves = np.random.default_rng(0).uniform(-0.05, 0.05, (11, len(drift.start)))
    states = drift.start + moves
    alone = [drift(state) for state in states]
    np.testing.assert_allclose(many_states.rates(drift, states.T, 0).T, alone, atol=1e-12)


@pytest.mark.parametrize(("angle", "tolerance"), [(1, 1e-8), (0.03, 1e-4), (0.003, 1e-3)])
def test_the_perceptrons_jacobian_close_to_the_cones_edge(angle, tolerance):
    """With cos θ = M/√Q, M′ = (1 − cos θ)/√(2π) and Q′ = θ/π − 2√Q·M′."""
    model = sl.Model(p=1, k=1, gamma=1, equations=PERCEPTRON)
    linear, cosine = linearisation(model, sl.Overlaps(1, np.cos(angle))), np.cos(angle)
    cosine_slopes, density = np.array([-cosine / 2, 1]), (2 * np.pi) ** -0.5
    M_row = -density * cosine_slopes
    Q_row = -cosine_slopes / np.sin(angle) / np.pi - 2 * M_row - [density * (1 - cosine), 0]
    np.testing.assert_allclose(linear.jacobian(linear.drift.start), [Q_row, M_row], rtol=tolerance)
    gradient = linear.risk_gradient(linear.drift.start, 0)  # The risk is θ/π.
    np.testing.assert_allclose(gradient, -cosine_slopes / np.sin(angle) / np.pi, rtol=tolerance)


@pytest.mark.parametrize("length", [1, 4])
def test_the_modes_of_a_relu_student_that_has_learnt(length):
    """On the half of the samples that pass the relu, it is a linear student. So the gap in M decays
    at the rate γ/2, and its square at γ − γ²/2, whatever the teacher's length."""
    lines = f"y0 = {length}*relu(z1); f = relu(h[0])"
    model = sl.Model(p=1, k=1, gamma=0.5, equations=lines)
    point = sl.fixed_point(model, sl.Overlaps(1.05 * length**2, 0.98 * length))
    assert point.eigenvalue_error < 1e-3
    atol = point.eigenvalue_error.item()
    np.testing.assert_allclose(point.eigenvalue_alpha, [-0.25, -0.375], rtol=0, atol=atol)


@pytest.mark.parametrize("margin", [0, 0.01])
def test_a_state_is_moved_just_into_the_cone(margin):
    """Long students need a far larger rise of Q than the least eigenvalue of Ω lacks."""
    drift = linearisation(sl.Model(p=2, k=2, gamma=1, spectrum=[0.5, 1.5])).drift
    generator = np.random.default_rng(0)
    states = np.transpose([9 * state_of_rank(drift, 2, generator) for _ in range(5)])
    moved = jacobian.into_cone(drift, states, margin)
    for state, inside in zip(states.T, moved.T, strict=True):
        np.testing.assert_allclose(jacobian.into_cone(drift, state, margin), inside)
        assert np.linalg.eigvalsh(drift.omega(inside))[0] == pytest.approx(margin, abs=1e-12)
        np.testing.assert_array_equal(jacobian.into_cone(drift, inside, margin - 1e-9), inside)


def test_the_diffusion_has_a_drift_outside_the_cone_and_none_once_diverged():
    model = sl.Model(p=1, k=1, gamma=1, equations=FLIPPED)
    limit = DiffusionLimit(model, sl.Overlaps(1, 1))
    rates = limit.rates(np.array([[4, 3.9, np.nan], [2, 2, 2]]), 0)
    # A student that is parallel to its teacher steps only on the tenth of labels that are flipped.
    M_rate = -0.1 * np.sqrt(2 / np.pi)
    np.testing.assert_allclose(rates.T[:2], [[0.1 + 4 * M_rate, M_rate]] * 2, atol=1e-7)
    assert np.isnan(rates[:, 2]).all()


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fixed", sl.Overlaps(1, 1)], ids=["fixed", "on the teacher"])
def test_runs_and_the_diffusion_with_flipped_labels_have_the_predicted_spread(start):
    model, d = sl.Model(p=1, k=1, gamma=1, equations=FLIPPED), 40_000
    runs = sl.compare(model, start, d=d, t=[0.1, 1], seeds=4096)
    paths = sl.simulate(model, start, d=d, t=runs.time, seeds=4096, engine="diffusion")
    law = sl.fluctuations(model, start, t=runs.time)
    for name in "Q", "M", "risk":
        gaps = [(each[name] - runs[f"{name}_ode"]).values for each in (runs, paths)]
        assert_same_mean(*gaps)
        for gap in gaps:
            assert_mean(gap**2 / model.dt(d), law[f"{name}_std"].values ** 2)
