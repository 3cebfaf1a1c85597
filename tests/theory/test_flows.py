"""The mean field, and the gradient flow on a factor."""

import json

import numpy as np
import pytest
from matplotlib.figure import Figure

import sgdlimit as sl
from sgdlimit.problem import starts
from sgdlimit.theory.drift import flows

import plain
from helpers import ROOT, weights

OPTIONS = [
    {},
    {"spherical": True, "schedule": "1/(1 + t)"},
    {"gamma_second": 3, "weight_decay": 0.1, "activation": "square"},
]


def test_the_mean_field_is_that_of_a_public_program():
    known = json.loads((ROOT / "tests/reference/general.json").read_text())["mean_field"]
    M, q = (np.repeat(known[name], known["students_per_kind"], axis=0) for name in ("M0", "q0"))
    start = sl.Overlaps(M @ M.T + np.diag(q), M)
    found = sl.integrate(sl.Model(**known["model"]), start, t=known["t"], limit="mean_field")
    found_q = found.Q.values.diagonal(axis1=1, axis2=2) - (found.M.values**2).sum(axis=2)
    for values, name in (found.M[:, ::2], "M"), (found_q[:, ::2], "q"), (found.risk, "risk"):
        np.testing.assert_allclose(values, known[name], rtol=0, atol=known["tolerance"])


@pytest.mark.parametrize("options", OPTIONS)
def test_the_mean_field_begins_as_the_gradient_flow_does(options):
    model = sl.Model(p=5, k=3, gamma=1, **options)
    start = starts.resolve(sl.Start("fixed", P=[[1, 0.5, 1], [0.5, 2, 0.5], [1, 0.5, 1]]), model)
    field = flows.drift_for_ode(model, start, "mean_field")
    up, down = (field.entries.unpack(field.start + h * field(field.start)) for h in (1e-6, -1e-6))
    expected = sl.drift(model, start, limit="gradient_flow")
    for name in up:
        gaps = (up[name] - down[name]) / 2e-6 - expected[name].values
        np.testing.assert_allclose(gaps.diagonal() if name == "Q" else gaps, 0, atol=1e-7)


@pytest.mark.parametrize("options", OPTIONS)
def test_the_flow_on_a_factor_is_the_flow(options, monkeypatch):
    model = sl.Model(p=9, k=2, gamma=1, **options)
    student, teacher = weights(9, 2, 4)
    student /= np.sqrt((student**2).mean(axis=1, keepdims=True))
    start = sl.Overlaps(*plain.overlaps(student, teacher))
    expected = sl.integrate(model, start, t=[0.5, 2], limit="gradient_flow")
    monkeypatch.setattr(flows, "MIN_DISTINCT_STUDENTS", 2)
    assert len(flows.drift_for_ode(model, start, "gradient_flow").start) <= 9 * 5
    found = sl.integrate(model, start, t=[0.5, 2], limit="gradient_flow")
    assert found.solver_error < 1e-5
    for name in {"Q", "M", "a", "risk"} & set(found):
        assert np.abs(found[name] - expected[name]).max() < found.solver_error


def test_the_mean_fields_gap_closes_with_the_width_and_the_control_does_not():
    study = sl.sweep(kind="mean_field", p=[16, 32, 64], horizon=4, records=5, progress=False)
    assert sl.refit(study).verdict.values.tolist() == ["confirmed", "confirmed", "refuted"]
    assert len(sl.plot(study, "mean_field", Figure().subplots(1, 2))) == 2


def test_what_has_no_mean_field_is_refused():
    with pytest.raises(ValueError, match="needs isotropic inputs"):
        sl.integrate(sl.Model(p=2, k=1, gamma=1, spectrum=[1, 2]), t=1, limit="mean_field")
    with pytest.raises(ValueError, match="integrate solves it"):
        sl.drift(sl.Model(p=2, k=1, gamma=1), limit="mean_field")
