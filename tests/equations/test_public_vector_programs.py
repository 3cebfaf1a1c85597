"""The trajectories that other people's programs give for models on vectors."""

import json

import numpy as np
import pytest

import sgdlimit as sl

from helpers import ROOT, SIGMAS

CASES = json.loads((ROOT / "tests/reference/vectors.json").read_text())["cases"]
CASES = {case["name"]: case for case in CASES}
SLOW = {"attention_with_positions"}
# These are exact ODEs, given to nine places, and their steps have closed forms.
EXACT = "episodes_all_right", "episodes_reward_to_go", "convolution", "denoising_autoencoder"
EXACT += ("gan_one_feature",)


def trajectories(case):
    return {"Q": case["Q"], "M": case["M"]} | case["variables"]


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW)) for x in CASES]
)
def test_the_ode_meets_the_trajectory(name):
    case = CASES[name]
    ode = sl.integrate(sl.Model(**case["model"]), sl.Overlaps(**case["start"]), alpha=case["alpha"])
    for block, values in trajectories(case).items():
        tolerance = 1e-8 if name in EXACT else case["tolerance"]
        np.testing.assert_allclose(ode[block], values, rtol=0, atol=tolerance, err_msg=block)


@pytest.mark.usefixtures("no_closed_forms")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("episodes_all_right", marks=pytest.mark.slow),
        pytest.param("episodes_reward_to_go", marks=pytest.mark.exhaustive),
        pytest.param("convolution", marks=pytest.mark.slow),
        "denoising_autoencoder",
        "gan_one_feature",
    ],
)
def test_the_sampled_ode_meets_the_trajectory(name):
    case = CASES[name]
    ode = sl.integrate(sl.Model(**case["model"]), sl.Overlaps(**case["start"]), alpha=case["alpha"])
    for block, values in trajectories(case).items():
        np.testing.assert_allclose(
            ode[block], values, rtol=0, atol=case["tolerance"], err_msg=block
        )


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CASES)
def test_runs_at_a_large_d_follow_the_trajectory(name):
    """The runs' own bias is of the order 1/d. With a tiny learning rate it is smaller still, so
    there a small d is enough, and keeps the steps few."""
    case, seeds = CASES[name], 16
    d = 100_000 if case["model"]["gamma"] > 0.01 else 100
    model, start = sl.Model(**case["model"]), sl.Overlaps(**case["start"])
    runs = sl.simulate(model, start, d=d, alpha=case["alpha"], seeds=seeds)
    for block, values in trajectories(case).items():
        noise = SIGMAS * runs[block].std("seed", ddof=1) / np.sqrt(seeds)
        assert (abs(runs[block].mean("seed") - values) <= case["tolerance"] + noise).all(), block
