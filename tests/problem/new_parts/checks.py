"""What test_new_parts.py runs, on a copy of the package that has the files in these folders."""

import dataclasses

import numpy as np
import pytest

import sgdlimit as sl
from sgdlimit.config import reference

import against_plain
import plain
from helpers import snakemake, weights, write_config

pytestmark = pytest.mark.filterwarnings("ignore:the numerical error", "ignore:the ODE's own error")
SQUARE = plain.residual


def clipped(model, *values):
    return SQUARE(model, *values).clip(-model.clip, model.clip)


def soft(model, *values):
    return np.sin(np.arctan(SQUARE(model, *values)))


def product(model, targets, zeta):
    return model.product * targets.prod(-1)


@pytest.mark.parametrize(
    ("options", "replaced", "twin"),
    [
        ({"clip": 0.2, "gamma_second": 0.5, "weight_decay": 0.1}, "residual", clipped),
        ({"loss": "soft"}, "residual", soft),
        ({"product": 0.7}, "label", product),
    ],
)
def test_engines_and_theory(options, replaced, twin, monkeypatch):
    monkeypatch.setattr(plain, replaced, twin)
    model = sl.Model(p=2, k=2, gamma=1, noise=0.1, **options)
    student, teacher = weights(2, 2, 12)
    against_plain.chain_on_the_same_draws(model, student, teacher)
    against_plain.weights_on_the_same_draws(model, student, teacher)
    start = sl.Overlaps(*plain.overlaps(student, teacher))
    against_plain.drift_and_risk(model, start)
    against_plain.step_covariance(model, start)
    against_plain.predicted_spread(model, start, t=0.1)


@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_the_gpu_in_its_simulator():
    model = sl.Model(p=2, k=2, gamma=1, noise=0.1, clip=0.2, loss="soft", product=0.7)
    found = sl.simulate(model, d=10, t=1, device="cuda")
    np.testing.assert_allclose(found.Q, sl.simulate(model, d=10, t=1).Q, atol=1e-9)


def test_a_config_and_a_stored_result(tmp_path):
    study = {"kind": "sweep", "d": 64, "p": 2, "gamma": 1, "seeds": 2, "Clip": "1/5"}
    snakemake(write_config(tmp_path, {"s": study}), "-c1", "results/s/cases.csv")
    (case,) = sl.load(tmp_path / "results/s", clip=0.2).children.values()
    model = sl.Model(p=2, k=2, gamma=1, clip=0.2)
    runs = sl.compare(model, d=64, t=case.time, seeds=2)
    np.testing.assert_array_equal(case["sgd"].Q, runs.Q)
    np.testing.assert_array_equal(case["ode"].Q, runs.Q_ode)
    np.testing.assert_array_equal(sl.rebuild(case).Q, runs.Q)
    assert sl.summary(tmp_path / "results/s").outside_theorem.item() == "clip is set"
    unclipped = sl.integrate(dataclasses.replace(model, clip=None), t=case.time)
    assert abs(unclipped.M - runs.M_ode).max() > 0.01
    assert "The largest size of the residual." in reference.json_schema()
