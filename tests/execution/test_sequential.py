"""`seeds: auto` and `replicate`."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sgdlimit as sl
from sgdlimit import studies
from sgdlimit.analysis import allocation, bootstrap
from sgdlimit.analysis.claims import Claim, Sampling
from sgdlimit.analysis.result import Result
from sgdlimit.config import canonical, schema
from sgdlimit.config.origin import Origin
from sgdlimit.costs import durations
from sgdlimit.execution import pruning, sequential, staleness
from sgdlimit.theory.solving import solver

from helpers import SIGMAS, in_this_process, write_config

AUTO = {"kind": "rate", "p": 2, "gamma_eff": 1, "d": [64, 1024], "records": 5, "seeds": "auto"}
TOLERANCE = 0.05


class Ratio(studies.Study):
    """One claim, that two cases have the same mean. The second costs far more than the first."""

    def make_cases(self):
        return (self.case(1, 1, 0, d) for d in (10**4, 16 * 10**4))

    def claims(self, results):
        first, second = (bootstrap.mean(each.case, each.arrays) for each in results)
        sampling = Sampling(np.log(first / second), [each.case for each in results])
        yield Claim("ratio", "", sampling.estimate, 0, TOLERANCE, sampling=sampling)

    def charts(self, results):
        return iter(())


def ratio_study(minutes=0.2):
    return Ratio(kind="ratio", seeds="auto", first_seeds=32, budget_minutes=minutes)


def last_analysis(study, truth, rng):
    """Return the last claim and cases, for skewed values whose means have the log ratio `truth`."""
    drawn = {10**4: np.empty(0), 16 * 10**4: np.empty(0)}

    def run(cases):
        for case in cases:
            mean = np.exp(truth) if case.d == 10**4 else 1
            more = mean * rng.gamma(8, 1 / 8, case.seeds - len(drawn[case.d]))
            drawn[case.d] = np.append(drawn[case.d], more)
        return [Result(case, drawn[case.d]) for case in cases]

    results = sequential.run_until_decided(study, run)
    (claim,) = study.claims(results)
    return claim, [result.case for result in results]


@pytest.mark.slow
@pytest.mark.parametrize("truth", [0, 0.03, TOLERANCE])
def test_the_last_interval_covers_the_truth_and_seldom_gives_a_wrong_verdict(truth, monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 100)
    study, rng, trials = ratio_study(), np.random.default_rng(0), 500
    claims = [last_analysis(study, truth, rng)[0] for _ in range(trials)]
    missed = np.mean([not x.measured.low <= truth <= x.measured.high for x in claims])
    decided = np.mean([claim.verdict != "inconclusive" for claim in claims])
    print(f"truth {truth}: covered {1 - missed:.1%}, decided {decided:.1%}")
    most = 0.05 + 2 * np.sqrt(0.05 * 0.95 / trials)
    assert missed < most
    if truth == 0:
        assert decided > 0.5
    if truth == TOLERANCE:  # At the very edge, either verdict comes from an interval that misses.
        assert decided < most


def test_seeds_go_where_they_narrow_the_interval_most_for_their_cost():
    study, rng = ratio_study(), np.random.default_rng(0)
    cases = [study.with_seeds(case, 512) for case in study.cases]
    spreads, costs = np.array([0.6, 0.3]), np.array([1.0, 2.25])
    results = []
    for case, spread in zip(cases, spreads, strict=True):
        values = rng.standard_normal(case.seeds)
        results.append(Result(case, 1 + spread * (values - values.mean()) / values.std()))
    first, second = allocation.wanted_seeds(study.claims, results, costs)
    best = spreads / np.sqrt(costs)
    # Each spread comes from half of the resamples.
    assert first / second == pytest.approx(best[0] / best[1], rel=SIGMAS * np.sqrt(2 / 1000))


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.floats(0.01, 0.1), st.integers(0, 1000))
def test_a_claim_at_the_edge_spends_no_more_than_the_budget(minutes, seed):
    _, cases = last_analysis(ratio_study(minutes), TOLERANCE, np.random.default_rng(seed))
    assert sum(case.seeds * durations.seed_seconds(case) for case in cases) <= 60 * minutes


def test_the_last_analysis_adds_what_the_claim_needs_and_not_the_budget():
    study, rng = ratio_study(minutes=100), np.random.default_rng(0)
    results = []
    for case in study.cases:
        values = rng.standard_normal(400)
        values = 1 + 0.3 * (values - values.mean()) / values.std()
        results.append(Result(study.with_seeds(case, 400), values))
    (claim,) = study.claims(results)
    assert 2 < claim.shortfall < 3
    seeds = 400 + sequential.seeds_to_add(study, results, is_last=True)
    # The variance is Σ 0.3²/n, and each case's share of it comes from half of the resamples.
    fall = (2 / 400) / np.sum(1 / seeds)
    assert fall == pytest.approx(claim.shortfall, rel=SIGMAS * np.sqrt(2 / 1000))


def test_a_decided_study_gets_no_more_seeds():
    claim, cases = last_analysis(ratio_study(), 2, np.random.default_rng(0))
    assert (claim.verdict, [case.seeds for case in cases]) == ("refuted", [32, 32])


def test_each_of_five_analyses_has_a_99_percent_interval():
    case = replace(ratio_study().cases[0], seeds=10**6)
    assert bootstrap.interval(np.array([0.0, -1, 0, 1]), [case]).high == pytest.approx(2.5758, 1e-4)


@pytest.mark.parametrize("layout", ["cases", "grid"])
def test_the_workflow_and_a_sweep_stop_at_the_same_seeds(layout, tmp_path, monkeypatch):
    asked = AUTO | {"first_seeds": 128, "layout": layout}
    folder, _ = in_this_process(tmp_path, "s", asked, monkeypatch)
    claims = json.loads((folder / "claims.json").read_text())
    assert [claim["verdict"] for claim in claims] == ["confirmed"] * 3 + ["refuted"] * 2
    cheap, costly = sl.summary(folder).seeds.values
    assert cheap > costly > 128
    for again in sl.refit(folder), sl.refit(sl.sweep(**asked, progress=False)):
        assert again.low.values.tolist() == pytest.approx([claim["low"] for claim in claims])
    study = studies.parse(asked)
    assert staleness.store_is_current(folder, study)
    assert not pruning.unread_files(tmp_path / "cache", study.cases)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"kind": "sweep"}, "this kind has none"),
        ({"seeds": "many"}, "seeds"),
        ({"first_seeds": 1}, "at least 2"),
        ({"budget_minutes": 1e9}, "limits.cpu_hours"),
        ({"replicate": -1}, "replicate"),
    ],
)
def test_unusable_settings_of_auto_and_replicate_are_refused(changes, words):
    with pytest.raises(ValueError, match=words):
        schema.parse({"studies": {"s": AUTO | changes}})


def test_replicates_are_independent_and_can_be_rebuilt():
    def case_of(**more):
        study = sl.sweep(
            d=32, gamma=1, records=2, seeds=2048, start="fixed", progress=False, **more
        )
        (case,) = study.children.values()
        return case

    default, zero, one, two = case_of(), *(case_of(replicate=n) for n in (0, 1, 2))
    assert zero.equals(default)
    errors = np.array([case["runs"].error for case in (zero, one, two)])
    assert np.abs(np.corrcoef(errors) - np.eye(3)).max() < SIGMAS / np.sqrt(2048)
    assert two.attrs["replicate"] == 2
    np.testing.assert_array_equal(sl.rebuild(two, seeds=[5]).Q[0], two["sgd"].Q[5])


@pytest.mark.parametrize("layout", ["cases", "grid"])
def test_replicates_share_their_odes(layout, tmp_path, monkeypatch):
    study = {"d": [32, 64], "gamma": 1, "records": 3, "seeds": 4, "layout": layout}
    fresh, _ = in_this_process(tmp_path / "fresh", "s", study | {"replicate": 2}, monkeypatch)
    in_this_process(tmp_path, "first", study | {"replicate": 1}, monkeypatch)
    second = study | {"replicate": 2}
    cases = studies.parse({"kind": "sweep"} | second).cases
    pruning.delete(pruning.unread_files(tmp_path / "cache", cases))
    monkeypatch.delattr(solver, "solve")
    monkeypatch.delattr(solver, "solve_each")
    reused, _ = in_this_process(tmp_path, "second", second, monkeypatch)
    assert sl.load(reused).equals(sl.load(fresh))


@pytest.mark.parametrize(("overrides", "expected"), [({}, 3), ({"replicate": "4"}, 4)])
def test_the_top_replicate_is_for_studies_with_none_of_their_own(overrides, expected, tmp_path):
    own = {"a": AUTO, "b": AUTO | {"replicate": 0}, "c": AUTO | {"replicate": None}}
    files = [write_config(tmp_path, own, replicate=3) / "config.yaml"]
    config = schema.load(files, overrides)
    assert [x.cases[0].replicate for x in config.studies.values()] == [expected, 0, expected]
    for name, study in config.studies.items():
        noted = Origin.for_study(name, files, overrides).study(name)
        assert canonical.settings(noted) == canonical.settings(study)
