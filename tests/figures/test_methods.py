"""The paragraph of methods says what was run, and nothing that is false of it."""

from types import SimpleNamespace

import pytest

from sgdlimit import studies
from sgdlimit.figures import methods
from sgdlimit.problem.keys import OPTIONS
from sgdlimit.runs.identity import NUMERICS
from sgdlimit.theory import odes

from helpers import run_study

TODAY = {"numerics": NUMERICS, "versions": {"sgdlimit": "9.9"}}
PERCEPTRON = "y0 = sign(z1); wrong = step(-y0*h[0]); dw = gamma*wrong*y0; risk = wrong"
OJA = "shift = [1.5*normal()]; dw = gamma*h; decay = gamma*h^2; risk = 1 - M[0,0]^2"
# Here scale is a name of the user's own, and there is no input x.
GAN = """scale = 2; real = normal()*W_star[0] + input(); fake = scale*normal()*W[0] + input()
gain = (W[1] @ real)^2 - (W[1] @ fake)^2; dW = gamma*[[-1], [1]]*grad(gain, W); risk = 1 - M[0,0]"""
BIASES = "b(0) = zeros(p); f = mean(sigma(h + b)); db = -grad(loss, b)"
NETWORK_WORDS = ["teacher", "student", "network", "label", "square loss", "SGD"]
OTHER_VALUES = {
    "teacher_activation": "relu",
    "gamma_second": 0.375,
    "weight_decay": 0.375,
    "teacher_second": [0.375],
    "inputs": "uniform",
    "loss": "correlation",
    "spectrum": {"values": [0.375, 1]},
    "target": "z1^3",
    "batch": 375,
    "momentum": 0.375,
    "readout": "sum",
    "schedule": "1/(1 + alpha)",
    "spherical": True,
}


def paragraph(provenance=TODAY, **settings):
    """Return the paragraph of a study's cases, without running them."""
    sizes = {"kind": "sweep", "p": 2, "k": 1, "d": 40, "gamma": 1, "seeds": 3, "records": 3}
    cases = studies.parse(sizes | settings).cases
    results = [SimpleNamespace(case=case, diverged=0, solver_error=1e-9) for case in cases]
    return methods.paragraph(results, False, provenance)


def check(text, present, absent):
    assert [words for words in present if words not in text] == []
    assert [words for words in absent if words in text] == []


def paragraph_of_runs(has_claims=False, **settings):
    sizes = {"kind": "sweep", "p": 2, "k": 1, "d": [20, 40], "gamma": 1, "seeds": 3, "records": 3}
    return methods.paragraph(run_study(studies.parse(sizes | settings)), has_claims)


@pytest.mark.slow
def test_the_methods_say_what_was_run_and_no_more():
    vanilla = paragraph_of_runs()
    for words in (
        "width p = 2,",
        "γ = 1, and the effective one γ_eff = 0.5.",
        "2 cases, with d = 20 or 40",
        "was 3.",
        "t = 2,",
        "Markov",
    ):
        assert words in vanilla
    for words in "bootstrap", "diverged", "Predicted":
        assert words not in vanilla
    other = paragraph_of_runs(
        True,
        momentum=[0, 0.5],
        activation="linear",
        gamma=40,
        horizon_alpha=5,
        engine="weights",
        equations="decay = c",
        parameters={"c": [0.1, 0.2]},
        start={"name": "random", "scale": 2},
    )
    for words in (
        "the momentum 0.5 (in some cases)",
        "; decay = c;",
        "c was 0.1 or 0.2",
        "(scale = 2.0)",
        "on the weights",
        "Of the 24 runs, 24 diverged",
        "level 95%",
    ):
        assert words in other
    assert "only approximates" in paragraph_of_runs(engine="diffusion", d=10**6)


def test_the_methods_describe_the_lines_in_force_and_no_others():
    lines = "y0 = sign(z1); wrong = step(-y0*h[0]); dw = gamma*wrong*y0; risk = wrong"
    perceptron = paragraph(p=1, equations=lines)
    assert f"they were: {lines}. In those, gamma was 1." in perceptron
    for words in (
        "two-layer",
        "erf",
        "noise",
        "sigma",
        "decay",
        "variable",
        "teacher",
        "SGD",
        "square",
    ):
        assert words not in perceptron


@pytest.mark.parametrize("option", sorted(OPTIONS.keys() - {"equations", "parameters", "measures"}))
def test_the_methods_give_the_value_of_every_option(option):
    value = OTHER_VALUES[option]
    words = "rescaled" if value is True else "375" if "375" in str(value) else value
    assert words in paragraph(None, **{option: value})
    assert words not in paragraph(None)


def test_the_methods_have_words_for_every_ode():
    assert methods.OTHER_ODES.keys() == {*odes.LIMITS, *odes.CONTROLS}


@pytest.mark.parametrize(
    ("settings", "present", "absent"),
    [
        (
            {"loss": "logistic", "target": "step(z1)", "noise": 0},
            ["logistic loss", "label y was step(z1)", "sigmoid(f)"],
            ["teacher", "square loss", "noise"],
        ),
        ({"inputs": "rademacher"}, ["±1", "the one for normal inputs"], ["standard normal"]),
        ({"readout": "sum", "batch": 4}, ["the sum of", "batch of 4"], ["f was the mean"]),
        ({"gamma": 0, "gamma_second": 1}, ["w was fixed", "Q, M and a"], ["from the weights w"]),
        (
            {"spectrum": {"exponent": 1.5, "teacher_exponent": 2}},
            ["exponent -1.5,", "exponent -2.", "wᵀΣw/d", "in each band"],
            ["w·w/d"],
        ),
        (
            {"loss": ["square", "correlation"], "start": {"name": "random", "a": [1, -1]}},
            ["; in other cases, each step", "a = [1, -1]", "each run's own start"],
            ["a = 1", "the same start"],
        ),
        (
            {"equations": OJA, "p": 1, "start": {"Q": 1, "M": 0.5}},
            [
                "fresh vector plus each w*/√d times",
                "1 − decay/d",
                "Q = [[1]], M = [[0.5]]",
                "risk directly",
            ],
            [*NETWORK_WORDS, "scale", "quarter"],
        ),
        (
            {"equations": GAN, "spherical": True},
            [
                "each input() is a fresh vector",
                "adds dW/d to W",
                "direction of its own",
                "rescaled",
            ],
            [*NETWORK_WORDS, "scale times", "x is", "The name w"],
        ),
        (
            {"equations": "w = W[0]; g = tanh(w @ x); dW = [gamma*g*x]", "p": 1},
            ["which is a fresh vector", "The name w has a meaning of its own"],
            ["vector g", "is g"],
        ),
        (
            {"equations": BIASES, "start": {"name": "fixed", "variables": {"b": [1, 2]}}},
            ["adds db/d to b", "b = [1, 2] in place of b(0)", "ODE of Q, M and b"],
            ["a = 1"],
        ),
    ],
)
def test_the_methods_say_nothing_that_is_false_of_a_model(settings, present, absent):
    check(paragraph(**settings), present, absent)


@pytest.mark.parametrize(
    ("settings", "step", "risk"),
    [
        ({}, "in closed form.", "in closed form"),
        ({"equations": PERCEPTRON, "p": 1}, "in closed form.", "in closed form"),
        ({"activation": "tanh"}, "by Hermite series", "by Hermite series"),
        ({"equations": "f = sum(relu(h + 1))"}, "partly in closed form", "in closed form"),
        ({"equations": "f = tanh(sum(h))"}, "by sampling", "by sampling"),
    ],
)
def test_the_methods_say_how_the_means_were_taken(settings, step, risk):
    assert f"means over a sample were taken {step}" in paragraph(**settings)
    assert f"we computed the risk {risk}" in paragraph(**settings)
    earlier = paragraph({"numerics": NUMERICS - 1, "versions": {"sgdlimit": "0.1"}}, **settings)
    check(earlier, ["sgdlimit 0.1."], ["closed form", "series", "sampling"])
