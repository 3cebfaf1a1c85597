import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import sgdlimit as sl
from sgdlimit.problem import starts
from sgdlimit.kernels import overlaps
from sgdlimit.simd import random
from sgdlimit.kernels import weights as weights_kernel
from sgdlimit.simd.lanes import aligned, lanes

import plain
from helpers import assert_same_mean, weights

ENGINES = ["overlaps", "weights"]
STEPS = 300


@numba.njit
def _chain_draw(words, z, n, freedom):
    rng, radius2 = overlaps.draw(random.load(lanes(words, 0)), lanes(z, 0), n, freedom)
    lanes(z, 0)[n + 1] = radius2
    random.save(lanes(words, 0), rng)


@numba.njit
def _weights_draw(words, x, d):
    rng, noise = weights_kernel.draw(random.load(lanes(words, 0)), x, d, 0)
    random.save(lanes(words, 0), rng)
    return noise


def engine_and_words(kind, model, d, student, teacher):
    factor = starts.factor(sl.Overlaps(*plain.overlaps(student, teacher)))
    engine, words = kind(model, d, factor[None], None, ["a stream"]), aligned(4, dtype=np.uint64)
    words[:] = engine.words[0]
    return engine, words


@pytest.mark.parametrize(
    ("p", "k", "d", "shape"),
    [
        (1, 1, 2, "generic"),
        (4, 2, 6, "generic"),
        (4, 2, 7, "generic"),
        (2, 5, 40, "generic"),
        (19, 3, 64, "generic"),
        (5, 2, 30, "span"),
        (5, 2, 7, "span"),
        (4, 3, 30, "twins"),
        (3, 2, 9, "zero"),
    ],
)
def test_the_chain_follows_plain_sgd_on_the_same_draws(p, k, d, shape):
    model, n = sl.Model(p=p, k=k, gamma=1.5 * p, noise=0.1), p + k
    student, teacher = weights(p, k, d, shape)
    chain, words = engine_and_words(overlaps.OverlapChain, model, d, student, teacher)
    z, (column, row) = aligned(n + 3), np.triu_indices(p)
    for _ in range(STEPS):
        # The draws are coordinates in the orthonormal frame in which the weights are the factor.
        factor = np.zeros((n, n))
        factor[:, :k] = chain.state[0, : n * k, 0].reshape(n, k)
        factor[k + row, k + column] = chain.state[0, n * k :, 0]
        left, _, right = np.linalg.svd(factor.T @ np.vstack([teacher, student]))
        _chain_draw(words, z, n, float(d - n))
        x = z[:n, 0] @ left @ right[:n] + (np.sqrt(z[n + 1, 0]) * right[n] if d > n else 0)
        student = plain.sgd_step(model, student, teacher, x, z[n, 0])
        expected = np.hstack(plain.overlaps(student, teacher)[:2])
        np.testing.assert_allclose(chain.advance(np.array([1]))[0, 0], expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("p", "k", "d", "shape"),
    [(1, 1, 1, "generic"), (6, 3, 4, "generic"), (4, 2, 16, "span"), (9, 8, 100, "twins")],
)
def test_the_weights_engine_follows_plain_sgd_on_the_same_draws(p, k, d, shape):
    model = sl.Model(p=p, k=k, gamma=0.8 * p, noise=0.1)
    first = weights(p, k, d, shape)
    engine, words = engine_and_words(weights_kernel.WeightSGD, model, d, *first)
    teacher, student = np.split(
        engine.state[0, : p + k].reshape(p + k, -1)[:, :d] * np.sqrt(d), [k]
    )
    for found, expected in zip(
        plain.overlaps(student, teacher), plain.overlaps(*first), strict=True
    ):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-13)
    x = aligned(engine.state.shape[2])
    for rows in engine.advance(np.full(STEPS // 10, 10))[0]:
        for _ in range(10):
            noise = _weights_draw(words, x, d)
            student = plain.sgd_step(model, student, teacher, x.ravel()[:d], noise)
        expected = np.hstack(plain.overlaps(student, teacher)[:2])
        np.testing.assert_allclose(rows, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("d", "shape"),
    [(5, "generic"), (6, "generic"), (7, "generic"), (24, "generic"), (5, "span"), (9, "twins")],
)
def test_both_engines_and_plain_sgd_agree_in_law(d, shape):
    model, runs, steps = sl.Model(p=3, k=2, gamma=6.0, noise=0.3), 20_000, 12
    student, teacher = weights(3, 2, d, shape)
    start, rng = sl.Overlaps(*plain.overlaps(student, teacher)), np.random.default_rng(1)
    for _ in range(steps):
        x, zeta = rng.standard_normal((runs, d)), rng.standard_normal(runs)
        student = plain.sgd_step(model, np.broadcast_to(student, (runs, 3, d)), teacher, x, zeta)
    samples = [np.concatenate(plain.overlaps(student, teacher)[:2], axis=2)]
    for engine in ENGINES:
        end = sl.simulate(model, start, d=d, t=steps * model.dt(d), seeds=runs, engine=engine)
        samples.append(np.concatenate([end.Q[:, 0], end.M[:, 0]], axis=2))
    for first, second in (0, 1), (0, 2), (1, 2):
        a, b = samples[first].reshape(runs, -1), samples[second].reshape(runs, -1)
        assert_same_mean(a, b)
        assert_same_mean(a * a[:, :1], b * b[:, :1])
        assert stats.ks_2samp(a, b, method="asymp").pvalue.min() > 1e-5


@pytest.mark.parametrize("engine", ENGINES)
@given(
    seeds=st.lists(st.integers(0, 2**40), min_size=2, max_size=20, unique=True),
    d=st.integers(5, 12),
    start=st.sampled_from(starts.NAMES),
)
def test_a_seed_gives_the_same_run_in_any_company_and_at_any_times(engine, seeds, d, start):
    model = sl.Model(p=3, k=2, gamma=2.0, noise=0.1)
    together = sl.simulate(model, start, d=d, t=[0, 1, 3, 8], seeds=seeds, engine=engine)
    alone = sl.simulate(model, start, d=d, t=[8], seeds=seeds[-1:], engine=engine)
    assert alone.equals(together.isel(seed=[-1], time=[-1]))
    assert not np.array_equal(together.Q[0], together.Q[1])


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("P", [[[1.0]], [[0.0]]])
def test_a_noiseless_run_converges_without_subnormal_numbers(engine, P):
    model = sl.Model(p=1, k=1, gamma=1.0)
    end = sl.simulate(model, sl.Start("fixed", P=P), d=8, t=[1e4], seeds=8, engine=engine)
    np.testing.assert_allclose(end.Q, P[0][0], atol=1e-12)
    assert (end.Q > 1e-290).all()
