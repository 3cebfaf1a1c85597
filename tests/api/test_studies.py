"""The public functions on studies: running, selecting, refitting, rebuilding and plotting."""

import _thread
import json
import threading

import distributed
import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure

import sgdlimit as sl
from sgdlimit.execution.cluster.execute import Pool, Task, execute

from helpers import ROOT

RATE = {
    "kind": "rate",
    "d": [64, 256, 1024],
    "gamma_eff": [1 / 3, 1],
    "p": 3,
    "seeds": 20,
    "keep": 3,
}


@pytest.fixture(scope="module")
def study():
    return sl.sweep(**RATE)


@pytest.fixture
def client():
    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with distributed.Client(processes=False, protocol="tcp", host="127.0.0.1", **options) as client:
        yield client


def only(tree):
    (case,) = tree.children.values()
    return case


@pytest.mark.parametrize("start", ["fixed", "random"])
def test_a_study_holds_what_compare_gives(start):
    case = only(sl.sweep(d=50, gamma=2, noise=0.1, seeds=11, keep=2, start=start))
    both = sl.compare(sl.Model(p=4, k=2, gamma=2, noise=0.1), start, d=50, t=case.time, seeds=11)
    np.testing.assert_array_equal(case["runs"].error, both.error)
    np.testing.assert_array_equal(case["runs"].risk, both.risk)
    np.testing.assert_array_equal(case["sgd"].Q, both.Q[:2])
    np.testing.assert_array_equal(
        case["ode"].M, both.M_ode[:2] if start == "random" else both.M_ode
    )


def test_selecting_by_value(study):
    assert only(sl.select(study, d=256, gamma_eff=1 / 3)).attrs["gamma"] == 1
    assert len(sl.select(study, d=[64, 1024]).children) == 4
    assert len(study.children) == 6
    with pytest.raises(ValueError, match=r"no case has d = 100; those left have \[64, 256, 1024\]"):
        sl.select(study, d=100)
    with pytest.raises(ValueError, match="did you mean 'gamma_eff'"):
        sl.select(study, gama_eff=1)


def test_selecting_by_defaults_rows_and_rounded_values(study):
    for wanted in (
        {"weight_decay": 0, "gamma_second": 0.0, "inputs": "Gaussian"},
        {"teacher_activation": "erf", "teacher_second": [1, 1]},
        {"teacher_activation": None, "start": sl.Start("fixed")},
        {"noise": np.float32(0.01), "Engine": "OVERLAPS"},
        {"gamma_eff": np.float32([1 / 3, 1]), "p": sl.summary(study).p[0]},
    ):
        assert len(sl.select(study, **wanted).children) == 6
    layered = sl.sweep(d=9, gamma=1, teacher_second=[1.5, -0.7], noise=np.float32(0.01), seeds=1)
    for row in [1.5, -0.7], np.array([1.5, -0.7]), [[1.5, -0.7]], "(1.5, -0.7)":
        assert len(sl.select(layered, teacher_second=row, noise=0.01).children) == 1
    for wanted in {"teacher_second": [1, 1]}, {"noise": 0.0100001}, {"weight_decay": 1}:
        with pytest.raises(ValueError, match="no case has"):
            sl.select(layered, **wanted)


def test_a_studys_model_is_the_one_that_its_keys_give(study):
    assert sl.model_of(study, gamma_eff=1) == sl.Model(p=3, k=2, gamma=3, noise=0.01)
    with pytest.raises(ValueError, match=r"have 2 models; .* which are d, gamma, gamma_eff"):
        sl.model_of(study)
    keys = {"p": 1, "k": 1, "gamma": 0.5, "equations": "dw = c*gamma*sign(z); risk = step(-h*z)"}
    own = sl.sweep(**keys, parameters={"c": [1, 2]}, d=[8, 16], seeds=1, progress=False)
    assert sl.model_of(own, c=2) == sl.Model(**keys, parameters={"c": 2})


def test_the_model_of_a_study_that_an_earlier_version_stored_gives_its_ode():
    case = next(iter(sl.load(ROOT / "tests/data/format-1.zarr").children.values()))
    keys = {key: case.attrs[key] for key in ("d", "p", "gamma")}
    model = sl.model_of(ROOT / "tests/data/format-1.zarr", **keys)
    ode = sl.integrate(model, case.attrs["start"], t=case.time.values)
    np.testing.assert_allclose(ode.Q, case["ode"].Q, atol=1e-7)


def test_a_path_stands_for_its_study_and_other_things_are_refused(study):
    path = ROOT / "tests/data/format-1.zarr"
    assert sl.summary(str(path)).identical(sl.summary(sl.load(path)))
    assert sl.refit(path).identical(sl.refit(sl.load(path)))
    for call, message in (
        (lambda: sl.summary("results/a"), "neither a finished study's folder"),
        (lambda: sl.rebuild(study), "a study's cases are its children"),
        (lambda: sl.load(None), "path must be a path, not None"),
        (lambda: sl.summary(only(sl.select(study, d=64, gamma_eff=1))), "one case of a study"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_refitting_a_selection_equals_running_only_those_cases(study):
    found = sl.refit(sl.select(study, d=[64, 1024], gamma_eff=1), horizon=1)
    fresh = sl.sweep(**RATE | {"d": [64, 1024], "gamma_eff": 1, "horizon": 1, "records": 33})
    xr.testing.assert_allclose(found[["estimate", "low"]], sl.refit(fresh)[["estimate", "low"]])
    errors = sl.summary(fresh).error_mean.values
    assert found.estimate[0] == pytest.approx(np.log(errors[1] / errors[0]) / np.log(16))
    for table in found, sl.summary(study):
        assert all(variable.attrs["long_name"] for variable in table.variables.values())


def test_rebuilding(study):
    case = only(sl.select(study, d=256, gamma_eff=1))
    np.testing.assert_array_equal(sl.rebuild(case).Q, case["sgd"].Q)
    np.testing.assert_array_equal(sl.rebuild(case, seeds=[17]).risk[0], case["runs"].risk[17])
    run = sl.simulate(sl.Model(p=1, k=1, gamma=1), sl.Overlaps(0.7, 0.1), d=9, t=1, seeds=[5, 2])
    assert sl.rebuild(run).identical(run)
    run.attrs["provenance"] = json.dumps(json.loads(run.provenance) | {"numerics": 0})
    with pytest.raises(ValueError, match="version 0 of the numerics"):
        sl.rebuild(run)


def test_figures_go_on_the_users_axes(study):
    axes = Figure().subplots(1, 4)
    assert sl.plot(study, axes=axes[0]) == [axes[0]]  # The first figure is error_vs_d.
    np.testing.assert_allclose(
        axes[0].lines[0].get_ydata().astype(float), sl.summary(study).error_mean[:3]
    )
    both = sl.compare(sl.Model(p=3, k=2, gamma=1), d=64, t=np.geomspace(0.1, 10, 9), seeds=4)
    sl.overlay(both, x="alpha", log="xy", ax=axes[1])
    np.testing.assert_array_equal(axes[1].lines[1].get_xydata(), np.c_[both.alpha, both.risk_ode])
    sl.heatmaps(both, axes[2:])
    np.testing.assert_array_equal(axes[3].images[0].get_array(), both.M[0, -1])
    assert not plt.get_fignums()
    with pytest.raises(ValueError, match="needs 2 axes"):
        sl.plot(study, "collapse", axes[0])


def test_a_figure_names_the_noise_only_if_the_model_reads_it(study):
    assert "Δ" in sl.plot(study, axes=Figure().subplots())[0].get_title()
    keys = {"p": 1, "k": 1, "gamma": 0.5, "equations": "dw = gamma*z", "d": [16, 32, 64]}
    hebb = sl.sweep(kind="rate", **keys, seeds=8, progress=False)
    assert sl.plot(hebb, axes=Figure().subplots())[0].get_title() == "p = 1"
    assert set(sl.refit(hebb).outside_theorem.values) == {"the model has its own equations"}


def test_a_prediction_shows_at_one_learning_rate_and_says_if_it_is_rough(study):
    one = sl.select(study, gamma_eff=1)
    _, against_rate = sl.plot(one, "collapse", Figure().subplots(1, 2))
    (predicted,) = (line for line in against_rate.lines if line.get_label() == "predicted")
    assert predicted.get_marker() == "_"

    def legend(tree):
        (ax,) = sl.plot(tree, "constant", Figure().subplots())
        return [text.get_text() for text in ax.get_legend().get_texts()]

    assert legend(one)[-1] == "predicted"
    rough = one.copy(deep=True)
    for node in rough.subtree:
        if "std_relative_error" in node.data_vars:
            node["std_relative_error"] = 0.06
    assert "6%" in legend(rough)[-1].replace("\\", "")


def test_single_runs_quantiles_and_a_legend_inside_the_users_axes():
    study = sl.sweep(d=list(range(20, 36)), gamma=1, seeds=5, records=3, progress=False)
    figure = Figure(figsize=(5, 2))
    left, right = figure.subplots(1, 2)
    sl.plot(study, "risk", left, runs=2, quantiles=[0.1, 0.9])
    both = sl.compare(sl.Model(p=4, k=2, gamma=1), d=20, t=[0, 1, 2], seeds=5)
    sl.overlay(both, ax=right, runs=2, quantiles=[0.1, 0.9])
    figure.draw_without_rendering()
    for ax in left, right:
        median, first, second = (line.get_ydata() for line in ax.lines[:3])
        np.testing.assert_array_equal(
            [median, first, second], [both.risk.median("seed"), *both.risk[:2]]
        )
        edges = ax.collections[0].get_paths()[0].vertices[:, 1]
        np.testing.assert_allclose(
            np.unique(edges), np.unique(both.risk.quantile([0.1, 0.9], "seed"))
        )
        assert (
            ax.get_window_extent().count_contains(ax.get_legend().get_window_extent().corners())
            == 4
        )


def test_a_bad_setting_is_a_value_error():
    with pytest.raises(ValueError, match=r"^sedes: unknown key; did you mean 'seeds'"):
        sl.sweep(d=10, gamma=1, sedes=3)


def test_a_client_gives_the_same_study(study, client):
    assert sl.sweep(**RATE, client=client).identical(study)


@pytest.mark.parametrize("start", ["fixed", "random"])
def test_slow_work_can_send_each_report_of_its_progress(start, client, monkeypatch):
    monkeypatch.setattr("sgdlimit.execution.cluster.execute.REPORT_SECONDS", -1)
    settings = {"d": 64, "gamma": 1, "seeds": 2, "start": start}
    assert sl.sweep(**settings, client=client).identical(sl.sweep(**settings))


def test_the_longest_tasks_start_first(client):
    def number(report):
        worker = distributed.get_worker()
        worker.started = getattr(worker, "started", 0) + 1
        return worker.started

    seconds = [3, 9, 1, 7, 5, 8, 2]
    order = [x.result for x in execute([Task(number, (), s, "") for s in seconds], Pool(client))]
    assert [s for _, s in sorted(zip(order, seconds, strict=True))] == sorted(seconds)[::-1]


@pytest.mark.parametrize("remote", [False, True])
def test_ctrl_c_stops_a_sweep_and_frees_the_worker(remote, client):
    threading.Timer(3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):  # The sweep would take days.
        sl.sweep(d=10**11, gamma=4, seeds=8, client=client if remote else None)
    assert client.submit(abs, -1).result(timeout=60) == 1


def test_heatmaps_put_students_in_rows_and_zero_in_the_middle_colour():
    Q, M = (("student", "student2"), np.zeros((2, 2))), (("teacher", "student"), np.zeros((1, 2)))
    for ax in sl.heatmaps(xr.Dataset({"Q": Q, "M": M}), Figure().subplots(1, 2)):
        (image,) = ax.images
        assert (len(image.get_array()), image.norm(0.0)) == (2, 0.5)
