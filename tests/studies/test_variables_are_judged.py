"""Verdicts and `compare(runs=)` test each variable, in its own units."""

import functools

import numpy as np
import pytest

import sgdlimit as sl
from sgdlimit import studies
from sgdlimit.analysis.result import Result
from sgdlimit.costs import durations
from sgdlimit.runs import solutions
from sgdlimit.runs.batch import Batch
from sgdlimit.studies.general import rate
from sgdlimit.theory import time_scales

from helpers import run_study

# A clock, a decay, a jump between two steps, and noise in two far scales.
UNUSUAL_VARIABLES = """
    c(0) = 0; dc = 1
    v(0) = 1; dv = -v
    u(0) = 0; du = step(alpha - 0.3)
    big(0) = 1e6; dbig = 1e6*h[0]^2
    tiny(0) = [0, 0]; dtiny = 1e-6*[h[0]*z1, z1^2]
"""
BIAS = "b(0) = 0.3; f = mean(sigma(h + b)); db = -gamma*grad(loss, b)"
SMALL = {"p": 1, "k": 1, "gamma": 1, "horizon": 0.5, "records": 9}
RATE = SMALL | {"kind": "rate", "d": [256, 1024, 4096], "seeds": 1024}


@functools.cache
def rate_study(**keys):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rate, "is_quick_to_predict", lambda case: False)
        study = studies.parse(RATE | keys)
        return study, run_study(study)


def verdicts(study, results):
    with np.errstate(all="ignore"):
        return {claim.name: claim.verdict for claim in study.reported_claims(results)}


@pytest.mark.slow
def test_variables_of_any_scale_and_with_no_noise_are_confirmed():
    study, results = rate_study(equations=UNUSUAL_VARIABLES)
    assert not any(claim.diagnostic for claim in study.reported_claims(results))
    by_name = verdicts(study, results)
    claims = ["exponent_d_big", "exponent_d_tiny", *(f"follows_ode_{x}" for x in "cvu")]
    assert {by_name[name] for name in claims} == {"confirmed"}
    assert {by_name[f"control_variable_{x}"] for x in ["big", "tiny", *"cvu"]} == {"refuted"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["c", "v", "u", "big", "tiny"])
def test_an_ode_that_is_wrong_in_one_variable_is_refuted_there_alone(name):
    study, right = rate_study(equations=UNUSUAL_VARIABLES)
    results = []
    for result in right:
        shared = dict(result.arrays)
        values = shared[f"ode/{name}"]
        shared[f"ode/{name}"] = wrong = values + 0.2 * (values - values[0])
        gaps = np.abs(shared[f"sgd/{name}"] - wrong)
        shared[f"runs/distance_{name}"] = gaps.reshape(*gaps.shape[:2], -1).max(axis=2)
        results.append(Result(result.case, shared))
    by_name = verdicts(study, results)
    refuted = [x for x in by_name if by_name[x] == "refuted" and not x.startswith("control")]
    assert refuted == [f"exponent_d_{name}"]


def test_a_trained_second_layer_has_a_claim_and_a_control():
    by_name = verdicts(*rate_study(gamma_second=1))
    assert (by_name["exponent_d_a"], by_name["control_variable_a"]) == ("confirmed", "refuted")


def test_results_with_no_distances_in_their_variables_are_still_judged():
    study, results = rate_study(gamma_second=1)
    new = "distance_a", "a_error", "overlap_error"
    older = [
        Result(r.case, {x: y for x, y in r.arrays.items() if not any(z in x for z in new)})
        for r in results
    ]
    assert verdicts(study, older) == {
        name: verdict for name, verdict in verdicts(study, results).items() if name[-2:] != "_a"
    }


@pytest.mark.parametrize("start", ["fixed", "random"])
def test_the_recorded_distance_is_the_largest_entry_whether_or_not_runs_are_kept(start):
    keys = SMALL | {"kind": "sweep", "p": 3, "gamma_second": 1, "d": 32, "start": start}
    (case,) = studies.parse(keys).cases
    shared = solutions.solve_shared(case)
    kept, others = (Batch(case, range(4), x, shared).run() | shared for x in (True, False))
    expected = np.abs(kept["sgd/a"] - kept["ode/a"]).max(axis=2)
    assert expected[:, 1:].all()
    np.testing.assert_array_equal(kept["runs/distance_a"], expected)
    np.testing.assert_array_equal(others["runs/distance_a"], expected)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
@pytest.mark.parametrize(
    "lines",
    [
        "b(0) = 0; f = mean(sigma(h + b/UNIT)); db = -20*UNIT^2*grad(loss, b)",
        "v(0) = UNIT; dv = 50*(UNIT*loss - v)",
        "v(0) = 0; dv = UNIT*(h[0] - 0.5*sign(v))",
    ],
)
def test_the_longest_step_does_not_depend_on_a_variables_units(lines, unit):
    def longest(unit):
        model = sl.Model(p=1, k=1, gamma=1, equations=lines.replace("UNIT", f"({unit})"))
        return time_scales.longest_dt(model, 2)

    assert longest(unit) == pytest.approx(longest(1), rel=1e-3)


def test_a_sampled_risk_gets_fewer_records_by_default():
    keys = {"kind": "rate", "p": 1, "k": 1, "gamma": 1}
    assert studies.parse(keys).records == 65
    assert studies.parse(keys | {"equations": BIAS}).records == 65  # Its risk is a closed form.
    sampled = keys | {"equations": BIAS, "activation": "tanh"}
    assert studies.parse(sampled).records == 17
    assert studies.parse(sampled | {"records": 65}).records == 65


def test_a_closed_ode_gets_the_shortest_usual_step_and_no_time_to_refine():
    keys = {"kind": "rate", "p": 1, "k": 1, "gamma": 1, "equations": BIAS}
    closed, sampled = (studies.parse(keys | {"activation": x}) for x in ("erf", "tanh"))
    assert min(closed.dt) == 2**-16 < min(sampled.dt)
    assert durations.ode_seconds(closed.cases[0]) < 1 < durations.ode_seconds(sampled.cases[0])


def test_a_fast_variable_shortens_the_longest_step():
    model = sl.Model(p=1, k=1, gamma=1, equations="v(0) = 0; dv = 1000*(loss - v)")
    assert time_scales.longest_dt(model, 2) == pytest.approx(
        time_scales.VANILLA_DT / 1000, rel=0.01
    )


@functools.cache
def own_runs(equations, start="fixed"):
    model = sl.Model(p=1, k=1, gamma=1, equations=equations)
    runs = sl.simulate(model, start, d=2000, alpha=np.linspace(0, 1, 5), seeds=16)
    return model, runs.swap_dims(time="step").drop_vars(["time", "alpha"])


@pytest.mark.parametrize(
    ("change", "agrees"),
    [
        (lambda b: b, True),
        (lambda b: b.astype("float32"), True),
        (lambda b: b.where(b.step == 0, 100), False),
        (lambda b: b + 0.02 * (b.step > 0), False),
        (lambda b: b + 0.05 * (-1) ** b.seed * (b.step > 0), False),
        (lambda b: b.where(b.step < 2000), False),
    ],
    ids=["right", "single precision", "100", "biased", "too noisy", "NaN"],
)
def test_compare_tests_a_variable_beside_right_overlaps(change, agrees):
    model, runs = own_runs(BIAS)
    both = sl.compare(model, d=2000, runs=runs.assign(b=change(runs.b)))
    assert bool(both.agrees) == bool(both.b_misfit <= 1) == agrees


@pytest.mark.slow
def test_compare_tests_each_variable_in_its_own_units():
    model, runs = own_runs(UNUSUAL_VARIABLES)
    assert sl.compare(model, d=2000, runs=runs).agrees
    names = ["c", "v", "u", "big", "tiny"]
    wrong = {x: runs[x] + 0.1 * (runs[x] - runs[x].isel(step=0)) for x in names}
    both = sl.compare(model, d=2000, runs=runs.assign(wrong))
    assert all(both[f"{name}_misfit"] > 1 for name in names)


@pytest.mark.slow
def test_the_fluctuations_test_a_variable():
    keys = {"kind": "fluctuations", "p": 1, "k": 1, "gamma_eff": 1, "gamma_second": 1}
    sizes = {"seeds": 256, "bias_seeds": 16, "long_horizon": 2, "records": 9}
    study = studies.parse(keys | sizes)
    results = run_study(study)
    assert verdicts(study, results)["deviation_a"] == "confirmed"
    shifted = [Result(r.case, r.arrays | {"sgd/a": r.arrays["sgd/a"] + 0.01}) for r in results]
    assert verdicts(study, shifted)["deviation_a"] == "refuted"
