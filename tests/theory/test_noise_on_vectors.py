"""The noise of a step on vectors: its covariance, the runs' spread, and the diffusion."""

import numpy as np
import pytest

import sgdlimit as sl
from sgdlimit.problem import starts
from sgdlimit.problem.model import in_dimension
from sgdlimit.theory.drift import many_states
from sgdlimit.theory.noise.diffusion import DiffusionLimit
from sgdlimit.theory.noise.linearisation import Linearisation

from helpers import assert_mean, assert_same_mean

SPIKED = "x = ([2, 1]*normal(k)) @ W_star + input()"
ATTENTION = """
    x = input(2); y0 = softmax(z @ z.T); f = softmax(h @ h.T)
    loss = sum((y0 - f)^2)/2; risk = 2*loss
"""
AUTOENCODER = f"{SPIKED}; gap = x - sigma(h) @ W; loss = gap @ gap/2; risk = gap @ gap - x @ x"
SANGER = f"{SPIKED}; dW = gamma*(outer(h, x) - tril(outer(h, h)) @ W); risk = -sum(h^2)"
GAN = """
    real = sqrt(3)*normal()*W_star[0] + input()
    fake = sqrt(2)*normal()*W[0] + sqrt(0.5)*input()
    gain = ((W[1] @ real)^2 - (W[1] @ fake)^2)/2
    dW = gamma*[[-0.75], [1]]*grad(gain, W); risk = 1 - M[0, 0]^2
"""
AVERAGED = """
    f = sigma(h[0]); dW = [-gamma*grad(loss, W)[0], 2*(W[0] - W[1])]; risk = (y0 - sigma(h[1]))^2
"""
THREE_LAYERS = """
    B(0) = [[0.8, -0.4], [0.2, 0.9], [-0.5, 0.3]]
    f = mean(tanh(B @ sigma(h))); dB = -gamma*grad(loss, B)
"""
MODELS = {
    "attention": {"k": 1, "gamma": 1, "equations": ATTENTION},
    "autoencoder": {"k": 2, "gamma": 0.2, "equations": AUTOENCODER},
    "GAN": {"k": 1, "gamma": 0.4, "equations": GAN, "spherical": True},
    "averaged": {"k": 1, "gamma": 1, "noise": 0.1, "equations": AVERAGED},
    "matrix": {"k": 1, "gamma": 2, "equations": THREE_LAYERS},
    "spectrum": {"k": 1, "gamma": 0.4, "equations": GAN, "spectrum": [0.5, 1.5]},
    "batch": {"k": 2, "gamma": 0.2, "equations": SANGER, "batch": 2, "momentum": 0.5},
    "schedule": {"k": 1, "gamma": 1, "equations": AVERAGED, "schedule": "2 - 10*t"},
}


def model_named(name):
    return sl.Model(p=2, **MODELS[name])


def cases(*quick):
    return [pytest.param(x, marks=[] if x in quick else pytest.mark.exhaustive) for x in MODELS]


def test_the_covariance_of_a_step_is_that_of_steps_on_real_vectors():
    """The step has two inputs of unequal weight, all parts of A, a decay and a matrix variable, so
    any term of the same order that the theory had left out would show."""
    d, count, eigenvalues = 400, 20_000, np.repeat([1.5, 0.5], 200)
    lines = """
        x = input(2); u = tanh(h); B(0) = [[1, 0.5], [-0.5, 0.2]]; dB = u*(x[0] @ x[0]/d) - B
        dW = gamma*((B @ u).T @ x - u.T @ u @ W + outer(u[0], z[1]) @ W_star)
        decay = u[1]; risk = sum(u^2)
    """
    model = in_dimension(sl.Model(p=2, k=1, gamma=1, equations=lines, spectrum=[1.5, 0.5]), d)
    generator = np.random.default_rng(0)
    R = [[1, 0, 0.5], [0.4, 0.8, -0.5], [0, 0, 1]] @ generator.standard_normal((3, d)) / np.sqrt(d)
    W, W_star, B = R[:2], R[2:], np.array([[1, 0.5], [-0.5, 0.2]])

    x = generator.standard_normal((count, 2, d)) * np.sqrt(eigenvalues)
    u, z = np.tanh(x @ W.T), x @ W_star.T
    dW = (B @ u).mT @ x - u.mT @ u @ W + (u[:, 0, :, None] * z[:, 1, None]) @ W_star
    moved = W + (dW - u[:, 1, :, None] * W) / d
    dQ = (moved * eigenvalues) @ moved.mT - (W * eigenvalues) @ W.T
    dM = (moved - W) @ (W_star * eigenvalues).T
    dB = (u * np.mean(x[:, :1] ** 2, axis=2, keepdims=True) - B) / d
    rates = np.hstack([dQ[:, *np.tril_indices(2)], dM[..., 0], dB.reshape(count, -1)]) / model.dt(d)
    rates -= rates.mean(axis=0)

    start = starts.validate(sl.Weights(W.T * np.sqrt(d), W_star.T * np.sqrt(d)), model, d)
    linear = Linearisation(model, starts.resolve(start, model))
    totals = linear.drift.entries.totals
    covariance = linear.step_covariance(linear.drift.start, 2**16, generator)
    assert_mean(rates[:, :, None] * rates[:, None], totals(totals(covariance).T))

    # The diffusion's noises have that covariance too.
    diffusion = DiffusionLimit(model, starts.resolve(start, model))
    normals = generator.standard_normal((diffusion.normal_count, 2, count))
    noises = diffusion.noises(np.tile(diffusion.drift.start[:, None], count), normals, 0)[0].T
    assert_mean(noises[:, :, None] * noises[:, None], covariance)


@pytest.mark.parametrize(
    "lines",
    [
        "loss = (y - f)^2/2 + 0.3*sum(norm2)",
        "dw = -gamma*[1, 3]*grad(loss, h); decay = [0.1, 0.2]",
        "dW = -gamma*grad(loss, W) + t*[[1], [2]] @ W_star - [[0, 1], [2, 3]] @ W",
    ],
)
def test_the_closed_drift_of_many_states_is_that_of_each_alone(lines):
    model = sl.Model(p=2, k=1, gamma=0.7, noise=0.1, equations=lines)
    drift = DiffusionLimit(model, starts.resolve(starts.Start("fixed"), model)).drift
    assert many_states.takes_all_at_once(drift)
    states = drift.start[:, None] + np.random.default_rng(0).uniform(-0.1, 0.1, (5, 11))
    alone = np.transpose([drift(state, 0.4) for state in states.T])
    np.testing.assert_allclose(many_states.rates(drift, states, 0.4), alone, atol=1e-13)


def test_the_covariance_of_a_step_with_heavy_tails():
    """A product of independent standard normals to the powers 5, 3 and 3 has the variance
    9!!·5!!·5!!. Most of it comes from samples too rare for plain points to meet."""
    lines = "v(0) = 0; dv = h[0]^5*z[0]^3*normal()^3; risk = v"
    linear = Linearisation(sl.Model(p=1, k=1, gamma=1, equations=lines), sl.Overlaps(1, 0))
    generator, drift = np.random.default_rng(0), linear.drift
    estimates = [linear.step_covariance(drift.start, 2**13, generator)[-1, -1] for _ in range(32)]
    ratios = np.array(estimates) * drift.entries.units[-1] ** 2 / (945 * 15 * 15)
    assert ratios.std() < 0.1
    assert_mean(ratios, 1)


def test_heavy_tails_among_many_coordinates_that_do_not_matter():
    """A standard normal's fifth power has the variance 9!!, however many inputs a step has."""
    lines = "x = input(24); dw = gamma*z/1000; v(0) = 0; dv = normal()^5; risk = v"
    linear = Linearisation(sl.Model(p=1, k=1, gamma=1, equations=lines), sl.Overlaps(1, 0))
    generator, drift = np.random.default_rng(0), linear.drift
    estimates = [linear.step_covariance(drift.start, 2**12, generator)[-1, -1] for _ in range(8)]
    ratios = np.array(estimates) * drift.entries.units[-1] ** 2 / 945
    assert ratios.std() < 0.1
    assert_mean(ratios, 1)


def test_noise_that_no_point_meets_is_not_stated_to_be_zero():
    """A step is made once in 2²⁴ samples."""
    lines = "dw = gamma*prod(step(normal(24)))*sign(z); risk = 1 - M[0, 0]"
    model = sl.Model(p=1, k=1, gamma=1, equations=lines)
    with pytest.warns(Warning, match="numerical error of 100%"):
        sl.fluctuations(model, sl.Overlaps(1, 0), t=[0.01])


def assert_predicted_spread(model, runs, d):
    predicted = sl.fluctuations(model, t=runs.time)
    for name in {"Q", "M", "B", "risk"} & set(runs):
        gaps = (runs[name] - runs[name].mean("seed")).values
        assert_mean(gaps**2 / model.dt(d), predicted[f"{name}_std"].values ** 2)


@pytest.mark.parametrize("name", cases("matrix", "averaged"))
def test_runs_have_the_predicted_spread(name):
    """With 2048 seeds, the tolerance is 7% of a standard deviation. The time is short, since
    Sanger's rule soon fixes the first student's length, whose noise is then of a higher order."""
    model, d = model_named(name), 8000
    assert_predicted_spread(model, sl.simulate(model, d=d, t=[0.15], seeds=2048), d)


@pytest.mark.slow
def test_the_diffusion_has_the_runs_mean_and_spread():
    model, d = model_named("GAN"), 2000
    paths = sl.simulate(model, d=d, t=[0.2], seeds=64, engine="diffusion", diffusion_step=4)
    runs = sl.compare(model, d=d, t=[0.2], seeds=2048)
    for name in "Q", "M":
        gaps = [(each[name] - runs[f"{name}_ode"]).values for each in (paths, runs)]
        assert_same_mean(*gaps)
        assert_same_mean(gaps[0] ** 2, gaps[1] ** 2)
