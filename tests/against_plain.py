"""Checks of any model against `plain`: both engines on the same draws, the drift, and the noise."""

import numba
import numpy as np

import sgdlimit as sl
from sgdlimit.engines.chain import kernel as chain_kernel
from sgdlimit.engines.chain.runs import ChainRuns
from sgdlimit.engines.protocol import Setup
from sgdlimit.engines.weights import kernel as weights_kernel
from sgdlimit.engines.weights.runs import WeightRuns
from sgdlimit.problem import overlaps, starts
from sgdlimit.simd import random
from sgdlimit.simd.lanes import aligned, lanes
from sgdlimit.theory.linear import Linearisation

import plain
from helpers import assert_mean

STEPS = 300


@numba.njit
def _chain_draw(words, z, n, freedom):
    rng, radius2 = chain_kernel.draw(random.load(lanes(words, 0)), lanes(z, 0), n, freedom)
    lanes(z, 0)[n + 1] = radius2
    random.save(lanes(words, 0), rng)


@numba.njit
def _weights_draw(words, x, d):
    rng, noise = weights_kernel.draw(random.load(lanes(words, 0)), x, d, 0)
    random.save(lanes(words, 0), rng)
    return noise


def _one_run(kind, model, student, teacher, a):
    """The run, a copy of its generator, its layout, and its first second layer."""
    start = sl.Overlaps(*plain.overlaps(student, teacher), a=a)
    layer = starts.second_layer(start, model)
    setup = Setup(model, student.shape[1], ["a stream"], overlaps.factor(start)[None], layer)
    run, words = kind(setup), aligned(4, dtype=np.uint64)
    words[:] = run.save()["words"][0]
    return run, words, setup.layout, np.ones(model.p) if layer is None else layer


def _assert_state(found, student, teacher, a):
    Q, M, _ = plain.overlaps(student, teacher)
    expected = {"Q": Q, "M": M, "a": a}
    for name, block in found.items():
        np.testing.assert_allclose(block, expected[name], rtol=0, atol=1e-9)


def chain_on_the_same_draws(model, student, teacher, a=None):
    p, k, d = model.p, model.k, student.shape[1]
    n = p + k
    chain, words, layout, a = _one_run(ChainRuns, model, student, teacher, a)
    z, (column, row) = aligned(n + 3), np.triu_indices(p)
    for _ in range(STEPS):
        # The draws are coordinates in the orthonormal frame in which the weights are the factor.
        state, factor = chain.save()["state"][0, :, 0], np.zeros((n, n))
        factor[:, :k] = state[: n * k].reshape(n, k)
        factor[k + row, k + column] = state[n * k : n * k + len(row)]
        left, _, right = np.linalg.svd(factor.T @ np.vstack([teacher, student]))
        _chain_draw(words, z, n, float(d - n))
        x = z[:n, 0] @ left @ right[:n] + (np.sqrt(z[n + 1, 0]) * right[n] if d > n else 0)
        student, a = plain.layered_step(model, student, a, teacher, x, z[n, 0])
        _assert_state(layout.unpack(chain.advance(np.array([1]))[0, 0]), student, teacher, a)


def weights_on_the_same_draws(model, student, teacher, a=None):
    n, d = model.p + model.k, student.shape[1]
    first = plain.overlaps(student, teacher)
    run, words, layout, a = _one_run(WeightRuns, model, student, teacher, a)
    state = run.save()["state"][0]
    teacher, student = np.split(state[:n].reshape(n, -1)[:, :d] * np.sqrt(d), [model.k])
    for found, expected in zip(plain.overlaps(student, teacher), first, strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-13)
    x = aligned(state.shape[1])
    for flat in run.advance(np.full(STEPS // 10, 10))[0]:
        for _ in range(10):
            noise = _weights_draw(words, x, d)
            student, a = plain.layered_step(model, student, a, teacher, x.ravel()[:d], noise)
        _assert_state(layout.unpack(flat), student, teacher, a)


def _rates(model, start, count):
    normals = np.random.default_rng(0).standard_normal((count, model.p + model.k + 1))
    return plain.step_rates(model, start.omega, normals, start.a)


def drift_and_risk(model, start):
    """ψ is the mean of the plain step."""
    found = sl.drift(model, start)
    Q, M, a, risk = _rates(model, start, 400_000)
    assert_mean(Q, found.Q.values)
    assert_mean(M, found.M.values)
    assert_mean(risk, sl.integrate(model, start, t=0).risk.item())
    if "a" in found:
        assert_mean(a, found.a.values)


def step_covariance(model, start):
    """Σ is the covariance of the plain step."""
    linear = Linearisation(model, start)
    Q, M, a, _ = _rates(model, start, 100_000)
    rates = np.hstack([Q[:, *np.tril_indices(model.p)], M.reshape(len(M), -1), a])
    rates = rates[:, : len(linear.drift.start)]
    rates -= rates.mean(axis=0)
    found = linear.step_covariance(linear.drift.start, 2**18, np.random.default_rng(1))
    assert_mean(rates[:, :, None] * rates[:, None, :], found)


def predicted_spread(model, start, t=0.2):
    """Runs lie around the ODE with the predicted variance. 4.5 standard errors are 7% in σ."""
    d = 1000
    runs = sl.compare(model, start, d=d, t=[t], seeds=2048)
    predicted = sl.fluctuations(model, start, t=runs.time)
    for name in {"Q", "M", "a", "risk"} & set(runs):
        gaps = (runs[name] - runs[f"{name}_ode"]).values / np.sqrt(model.dt(d))
        assert_mean(gaps, 0)
        assert_mean(gaps**2, predicted[f"{name}_std"].values ** 2)
