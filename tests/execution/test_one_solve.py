"""A rate study solves each of its ODEs once, for all of its values of d."""

import threading
from dataclasses import replace

import numpy as np
import pytest

import sgdlimit as sl
from sgdlimit import studies
from sgdlimit.execution.cluster.execute import Task
from sgdlimit.problem import starts
from sgdlimit.runs import solutions
from sgdlimit.theory.drift.flows import drift_for_ode
from sgdlimit.theory.solving import refinement, solver
from sgdlimit.theory.solving.budget import StalledError

from helpers import in_this_process

SAMPLED = {"p": 1, "k": 1, "gamma": 0.3, "equations": "dw = -gamma*tanh(grad(loss, h))"}
# The horizon is no whole number of steps, so each d ends at a time of its own.
RATE = SAMPLED | {"kind": "rate", "d": [50, 400, 10**5], "horizon": 0.25, "records": 3, "seeds": 2}


def cases_of(study):
    return studies.parse(study).cases


@pytest.fixture
def solves(monkeypatch):
    """A list that gains an entry at each round of a sampled ODE. Every task forgets what the ones
    before it have solved, as it would on a worker of its own."""
    rounds, make_round, run = [], refinement.Round.__init__, Task.run

    def counted(self, drift, horizon, point_count):
        rounds.append((drift.weights, horizon, point_count))
        make_round(self, drift, horizon, point_count)

    def on_a_new_worker(self, report):
        monkeypatch.setattr(solver, "_LAST_USED", threading.local())
        return run(self, report)

    monkeypatch.setattr(solver, "_LAST_USED", threading.local())
    monkeypatch.setattr(refinement.Round, "__init__", counted)
    monkeypatch.setattr(Task, "run", on_a_new_worker)
    return rounds


def test_a_rate_study_takes_no_more_solves_than_its_largest_d(solves, tmp_path, monkeypatch):
    cases = cases_of(RATE)
    assert len({case.time[-1] for case in cases}) == len(cases)
    solutions.solve(replace(cases[-1], predictions=()))
    for_largest_d = solves.copy()
    assert len(for_largest_d) > len(cases[-1].odes)  # Some ODE needed refining.

    solves.clear()
    folder, _ = in_this_process(tmp_path, "rate", RATE, monkeypatch)
    assert solves == for_largest_d
    solves.clear()
    in_memory = sl.sweep(**RATE)
    assert solves == for_largest_d
    assert in_memory.equals(sl.load(folder))

    # A case has the same solution alone, and agrees with a solve for its own d and horizon.
    coarsest = cases[0]
    stored = in_memory[coarsest.identity.name]["ode"]
    np.testing.assert_array_equal(solutions.solve(coarsest)["ode/Q"], stored.Q)
    own = solutions.solve(replace(coarsest, ode_target=None))
    assert 0 < np.abs(own["ode/Q"] - stored.Q).max() < own["ode/solver_error"]


def test_a_larger_d_changes_the_keys_of_sampled_odes_alone_and_no_name():
    for study, is_sampled in (RATE, True), (RATE | {"equations": None}, False):
        before, after = (cases_of(study | {"d": d})[0].identity for d in ([50, 99], [50, 400]))
        assert before.name == after.name
        assert (before.key != after.key) == (before.family != after.family) == is_sampled


def test_a_smooth_solve_that_stalls_is_not_tried_again(monkeypatch):
    model = sl.Model(**SAMPLED)
    drift = drift_for_ode(model, starts.resolve(sl.Start("fixed"), model), "full")
    tried, solve = [], refinement._solve_with_checks

    def stalling_unless_rough(drift, horizon):
        tried.append(drift.accuracy)
        if drift.accuracy != "rough":
            raise StalledError
        return solve(drift, horizon)

    monkeypatch.setattr(refinement, "_solve_with_checks", stalling_unless_rough)
    rounds = refinement.Refinement(drift, 0.25)
    assert rounds.solution(1e-1) is rounds.solution(1e-2)
    assert tried == ["sampled", "rough"]
