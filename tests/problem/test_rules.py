"""Batches, momentum, schedules, the sphere and readouts, alone and together."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sgdlimit as sl
from sgdlimit import studies
from sgdlimit.config import schema
from sgdlimit.problem import starts
from sgdlimit.runs import batch
from sgdlimit.runs.case import Case

import against_plain
import plain
from helpers import ROOT, assert_mean, run_case, run_with_stops, weights

# Each entry names the public program that computed it.
REFERENCE = json.loads((ROOT / "tests/reference/general.json").read_text())
LAYERED = {"gamma_second": 1.5, "weight_decay": 0.3, "teacher_second": [1.5, -0.7]}
ONE_INPUT = {"schedule": "1/(1 + alpha)", "spherical": True, "readout": "sqrt"} | LAYERED
EVERYTHING = ONE_INPUT | {"batch": 5, "momentum": 0.6, "schedule": "2 - step(t - 0.1)"}
OPTIONS = {
    "small batch": {"batch": 2},
    "large batch": {"batch": 7},
    "momentum": {"momentum": 0.8, "gamma": 0.5},
    "sum": {"readout": "sum", "gamma": 0.5},
    "frozen": LAYERED | {"gamma": 0},
    "one input": ONE_INPUT,
    "everything": EVERYTHING,
}
each_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def model_with(options):
    return sl.Model(**{"p": 3, "k": 2, "gamma": 2, "noise": 0.1} | options)


def start_for(model):
    start = sl.Overlaps(*plain.overlaps(*weights(3, 2, 12)))
    return starts.adapt_to_model(start, model)


@each_option
@pytest.mark.parametrize(("d", "shape"), [(5, "generic"), (7, "span"), (40, "generic")])
def test_the_same_draws_give_the_reference_sgd(options, d, shape):
    against_plain.chain_on_the_same_draws(model_with(options), *weights(3, 2, d, shape))
    against_plain.weights_on_the_same_draws(model_with(options), *weights(3, 2, d, shape))


@each_option
@pytest.mark.parametrize(("d", "shape"), [(6, "generic"), (13, "twins")])
@pytest.mark.filterwarnings("ignore:students that start identical")
def test_the_engines_have_the_law_of_the_reference_sgd(options, d, shape):
    against_plain.engines_in_law(model_with(options), *weights(3, 2, d, shape))


def test_dead_units_and_a_start_at_zero():
    model = model_with({"batch": 4, "momentum": 0.5, "activation": "relu", "gamma": 4})
    against_plain.engines_in_law(model, *weights(3, 2, 14))
    student, teacher = weights(3, 2, 14)
    student[1:] = 0
    against_plain.engines_in_law(model_with({"batch": 4, "momentum": 0.5}), student, teacher)


@each_option
def test_the_drift_the_risk_and_the_fluctuations_match_the_reference(options):
    model = model_with(options)
    against_plain.drift_and_risk(model, start_for(model))
    against_plain.step_covariance(model, start_for(model))
    # Euler's term, and a velocity's lag, must be far below a standard error.
    d = int(1e4 * model.dt(1) * max(model.batch, (1 - model.momentum) ** -2))
    against_plain.predicted_spread(model, start_for(model), d=d, seeds=1024)


@pytest.mark.parametrize("name", ["spherical", "sum", "batch"])
def test_against_public_programs(name):
    case = REFERENCE[name]
    result = sl.integrate(
        sl.Model(**case["model"]), sl.Overlaps(**case["start"]), alpha=case["alpha"]
    )
    assert result.alpha.values.tolist() == case["alpha"]
    for variable in {"Q", "M", "risk"} & set(case):
        np.testing.assert_allclose(result[variable], case[variable], rtol=0, atol=case["tolerance"])


def test_a_batch_that_grows_with_d_follows_a_recursion():
    """As d → ∞ with γ ∝ b ∝ d, a step is Ω ← (I + hH) Ω (I + hH)ᵀ + h²V·d/b, where h = γ/(pd)."""
    case, d = REFERENCE["large_batch"], 20_000
    rates = {"gamma": case["gamma_over_d"] * d, "batch": case["batch_over_d"] * d}
    model, start = sl.Model(**case["model"], **rates), sl.Overlaps(**case["start"])
    runs = sl.simulate(model, start, d=d, alpha=np.multiply(case["steps"], 2), seeds=32)
    assert runs.step.values.tolist() == case["steps"]

    p, h, path = model.p, case["gamma_over_d"] / model.p, [start.omega]
    for _ in range(case["steps"][-1]):
        pull, variance = plain.erf_averages(model, path[-1])
        move = np.eye(len(path[-1]))
        move[:p] += h * pull @ np.linalg.inv(path[-1])
        path.append(move @ path[-1] @ move.T)
        path[-1][:p, :p] += h * h * variance / case["batch_over_d"]
    expected = np.array(path)[case["steps"]]
    assert_mean(runs.Q.values, expected[:, :p, :p])
    assert_mean(runs.M.values, expected[:, :p, p:])

    # The public program agrees on M after one step. Its Q is not SGD's, by up to 0.009: the gap is
    # in the students' own part of h²HΩHᵀ. It states no tolerance, so only its course is compared.
    np.testing.assert_allclose(expected[0, :p, p:], case["M"][0], atol=1e-12)
    np.testing.assert_allclose(expected[:, :p, :p], case["Q"], atol=0.01)
    np.testing.assert_allclose(expected[:, :p, p:], case["M"], atol=0.01)


def test_the_time_scale():
    model = sl.Model(p=4, k=1, gamma=12, batch=3, momentum=0.5, readout="sqrt")
    assert (model.gamma_eff, model.dt(96)) == (4, 0.5)
    both = sl.compare(model, d=960, alpha=[0.125, 0.25])
    assert both.time.values.tolist() == [2, 4]
    assert both.step.values.tolist() == [40, 80]
    assert both.alpha.values.tolist() == [0.125, 0.25]
    assert sl.integrate(model, t=both.time, d=960).step.values.tolist() == [40, 80]
    assert sl.integrate(model, alpha=0.25, limit="gradient_flow").time == 1
    assert sl.fluctuations(model, alpha=0.125).time == 2
    needed = sl.required_dimension(model, horizon_alpha=1 / 16, error=0.01)
    assert needed == sl.required_dimension(model, horizon=1, error=0.01)


def test_saad_and_sollas_values():
    model, K = sl.Model(p=3, k=3, gamma=1e-6, noise=0.1, readout="sum"), 3
    plateau = K / np.pi * (np.pi / 6 - K * np.arcsin(1 / (2 * K)))
    assert sl.fixed_point(model).risk / 2 == pytest.approx(plateau, rel=1e-4)
    floor = sl.fixed_point(model, sl.Overlaps(np.eye(K), np.eye(K))).risk / 2
    assert floor == pytest.approx(1e-6 * 0.1 * K / (2 * np.pi * np.sqrt(3)), rel=1e-4)


@pytest.mark.parametrize("p", [1, 2, 8])
def test_spherical_phase_retrieval_leaves_its_saddle_at_the_known_rate(p):
    g, noise = 0.05, 0.2
    model = sl.Model(p=p, k=1, gamma=g * p, noise=noise, activation="square", spherical=True)
    result = sl.fixed_point(model)
    assert result.eigenvalue[0] == pytest.approx(4 * (1 - g * (1 + 1 / p + 4 / p**2 + noise / 2)))
    assert len(result.eigenvalue) == p * (p + 1) // 2


def test_the_floor_on_the_sphere_and_lengths_that_never_move():
    model = sl.Model(p=1, k=1, gamma=0.05, noise=0.2, activation="square", spherical=True)
    end = sl.integrate(model, t=1e4)
    assert end.Q == 1
    assert end.risk == pytest.approx(2 * 0.05 * 0.2 / (1 - 6 * 0.05))


@pytest.mark.parametrize("options", [{"spherical": True}, {"readout": "sum"}])
def test_a_symmetric_start_has_the_drift_of_a_nearly_symmetric_one(options):
    model = sl.Model(p=11, k=2, gamma=0.3, noise=0.1, **options)
    fixed = starts.resolve(sl.Start("fixed"), model)
    nearly = sl.Overlaps(fixed.Q, fixed.M + 1e-14 * np.arange(11)[:, None])
    np.testing.assert_allclose(sl.drift(model).Q, sl.drift(model, nearly).Q, atol=1e-12)


def test_a_short_interval_of_a_schedule_is_not_passed_over():
    schedule = "step(t - 50)*step(54 - t)"
    result = sl.integrate(sl.Model(p=2, k=1, gamma=1, schedule=schedule), t=100)
    expected = sl.integrate(sl.Model(p=2, k=1, gamma=1), t=4)
    assert abs(result.M.values - expected.M.values).max() < 1e-9


@pytest.mark.parametrize("start", ["fixed", "span", "random"])
def test_named_starts_are_put_on_the_sphere(start):
    both = sl.compare(model_with({"spherical": True}), start, d=30, t=[0, 1], seeds=2)
    for Q in both.Q, both.Q_ode:
        np.testing.assert_allclose(np.diagonal(Q, axis1=-2, axis2=-1), 1, rtol=1e-13)


def test_a_random_start_takes_a_scale():
    start = sl.Start("random", scale=0.1)
    first = sl.simulate(model_with({}), start, d=50, t=0, seeds=2000)
    assert_mean(first.Q.values[:, 0], 0.01 * np.eye(3))
    assert_mean(first.M.values**2, 0.01 / 50)


def test_a_frozen_first_layer_gives_linear_regression():
    model = sl.Model(p=2, k=2, gamma=0, gamma_second=1, teacher_second=[2, -1])
    aligned = sl.Overlaps(np.eye(2), np.eye(2))
    result = sl.fixed_point(model, aligned)
    np.testing.assert_allclose(result.a, [2, -1])
    np.testing.assert_allclose(result.eigenvalue, [-1 / 6] * 2, rtol=1e-7)


@pytest.mark.parametrize("engine", ["overlaps", "weights"])
@given(
    seeds=st.lists(st.integers(0, 99), min_size=2, max_size=20, unique=True), d=st.integers(5, 20)
)
def test_a_seed_gives_the_same_run_beside_any_seeds_and_at_any_times(engine, seeds, d):
    model = model_with(EVERYTHING)
    together = sl.simulate(model, d=d, alpha=[0, 1, 3, 8], seeds=seeds, engine=engine)
    alone = sl.simulate(model, d=d, alpha=[8], seeds=seeds[-1:], engine=engine)
    assert alone.equals(together.isel(seed=[-1], time=[-1]))


@pytest.mark.parametrize("engine", ["overlaps", "weights"])
def test_a_checkpoint_holds_the_velocities_and_the_schedule(engine, monkeypatch):
    model = model_with(EVERYTHING | {"schedule": "1/(1 + alpha)"})
    case = Case(model=model, start=sl.Start("span"), d=30, steps=(0, 7, 40), engine=engine)
    whole = run_case(case, range(9))
    monkeypatch.setattr(batch, "CALL_SECONDS", 1e-9)
    result, stops = run_with_stops(case, range(9), kept=True)
    assert stops > 30
    np.testing.assert_array_equal(result["sgd/Q"], whole["sgd/Q"])


def test_a_config_and_its_store(tmp_path):
    (config := tmp_path / "c.yaml").write_text(
        "studies:\n  s: {kind: sweep, d: 40, p: 3, gamma_eff: 1/4, horizon_alpha: 3, seeds: 2,\n"
        "      Batch: 4, momentum: 1/2, spherical: Yes, readout: SUM, schedule: 1/(1+α)}",
        encoding="utf-8",
    )
    study = schema.load([config]).studies["s"]
    assert (
        studies.parse(json.loads(json.dumps(study.stored_settings()))).stored_settings()
        == study.stored_settings()
    )
    tree = sl.sweep(**study.stored_settings(), progress=False)
    wanted = {"batch": 4, "spherical": True, "schedule": "1 / (1+alpha)", "readout": "sum"}
    (case,) = sl.select(tree, **wanted, gamma=0.5, gamma_eff=0.25).children.values()
    assert case["step"][-1] == 30
    np.testing.assert_array_equal(sl.rebuild(case).Q, case["sgd"].Q)
    assert "batch is set" in sl.summary(tree).outside_theorem.item()


SPHERICAL = model_with({"spherical": True})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: model_with({"batch": 2.5}), "batch must be a whole number"),
        (lambda: model_with({"batch": 0}), "batch must be between 1 and"),
        (lambda: model_with({"momentum": 1}), "momentum must be below 1"),
        (lambda: model_with({"readout": "add"}), "unknown readout"),
        (lambda: model_with({"spherical": "maybe"}), "must be true or false"),
        (lambda: model_with({"schedule": "1/alpha"}), "is inf at alpha = 0"),
        (lambda: model_with({"schedule": "1/(1 + x)"}), "unknown variable 'x'"),
        (lambda: model_with({"schedule": np.exp}), "must be a formula in alpha or t"),
        (lambda: model_with({"gamma": 0}), "unless gamma_second trains"),
        (lambda: model_with(OPTIONS["frozen"] | {"momentum": 0.5}), "gamma = 0 freezes"),
        (lambda: sl.simulate(model_with({"schedule": "1 - t"}), d=99, t=2), "not negative"),
        (lambda: sl.integrate(model_with({"schedule": "1 - t"}), t=2), "not negative"),
        (lambda: sl.fixed_point(model_with({"schedule": "1/(1 + t)"})), "has no fixed point"),
        (lambda: sl.drift(SPHERICAL, start_for(model_with({}))), "must start on the sphere"),
        (lambda: sl.integrate(SPHERICAL, t=1, alpha=1), "one of t and alpha"),
        (lambda: sl.simulate(SPHERICAL, d=9), "one of t and alpha"),
        (lambda: sl.Start("fixed", scale=2), "only the start 'random' takes a scale"),
        (lambda: sl.sweep(d=9, gamma=1, horizon=2, horizon_alpha=2), "not both"),
    ],
)
def test_what_makes_no_sense_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
