"""A number is right to its stated error, or the call is refused."""

import json

import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure

import sgdlimit as sl
from sgdlimit.runs import diagnostics

from helpers import SIGMAS, assert_mean, assert_same_mean

MODEL = sl.Model(p=2, k=1, gamma=1)


def test_the_diffusion_crosses_a_level_when_the_ode_does():
    runs = sl.first_passage(MODEL, d=10**9, below=0.2, horizon=10, engine="diffusion", seeds=8)
    np.testing.assert_allclose(runs.passage_time, 0.5017, atol=2e-4)
    np.testing.assert_allclose(runs.risk, 0.2, atol=1e-9)
    at = sl.integrate(MODEL, t=runs.passage_time.mean().item())
    assert at.risk.item() == pytest.approx(0.2, abs=1e-5)


def test_the_diffusions_passages_have_sgds_spread():
    options = {"d": 2000, "below": 0.1, "horizon": 10, "seeds": 400}
    paths, runs = (
        sl.first_passage(MODEL, engine=x, **options).passage_time.values
        for x in ("diffusion", "overlaps")
    )
    assert_same_mean(paths, runs)
    assert_same_mean((paths - paths.mean()) ** 2, (runs - runs.mean()) ** 2)


def test_a_passage_just_past_the_horizon_does_not_count():
    runs = sl.first_passage(MODEL, d=10**9, below=0.2, horizon=0.5, engine="diffusion")
    assert not runs.crossed
    assert runs.risk > 0.2


def test_the_diffusions_default_steps_show_a_spread_at_any_d():
    model, d, t = sl.Model(p=2, k=2, gamma=2, noise=0.05), 10**15, np.linspace(0, 8, 17)
    paths = sl.compare(model, d=d, t=t, seeds=1000, engine="diffusion")
    assert_mean(
        paths.error.values / np.sqrt(model.dt(d)), sl.fluctuations(model, t=t).error_mean.item()
    )


def test_the_diffusion_refuses_what_it_would_get_wrong():
    noisy = sl.Model(p=2, k=1, gamma=1, noise=0.1)
    with pytest.raises(ValueError, match="by their noise more than by their drift"):
        sl.first_passage(noisy, d=500, below=0.0095, horizon=100, seeds=64, engine="diffusion")
    with pytest.raises(ValueError, match=r"only for small steps.*raise d to 32"):
        sl.simulate(MODEL, d=8, t=1, engine="diffusion")
    with pytest.raises(ValueError, match="only for small steps"):
        sl.sweep(d=1000, gamma_eff=1, momentum=0.99, engine="diffusion")


@pytest.mark.parametrize(
    ("keys", "start", "message"),
    [
        ({"readout": "sqrt"}, "fixed", "only for the readout 'mean'"),
        ({"readout": "sum"}, "fixed", "only for the readout 'mean'"),
        ({}, sl.Overlaps(np.ones((128, 128)), np.zeros((128, 2))), "nearly orthogonal"),
        ({}, sl.Overlaps(np.eye(128), np.zeros((128, 2)), a=[11] * 128), "second layer of order 1"),
    ],
)
def test_the_mean_field_refuses_where_its_closure_fails(keys, start, message):
    with pytest.raises(ValueError, match=message):
        sl.integrate(sl.Model(p=128, k=2, gamma=0.1, **keys), start, t=[5], limit="mean_field")


@pytest.mark.slow
def test_no_dimension_is_promised_where_runs_diverge():
    model = sl.Model(p=1, k=1, gamma=0.01, activation="hermite3")
    with pytest.raises(ValueError, match="Gaussian limit is no guide"):
        sl.required_dimension(model, horizon=2, error=0.3)


@pytest.mark.slow
def test_the_dimension_is_raised_until_trials_confirm_it():
    model, seeds = sl.Model(p=1, k=1, gamma=0.12, activation="square", noise=0.1), 2000
    d = sl.required_dimension(model, horizon=1, error=1)
    runs = sl.compare(model, d=d, t=np.linspace(0, 1, 513), seeds=range(5000, 5000 + seeds))
    assert (runs.error <= 1).mean() > 0.95 - SIGMAS * np.sqrt(0.95 * 0.05 / seeds)


@pytest.mark.parametrize(
    ("b", "a"), [(3, 4), (1.5, 2), (0.5, 0.5), (0.5, 2), (2, 1), (1.5, 5), (6, 2), (10, 10)]
)
def test_the_default_bands_of_a_power_law_keep_its_risk(b, a):
    d = 20_000
    law, i = sl.Spectrum.power_law(b, teacher_exponent=a), np.arange(1.0, d + 1)
    eigenvalues, signal = i**-b / np.mean(i**-b), i**-a / np.sum(i**-a)
    model = sl.Model(p=1, k=1, gamma=1, activation="linear", spectrum=law.at(d))
    bands = sl.integrate(model, sl.Overlaps(0, 0), t=0, bands=True)
    of_bands = bands.P_band.values.ravel() * model.spectrum.values
    for t in np.geomspace(0.01 / eigenvalues[0], 0.5 / eigenvalues[-1], 200):
        cut = of_bands @ np.exp(-2 * t * model.spectrum.values)
        assert cut == pytest.approx(signal @ np.exp(-2 * t * eigenvalues), rel=0.01)


def test_a_power_law_with_large_steps_has_no_gaussian_limit():
    law = sl.Spectrum.power_law(1.5, ratio=2).at(1000)
    with pytest.raises(ValueError, match="Gaussian limit holds only for small steps"):
        sl.fluctuations(sl.Model(p=1, k=1, gamma=0.2, activation="linear", spectrum=law), t=1)


def test_no_mean_and_no_figure_hides_runs_that_diverge():
    keys = {"p": 1, "k": 1, "gamma": 0.12, "activation": "square", "noise": 0.1}
    both = sl.compare(sl.Model(**keys), d=12, t=np.linspace(0, 4, 65), seeds=200)
    lost = int(both.diverged.sum())
    assert 20 < lost < 100
    study = sl.dataset(sl.sweep(**keys, d=12, horizon=4, seeds=200, progress=False))
    for name in "risk", "Q", "M":
        assert np.isposinf(both[name].mean("seed")[-1]).all()
        assert np.isposinf(study[name].mean("seed")[-1]).all()
    ax = sl.overlay(both, ax=Figure().subplots())
    median, marks, *_ = ax.lines
    assert np.isfinite(median.get_ydata()).all()
    np.testing.assert_array_equal(marks.get_xdata(), np.unique(both.diverged_at[both.diverged]))
    assert f"SGD: {lost} of 200 diverged" in [x.get_text() for x in ax.get_legend().get_texts()]


@pytest.mark.parametrize("again", [lambda run: sl.extend(run, t=3), sl.rebuild])
def test_results_of_two_models_are_not_taken_for_one(again):
    def runs(noise, seeds):
        return sl.simulate(sl.Model(p=2, k=1, gamma=1, noise=noise), d=50, t=[0, 1], seeds=seeds)

    options = {"data_vars": "minimal", "coords": "minimal", "compat": "override"}
    first = runs(0, [0, 1])
    joined = [
        xr.concat([first, runs(0.5, [2, 3])], "seed", **options),
        xr.concat([first, runs(0.5, [0, 1])], "seed", **options).isel(seed=[2, 3]),
        xr.concat([first, runs(0.5, [0, 1])], "noise", data_vars="all"),
    ]
    for run in joined:
        with pytest.raises(ValueError, match="joined from several results"):
            again(run)
    alike = xr.concat([first, runs(0, [2, 3])], "seed", **options)
    np.testing.assert_array_equal(again(alike).Q[:, :2], alike.Q)


def test_the_provenance_says_what_was_run():
    case = json.loads(sl.compare(MODEL, d=10, t=1, seeds=16).provenance)["case"]
    assert (case["seeds"], case["keep"], case["odes"]) == (16, 16, ["full"])


def test_the_advised_dimension_has_small_enough_steps():
    model = sl.Model(p=1, k=1, gamma=1, momentum=0.93)
    advised = float(diagnostics.long_steps(model, 8, 1, "the limit").split("raise d to ")[1])
    assert not diagnostics.long_steps(model, int(advised), 1, "the limit")
