"""The ODE of a user's equations, its stated error, and what is predicted from it."""

import json

import numpy as np
import pytest
from own_models import MODELS, own_model

import sgdlimit as sl
from sgdlimit.theory.means import recognition
from sgdlimit.theory.means.quadrature import points

from helpers import ROOT, assert_mean, assert_same_mean

REFERENCE = json.loads((ROOT / "tests/reference/equations.json").read_text())["cases"]
TWO_BANDS = {"values": [0.4, 1.8], "shares": [0.5, 0.5]}


@pytest.mark.parametrize("case", REFERENCE, ids=lambda case: case["name"])
@pytest.mark.slow
def test_the_trajectories_of_public_programs(case):
    model, bands = sl.Model(**case["model"]), "Q_band" in case["variables"]
    found = sl.integrate(model, sl.Overlaps(**case["start"]), alpha=case["alpha"], bands=bands)
    for name, values in ({"Q": case["Q"], "M": case["M"]} | case["variables"]).items():
        expected = np.reshape(values, found[name].shape)
        np.testing.assert_allclose(found[name], expected, rtol=0, atol=case["tolerance"])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in MODELS),
        ("XOR", {"spectrum": TWO_BANDS, "batch": 2, "spherical": True}),
        pytest.param(
            "the rest",
            {"spectrum": TWO_BANDS, "momentum": 0.3, "schedule": "1/(1 + alpha)"},
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_runs_lie_around_the_ode_with_the_predicted_variance(name, options):
    model, d = own_model(name, **options), 4000
    runs = sl.compare(model, d=d, alpha=[0.7], seeds=1024)
    predicted = sl.fluctuations(model, t=runs.time)
    for block in (x.removesuffix("_std") for x in predicted if x.endswith("_std")):
        gaps = (runs[block] - runs[f"{block}_ode"]).values / np.sqrt(model.dt(d))
        if block != "risk":  # A sampled risk has an error of its own, which every run shares.
            assert_mean(gaps, 0)
        assert_mean((gaps - gaps.mean(axis=0)) ** 2, predicted[f"{block}_std"].values ** 2)
    shortfall = predicted.error_shortfall.item() * np.sqrt(model.dt(d))
    assert_mean(runs.error.values / np.sqrt(model.dt(d)), predicted.error_mean.item() - shortfall)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["two heads", pytest.param("the rest", marks=pytest.mark.exhaustive)]
)
def test_the_diffusion_has_the_law_of_exact_runs(name):
    options = {"model": own_model(name), "d": 5000, "alpha": [0.7]}
    exact = sl.simulate(**options, seeds=1024)
    paths = sl.simulate(**options, seeds=64, engine="diffusion")
    for block in {"Q", "M", "a", "c", "v"} & set(exact):
        mean = exact[block].values.mean(axis=0)
        assert_same_mean(paths[block].values, exact[block].values)
        assert_same_mean((paths[block].values - mean) ** 2, (exact[block].values - mean) ** 2)


def _twins(**keys):
    """A model with a factored step, and the same one with lines that hide that."""
    hidden = sl.Model(**keys, equations="f = mean(sigma(2*h - h))")
    assert not recognition.has_factored_step(hidden)
    return sl.Model(**keys), hidden


@pytest.mark.slow
@pytest.mark.parametrize(("activation", "target"), [("erf", 1e-5), ("relu", 2e-4)])
@pytest.mark.usefixtures("no_closed_forms")
def test_a_sampled_ode_is_within_its_stated_error(activation, target, monkeypatch):
    closed, hidden = _twins(p=3, k=2, gamma=1.5, noise=0.1, activation=activation)
    alpha, ratios = np.linspace(0, 2, 9), []
    exact = sl.integrate(closed, alpha=alpha)
    for first_scramble in 100, 200:
        monkeypatch.setattr(points, "FIRST_SCRAMBLE_SEED", first_scramble)
        points.cached_scramble.cache_clear()
        found = sl.integrate(hidden, alpha=alpha)
        error = max(np.abs(found[x] - exact[x]).max().item() for x in "QM")
        assert error < min(target, found.solver_error)
        assert np.abs(found.risk - exact.risk).max() < min(target, found.risk_error)
        ratios.append(found.solver_error.item() / error)
    points.cached_scramble.cache_clear()
    assert min(ratios) < 5


@pytest.mark.usefixtures("no_closed_forms")
def test_the_diffusion_of_a_sampled_drift_follows_the_true_ode():
    closed, hidden = _twins(p=2, k=1, gamma=1, noise=0.1)
    paths = sl.simulate(hidden, d=10**14, t=[1], engine="diffusion")
    assert np.abs(paths.Q - sl.integrate(closed, t=[1]).Q).max() < 1e-5


def test_a_short_pulse_in_any_line_is_not_missed():
    """At p = k = 1 and σ(x) = x, dR/dα = −2γR + γ²(R + Δ)."""
    lines = "dw = -gamma*(1 + 2*sum(step(alpha - [begin, 320])*[1, -1]))*grad(loss, h)"
    keys = {"p": 1, "k": 1, "gamma": 0.5, "noise": 0.1, "activation": "linear"}
    model = sl.Model(**keys, equations=lines, parameters={"begin": 300})
    found = sl.integrate(model, alpha=[300, 320, 1000])
    np.testing.assert_allclose(found.risk, [0.1 / 3, 0.3, 0.1 / 3], atol=1e-5)


def test_at_a_break_the_runs_and_the_ode_measure_the_same_task():
    model = own_model("two heads", gamma=0.7, measures=["late"])
    both = sl.compare(model, d=100, alpha=[0.55, 0.56])
    np.testing.assert_allclose([both.late[0], both.late_ode], [[0, 1], [0, 1]])


def test_ojas_fixed_point():
    gamma, s = 0.1, 2.25
    model = own_model("Oja", p=1)
    found = sl.fixed_point(model, sl.Overlaps([[1]], [[0.9]]))
    # dM/dα = γ(1 + s − E h²)M and dQ/dα = 2γ(1 − Q)E h² + γ² E h², with E h² = Q + s·M².
    Q = 1 + gamma / 2
    error = found.solver_error.item()
    assert error < 1e-3
    assert abs(found.Q.item() - Q) < error
    assert abs(found.M.item() - np.sqrt((1 + s - Q) / s)) < error
    assert found.eigenvalue.real.max() < 0


@pytest.mark.parametrize(
    ("keys", "guess"),
    [({"p": 1, "k": 1}, sl.Overlaps(1, 0.9)), ({"p": 2, "k": 2, "noise": 0.1}, "plateau")],
)
@pytest.mark.filterwarnings("ignore:the numerical error of the fixed point")
@pytest.mark.usefixtures("no_closed_forms")
def test_a_sampled_fixed_point_at_singular_overlaps(keys, guess):
    exact, found = (sl.fixed_point(each, guess) for each in _twins(gamma=1, **keys))
    assert np.abs(found.Q - exact.Q).max() < min(found.solver_error, 1e-5)
    assert np.abs(found.eigenvalue - exact.eigenvalue).max() < found.eigenvalue_error


def test_a_fixed_point_keeps_a_layer_that_is_not_trained():
    model = sl.Model(p=1, k=1, gamma=0.5, teacher_second=[2])
    found = sl.fixed_point(model, sl.Overlaps([[1]], [[0.9]], a=[2.5]))
    assert found.a.item() == 2.5
    drift = sl.drift(model, sl.Overlaps(found.Q, found.M, a=[2.5]))
    assert max(np.abs(drift[x]).max() for x in "QM") < 1e-10


def test_required_dimension():
    model = own_model("AdaGrad-Norm", p=1, k=1, gamma=0.3)
    d = sl.required_dimension(model, horizon_alpha=1, error=0.03, probability=0.9)
    errors = sl.compare(model, d=d, alpha=1, seeds=range(5000, 7000)).error.values
    assert_mean(1.0 * (errors < 0.03), 0.9)


@pytest.mark.parametrize(
    "lines",
    [
        "dw = -gamma*[1, 2, 3, 4, 5, 6]*grad(loss, h)",
        "dw = -gamma*grad(loss, h)/(1 + Q[0, 1] + t); decay = norm2",
        "b(0) = ones(p); db = -b*(y - f)*sigma(h); f = mean(b*sigma(h))/sum(b^2)",
        "dw = -gamma*grad(loss, h)*c; c(0) = 2; y0 = sigma(z1) - sigma(z[1])/2",
        "da = -grad(loss, a); decay = a^2",
    ],
)
def test_closed_forms_hold_for_the_lines_in_which_they_are_recognised(
    lines, monkeypatch, closed_forms_off
):
    model = sl.Model(p=6, k=2, gamma=1.5, noise=0.1, equations=lines, measures=["loss"])
    assert recognition.has_factored_step(model)
    assert recognition.has_network_risk(model)
    closed = sl.integrate(model, alpha=[0.3])
    for name in "factored_step", "squared_combination":
        monkeypatch.setattr(recognition, name, lambda *_: None)
    monkeypatch.setattr(recognition, "is_reducible", lambda _: False)
    monkeypatch.setattr("sgdlimit.theory.solving.refinement.SMOOTH_ERROR", 1e-4)
    with closed_forms_off():
        sampled = sl.integrate(model, alpha=[0.3])
    assert 1e-9 < sampled.solver_error < 1e-3
    for name in set(closed) - {"solver_error", "risk_error", "loss_error"}:
        error = sampled.get(f"{name}_error", sampled.solver_error).item()
        np.testing.assert_allclose(sampled[name], closed[name], rtol=0, atol=error)
