"""The engines `overlaps` and `weights`, against the reference SGD of `plain.py` and each other."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import sgdlimit as sl
from sgdlimit.costs import durations
from sgdlimit.engines import chain
from sgdlimit.problem import starts
from sgdlimit.runs.batch import Batch, engine_setup
from sgdlimit.runs.case import Case

import against_plain
import plain
from helpers import assert_same_mean, run_with_stops, weights

ENGINES = ["overlaps", "weights"]
# Each takes other branches of the kernels.
VARIANTS = [
    ({"activation": "relu", "teacher_activation": "tanh"}, None),
    ({"weight_decay": 0.7}, [0.8, -1.1, 1.4]),
    ({"gamma_second": 2, "teacher_second": [1.5, -0.7]}, None),
    ({"gamma_second": 2, "weight_decay": 0.7}, [0.8, -1.1, 1.4]),
]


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
def test_the_chain_follows_reference_sgd_on_the_same_draws(p, k, d, shape):
    model = sl.Model(p=p, k=k, gamma=1.5 * p, noise=0.1)
    against_plain.chain_on_the_same_draws(model, *weights(p, k, d, shape))


@pytest.mark.parametrize(
    ("p", "k", "d", "shape"),
    [(1, 1, 1, "generic"), (6, 3, 4, "generic"), (4, 2, 16, "span"), (9, 8, 100, "twins")],
)
def test_the_weights_engine_follows_reference_sgd_on_the_same_draws(p, k, d, shape):
    model = sl.Model(p=p, k=k, gamma=0.8 * p, noise=0.1)
    against_plain.weights_on_the_same_draws(model, *weights(p, k, d, shape))


@pytest.mark.parametrize(("variant", "a"), VARIANTS)
def test_variants_follow_reference_sgd_on_the_same_draws(variant, a):
    model = sl.Model(p=3, k=2, gamma=1, noise=0.1, **variant)
    against_plain.chain_on_the_same_draws(model, *weights(3, 2, 30), a)
    against_plain.weights_on_the_same_draws(model, *weights(3, 2, 30), a)


@pytest.mark.parametrize(
    ("d", "shape"),
    [(5, "generic"), (6, "generic"), (7, "generic"), (24, "generic"), (5, "span"), (9, "twins")],
)
def test_both_engines_and_reference_sgd_agree_in_law(d, shape):
    model, runs, steps = sl.Model(p=3, k=2, gamma=6.0, noise=0.3), 20_000, 12
    student, teacher = weights(3, 2, d, shape)
    start, rng = sl.Overlaps(*plain.overlaps(student, teacher)), np.random.default_rng(1)
    expected = plain.Learner(model, student, teacher).train(steps, runs, rng)
    samples = [np.concatenate([expected["Q"], expected["M"]], axis=2)]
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
def test_a_seed_gives_the_same_run_whatever_the_other_seeds_and_the_recorded_times(
    engine, seeds, d, start
):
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


@pytest.mark.parametrize("variant", [{}, {"activation": "linear", "target": "sign(z1) + z2^2/4"}])
def test_every_width_of_lanes_gives_the_same_runs(variant, monkeypatch):
    model = sl.Model(p=3, k=2, gamma=0.5, noise=0.1, **variant)
    case = Case(model=model, start=sl.Start("span"), d=6, steps=(0, 7, 300), odes=())
    usual = Batch(case, range(29), True, {}).run()
    monkeypatch.setattr(chain, "MIN_SECONDS_FOR_ANOTHER_WIDTH", 0)
    monkeypatch.setattr("sgdlimit.runs.batch.CALL_SECONDS", 1e-5)
    for seeds, width in (1, 1), (29, 16):
        assert chain.Chain().width(engine_setup(case, range(seeds))) == width
        results, stops = run_with_stops(case, range(seeds), kept=True)
        assert stops > 0
        for path, values in results.items():
            np.testing.assert_array_equal(values, usual[path][:seeds])


@pytest.mark.parametrize(
    ("keys", "lines"),
    [
        ({"target": "tanh(z1)*cos(z2)*sin(z1*z2)"}, "y0 = tanh(z1)*cos(z2)*sin(z1*z2)"),
        ({"weight_decay": 20}, "decay = 20"),
        ({"gamma_second": 30}, "da = -30*grad(loss, a)"),
    ],
)
def test_a_key_and_its_own_lines_have_the_same_cost(keys, lines):
    def costs(**options):
        model = sl.Model(p=2, k=2, gamma=1, **options)
        case = Case(model=model, start="fixed", d=100, steps=(0, 400))
        return durations.step_seconds(case), durations.ode_seconds(case)

    assert costs(equations=lines) == pytest.approx(costs(**keys), rel=0.02)
    assert costs(**keys) != pytest.approx(costs(), rel=0.02)


@pytest.mark.parametrize("scale", [1e-5, 1e-8, 1e-20])
@pytest.mark.parametrize("keys", [{}, {"batch": 2}, {"spectrum": [1, 2]}])
def test_runs_begin_at_a_tiny_random_start_with_all_of_its_digits(scale, keys):
    model, start = sl.Model(p=3, k=2, gamma=1, **keys), sl.Start("random", scale=scale)
    runs = sl.simulate(model, start, d=100, alpha=[0], seeds=2)
    ode = sl.integrate(model, start, d=100, alpha=[0], seeds=2)
    np.testing.assert_allclose(runs.Q, ode.Q, rtol=0, atol=1e-12 * scale**2)
    np.testing.assert_allclose(runs.M, ode.M, rtol=0, atol=1e-12 * scale)
