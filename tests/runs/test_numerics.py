"""The numbers that version NUMERICS gives.

If this fails, results have changed, and users' caches hold the old ones. Raise NUMERICS in
runs/identity.py, and record the new values under the new number.
"""

import numpy as np
import pytest

import sgdlimit as sl
from sgdlimit.problem.model import Model
from sgdlimit.problem.starts import Start
from sgdlimit.runs.case import Case
from sgdlimit.runs.identity import NUMERICS

from helpers import run_case

RECORDED = {
    10: [
        10.679565610347614,
        0.36884344375906697,
        0.29817833584216463,
        4.184556871091226,
        0.2101464600022088,
        0.011563413468064665,
        8.545736308060848,
        0.9509155294028588,
        0.2592802898702074,
    ]
}


def fingerprint():
    values = []
    for engine, start, d in (
        ("overlaps", "fixed", 8),
        ("overlaps", "span", 500),
        ("weights", "random", 40),
    ):
        model, odes = Model(p=3, k=2, gamma=2, noise=0.1), ("full", "doubled")
        case = Case(model=model, start=Start(start), d=d, steps=(0, 50), engine=engine, odes=odes)
        results = run_case(case, [0, 1])
        names = "sgd/Q", "runs/risk", "runs/distance_M_doubled"
        values += [float(results[name].sum()) for name in names]
    return values


def test_results_change_only_with_the_version_of_the_numerics():
    np.testing.assert_allclose(fingerprint(), RECORDED[NUMERICS], rtol=1e-10)


@pytest.mark.usefixtures("no_closed_forms")
def test_the_rules_of_quadrature_change_only_with_the_version_of_the_numerics():
    models = [Model(p=3, k=2, gamma=6, teacher_activation=each) for each in ("tanh", "sign")]
    rates = [sl.drift(model).Q.sum() for model in models]
    np.testing.assert_allclose(
        rates, {10: [0.4194673274284939, 1.5959792135923092]}[NUMERICS], rtol=1e-11
    )


def test_the_closed_forms_change_only_with_the_version_of_the_numerics():
    rate = sl.drift(Model(p=3, k=2, gamma=6, teacher_activation="sign")).Q.sum()
    np.testing.assert_allclose(rate, {10: 1.595890063741383}[NUMERICS], rtol=1e-11)


# For each kernel: a model's options, its engine, and the sum of two runs' overlaps by the version.
KERNELS = {
    "chain": ({}, "auto", {10: 6.187973909960528}),
    "chain with options": (
        {"gamma_second": 1, "weight_decay": 0.1, "spherical": True},
        "auto",
        {10: 8.894115398946319},
    ),
    "batch": ({"batch": 5}, "auto", {10: 5.180358129893754}),
    "momentum": ({"momentum": 0.5}, "auto", {10: 8.437821959833641}),
    "bands": ({"spectrum": [0.5, 1.5]}, "auto", {10: 5.836734324135634}),
    "blocks": ({}, "blocks", {10: 6.407485961914546}),
    "weights": ({}, "weights", {10: 6.158123466659114}),
    "weights with options": (
        {"momentum": 0.5, "batch": 2, "inputs": "uniform"},
        "auto",
        {10: 6.236160139148443},
    ),
    "diffusion": ({}, "diffusion", {10: 6.129570074668662}),
}


@pytest.mark.parametrize(("options", "engine", "recorded"), KERNELS.values(), ids=KERNELS)
def test_each_kernel_changes_only_with_the_version_of_the_numerics(options, engine, recorded):
    model = Model(p=3, k=2, gamma=2, noise=0.1, **options)
    runs = sl.simulate(model, d=200, alpha=1, seeds=2, engine=engine)
    assert float(runs.Q.sum() + runs.M.sum()) == pytest.approx(recorded[NUMERICS], rel=1e-10)
