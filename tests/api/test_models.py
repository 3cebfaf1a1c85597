import dataclasses

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import sgdlimit as sl
from sgdlimit.problem import starts
from sgdlimit.runs import solutions
from sgdlimit.runs.batch import Batch
from sgdlimit.runs.case import Case

import plain
from helpers import assert_mean, assert_same_mean, run_with_stops, weights

MODEL = sl.Model(p=3, k=2, gamma=1.5, noise=0.01)


def test_dimensions_and_coordinates():
    sgd = sl.simulate(MODEL, d=10, t=[0, 0.01, 0.26, 1], seeds=[7, 3])
    assert sgd.Q.dims == ("seed", "time", "student", "student2")
    assert sgd.M.dims == ("seed", "time", "student", "teacher")
    assert sgd.seed.values.tolist() == [7, 3]
    assert sgd.step.values.tolist() == [0, 0, 5, 20]
    assert (sgd.time == sgd.step * 0.05).all()
    ode = sl.integrate(MODEL, t=sgd.time, d=10)
    assert ode.Q.dims == sgd.Q.dims[1:]
    assert (sgd.risk - ode.risk).sizes == sgd.risk.sizes
    for result in sgd, ode, sl.drift(MODEL):
        assert all(variable.attrs["long_name"] for variable in result.variables.values())


def test_the_nearest_time_is_found_where_times_repeat():
    both = sl.compare(sl.Model(p=2, k=2, gamma=1), d=10, t=np.geomspace(0.01, 1, 9))
    assert both.step.values.tolist() == [0, 0, 1, 1, 2, 4, 6, 11, 20]
    assert both.sel(time=0.5, method="nearest").equals(both.isel(time=7))
    assert both.sel(time=[0.04, 2], method="nearest").equals(both.isel(time=[2, 8]))
    assert both.sel(time=xr.DataArray([0.1], dims="x"), method="pad").step.values.tolist() == [2]
    assert both.sel(time=0).sizes["time"] == 2
    own = xr.DataArray(both.risk_ode.values, {"time": both.time.values})
    assert (both.risk_ode - own == 0).sum() == 9
    assert xr.concat([both, both], "seed", data_vars="all").sizes["time"] == 9


def test_names_in_any_letter_case_give_the_same_run():
    options = {"d": 10, "t": 1}
    model = sl.Model(p=1, k=1, gamma=1, activation="ReLU", inputs="Gaussian")
    found = sl.simulate(model, "Span", engine="WEIGHTS", device="CPU", **options)
    model = sl.Model(p=1, k=1, gamma=1, activation="relu")
    assert found.identical(sl.simulate(model, "span", engine="weights", **options))
    assert sl.fixed_point(MODEL, "Plateau").identical(sl.fixed_point(MODEL))


@pytest.mark.parametrize(("p", "k", "d"), [(20, 2, 10), (9, 2, 10), (3, 12, 10)])
def test_overlaps_of_weights_in_single_precision(p, k, d):
    for seed in range(6):
        Q, M, P = plain.overlaps(*(w.astype(np.float32) for w in weights(p, k, d, seed=seed)))
        first = sl.compare(sl.Model(p=p, k=k, gamma=1), sl.Overlaps(Q, M, P), d=d, t=0)
        np.testing.assert_allclose(first.Q[0, 0], Q, atol=2e-6)
        assert first.error < 1e-12


def test_the_model_is_keyword_only_and_frozen():
    with pytest.raises(TypeError):
        sl.Model(3, 2, 1.5)
    with pytest.raises(dataclasses.FrozenInstanceError):
        MODEL.p = 4


@pytest.mark.parametrize(("d", "engine"), [(4, "weights"), (5, "overlaps"), (10**12, "overlaps")])
def test_auto_takes_the_chain_wherever_it_is_valid(d, engine):
    assert sl.simulate(MODEL, "span", d=d, t=0).attrs["engine"] == engine


@pytest.mark.parametrize(("gamma", "d"), [(3 / 64, 64), (3.0, 4096), (3000.0, 4 * 10**9)])
def test_sgd_follows_the_ode(gamma, d):
    """The mean is biased by O(δt), which is far below its standard error here."""
    model = sl.Model(p=3, k=2, gamma=gamma, noise=0.1)
    start = sl.Start("span", P=[[1, 0.4], [0.4, 2]])
    sgd = sl.simulate(model, start, d=d, t=[1, 2], seeds=128)
    ode = sl.integrate(model, start, t=sgd.time)
    for name in "Q", "M", "risk":
        assert_mean(sgd[name].values, ode[name].values)


def test_cases_have_independent_streams_and_equal_cases_one():
    def moves(**changes):
        model = dataclasses.replace(MODEL, **changes)
        return sl.simulate(model, d=100, t=0.1, seeds=2000).M.values[:, 0, 0, 0]

    first, second = moves(), moves(noise=0.0100001)
    assert_mean((first - first.mean()) * (second - second.mean()), 0)
    np.testing.assert_allclose(moves(gamma=0.3), moves(gamma=3 * 0.1), atol=1e-12)


@pytest.mark.parametrize("d", [2, 3, 5, 30])
def test_a_random_start_has_the_law_of_gaussian_weights(d):
    P = np.array([[1, 0.4], [0.4, 2]])
    teacher = np.sqrt(d) * np.linalg.cholesky(P) @ np.eye(2, d)
    Q, M, _ = plain.overlaps(np.random.default_rng(0).standard_normal((20_000, 3, d)), teacher)
    first = sl.simulate(MODEL, sl.Start("random", P=P), d=d, t=0, seeds=1500).isel(time=0)
    for found, expected in (first.Q.values, Q), (first.M.values, M):
        assert_same_mean(found, expected)
        assert_same_mean(found**2, expected**2)


def test_each_seed_of_a_random_start_has_its_own_ode():
    sgd = sl.simulate(MODEL, "random", d=50, t=[0, 1], seeds=[4, 9])
    ode = sl.integrate(MODEL, "random", t=sgd.time, d=50, seeds=[4, 9])
    np.testing.assert_allclose(ode.Q[:, 0], sgd.Q[:, 0], atol=1e-14)
    assert np.abs(ode.M[0, 0] - ode.M[1, 0]).max() > 0.01


@given(
    p=st.integers(2, 6),
    k=st.integers(1, 4),
    d=st.integers(1, 12),
    shape=st.sampled_from(["generic", "span", "twins", "zero"]),
    seed=st.integers(0, 1000),
)
def test_any_start_whose_rank_fits_is_embedded_exactly(p, k, d, shape, seed):
    start = sl.Overlaps(*plain.overlaps(*weights(p, k, d, shape, seed)))
    for engine in "auto", "weights":
        first = sl.simulate(sl.Model(p=p, k=k, gamma=1), start, d=d, t=0, engine=engine)
        np.testing.assert_allclose(first.Q[0, 0], start.Q, rtol=0, atol=1e-12)
        np.testing.assert_allclose(first.M[0, 0], start.M, rtol=0, atol=1e-12)


@pytest.mark.parametrize("engine", ["overlaps", "weights"])
def test_a_diverged_run_is_marked_and_spoils_no_other(engine):
    model = sl.Model(p=1, k=1, gamma=3e4, noise=1)
    options = {"d": 2, "t": model.dt(2) * np.arange(4), "engine": engine}
    sgd = sl.simulate(model, seeds=40, **options)
    assert 0 < sgd.diverged.sum() < 40
    assert (np.isinf(sgd.risk[:, -1]) == sgd.diverged).all()
    assert np.isfinite(sgd.risk[:, 0]).all()
    for seed in sgd.seed.values[~sgd.diverged]:
        assert sl.simulate(model, seeds=[seed], **options).equals(sgd.sel(seed=[seed]))


@pytest.mark.parametrize("engine", ["overlaps", "weights"])
def test_a_restored_batch_goes_on_bit_for_bit(engine, monkeypatch):
    case = Case(model=MODEL, start=starts.Start("fixed"), d=6, steps=(0, 7, 500), engine=engine)
    whole = Batch(case, range(9), True, solutions.solve_shared(case)).run()
    monkeypatch.setattr("sgdlimit.runs.batch.CALL_SECONDS", 1e-5)
    results, stops = run_with_stops(case, range(9), kept=True)
    assert stops > 10
    np.testing.assert_equal(results, whole)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sl.Model(p=0, k=1, gamma=1), "p must be between"),
        (lambda: sl.Model(p=True, k=1, gamma=1), "p must be a number"),
        (lambda: sl.Model(p=2.5, k=1, gamma=1), "p must be a whole"),
        (lambda: sl.Model(p=2, k=1, gamma=0), "gamma must"),
        (lambda: sl.Model(p=2, k=1, gamma=1, noise=-1), "noise must"),
        (lambda: sl.Model(p=2, k=1, gamma=1, noise=np.nan), "noise must"),
        (lambda: sl.Model(p=2, k=1, gamma=1, activation="erff"), "did you mean 'erf'"),
        (lambda: sl.Overlaps(Q=[[1]], M=[[2]]), "not positive semidefinite"),
        (lambda: sl.Overlaps(Q=[[1, 0.5], [0, 1]], M=[[0], [0]]), "symmetric"),
        (lambda: sl.Overlaps(Q=np.eye(2), M=[[0]]), "M must have shape"),
        (lambda: sl.Overlaps(Q=[[1, 0], [0]], M=[[0]]), "Q must be a matrix"),
        (lambda: sl.drift(MODEL, sl.Overlaps(np.eye(2), np.eye(2))), "2 students, but p = 3"),
        (lambda: sl.drift(MODEL, "random"), "random start"),
        (lambda: sl.drift("erf"), "model must be"),
        (lambda: sl.integrate(MODEL, "random", t=1), "give d and seeds"),
        (lambda: sl.integrate(MODEL, t=[1, 0]), "never decrease"),
        (lambda: sl.integrate(MODEL, t=[]), "t must"),
        (lambda: sl.integrate(MODEL, t=1, limit="gf"), "unknown limit"),
        (lambda: sl.simulate(MODEL, d=4, t=1), "rank 5"),
        (lambda: sl.simulate(MODEL, "span", d=4, t=1, engine="overlaps"), "needs d ≥ p"),
        (lambda: sl.simulate(MODEL, d=10.5, t=1), "d must be a whole"),
        (lambda: sl.simulate(MODEL, d=10, t=1, seeds=[1, 1]), "none twice"),
        (lambda: sl.simulate(MODEL, d=10, t=1, seeds=[-1]), "a seed"),
        (lambda: sl.simulate(MODEL, d=10, t=1e30), "too many"),
        (lambda: sl.simulate(MODEL, d=10**13, t=0, engine="weights"), "GB"),
        (lambda: sl.simulate(MODEL, d=10, t=1, seeds=10**9), "seeds must be between 1 and 1e.08"),
        (lambda: sl.simulate(MODEL, d=10, t=1, seeds=range(10**9)), "number of seeds must be"),
        (lambda: sl.simulate(MODEL, d=10, t=np.arange(10**4), seeds=10**8), "GB"),
        (lambda: sl.simulate(MODEL, d=10, t=range(10**9)), "1,000,000,000 values; the limit"),
        (lambda: sl.simulate(MODEL, d=10**15, t=1), "hours, and the limit for one call is 500"),
        (lambda: sl.integrate(sl.Model(p=10**5, k=1, gamma=1), t=1), "GB"),
        (lambda: sl.drift(sl.Model(p=1, k=10**6, gamma=1)), "GB"),
        (lambda: sl.integrate(MODEL, t=1e30), "hours, and the limit"),
        (lambda: sl.compare(MODEL, "random", d=10, t=[1], seeds=10**8), "GB|hours"),
        (lambda: sl.Overlaps(Q=[[1]], M=[[1.0001]]), "not positive semidefinite"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_start_from_several_seeds_names_that_cause():
    last = sl.simulate(sl.Model(p=2, k=1, gamma=1), d=10, t=1, seeds=3).isel(time=-1)
    with pytest.raises(ValueError, match="Q has a seed axis"):
        sl.Overlaps(last.Q, last.M, last.P)
    with pytest.raises(ValueError, match="several seeds or times"):
        sl.Overlaps(last.Q.values, last.M.values, last.P.values)


def test_a_tensor_that_numpy_cannot_read_names_its_type():
    class Tensor:  # As PyTorch's behaves.
        shape, dtype = (4, 1), "torch.bfloat16"

        def __array__(self, *args, **kwargs):
            raise TypeError("Got unsupported ScalarType BFloat16")

    with pytest.raises(ValueError, match=r"type is torch\.bfloat16.*\.double\(\)"):
        sl.Weights(Tensor(), np.ones((4, 1)))
