"""Going on from a result: extending an ODE, and starting from a state."""

import numpy as np
import pytest
import xarray as xr

import sgdlimit as sl

TRAINED = sl.Model(p=2, k=1, gamma=1, gamma_second=0.5)
ANNEALED = sl.Model(p=2, k=1, gamma=1, gamma_second=0.5, schedule="1/(1 + alpha)")
BANDED = sl.Model(p=1, k=1, gamma=1, spectrum={"values": [0.4, 1.6], "shares": [1, 1]})


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"d": 100, "observables": {"size": "trace(Q)"}, "limit": "gradient_flow"},
        {"start": "random", "d": 100, "seeds": [3, 5]},
        {"start": sl.Overlaps(np.eye(2), [[0.1], [0.2]], a=[1, -1])},
    ],
)
def test_an_extended_ode_is_the_one_with_all_the_times(options, tmp_path):
    sl.integrate(ANNEALED, alpha=[1, 2], **options).to_netcdf(tmp_path / "ode.nc")
    extended = sl.extend(xr.load_dataset(tmp_path / "ode.nc"), alpha=[4])
    xr.testing.assert_identical(extended, sl.integrate(ANNEALED, alpha=[1, 2, 4], **options))


def test_an_ode_that_cannot_be_extended_is_refused():
    ode = sl.integrate(TRAINED, t=[1])
    with pytest.raises(ValueError, match="give later times"):
        sl.extend(ode, t=[0.5])
    with pytest.raises(ValueError, match="joined"):
        sl.extend(ode.assign(M=ode.M + 0.01), t=[2])
    with pytest.raises(ValueError, match="does not record its start"):
        sl.extend(ode.drop_attrs().assign_attrs(ode="full"), t=[2])


@pytest.mark.parametrize(("model", "options"), [(TRAINED, {}), (BANDED, {"bands": True})])
def test_a_result_at_one_time_is_a_start_with_all_of_its_state(model, options):
    whole = sl.integrate(model, t=[1, 3], **options)
    rest = sl.integrate(model, whole.isel(time=0), t=[2])
    for name in {"Q", "M", "a"} & set(rest):
        np.testing.assert_allclose(rest[name][0], whole[name][1], atol=1e-10)


def test_one_run_is_a_start_for_others():
    run = sl.simulate(TRAINED, d=100, t=[1])
    np.testing.assert_allclose(sl.simulate(TRAINED, run, d=100, t=[0]).a, run.a)
    np.testing.assert_allclose(sl.fixed_point(TRAINED, run).risk, 0, atol=1e-9)


def test_a_start_that_would_lose_something_is_refused():
    last = sl.integrate(ANNEALED, t=[1]).isel(time=-1)
    with pytest.raises(ValueError, match=r"sl\.extend"):
        sl.integrate(ANNEALED, last, t=[1])
    assert sl.integrate(ANNEALED, last.drop_vars("time"), t=[0]).risk == last.risk
    with pytest.raises(ValueError, match="bands=True"):
        sl.integrate(BANDED, sl.integrate(BANDED, t=[1]), t=[1])
    with pytest.raises(ValueError, match="time axis"):
        sl.integrate(TRAINED, sl.integrate(TRAINED, t=[1, 2]), t=[1])


def test_an_ode_has_observables():
    ode = sl.integrate(TRAINED, t=[0, 1], observables={"product": "a[1]*M[1, 0]"})
    np.testing.assert_allclose(ode["product"], ode.a[:, 1] * ode.M[:, 1, 0])


def test_an_ode_is_refused_without_its_seeds_or_with_another_Q():
    ode = sl.integrate(TRAINED, "random", d=50, seeds=[3], t=[1])
    with pytest.raises(ValueError, match="any seeds"):
        sl.extend(ode.isel(seed=0, drop=True), t=[2])
    with pytest.raises(ValueError, match="joined"):
        sl.extend(ode.assign(Q=ode.Q + 0.01), t=[2])


def test_transposed_runs_are_extended():
    runs = sl.simulate(TRAINED, d=50, t=[0, 1], seeds=2).transpose("time", "seed", ...)
    xr.testing.assert_equal(
        sl.extend(runs, t=[2]), sl.simulate(TRAINED, d=50, t=[0, 1, 2], seeds=2)
    )
