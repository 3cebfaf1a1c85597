"""A key and the line that it stands for are treated alike, where a call fails or rewrites one."""

import numpy as np
import pytest

import sgdlimit as sl
from sgdlimit.analysis.result import Result
from sgdlimit.api.odes import overlap_error
from sgdlimit.runs.case import Case

SMALL = {"p": 1, "k": 1, "gamma": 1}


@pytest.mark.parametrize("keys", [{"target": "sqrt(4 + z1)"}, {"equations": "y0 = sqrt(4 + z1)"}])
def test_a_label_that_has_no_value_for_a_rare_sample_is_refused(keys):
    with pytest.raises(ValueError, match=r"the line y0 = .* has no finite value at the start"):
        sl.simulate(sl.Model(**SMALL, **keys), d=10**4, alpha=30)


def test_of_two_lines_that_could_fail_the_likelier_is_named():
    lines = "safe = sqrt(7 + zeta); root = sqrt(4 + zeta); decay = (safe + root)/100"
    with pytest.raises(ValueError, match="for a rare sample, the line root"):
        sl.simulate(sl.Model(**SMALL, equations=lines), d=10**4, alpha=30)


@pytest.mark.parametrize(
    ("keys", "start", "expected"),
    [
        ({}, sl.Start("fixed"), 2),
        ({}, sl.Start("fixed", a=[1]), 2),
        ({"equations": "a(0) = 1"}, sl.Start("fixed"), 2),
        ({"gamma_second": 1}, sl.Start("fixed"), 1),
    ],
)
def test_only_a_variable_that_changes_alters_the_error_that_is_read(keys, start, expected):
    """Warnings read `overlap_error`, and claims read `stated_error`."""
    model = sl.Model(**SMALL, **keys)
    stated = {"overlap_error": np.array(1.0), "solver_error": np.array(2.0)}
    solution = {name: stated[name] for name in sl.integrate(model, start, t=1) if name in stated}
    assert overlap_error(model, solution) == expected
    arrays = {f"ode/{name}": error for name, error in solution.items()}
    result = Result(Case(model=model, start=start, d=10, steps=(0, 1)), arrays)
    assert result.stated_error("Q") == expected


def test_optimize_says_why_it_cannot_replace_a_schedule_line():
    model = sl.Model(**SMALL, equations="age = 1 + alpha; schedule = 1/age")
    with pytest.raises(ValueError, match="the line schedule reads age"):
        sl.optimize(model, alpha=2, over={"schedule": (0, 2)})


def test_optimize_replaces_a_schedule_line_as_it_does_the_key():
    def best(**keys):
        model = sl.Model(**SMALL, noise=0.5, activation="linear", **keys)
        return sl.optimize(model, alpha=2, over={"schedule": (0, 2)}, pieces=2)

    from_key = best(schedule="1/(1 + alpha)", equations="decay = 0.1")
    assert best(equations="schedule = 1/(1 + alpha); decay = 0.1") == from_key
