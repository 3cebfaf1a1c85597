"""Faults that only a run or a config shows get an error that names their cause."""

import numpy as np
import pytest

import sgdlimit as sl
from sgdlimit.config import schema

from helpers import SIGMAS


def model(equations, **keys):
    return sl.Model(**{"p": 1, "k": 1, "gamma": 1} | keys, equations=equations)


SHRINKING = "v(0) = 0.5; dv = -1; root = sqrt(v)"


@pytest.mark.parametrize(
    ("lines", "keys", "cause"),
    [
        (f"{SHRINKING}; decay = root", {}, r"root = sqrt\(v\) has no .* 0.50.*, where v = -"),
        (f"{SHRINKING}; u(0) = 0; du = root", {"batch": 2}, "the line root"),
        (f"{SHRINKING}; risk = root", {}, "the line root"),
        (SHRINKING, {"measures": ["root"]}, "the line root"),
        ("decay = log(0.7 - alpha)", {}, r"the line decay = log\(0.7 - alpha\) .* 0.70"),
        ("dw = -gamma*grad(loss, h)*sqrt(3.7 + zeta)", {}, "the line dw"),
        *(
            (f"{SHRINKING}; decay = {choice}", {}, "the line root")
            for choice in ("max(0, root)", "min(1, root)", "sign(root)", "step(root)")
        ),
        (f"{SHRINKING}; decay = bernoulli(root)", {}, "the line root"),
    ],
)
def test_a_line_that_loses_its_value_is_named(lines, keys, cause):
    with pytest.raises(ValueError, match=cause):
        sl.simulate(model(lines, **keys), d=10_001, alpha=[0.1, 3], seeds=4)


def test_a_run_that_grows_past_all_bounds_has_diverged():
    own = model("dw = -gamma*grad(loss, h)/sqrt(xx)", activation="hermite3", gamma=5)
    assert sl.simulate(own, d=100, alpha=10, seeds=4).diverged.all()


def test_a_large_variable_has_not_diverged():
    unit = 1e20

    def adagrad(unit):
        update = f"u = grad(loss, h); dw = -gamma*u/sqrt(v/{unit})"
        return model(f"v(0) = {unit}/4; dv = {unit}*(1 + sum(u^2)); {update}")

    large, usual = (sl.integrate(adagrad(x), alpha=[0.25]) for x in (unit, 1))
    assert abs(large.v / unit - usual.v) <= large.v_error / unit + usual.v_error
    for options in {"d": 10**4}, {"d": 10**4, "engine": "diffusion"}:
        ends = sl.simulate(adagrad(unit), alpha=[0.25], seeds=8, **options).v.values / unit
        assert abs(ends.mean() - usual.v) <= SIGMAS * ends.std(ddof=1) / np.sqrt(8)


@pytest.mark.parametrize(("line", "end"), [("dv = 50*v", np.exp(50)), ("dv = 2*v^2", np.inf)])
def test_a_variable_diverges_only_if_it_blows_up(line, end):
    growing = model(f"v(0) = 1; {line}")
    assert sl.integrate(growing, alpha=[1]).v.item() == pytest.approx(end)
    assert sl.simulate(growing, d=10**5, alpha=[1]).v.item() == pytest.approx(end, rel=0.02)


def test_too_many_draws():
    lines = ";".join(f"u{i} = sum(normal(1000))" for i in range(22))
    with pytest.raises(ValueError, match=r"may draw 20,000 numbers .* draw 22,000"):
        model(f"{lines}; decay = {' + '.join(f'u{i}' for i in range(22))}")


def study_with(equations, folder):
    file = folder / "config.yaml"
    start = "studies:\n  own:\n    kind: sweep\n    d: 9\n    gamma: 1\n    equations: "
    file.write_text(start + equations.replace("\n", "\n      ") + "\n")
    return schema.load([file]).studies["own"]


@pytest.mark.parametrize(
    "typed",
    [
        ">\n# A comment\ny0 = z1\ndecay = 1",
        ">-\ny0 = z1  # A comment\ndecay = 1",
        '"y0 = z1  # A comment\ndecay = 1"',
        "y0 = z1\ndecay = 1",
    ],
)
def test_lines_that_yaml_folds_are_refused(typed, tmp_path):
    with pytest.raises(ValueError, match=r"config.yaml:6: .*write 'equations: \|'"):
        study_with(typed, tmp_path)


@pytest.mark.parametrize(
    "typed",
    [
        "|\n# a = b = c\ny0 = z1  # A comment\ndecay = 1",
        ">\ny0 = z1;\ndecay = 1  # A comment",
        ">\ny0 = z1  # A comment\n\ndecay = 1",
        '"y0 = z1  # A comment\\ndecay = 1"',
    ],
)
def test_lines_that_yaml_keeps_apart_are_read(typed, tmp_path):
    assert study_with(typed, tmp_path).cases[0].model.equations == "decay = 1\ny0 = z1"


def test_a_list_that_could_be_one_model_s_lines_is_refused(tmp_path):
    with pytest.raises(ValueError, match="one model's lines, or a sweep"):
        study_with("\n- y0 = z1\n- decay = 1", tmp_path)
    assert len(study_with("\n- decay = 2\n- decay = 1", tmp_path).cases) == 2


def test_any_end_of_a_line_ends_a_comment():
    assert model("y0 = z1  # A comment\u2028decay = 1") == model("y0 = z1; decay = 1")


def test_a_study_takes_a_parameter_named_q():
    keys = {"p": 1, "k": 1, "d": 20, "gamma": 1, "seeds": 2, "progress": False}
    study = sl.sweep(equations="decay = q", parameters={"q": [0, 1]}, **keys)
    free, decayed = sl.dataset(study).Q.sel(q=[0, 1]).isel(record=-1).mean("seed")
    assert decayed < free


def test_an_observable_reads_a_band():
    own = sl.Model(p=2, k=1, gamma=1, spectrum=[0.5, 1.5])
    observables = {"entry": "Q_band[1, 0, 0]", "total": "sum(M_band[0])"}
    both = sl.compare(own, d=100, alpha=[0, 1], seeds=2, observables=observables)
    np.testing.assert_array_equal(both.entry, both.Q_band[:, :, 1, 0, 0])
    np.testing.assert_allclose(both.total_ode, both.M_band_ode[:, 0].sum(axis=(1, 2)))
    with pytest.raises(ValueError, match="M_band needs a model with a spectrum"):
        sl.simulate(model(None), d=100, alpha=1, observables={"entry": "M_band[0, 0, 0]"})


def test_an_observable_tells_a_variable_m_from_the_overlaps():
    observables = {"own": "m", "overlap": "M.T[0, 0]"}
    runs = sl.simulate(model("m(0) = 7; dm = 0"), d=9, t=0, observables=observables)
    assert (runs.own.item(), runs.overlap.item()) == (7, pytest.approx(0.25))
