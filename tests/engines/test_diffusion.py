"""The engine `diffusion`, against the chain and the ODE."""

import json

import numpy as np
import pytest
from scipy import stats

import sgdlimit as sl
from sgdlimit.problem import starts
from sgdlimit.runs.case import Case
from sgdlimit.theory.noise.diffusion import DiffusionLimit

from helpers import assert_mean, assert_same_mean, run_case, run_with_stops

MODEL = sl.Model(p=2, k=2, gamma=2, noise=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "start", "seeds"),
    [
        ({}, "span", 4000),
        ({"weight_decay": 0.2, "gamma_second": 1, "batch": 4}, "fixed", 60),
        ({"spherical": True, "schedule": "1 - t/2.1", "momentum": 0.5}, "fixed", 4000),
        ({"spectrum": [0.5, 1.5]}, "fixed", 60),
    ],
)
def test_the_diffusion_has_the_chains_law(options, start, seeds):
    model = sl.Model(p=2, k=2, gamma=2, noise=0.05, **options)
    arguments = {"d": 4000, "t": [0.01, 0.7, 2.1], "seeds": seeds}
    paths = sl.simulate(
        model, start, engine="diffusion", diffusion_step=2 if seeds < 99 else None, **arguments
    )
    runs = sl.compare(model, start, **arguments | {"seeds": 4000})
    for name in "Q", "M":
        gaps = [(each[name] - runs[f"{name}_ode"]).values[:, 1:] for each in (paths, runs)]
        assert_same_mean(*gaps)
        assert_same_mean(gaps[0] ** 2, gaps[1] ** 2)


@pytest.mark.slow
def test_the_diffusion_leaves_a_saddle_when_sgd_does():
    options = {"d": 300, "below": 0.003, "horizon": 400, "seeds": 300}
    model = sl.Model(p=2, k=2, gamma=2)
    paths, runs = (
        sl.first_passage(model, "random", engine=x, **options) for x in ("diffusion", "auto")
    )
    assert paths.crossed.all()
    assert stats.ks_2samp(paths.passage_time, runs.passage_time).pvalue > 1e-4
    assert_same_mean(paths.passage_time.values, runs.passage_time.values)
    assert "only approximates" in paths.approximation
    assert "approximation" not in runs.attrs


def test_the_spread_at_any_d_is_the_predicted_one():
    d, t = 10**12, [0.005, 0.3, 1]  # The first is inside the first step.
    paths = sl.compare(MODEL, d=d, t=t, seeds=2000, engine="diffusion", diffusion_step=1 / 32)
    gaps = (paths.M - paths.M_ode).values / np.sqrt(MODEL.dt(d))
    assert_mean(gaps**2, sl.fluctuations(MODEL, t=t).M_std.values ** 2)


def test_the_error_from_a_late_pulse_of_the_learning_rate_is_the_predicted_one():
    pulse = "0.05 + step(t - 8)*step(8.2 - t)"
    model, d = sl.Model(p=1, k=1, gamma=0.5, noise=0.01, schedule=pulse), 10**7
    paths = sl.compare(model, d=d, t=[9], seeds=8192, engine="diffusion")
    predicted = sl.fluctuations(model, t=[9]).error_mean.item()
    assert_mean(paths.error.values / np.sqrt(model.dt(d)), predicted)


def test_a_path_of_version_0_2_is_made_again_unless_its_model_reads_the_time():
    def old_path(schedule):
        model = sl.Model(p=1, k=1, gamma=0.5, schedule=schedule)
        path = sl.simulate(model, d=10**6, t=0.1, engine="diffusion")
        provenance = json.loads(path.provenance) | {"numerics": 5}
        return path.assign_attrs(provenance=json.dumps(provenance))

    steady, scheduled = old_path(None), old_path("1/(1 + t)")
    np.testing.assert_array_equal(sl.rebuild(steady).Q, steady.Q)
    with pytest.raises(ValueError, match="version 5 of the numerics"):
        sl.rebuild(scheduled)


@pytest.mark.parametrize(
    ("options", "step"), [({}, 1 / 2), ({"activation": "square", "gamma": 0.05}, 1 / 16)]
)
def test_the_steps_error_is_estimated_from_above(options, step):
    model = sl.Model(**{"p": 2, "k": 2, "gamma": 2, "noise": 0.05} | options)
    with pytest.warns(UserWarning, match="large part of this error"):  # The noise is far smaller.
        paths = sl.compare(
            model, d=2**53, t=np.linspace(0, 4, 8), engine="diffusion", diffusion_step=step
        )
    assert paths.error < paths.step_error < 100 * paths.error


def test_the_drift_of_many_runs_is_that_of_each_alone():
    model = sl.Model(p=3, k=2, gamma=2, noise=0.1, readout="sqrt", spherical=True)
    each = [
        starts.resolve(sl.Start("random", P=[[1, 0.3], [0.3, 2]]), model, 7, f"{i}")
        for i in range(11)
    ]
    diffusion = DiffusionLimit(model, each[0])
    states = np.transpose([diffusion.state(start) for start in each])
    expected = [diffusion.drift(state) for state in states.T]
    np.testing.assert_allclose(diffusion.rates(states, 0).T, expected, rtol=0, atol=1e-13)


def test_a_seed_gives_one_path_in_any_batch_at_any_times_and_through_stops(monkeypatch):
    steps = (0, 10**5, 7 * 10**5, 10**6)
    case = Case(model=MODEL, start="random", d=10**6, steps=steps, engine="diffusion", odes=())
    together = run_case(case, range(11))
    alone = sl.simulate(MODEL, "random", d=10**6, t=0.7, seeds=[9], engine="diffusion")
    alone = sl.extend(alone, t=1)
    np.testing.assert_array_equal(alone.Q[0], together["sgd/Q"][9, 2:])
    assert alone.step_error == together["runs/step_error"][9]
    monkeypatch.setattr("sgdlimit.runs.batch.CALL_SECONDS", 1e-9)
    stopped, stops = run_with_stops(case, range(11), kept=True)
    assert stops > 2
    np.testing.assert_equal(stopped, together)


@pytest.mark.slow
def test_a_sampled_drift_runs_from_a_singular_start():
    model = sl.Model(p=2, k=1, gamma=1, activation="relu")
    paths = sl.compare(model, "span", d=1000, t=[0.05], engine="diffusion")
    assert paths.error < 0.05


def test_claims_about_sgd_refuse_the_diffusion_and_other_results_say_so():
    with pytest.raises(ValueError, match="no evidence of how near SGD"):
        sl.sweep(kind="rate", engine="diffusion")
    with pytest.raises(ValueError, match="diffusion_step is for the engine"):
        sl.simulate(MODEL, d=10, t=1, diffusion_step=0.1)
    study = sl.sweep(d=10**15, gamma=1, seeds=2, engine="diffusion", progress=False)
    assert "only approximates" in sl.summary(study).approximation.item()
    assert sl.summary(study).step_error < 1e-3
