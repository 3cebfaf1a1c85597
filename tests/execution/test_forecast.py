"""What the plan expects of a run: its seeds, its sampled ODEs, and the use of its trials."""

import math
from unittest.mock import Mock

import numpy as np
import pytest

import sgdlimit as sl
from sgdlimit import studies
from sgdlimit.analysis import bootstrap, expected_seeds
from sgdlimit.analysis.result import Result
from sgdlimit.costs import batches, durations, forecast
from sgdlimit.costs.trials import odes, runs
from sgdlimit.execution import sequential
from sgdlimit.runs import solutions
from sgdlimit.runs.batch import Batch
from sgdlimit.runs.case import Case
from sgdlimit.runs.passage import Passage
from sgdlimit.theory.drift.flows import drift_for_ode
from sgdlimit.theory.solving import refinement

RATE = {"kind": "rate", "p": 1, "k": 1, "gamma": 1, "d": [256, 1024, 4096], "seeds": "auto"}


def small_case(p=2, steps=1000, **fields):
    model = sl.Model(p=p, k=2, gamma=1)
    return Case(model=model, start="fixed", d=500, steps=(0, steps), seeds=16, **fields)


def test_the_spreads_of_a_slope_are_those_of_the_claims_own_fit():
    cases, groups = studies.parse(RATE | {"gamma": [1, 2]}).cases[1:], "aabbb"
    spreads = np.array([1, 2, 3, 4, 5.0])
    planned = expected_seeds.slope_in_log_d(cases, spreads, 0.1, groups)
    fitted = bootstrap.slope(list(np.diag(spreads)), np.log([x.d for x in cases]), groups=groups)
    assert list(planned.spreads.values()) == pytest.approx(np.abs(fitted), abs=1e-12)


def test_the_expected_seeds_are_near_those_that_auto_adds():
    def cost(cases):
        return sum(durations.run_seconds(case, case.seeds) for case in cases)

    study = studies.parse(RATE | {"first_seeds": 64, "records": 2})
    ended = sequential.expected_cases(study)
    real = [result.case for result in sequential.run_until_decided(study, simulate)]
    assert cost(real) > 8 * cost(study.cases)  # So the first seeds alone would be far off.
    # Each analysis may ask for four times the seeds, and chance decides whether one more is made.
    assert 1 / 4 < cost(ended) / cost(real) < 4


def simulate(cases):
    solved = solutions.solve_together(cases)
    return [
        Result(case, solved[case] | Batch(case, range(case.seeds), True, solved[case]).run())
        for case in cases
    ]


def test_the_expected_seeds_keep_to_the_budget_and_to_a_fixed_number():
    study = studies.parse(RATE | {"first_seeds": 8, "budget_minutes": 0.002})
    seconds = sum(x.seeds * durations.seed_seconds(x) for x in sequential.expected_cases(study))
    assert 0.06 < seconds <= 0.12
    fixed = studies.parse(RATE | {"seeds": 8})
    assert sequential.expected_cases(fixed) == fixed.cases


def test_a_class_takes_its_trials_factor_and_a_small_one_the_mean(monkeypatch):
    factors = {2: 3.0, 3: 7.0, 4: math.nan}
    trial = Mock(side_effect=lambda case: factors[case.model.p] * durations.step_seconds(case))
    monkeypatch.setattr(runs, "step_seconds", trial)
    sizes = (2, 10**9), (2, 10**8), (3, 10**9), (4, 10**7)
    cases = [small_case(p, steps, odes=()) for p, steps in sizes]
    planned = forecast.Forecast(cases, "cases", forecast.Machine())
    fixed = [durations.run_seconds(case, 16) for case in cases]
    ratios = [planned.run_seconds(case, 16) / x for case, x in zip(cases, fixed, strict=True)]
    mean = np.average([3, 3, 7], weights=fixed[:3])
    assert ratios == pytest.approx([3, 3, 7, mean], rel=0.02)
    assert trial.call_count == 2


@pytest.mark.parametrize(("activation", "is_shared"), [("erf", True), ("relu", False)])
def test_a_grids_cases_share_only_a_solve_that_serves_any_horizon(activation, is_shared):
    keys = {"kind": "sweep", "activation": activation, "gamma_eff": 0.3, "d": [50, 52], "seeds": 2}
    cases = studies.parse(keys).cases
    assert cases[0].time[-1] != cases[1].time[-1]
    first, second = batches.ode_seconds_by_case(cases, "grid")
    assert (second < first / 2) == is_shared


def test_runs_on_a_gpu_are_not_tried_and_a_fault_leaves_the_fixed_estimate(monkeypatch):
    machine = forecast.Machine()
    monkeypatch.setattr(runs, "step_seconds", trial := Mock(side_effect=ValueError))
    for device, trials in ("cuda", 0), ("cpu", 1):
        case = small_case(steps=10**11, odes=(), device=device)
        seconds = forecast.Forecast([case], "cases", machine).run_seconds(case, 16)
        fixed = machine.kernel_slowness * durations.run_seconds(case, 16)
        assert seconds == pytest.approx(fixed, rel=0.01)
        assert trial.call_count == trials


def test_runs_that_stop_at_their_level_are_not_counted_to_the_horizon():
    """They cross within a thousand steps. So with this horizon, no speed could hide a fault."""
    case = small_case(steps=10**12, odes=(), passage=Passage(of="M", above=0.6))
    assert runs.step_seconds(case) < 1e-4 * durations.step_seconds(case)


def test_a_trial_foresees_the_points_of_a_sampled_ode(monkeypatch):
    monkeypatch.setattr(odes, "_SECONDS", math.inf)  # The outcome then depends on no timing.
    model = sl.Model(p=2, k=1, gamma=1, equations="dw = gamma * tanh(y - f) * cos(h)")
    case = Case(model=model, start="fixed", d=500, steps=(0, 250))
    drift = drift_for_ode(model, case.first_overlaps(0), "full")
    trial, rounds = odes._SampledOde(drift, 0.25), refinement.Refinement(drift, 0.25)
    real_counts = []
    for wanted_error in 1e-2, 1e-6:
        real_counts.append(rounds.solution(wanted_error).drift.correction.point_count)
        assert 1 / 4 <= trial.refine(wanted_error)[1] / real_counts[-1] <= 4
    assert real_counts[1] >= 16 * real_counts[0]
