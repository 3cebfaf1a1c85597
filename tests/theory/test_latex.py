"""A derived ODE's LaTeX is true, short, and fits a page."""

import dataclasses
import itertools
import json
import math
import os
import random
import re
import shutil
import subprocess

import pytest
import sympy
from summed import assert_system_is_true

import sgdlimit as sl
from sgdlimit.config import examples, schema
from sgdlimit.theory.derivation.latex import layout, orbits, system
from sgdlimit.theory.derivation.latex.lines import LineBreaker
from sgdlimit.theory.derivation.latex.printer import Printer, name_in_latex
from sgdlimit.theory.means.closed_forms.terms import TooLargeError

import random_models
from helpers import ROOT

SIGNS = "y0 = sign(z)\nrisk = step(-h * z)\n"
BIASES = "b(0) = 0.1 * ones(p)\nf = mean(sigma(h + b))\ny0 = mean(sigma(z + 0.5))\n"
DROPOUT = "f = mean(bernoulli(0.7 * ones(p)) * sigma(h))\nrisk = (y0 - 0.7 * mean(sigma(h)))^2"
OJA = "shift = 1.5 * normal(k)\ndw = gamma * h\ndecay = gamma * h^2\nrisk = 1 - sum(M^2)"
PASSIVE_AGGRESSIVE = "dw = y0 * min(gamma, relu(1 - y0 * h))"
STAGES = [n / 64 for n in range(60)]
ALIKE = {  # In these, the students are alike and so are the teachers, for any p and k.
    "erf": {},
    "second layer": {"gamma_second": 0.3, "weight_decay": 0.1},
    "square": {"activation": "square"},
    "hermite3": {"activation": "hermite3"},
    "relu": {"activation": "relu"},
    "tanh": {"activation": "tanh"},
    "biases": {"equations": BIASES + "db = -gamma * grad(loss, b)"},
    "dropout": {"equations": DROPOUT},
    "oja": {"equations": OJA},
    "momentum": {"momentum": 0.5, "batch": 4, "schedule": "1 / (1 + t)"},
    "sphere": {"spherical": True},
    "bands on the sphere": {"spherical": True, "spectrum": [0.2, 1, 1.8]},
    "bands": {"spectrum": [0.2, 1.8]},
    "pooling": {"equations": "x = input(3)"},
    "attention": {
        "equations": "x = input(2)\ny0 = softmax(z @ z.T)\nf = softmax(h @ h.T)\n"
        "loss = sum((y0 - f)^2) / 2\nrisk = 2 * loss"
    },
}
OTHERS = {
    "perceptron": {"p": 1, "k": 1, "equations": SIGNS + "dw = gamma * y0 * step(-y0 * h)"},
    "hebb": {"p": 1, "k": 1, "equations": SIGNS + "dw = gamma * y0"},
    "Huber": {
        **{"p": 1, "k": 1, "noise": 0.1, "activation": "linear", "parameters": {"c": 0.7}},
        "equations": "dw = gamma * max(-c, min(c, y - f))",
    },
    "passive-aggressive": {"p": 1, "k": 1, "equations": SIGNS + PASSIVE_AGGRESSIVE},
    "clipped": {"activation": "min(max(x, -1), 1)"},
    "a measured schedule, and a variable named P": {
        "measures": ["schedule"],
        "schedule": "1 / (1 + alpha)",
        "equations": "P(0) = [1, 2]\nx = input() + P @ W_star\ndP = -0.3 * grad(loss, P)",
    },
    "a long time": {"momentum": 0.5, "batch": 4, "readout": "sqrt", "p": 3, "schedule": "1 - t"},
    "many stages": {"p": 1, "k": 1, "schedule": sl.Schedule(alpha=STAGES, value=STAGES[::-1])},
    "nearest prototype": {
        "equations": "x = input() + W_star[0]\nwin = step([1, -1] * (h[0] - h[1] + Q[1, 1]))\n"
        "dW = gamma * win[:, None] * (x - W)\nrisk = win[1]"
    },
    "unlike units": {"equations": "f = [1, 2] @ sigma(h)\ny0 = sigma(z1) - sigma(z2) / 3"},
    "names": {
        "parameters": {"E": 0.5, "lambda": 0.2, "my_rate_2": 0.3, "j": 2, "xi": 0.1, "C": [1, 2]},
        "measures": ["I_2"],
        "equations": "mu_hat(0) = [0.1, 0.2]\nf = E * mean(C * sigma(h + mu_hat + xi * normal()))\n"
        "dmu_hat = -lambda * my_rate_2 * grad(loss, mu_hat)\nI_2 = j * f^2",
    },
}
PUBLIC = json.loads((ROOT / "tests/reference/vectors.json").read_text())["cases"]
needs_tex = pytest.mark.skipif(
    not shutil.which("pdflatex") and not os.environ.get("CI"), reason="pdflatex is not installed"
)


def chosen(name, **keys):
    return sl.Model(**{"p": 2, "k": 2, "gamma": 0.5} | (ALIKE | OTHERS)[name] | keys)


def random_model(number, on_vectors):
    names = {field.name for field in dataclasses.fields(sl.Model)} - {"gamma", "inputs"}
    keys = random_models.program(number, on_vectors)
    return sl.Model(gamma=0.4, **{name: keys[name] for name in keys.keys() & names})


def marked(cases, quick=(), slow=()):
    """Return the cases, of which all but those named are exhaustive."""
    tiers = dict.fromkeys(quick, ()) | dict.fromkeys(slow, pytest.mark.slow)
    return [pytest.param(x, marks=tiers.get(x, pytest.mark.exhaustive)) for x in cases]


def check_truth(model):
    ode = sl.derive(model)
    written = system.system_of(ode)
    assert written.has_means_left == (not ode.is_closed)
    assert_system_is_true(ode, written)


def rows_of(ode, paragraph=0):
    return [f"{left} {' '.join(rows)}" for left, rows in ode.paragraphs()[paragraph].equations]


# What is printed is true


@pytest.mark.parametrize(
    "name",
    marked(
        ALIKE | OTHERS,
        quick=["erf", "oja", "perceptron", "tanh", "unlike units", "Huber"],
        slow=[
            "passive-aggressive",
            "relu",
            "biases",
            "dropout",
            "sphere",
            "bands",
            "attention",
            "momentum",
        ],
    ),
)
def test_the_sums_and_definitions_give_the_entries(name):
    check_truth(chosen(name))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("p", "k"), [(1, 1), (1, 3), (3, 1), (3, 2)])
@pytest.mark.parametrize("name", ALIKE)
def test_that_holds_for_any_number_of_units(name, p, k):
    check_truth(chosen(name, p=p, k=k))


@pytest.mark.parametrize("number", marked(range(30), quick=[0, 2], slow=[1, 4, 6, 9]))
def test_that_holds_for_random_programs(number):
    check_truth(random_model(number, on_vectors=False))


@pytest.mark.parametrize("number", marked(range(20), slow=[4, 19]))
def test_that_holds_for_random_programs_on_vectors(number):
    try:
        sl.derive(model := random_model(number, on_vectors=True))
    except TooLargeError:
        pytest.skip("this program is too large to derive")
    check_truth(model)


def test_the_entries_are_listed_if_the_sums_take_too_long_to_find(monkeypatch):
    monkeypatch.setattr(orbits, "_MAX_INSTANCES", 0)
    monkeypatch.setattr(orbits, "_MAX_INSTANCES_A_TERM", 0)
    ode = sl.derive(chosen("tanh", k=1))
    written = system.system_of(ode)
    assert len(written.rates) == len(ode) - 1
    assert_system_is_true(ode, written)


def test_a_wrong_definition_would_be_noticed():
    ode = sl.derive(chosen("erf", k=1))
    written = system.system_of(ode)
    *others, last = written.moments
    wrong = written._replace(moments=[*others, last._replace(right=last.right * 1.01)])
    with pytest.raises(AssertionError, match=r"Q\["):
        assert_system_is_true(ode, wrong)


def read_latex(text, values):
    """Return the value of some arithmetic in LaTeX, as it is read from the page."""
    text = re.sub(r"\\(left|right|Bigl|Bigr|times|cdot|,)|\\operatorname", " ", text)
    tokens = [*re.findall(r"\{exp\}|\\[a-z]+|[\d.]+|\S", text), ")"]

    def total():
        result = 0
        while tokens[0] not in ")}":
            term = {"+": 1, "-": -1}[tokens.pop(0)] if tokens[0] in "+-" else 1
            while tokens[0] not in "+-)}":
                factor = atom()
                term *= factor ** exponent() if tokens[0] == "^" else factor
            result += term
        tokens.pop(0)
        return result

    def exponent():
        end = tokens.index("}")
        numerator, _, denominator = "".join(tokens[2:end]).partition("/")
        del tokens[: end + 1]
        return int(numerator) / int(denominator or 1)

    def atom():
        match token := tokens.pop(0):
            case "(" | "{":
                return total()
            case r"\frac":
                return atom() / atom()
            case r"\sqrt" | "{exp}":
                return (math.exp if token == "{exp}" else math.sqrt)(atom())
        return values[token] if token in values else float(token)

    return total()


def test_the_broken_rows_of_random_expressions_read_as_their_values():
    x, y, gamma = symbols = sympy.symbols("x y gamma", positive=True)
    leaves = [*symbols, *symbols, sympy.pi, sympy.sqrt(2), sympy.S(3) / 4, sympy.S(2), sympy.S(0.3)]
    values, draws = {"x": 0.7, "y": 1.3, r"\gamma": 0.4, r"\pi": math.pi}, random.Random(0)

    def positive(depth):
        if not depth:
            return draws.choice(leaves)
        a, b = positive(depth - 1), positive(draws.randrange(depth))
        return draws.choice([a + b, a * b, a / b, a * sympy.sqrt(b), a / sympy.sqrt(b), a**2])

    broken = 0
    for _ in range(60):
        terms = [draws.choice([1, -1]) * positive(3) for _ in range(4)]
        expression = terms[0] * (terms[1] + terms[2] * sympy.exp(-x)) + terms[3]
        rows = LineBreaker(Printer()).rows(expression, room=draws.choice([12, 20, 200]))
        expected = float(expression.xreplace({x: 0.7, y: 1.3, gamma: 0.4}))
        assert read_latex(" ".join(rows)[1:], values) == pytest.approx(expected, rel=1e-9), rows
        broken += len(rows) > 1
    assert broken > 20


# It reads as a person would write it


def test_a_committee_is_saad_and_sollas():
    ode = sl.derive(chosen("erf", p=3, readout="sum"))
    assert rows_of(ode)[1] == (
        r"\frac{\mathrm{d} M_{jr}}{\mathrm{d} \alpha} = \gamma \, \left("
        r"\sum_{s} I_{3}\left(h_{j}, z_{r}, z_{s}\right) - "
        r"\sum_{l} I_{3}\left(h_{j}, z_{r}, h_{l}\right)\right)"
    )
    defined = [x.left for paragraph in ode.paragraphs()[2:] for x in paragraph.equations]
    names = [left.partition(r"\left")[0] for left in defined]
    assert names[:4] == ["I_{2}", "J_{2}", "I_{3}", "I_{4}"]
    assert len(names) == len({*names})
    assert r"\frac{4}{\pi^{2} \sqrt{\Lambda_{1}}} \, \arcsin" in ode.latex()


@pytest.mark.parametrize("name", marked(ALIKE, quick=["second layer"], slow=["dropout"]))
def test_the_text_does_not_grow_with_the_units(name):
    def without_numbers(p, k):
        ode = sl.derive(chosen(name, p=p, k=k, readout="sum"))
        return re.sub(r"\d+ (students|teachers)", "", ode.latex())

    small, large = without_numbers(2, 2), without_numbers(5, 4)
    assert len(small) == pytest.approx(len(large), rel=0.1)
    assert small.count(r"\mathrm{d} Q") == large.count(r"\mathrm{d} Q") == 1


def test_hebbs_and_the_perceptrons_rules_take_a_row_each():
    hebb, perceptron = (sl.derive(chosen(name)) for name in ("hebb", "perceptron"))
    assert rows_of(hebb)[1].endswith(r"= \gamma \sqrt{\frac{2 P}{\pi}}")
    for ode in hebb, perceptron:
        assert [len(x.rows) for _, equations in ode.paragraphs() for x in equations] == [1, 1, 1]


def test_two_steps_that_exclude_each_other_leave_no_moment():
    model = chosen("nearest prototype")
    assert r"\Phi_{2}" not in sl.derive(model).latex()
    check_truth(model)


def test_a_small_model_is_simplified_under_the_signs_that_it_states():
    huber = sl.derive(chosen("Huber"))
    assert rows_of(huber)[1].endswith(
        r"= \gamma \, (P - M) \, \operatorname{erf}\left(\frac{c}{\sqrt{2 A}}\right)"
    )
    assert "The equations hold for $c > 0$." in huber.latex()
    assert huber["M[0, 0]"].has(sympy.sign)
    check_truth(negative := chosen("Huber", parameters={"c": -0.7}))
    assert "hold for" not in sl.derive(negative).latex()


def test_a_mean_that_is_left_has_its_integrand_and_the_law():
    text = sl.derive(chosen("tanh")).latex()
    assert r"\operatorname{E}[\sigma'(u_{1}) \, u_{2} \, \sigma(u_{3})]" in text
    assert r"\sigma(u) &= \operatorname{tanh}(u)" in text
    assert r"$\operatorname{E}[h_{j} z_{r}] = M_{jr}$" in text


@pytest.mark.parametrize(
    ("lines", "is_label_noise"),
    [
        ("f = 2 * h", True),
        ("y = y0 + noise * zeta", False),
        ("x = sqrt(noise) * input()\ndw = gamma * (z - h)\nrisk = (z - h)^2", False),
    ],
)
def test_delta_is_called_the_labels_noise_only_if_it_is_that(lines, is_label_noise):
    model = sl.Model(p=1, k=1, gamma=0.5, noise=0.3, equations=lines)
    text = sl.derive(model).latex()
    assert (r"The label's noise has the variance $\Delta$." in text) == is_label_noise
    assert (r"$\Delta$ stands for the model's parameter $\mathrm{noise}$" in text) != is_label_noise


def test_names_stay_text_and_never_look_alike():
    names = [
        "E",
        "pi",
        "lambda",
        "Lambda",
        "b",
        "b_0",
        "b0",
        "b_j",
        "b_star",
        "b_hat",
        "a__b",
        "a_",
    ]
    printed = [*map(name_in_latex, names), name_in_latex("b", "0"), name_in_latex("b", "j")]
    assert len({*printed}) == len(printed)
    text = sl.derive(chosen("names")).latex()
    for part in r"\mathrm{my\_rate\_2}", r"\mathrm{I\_2}", r"\mu_{\mathrm{hat},l}":
        assert part in text
    assert r"The draw $\tilde{\xi}$" in text  # The user has taken xi, C and j.
    assert r"covariances $\tilde{C}_{ab}$" in text
    assert "The indices $l$, $m$" in text


def test_a_notebook_gets_one_formula_that_is_cut_short_if_it_is_long(monkeypatch):
    ode = sl.derive(chosen("erf"))
    formula = ode._repr_latex_()
    assert re.fullmatch(r"\$\$\\begin\{aligned\}[^$]*\\end\{aligned\}\$\$", formula)
    rows = [row for _, equations in ode.paragraphs() for x in equations for row in x.rows]
    assert all(row in formula for row in rows)
    monkeypatch.setattr(layout, "_MAX_NOTEBOOK_ROWS", 3)
    assert rows[-1] not in ode._repr_latex_()
    assert "Call latex()" in ode._repr_latex_()


# It compiles, and fits the page


def assert_compiles(models, folder):
    """Typeset the models in the narrowest of the article's layouts, as measured in em."""
    body = "\n".join(sl.derive(model).latex() for model in models)
    preamble = r"\documentclass[11pt]{article}\usepackage{amsmath}\begin{document}"
    (folder / "ode.tex").write_text(f"{preamble}\n{body}\\end{{document}}\n", encoding="ascii")
    command = ["pdflatex", "-interaction=nonstopmode", "-draftmode", "ode.tex"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-2000:]
    assert re.findall("Overfull.*", done.stdout) == []


@needs_tex
@pytest.mark.slow
def test_chosen_models_compile_and_fit(tmp_path):
    assert_compiles(map(chosen, ALIKE | OTHERS), tmp_path)


@needs_tex
@pytest.mark.exhaustive
def test_the_examples_the_public_programs_and_random_ones_compile_and_fit(tmp_path):
    configs = (schema.load([file]) for file in examples.by_name().values())
    studies = (study for config in configs for study in config.studies.values())
    shipped = (min((case.model for case in x.cases), key=lambda model: model.p) for x in studies)
    public = (sl.Model(**case["model"]) for case in PUBLIC)
    drawn = (random_model(number, on_vectors=False) for number in range(30, 50))
    assert_compiles(itertools.chain(shipped, public, drawn), tmp_path)
