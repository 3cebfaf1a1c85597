"""The first step at a level, against a record of every step."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sgdlimit as sl
from sgdlimit.runs import batch
from sgdlimit.runs.case import Case
from sgdlimit.runs.passage import Passage

from helpers import run_case, run_with_stops

MODEL = sl.Model(p=3, k=1, gamma=3, noise=0.1)
D, STEPS = 30, 150
WATCHED = {
    "risk": lambda runs: runs.risk,
    "m[2, 0]": lambda runs: runs.M[:, :, 2, 0],
    "Q": lambda runs: abs(runs.Q).max(["student", "student2"]),
}


@pytest.mark.parametrize("engine", ["overlaps", "weights"])
@given(of=st.sampled_from(list(WATCHED)), side=st.sampled_from([1, -1]), share=st.floats(0, 1))
def test_a_passage_is_the_first_step_at_the_level(engine, of, side, share):
    options = {"d": D, "seeds": 11, "engine": engine}
    every = sl.simulate(MODEL, alpha=np.arange(STEPS + 1) / D, **options)
    values = WATCHED[of](every).values
    level = np.quantile(values, share)
    crossed = side * values >= side * level
    wanted = {"of": of, "above" if side > 0 else "below": level}
    found = sl.first_passage(MODEL, horizon_alpha=STEPS / D, **wanted, **options)
    expected = np.where(crossed.any(axis=1), crossed.argmax(axis=1), np.inf)
    np.testing.assert_array_equal(found.passage_step, expected)
    np.testing.assert_array_equal(found.passage_alpha, expected / D)
    np.testing.assert_array_equal(found.crossed, crossed.any(axis=1))
    ends = np.minimum(expected, STEPS).astype(int)
    np.testing.assert_array_equal(found.Q, every.Q.values[np.arange(11), ends])


@pytest.mark.parametrize("stop", [True, False])
def test_later_records_and_checkpoints(stop, monkeypatch):
    model = sl.Model(p=3, k=1, gamma=3, noise=0.1, schedule="1/(1 + alpha)")
    fields = {"model": model, "start": sl.Start("fixed"), "d": D, "odes": ()}
    every = run_case(Case(**fields, steps=tuple(range(STEPS + 1))), range(9))
    steps = np.array([0, 0, 3, 20, 21, STEPS])
    case = Case(
        **fields, steps=tuple(steps.tolist()), passage=Passage(of="M", above=0.4, stop=stop)
    )
    monkeypatch.setattr(batch, "CALL_SECONDS", 1e-6)
    found, stops = run_with_stops(case, range(9), kept=True)
    assert stops > 1
    crossings = (every["sgd/M"].max(axis=(2, 3)) >= 0.4).argmax(axis=1)
    np.testing.assert_array_equal(found["runs/passage_step"], crossings)
    shown = np.minimum(steps, crossings[:, None]) if stop else steps[None]
    np.testing.assert_array_equal(
        found["runs/risk"], np.take_along_axis(every["runs/risk"], shown, 1)
    )


def test_runs_that_have_stopped_take_no_more_steps():
    case = Case(
        model=MODEL,
        start=sl.Start("fixed"),
        d=D,
        steps=(0, 10**18),
        odes=(),
        passage=Passage(of="M", above=0.5),
    )
    assert run_case(case, range(8))["runs/passage_step"].max() < 1000


def test_a_run_that_diverges_never_crosses():
    model = sl.Model(p=1, k=1, gamma=50, activation="linear")
    found = sl.first_passage(model, d=10, below=1e-9, horizon_alpha=1000, seeds=3)
    assert found.diverged.all()
    assert not found.crossed.any()


def test_a_study_stores_and_counts_passages():
    level = sl.integrate(MODEL, t=3).risk.item()
    wanted = {"of": "risk", "below": level, "d": D, "horizon": 3, "seeds": 16}
    tree = sl.sweep(kind="passage", p=3, k=1, gamma=3, noise=0.1, progress=False, **wanted)
    (case,) = tree.children.values()
    expected = sl.first_passage(MODEL, **wanted)
    np.testing.assert_array_equal(case["runs"].passage_step, expected.passage_step)
    np.testing.assert_array_equal(sl.rebuild(case, seeds=16).passage_step, expected.passage_step)
    assert 0 < sl.summary(tree).never_crossed == (~expected.crossed).sum() < 16
    assert len(sl.plot(tree, "passage")) == 2


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ({}, "one of above and below"),
        ({"above": 1, "below": 0}, "one of above and below"),
        ({"of": "M[0,1]", "above": 1}, "M is 3 × 1"),
        ({"of": "error_rate", "below": 0.1}, "unknown quantity"),
        ({"below": 0.1, "horizon_alpha": 1}, "one of horizon and horizon_alpha"),
    ],
)
def test_a_bad_quantity_or_level_is_refused(wanted, message):
    with pytest.raises(ValueError, match=message):
        sl.first_passage(MODEL, d=D, horizon=1, **wanted)
