"""All that a number depends on is in its key, and nothing else is."""

from dataclasses import replace

import pytest

import sgdlimit as sl
from sgdlimit.runs import identity
from sgdlimit.runs.case import Case

MODEL = sl.Model(p=2, k=2, gamma=1)
CASE = Case(model=MODEL, start=sl.Start("span"), d=9, steps=(0, 5), seeds=4)
OTHER_MODELS = {
    "p": 3,
    "k": 1,
    "gamma": 1.001,
    "noise": 0.1,
    "activation": "relu",
    "teacher_activation": "relu",
    "gamma_second": 1,
    "weight_decay": 1,
    "teacher_second": [1, 2],
    "inputs": "uniform",
    "batch": 2,
    "momentum": 0.5,
    "readout": "sum",
    "schedule": "1/(1 + t)",
    "spherical": True,
}


@pytest.mark.parametrize(
    "change",
    [
        *(
            {"model": replace(MODEL, **{name: x}), "engine": "auto"}
            for name, x in OTHER_MODELS.items()
        ),
        {"d": 10},
        {"start": sl.Start("random", scale=2)},
        {"start": sl.Start("fixed")},
        {"start": sl.Start("span", draw=1)},
        {"start": sl.Start("span", P=[[1, 0], [0, 2]])},
    ],
)
def test_another_problem_has_another_key_and_other_streams(change):
    other = replace(CASE, **change).identity
    assert other.key != CASE.identity.key
    assert other.stream(0) != CASE.identity.stream(0)


@pytest.mark.parametrize(
    "change",
    [
        {"steps": (0, 6)},
        {"steps": (0, 2, 5)},
        {"engine": "weights"},
        {"device": "cuda"},
        {"odes": ("full", "doubled")},
        {"predictions": ("prediction",)},
    ],
)
def test_another_view_of_the_runs_has_another_key_and_the_same_streams(change):
    other = replace(CASE, **change).identity
    assert other.key != CASE.identity.key
    assert other.stream(3) == CASE.identity.stream(3) != CASE.identity.stream(2)


@pytest.mark.parametrize("change", [{"seeds": 9}, {"keep": 2}, {"labels": {"role": "x"}}])
def test_what_changes_no_number_is_not_in_the_key(change):
    other = replace(CASE, **change).identity
    assert other.key == CASE.identity.key
    assert (other.name == CASE.identity.name) == ("labels" not in change)


def test_new_numerics_have_new_keys_and_the_same_streams(monkeypatch):
    key, stream = CASE.identity.key, CASE.identity.stream(0)
    monkeypatch.setattr(identity, "NUMERICS", identity.NUMERICS + 1)
    assert replace(CASE).identity.key != key
    assert replace(CASE).identity.stream(0) == stream
