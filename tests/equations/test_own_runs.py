"""Runs of a user's equations, against the same algorithms written by hand in R^d."""

from unittest.mock import patch

import numpy as np
import pytest
import xarray as xr
from own_models import MODELS, own_model

import sgdlimit as sl
from sgdlimit.kernels import cpu
from sgdlimit.problem.model import in_dimension
from sgdlimit.theory.means.averages.protocol import Bounded

import against_plain
import plain
from helpers import assert_mean, assert_same_mean, weights

TWO_BANDS = {"values": [0.4, 1.8], "shares": [1 / 3, 2 / 3]}


def _no_measures(model, P, state, alpha):
    return {"risk": Bounded(np.zeros(state["Q"].shape[:-2]))}


@patch("sgdlimit.theory.means.risk.measures", _no_measures)  # They would take most of the time.
def assert_same_law(name, model, engines, d=9, steps=9, runs=20_000):
    student, teacher = weights(model.p, model.k, d)
    start, student = against_plain.start_of(in_dimension(model, d), student, teacher)
    rng = np.random.default_rng(0)
    expected = plain.train_own(MODELS[name][0], model, student, teacher, steps, runs, rng)
    for engine in engines:
        seeds = runs // 10 if engine == "blocks" else runs
        end = sl.simulate(model, start, d=d, t=steps * model.dt(d), seeds=seeds, engine=engine)
        for block, values in expected.items():
            result = end[block].values.reshape(seeds, *values.shape[1:])
            assert_same_mean(result, values)
            assert_same_mean((result - values.mean(0)) ** 2, (values - values.mean(0)) ** 2)


@pytest.mark.parametrize("name", MODELS)
def test_each_engine_has_the_law_of_the_hand_written_step(name):
    assert_same_law(name, own_model(name), ["overlaps", "weights", "blocks"])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdaGrad-Norm", {"batch": 5}),
        ("each sample twice", {"spectrum": TWO_BANDS}),
        ("XOR", {"batch": 2, "spectrum": TWO_BANDS}),
        ("XOR", {"batch": 4, "momentum": 0.5, "spherical": True}),
        ("two heads", {"batch": 2, "schedule": "1/(1 + alpha)"}),
        ("the rest", {"batch": 2, "momentum": 0.4, "spectrum": TWO_BANDS}),
        ("the rest", {"momentum": 0.4, "schedule": "1/(1 + alpha)", "spherical": True}),
    ],
)
def test_the_law_with_other_keys(name, options):
    assert_same_law(name, own_model(name, **options), ["overlaps", "weights"], d=18)


@pytest.mark.parametrize("options", [{}, {"spherical": True}])
def test_the_law_across_the_ends_of_blocks(options):
    model = own_model("the rest", **options)
    assert_same_law("the rest", model, ["blocks"], d=80, steps=140, runs=5000)


def test_the_law_of_another_algorithm_is_told_apart():
    with pytest.raises(AssertionError):
        assert_same_law("each sample twice", sl.Model(p=3, k=2, gamma=1.5, noise=0.1), ["overlaps"])


def test_measures_are_means_over_a_fresh_sample():
    """With a shift, a scale, a spectrum, a vector and the time."""
    lines = MODELS["XOR"][2] + "; fields = h * z1 * alpha; size = xx * norm2[1]"
    measures = ["loss", "fields", "size"]
    model = sl.Model(
        p=3, k=2, gamma=1, noise=0.2, spectrum=TWO_BANDS, equations=lines, measures=measures
    )
    d, rng = 30_000, np.random.default_rng(1)
    run = sl.simulate(model, "random", d=d, alpha=0.1, weights=True).isel(seed=0, time=0)
    rows = np.hstack([run.W, run.W_teacher]).T / np.sqrt(d)
    covariance = rows * plain.eigenvalues(model, d) @ rows.T
    shift, scale, y0 = plain.Xor(model, rng).mixture({"zeta": np.zeros(400_000)})
    g = rng.multivariate_normal(np.zeros(5), covariance, len(shift))
    h, z = np.split(shift @ (rows[3:] @ rows.T) + scale * g, [3], axis=1)
    gap = (y0 - plain.mean(plain.sigma(h)))[:, 0]
    assert_mean(gap**2, run.risk.item())
    assert_mean(gap**2 / 2 + 0.1, run.loss.item())
    assert_mean(0.1 * h * z[:, :1], run.fields.values)
    mean_eigenvalue = plain.eigenvalues(model, d).mean()
    assert run["size"].item() == pytest.approx(0.25 * mean_eigenvalue * rows[1] @ rows[1])


def test_results_keep_the_names_and_the_shapes():
    model = sl.Model(
        p=3,
        k=2,
        gamma=1,
        equations="""
            b(0) = 0*ones(p); db = -rate*grad(loss, b); f = mean(sigma(h + b))
            G(0) = 1; dG = loss
            g(0) = [1, 2]; dg = z^2
        """,
        parameters={"rate": 1.5},
        measures=["loss"],
    )
    start = sl.Start("fixed", variables={"b": [1, 2, 3]})
    both = sl.compare(model, start, d=400, alpha=[0, 1], seeds=3)
    assert both.b.dims == ("seed", "time", "student")
    assert (both.G.dims, both.g_ode.dims) == (("seed", "time"), ("time", "teacher"))
    assert both.b_ode[0].values.tolist() == both.b[2, 0].values.tolist() == [1, 2, 3]
    np.testing.assert_allclose(both.g_ode[1], [2, 3], atol=both.solver_error.item())
    np.testing.assert_allclose(both.loss_ode, both.risk_ode / 2)
    assert (both.rate, "a" in both) == (1.5, False)


@pytest.mark.parametrize("engine", ["overlaps", "weights", "blocks", "diffusion"])
def test_runs_are_extended_and_rebuilt_from_a_file(engine, tmp_path):
    model, start = own_model("the rest"), sl.Start("fixed", variables={"v": [0.5, 0]})
    options = {"d": 2000, "seeds": 2, "engine": engine}
    whole = sl.simulate(model, start, alpha=[0.01, 0.05], **options)
    first = sl.simulate(model, start, alpha=[0.01], **options)
    xr.testing.assert_equal(sl.extend(first, alpha=[0.05]), whole)
    whole.to_netcdf(tmp_path / "runs.nc")
    xr.testing.assert_equal(sl.rebuild(xr.load_dataset(tmp_path / "runs.nc")), whole)


def test_a_comparison_is_extended_bit_for_bit():
    options = {"model": own_model("AdaGrad-Norm"), "d": 200, "seeds": 2}
    longer = sl.extend(sl.compare(alpha=[0.5], **options), alpha=[1])
    xr.testing.assert_equal(longer, sl.compare(alpha=[0.5, 1], **options))


def test_first_passage_of_a_variable_and_of_a_measure_that_reads_the_time():
    model = own_model("AdaGrad-Norm")
    every_step = sl.simulate(model, d=50, alpha=np.arange(101) / 50, seeds=4)
    result = sl.first_passage(model, d=50, of="G", above=0.26, horizon_alpha=2, seeds=4)
    assert result.crossed.all()
    np.testing.assert_array_equal(result.passage_step, (every_step.G >= 0.26).argmax("time"))

    model = sl.Model(p=1, k=1, gamma=1, equations="late = step(alpha - 0.3)", measures=["late"])
    result = sl.first_passage(model, d=50, of="late", above=0.5, horizon_alpha=2)
    assert result.passage_step.item() == 16


def test_the_default_step_written_out_and_a_new_value_compile_nothing(monkeypatch):
    def run(**keys):
        return sl.simulate(sl.Model(p=3, k=2, gamma=1, noise=0.1, **keys), d=100, t=1)

    lines = "dw = -rate*grad(loss, h)"
    default = run()
    run(equations=lines, parameters={"rate": 1})
    compiled = []
    monkeypatch.setattr(cpu, "compile_source", compiled.append)
    written = run(equations=sl.Model(p=3, k=2, gamma=1).describe().replace("a(0)", "#"))
    monkeypatch.setattr(cpu.tracing, "trace", compiled.append)
    faster = run(equations=lines, parameters={"rate": 3})
    assert not compiled
    assert faster.M[0, 0, 0, 0] > max(written.M[0, 0, 0, 0], default.M[0, 0, 0, 0])


def test_students_that_start_alike_may_be_parted_by_their_draws():
    start = sl.Overlaps(np.zeros((3, 3)), np.zeros((3, 2)))
    Q = sl.simulate(own_model("dropout"), start, d=100, alpha=1).Q[0, 0]
    assert Q[0, 0] + Q[1, 1] - 2 * Q[0, 1] > 1e-3


@pytest.mark.parametrize("batch", [1, 2])
def test_each_student_may_have_its_own_decay(batch):
    """With no gradient, a student's length is known exactly, in every geometry."""
    model = sl.Model(p=3, k=1, gamma=1, batch=batch, equations="dw = 0; decay = [1, 2, 5]")
    for engine in ["overlaps", "weights", "blocks"][: 4 - batch]:
        runs = sl.simulate(model, d=10, alpha=[0, 0.4 * batch], engine=engine)
        left = (1 - np.array([1, 2, 5]) / 10) ** 4
        np.testing.assert_allclose(runs.Q[0, 1], np.outer(left, left) * runs.Q[0, 0], rtol=1e-12)
    np.testing.assert_allclose(sl.drift(model).M[:, 0] * model.dt(1), -np.array([1, 2, 5]) / 4)


@pytest.mark.parametrize("engine", ["overlaps", "blocks"])
def test_a_changing_decay_may_erase_or_reverse_a_student(engine):
    model = sl.Model(p=3, k=1, gamma=1, equations="dw = 0; c(0) = [16, 24, 8]; dc = 0; decay = c")
    runs = sl.simulate(model, "random", d=16, alpha=[0, 3 / 16], engine=engine)
    left = (1 - np.array([16, 24, 8]) / 16) ** 3
    np.testing.assert_allclose(runs.Q[0, 1], np.outer(left, left) * runs.Q[0, 0], atol=1e-14)
