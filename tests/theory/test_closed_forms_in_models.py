"""Random models that the rules reach: their drift and their risk, against three other sources."""

import numpy as np
import pytest
from printed import assert_matches_solver

import sgdlimit as sl
from sgdlimit.theory.means.step_means import is_sampled

import against_plain
from against_samples import RandomLine
from first_steps import FirstSteps
from helpers import weights


def _numbers(quick, slow, exhaustive):
    """Return three ranges of programs, which end at these numbers."""
    return [
        range(quick),
        pytest.param(range(quick, slow), marks=pytest.mark.slow),
        pytest.param(range(slow, exhaustive), marks=pytest.mark.exhaustive),
    ]


def _closed_programs(numbers):
    """Return the keys of those programs whose step is closed, which must be a good share."""
    programs = {number: RandomLine(number).keys() for number in numbers}
    closed = {x: keys for x, keys in programs.items() if not is_sampled(sl.Model(**keys))}
    assert len(closed) >= len(programs) / 3
    return closed


# A program with a closed step may have a sampled risk, and the tests allow for its stated error.
allows_a_rough_risk = pytest.mark.filterwarnings("ignore:the numerical error of the risk")


@allows_a_rough_risk
@pytest.mark.parametrize("numbers", _numbers(12, 30, 400), ids=str)
def test_the_printed_ode_is_the_solvers(numbers):
    for keys in _closed_programs(numbers).values():
        ode = assert_matches_solver(sl.Model(**keys))
        assert all(ode.is_closed_at(key) for key in ode if key != "risk")


@allows_a_rough_risk
@pytest.mark.parametrize("numbers", _numbers(6, 20, 200), ids=str)
def test_the_closed_drift_is_that_of_exact_runs(numbers):
    for keys in _closed_programs(numbers).values():
        steps = FirstSteps(keys)
        steps.check_drift()
        steps.check_measures()


@pytest.mark.filterwarnings("ignore:the numerical error of ψ")  # The test allows for it.
@pytest.mark.parametrize("numbers", _numbers(6, 20, 130), ids=str)
def test_the_closed_drift_is_the_sampled_one(numbers, closed_forms_off):
    cases = []
    for number, keys in _closed_programs(numbers).items():
        model, shape = sl.Model(**keys), ["generic", "span", "twins"][number % 3]
        overlaps, _ = against_plain.start_of(model, *weights(2, 2, 12, shape, seed=number))
        start = sl.Overlaps(overlaps.Q, overlaps.M, overlaps.P, variables={"b": [0.4, 0.7]})
        cases.append((model, start, sl.drift(model, start)))
    with closed_forms_off():
        for model, start, closed in cases:
            assert is_sampled(model)
            sampled = sl.drift(model, start)
            # A stated error is 3.5 standard errors, from few scrambles.
            allowed = 2 * sampled.attrs["quadrature_error"] + 1e-7
            assert allowed < 0.02 * (1 + max(np.abs(rate).max() for rate in closed.values()))
            for name, rate in closed.items():
                np.testing.assert_allclose(rate, sampled[name], 0, allowed, err_msg=model.equations)


def test_a_hinge_is_closed_only_for_a_noiseless_label():
    lines = "y0 = sign(z); loss = relu(1 - y*h); risk = h*z < 0"
    keys = {"p": 1, "k": 1, "gamma": 0.7, "equations": lines}
    assert not is_sampled(sl.Model(**keys))
    assert is_sampled(sl.Model(**keys, noise=0.5))
    for noise in 0, 0.5:
        FirstSteps(keys | {"noise": noise}).check_drift()


def test_a_threshold_that_never_clips_leaves_the_ode_as_it_is():
    keys = {"p": 1, "k": 1, "gamma": 0.7, "noise": 0.1, "activation": "linear"}
    lines = "dw = gamma*min(max(y - f, -limit), limit)"
    clipped = sl.Model(**keys, equations=lines, parameters={"limit": 1e9})
    assert not is_sampled(clipped)
    actual, expected = (sl.integrate(x, "fixed", alpha=2).Q for x in (clipped, sl.Model(**keys)))
    np.testing.assert_allclose(actual, expected, 0, 1e-8)
