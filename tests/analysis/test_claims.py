import json
from dataclasses import replace

import numpy as np
import pytest

from sgdlimit import studies
from sgdlimit.analysis import bootstrap, table
from sgdlimit.analysis import result as result_module
from sgdlimit.analysis.bootstrap import Estimate
from sgdlimit.analysis.claims import Claim, Sampling

from helpers import SIGMAS, run_study


@pytest.mark.parametrize(
    ("low", "high", "bound", "verdict"),
    [
        (0.91, 1.09, None, "confirmed"),
        (0.95, 1.15, None, "inconclusive"),
        (0.5, 1.5, None, "inconclusive"),
        (1.11, 1.2, None, "refuted"),
        (0.5, 0.89, None, "refuted"),
        (-9, 1.09, "upper", "confirmed"),
        (1.0, 1.2, "upper", "inconclusive"),
        (1.11, 1.2, "upper", "refuted"),
        (0.91, 9, "lower", "confirmed"),
        (0.5, 0.89, "lower", "refuted"),
        (np.nan, np.nan, "upper", "inconclusive"),
    ],
)
def test_verdicts(low, high, bound, verdict):
    claim = Claim("c", "", Estimate((low + high) / 2, low, high), 1, 0.1, bound)
    assert json.loads(json.dumps(claim.record(), allow_nan=False))["verdict"] == verdict


@pytest.mark.parametrize("value", [1, 5])
def test_a_diagnostic_neither_confirms_nor_refutes(value):
    claim = Claim("c", "", Estimate(value, value, value), 1, 0.1, diagnostic="why")
    assert (claim.verdict, claim.record()["reason"]) == ("inconclusive", "why")


def sampled(value, standard_error, seeds=100, **options):
    """A claim of 1 ± 0.1."""
    (case,) = studies.parse({"kind": "sweep", "d": 64, "gamma": 1, "seeds": seeds}).cases
    sampling = Sampling(np.array([value, -standard_error, 0, standard_error]), [case])
    return Claim("c", "", sampling.estimate, 1, 0.1, sampling=sampling, **options)


@pytest.mark.parametrize("value", [1.0, 1.04, 1.16, 0.83])
def test_the_seeds_that_a_claim_asks_for_would_decide_it(value):
    record = sampled(value, 0.055).record()
    needed = record["seeds_needed"]
    assert f"about {needed:,} seeds a case would decide it" in record["reason"]
    assert sampled(value, 0.055 * np.sqrt(100 / needed), needed).verdict != "inconclusive"
    assert sampled(value, 0.055 * np.sqrt(300 / needed), needed).verdict == "inconclusive"


def test_an_estimate_at_the_edge_is_said_to_be_there():
    record = sampled(1.101, 0.05).record()
    assert "the estimate itself sits at the edge" in record["reason"]
    assert record["seeds_needed"] is None
    assert "seeds a case would decide it" in sampled(1.101, 0.5).record()["reason"]


def test_a_diagnostic_asks_for_seeds_only_if_they_would_lift_it():
    waiting = sampled(1, 0.01, diagnostic="why", parts=[sampled(1, 0.1)])
    assert waiting.record()["seeds_needed"] == sampled(1, 0.1).record()["seeds_needed"] > 100
    hopeless = sampled(1, 0.1, diagnostic="why", parts=[sampled(5, 0.1)])
    assert (hopeless.record()["reason"], hopeless.short_of_seeds()) == ("why", [])


def test_an_interval_uses_students_t_for_the_fewest_seeds():
    (case,) = studies.parse({"kind": "sweep", "d": 64, "gamma": 1, "seeds": 3}).cases
    found = bootstrap.interval(np.array([7.0, -1, 0, 1]), [replace(case, seeds=99), case])
    assert found == pytest.approx((7, 7 - 4.3027, 7 + 4.3027), abs=1e-4)


@pytest.mark.parametrize("seeds", [2, 5, 300, 5000])
def test_the_resampled_spread_of_a_mean_is_its_standard_error(seeds):
    (case,) = studies.parse({"kind": "sweep", "d": 64, "gamma": 1, "seeds": seeds}).cases
    values = np.random.default_rng(0).exponential(size=seeds)
    replicates = bootstrap.mean(case, values)
    assert replicates[0] == pytest.approx(values.mean())
    noise = np.sqrt(1 / (2 * bootstrap.RESAMPLES) + (seeds > 1024) / (2 * 1024))
    assert replicates[1:].std() == pytest.approx(
        values.std(ddof=1) / np.sqrt(seeds), rel=SIGMAS * noise
    )


def test_a_row_read_in_chunks_is_that_of_the_whole_arrays(monkeypatch):
    monkeypatch.setattr(result_module, "VALUES_PER_CHUNK", 40)
    (result,) = run_study(
        studies.parse({"kind": "sweep", "d": 64, "gamma": 2, "records": 9, "seeds": 21})
    )
    Q, M = (
        np.abs(result.arrays[f"sgd/{x}"] - result.arrays[f"ode/{x}"]).max(axis=(2, 3)) for x in "QM"
    )
    row, distance = table.rows([result])[0], np.maximum(Q, M)
    peak_Q, peak_M = (result.arrays[f"runs/peak_{x}"] for x in "QM")
    errors = np.max([distance, peak_Q, peak_M], axis=(0, 2))
    assert row["error_mean"] == pytest.approx(errors.mean())
    assert row["error_se"] == pytest.approx(errors.std(ddof=1) / np.sqrt(21))
    assert row["error_max_of_mean"] == pytest.approx(distance.mean(axis=0).max())
    assert row["error_M_mean"] == pytest.approx(np.maximum(M, peak_M).max(axis=1).mean())
    assert row["late_risk_mean"] == pytest.approx(result.arrays["runs/risk"][:, -2:].mean())
    np.testing.assert_allclose(result.distance_moments[1], distance.std(axis=0, ddof=1), atol=1e-15)
