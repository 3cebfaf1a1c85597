"""No run is computed twice."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import sgdlimit as sl
from sgdlimit import studies
from sgdlimit.execution import pruning

from helpers import assert_same_results, counted_steps, in_this_process, weights

SWEEP = {"d": 40, "p": 2, "gamma": 2, "noise": 0.1, "seeds": 20, "keep": 2, "record_every": 0.25}


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ({}, {"start": "random"}),
        ({}, {"weights": True}),
        ({"momentum": 0.9}, {}),
        ({"schedule": "1/(1 + alpha)", "gamma_second": 1}, {}),
        ({"spectrum": [0.5, 1.5]}, {"bands": True}),
        ({"gamma": 1e5}, {}),
    ],
)
def test_extended_runs_equal_those_with_all_the_times(options, arguments, monkeypatch):
    model = sl.Model(**{"p": 3, "k": 2, "gamma": 1, "noise": 0.1} | options)
    alpha, arguments = [0, 1, 2, 2, 3.5, 5], arguments | {"d": 20, "seeds": [4, 0, 9]}
    whole = sl.simulate(model, alpha=alpha, **arguments)
    first = sl.simulate(model, alpha=alpha[:3], **arguments)
    steps = counted_steps(monkeypatch)
    assert sl.extend(sl.extend(first, alpha=alpha[3:5]), alpha=alpha[5:]).identical(whole)
    assert sum(steps) == (0 if whole.diverged.all() else 3 * 60)
    assert sl.extend(first.sel(seed=[9, 4]), alpha=alpha[3:]).identical(whole.sel(seed=[9, 4]))
    assert sl.extend(first.sel(seed=0), alpha=alpha[3:]).identical(whole.sel(seed=0))


def test_extending_a_file_a_part_or_a_comparison(tmp_path):
    model, arguments = sl.Model(p=3, k=2, gamma=1, noise=0.1), {"d": 20, "seeds": 3}
    whole = sl.compare(model, t=[0, 1, 2], **arguments)
    first = sl.compare(model, t=[0, 1], **arguments)
    first.to_netcdf(tmp_path / "run.nc")
    for run in first, xr.load_dataset(tmp_path / "run.nc"), whole.isel(time=[0, 1]):
        assert sl.extend(run, t=2).identical(whole)
    with pytest.raises(ValueError, match="have reached t = 1; give later"):
        sl.extend(first, t=[0.5, 2])
    with pytest.raises(ValueError, match="with its seeds and times"):
        sl.extend(first.isel(time=0), t=2)


@pytest.mark.parametrize(
    ("first", "second", "steps"),
    [
        ({"horizon": 1}, {"horizon": 3}, 20 * 80),
        ({"horizon": 1.1}, {"horizon": 3, "seeds": 27}, 20 * 76 + 7 * 120),
        ({"horizon": 1, "layout": "grid"}, {"horizon": 3, "layout": "grid"}, 20 * 80),
        ({"horizon": 1, "start": "random"}, {"horizon": 2, "start": "random"}, 20 * 40),
        ({"horizon": 3}, {"horizon": 1, "record_every": 0.5}, 0),
        ({"horizon": 1}, {"horizon": 1, "record_every": 0.125}, 20 * 40),
        ({"layout": "grid"}, {}, 0),
        ({"keep": None}, {"observables": {"size": "trace(Q)"}}, 0),
        ({"d": [40, 80]}, {"d": [40, 80], "kind": "rate"}, 12 * (80 + 160)),
    ],
)
def test_the_workflow_takes_only_new_steps(first, second, steps, tmp_path, monkeypatch):
    in_this_process(tmp_path, "s", SWEEP | first, monkeypatch)
    cases = studies.parse({"kind": "sweep"} | SWEEP | second).cases
    pruning.delete(pruning.unread_files(tmp_path / "cache", cases))
    found, taken = in_this_process(tmp_path, "s", SWEEP | second, monkeypatch)
    assert taken == steps
    fresh, _ = in_this_process(tmp_path / "fresh", "s", SWEEP | second, monkeypatch)
    assert_same_results(found, fresh)


def test_a_passage_is_watched_for_across_the_join(tmp_path, monkeypatch):
    study = SWEEP | {"kind": "passage", "of": "M[0,0]", "above": 0.5}
    for number, horizon in enumerate([3, 6, 2]):
        found, _ = in_this_process(tmp_path, "s", study | {"horizon": horizon}, monkeypatch)
        fresh, _ = in_this_process(
            tmp_path / f"{number}", "s", study | {"horizon": horizon}, monkeypatch
        )
        assert_same_results(found, fresh)
        if horizon == 3:
            assert 0 < sl.summary(found).never_crossed < 20


def test_a_damaged_pack_is_computed_again(tmp_path, monkeypatch):
    study = SWEEP | {"layout": "grid", "d": [20, 40]}
    first, steps = in_this_process(tmp_path, "first", study, monkeypatch)
    assert sum(path.is_file() for path in (tmp_path / "cache").rglob("*")) == 1
    for number, at in enumerate([500, -10]):
        (pack,) = (tmp_path / "cache").rglob("*.zip")
        data = bytearray(pack.read_bytes())
        data[at] ^= 0xFF
        pack.write_bytes(data)
        again, steps_again = in_this_process(tmp_path, f"again{number}", study, monkeypatch)
        assert steps_again == steps
        assert_same_results(first, again)


@settings(max_examples=10)
@given(
    d=st.integers(2, 30), kind=st.sampled_from([np.float32, np.float64]), seed=st.integers(0, 99)
)
def test_weights_go_in_and_come_out(d, kind, seed):
    student, teacher = (x.T.astype(kind) for x in weights(3, 2, d, seed=seed))
    model, start = sl.Model(p=3, k=2, gamma=1, noise=0.1), sl.Weights(student, teacher)
    np.testing.assert_allclose(sl.simulate(model, start, t=0, weights=True).W[0], student, 1e-14)
    run = sl.simulate(model, start, d=d, t=[0, 2], seeds=2, weights=True)
    np.testing.assert_allclose(run.W_teacher[1], teacher, rtol=1e-14)
    last = sl.Weights(student=run.W[1], teacher=run.W_teacher[1])
    np.testing.assert_allclose(last.Q, run.Q[1, -1], atol=1e-13)
    np.testing.assert_allclose(last.M, run.M[1, -1], atol=1e-13)
    assert sl.rebuild(run).identical(run)
    if d >= 5:
        chain = sl.simulate(model, start, t=[0, 2])
        assert chain.identical(
            sl.simulate(model, sl.Overlaps(start.Q, start.M, start.P), d=d, t=[0, 2])
        )
        np.testing.assert_allclose(chain.Q[0, 0], run.Q[0, 0], atol=1e-12)


@pytest.mark.parametrize("engine", ["overlaps", "weights"])
def test_weights_follow_a_spectrum_in_order(engine):
    student, teacher = (x.T for x in weights(3, 2, 20))
    model = sl.Model(p=3, k=2, gamma=1, spectrum=[0.5, 1.5])
    run = sl.simulate(model, sl.Weights(student, teacher), t=0, engine=engine)
    np.testing.assert_allclose(run.M[0, 0], student.T * np.repeat([0.5, 1.5], 10) @ teacher / 20)


def test_weights_that_do_not_fit_are_refused():
    student, teacher = weights(3, 2, 20)
    model, start = sl.Model(p=3, k=2, gamma=1), sl.Weights(student.T, teacher.T)
    for call, message in (
        (lambda: sl.Weights(student, teacher), "try their transposes"),
        (lambda: sl.simulate(model, start, d=21, t=1), r"\(21, 3\)"),
        (
            lambda: sl.simulate(model, start, t=1, engine="overlaps", weights=True),
            "only the engine",
        ),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    study = sl.sweep(d=20, p=3, gamma=1, start=start, engine="weights", seeds=1, progress=False)
    assert sl.summary(study).start == "given"
