"""The report shows the ODE that a study solved, or else none, and is never lost for its sake."""

import itertools
import re
import sys
from xml.etree import ElementTree

import pytest

import sgdlimit as sl
from sgdlimit import studies
from sgdlimit.figures import derived_odes
from sgdlimit.figures.equations import Typesetter
from sgdlimit.theory.derivation.ode import DerivedODE

from helpers import run

LINEAR = {"kind": "sweep", "p": 1, "k": 1, "d": 40, "gamma": 1, "activation": "linear"}


def cases(**settings):
    return studies.parse(LINEAR | settings).cases


def ode_of(**settings):
    (model,) = Typesetter().models(cases(**settings))
    return model["ode"]


def text_of(mathml):
    return re.sub(r"\s", "", "".join(ElementTree.fromstring(mathml).itertext()))


def equations(ode):
    """Return each equation's right side as bare text, by its left side."""
    shown = (x for paragraph in ode["paragraphs"] for x in paragraph.equations)
    return {text_of(left): "".join(map(text_of, rows)) for left, rows in shown}


def test_cases_that_differ_only_in_symbols_share_the_ode():
    ode = ode_of(gamma=[0.5, 1], noise=[0.1, 0.2], d=[20, 40])
    assert equations(ode)["dMdα"] == "=γ(P−M)"
    assert (ode["case_count"], ode["solved_count"], ode["only_for"]) == (8, 8, {})
    assert not ode["has_others"]


@pytest.mark.parametrize(
    ("settings", "only_for"),
    [
        ({"p": [2, 1]}, {"p": "1"}),
        ({"cases": [{"p": 1}, {"p": 2, "gamma": 2}]}, {"p": "1"}),
        ({"start": ["fixed", {"name": "fixed", "a": [2]}]}, {"start": "fixed"}),
        ({"activation": ["linear", "erf"]}, {"sigma": "linear"}),
        ({"batch": [1, 4]}, {"batch": "1"}),
        ({"spectrum": {"values": [1, 2]}, "d": [40, 41]}, {"d": "40"}),
    ],
)
def test_the_page_says_which_cases_have_the_ode_that_it_shows(settings, only_for):
    ode = ode_of(**settings)
    assert (ode["case_count"], ode["solved_count"], ode["only_for"]) == (1, 2, only_for)


def test_cases_of_one_form_have_one_derivation():
    swept = {"gamma": [0.5, 2], "batch": [1, 2, 3], "momentum": [0, 0.5], "noise": [0, 0.1]}
    by_form = {}
    for settings in swept, {"gamma": [0.5, 2], "schedule": "1/(1 + t)", "spherical": [False, True]}:
        for case in cases(**settings):
            derived = dict(sl.derive(case.model))
            assert by_form.setdefault(derived_odes.form_of(case), derived) == derived


def test_a_second_layer_that_the_start_gives_is_in_the_ode():
    assert equations(ode_of(start={"name": "fixed", "a": [2]}))["dMdα"] == "=γa(P−Ma)"


def test_limits_and_controls_are_mentioned_and_an_unsolved_ode_is_not_shown():
    assert ode_of(kind="rate", d=[64, 256, 1024])["has_others"]
    assert ode_of(kind="passage", below=0.1) is None


def test_a_users_names_stay_text():
    names = {"script": 1, "frac": 1, "my_rate": 1, "lambda": 1}
    ode = ode_of(equations="decay = script*frac*my_rate*lambda", parameters=names)
    for name in "script", "frac", "my_rate", "λ":
        assert name in equations(ode)["dMdα"]


def test_a_long_ode_is_not_shown(monkeypatch):
    monkeypatch.setattr(derived_odes, "_MAX_ROWS", 2)
    assert ode_of()["paragraphs"] is None


def test_a_failure_of_the_derivation_is_only_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(DerivedODE, "paragraphs", lambda ode: 1 / 0)
    assert ode_of()["paragraphs"] is None
    assert "ZeroDivisionError" in caplog.text


def test_a_derivation_that_does_not_end_is_given_up(monkeypatch):
    monkeypatch.setattr(derived_odes, "_MAX_CPU_SECONDS", 0.02)
    monkeypatch.setattr(
        DerivedODE, "paragraphs", lambda ode: [x for x in itertools.count() if x < 0]
    )
    assert ode_of()["paragraphs"] is None


def test_a_large_model_is_declined_without_importing_sympy():
    script = """
import sys
from sgdlimit import studies
from sgdlimit.figures import equations, methods, report
for keys in {"p": 64}, {"p": 8, "k": 4, "activation": "hermite3"}:
    cases = studies.parse({"kind": "sweep", "d": 100, "gamma": 1} | keys).cases
    assert equations.Typesetter().models(cases)[0]["ode"]["paragraphs"] is None
print(*sys.modules)
"""
    assert "sympy" not in run([sys.executable, "-c", script]).stdout.split()
