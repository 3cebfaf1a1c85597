"""Parsing, printing and computing one formula, mostly as an activation."""

import contextlib
import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

import sgdlimit as sl
from sgdlimit.problem import activations
from sgdlimit.problem.activations.evaluation import values_and_slopes
from sgdlimit.problem.formulas import arrays, entrywise, feature_points, lines, printing, syntax
from sgdlimit.problem.formulas.singularities import Behaviour, critical_arguments
from sgdlimit.problem.formulas.tree import Call, Constant, Symbol

X = np.linspace(-7, 7, 301) + 1e-3
# Between them, they have every operation.
FORMULAS = {
    "exp(-x^2/2) * sin(3*x) - cos(x)/(2 + tanh(x))": lambda x: (
        np.exp(-x * x / 2) * np.sin(3 * x) - np.cos(x) / (2 + np.tanh(x))
    ),
    "sqrt(relu(x)^3) + log(1 + abs(x)) + (1 + x^2)^-2 + 2^x": lambda x: (
        x.clip(0) ** 1.5 + np.log1p(abs(x)) + (1 + x * x) ** -2 + 2**x
    ),
    "min(erf(x), sigmoid(x)) + max(hermite(3, x), sign(x)) + step(x - 1)*abs(x)^1.5": lambda x: (
        np.minimum(special.erf(x), special.expit(x))
        + np.maximum(x**3 - 3 * x, np.sign(x))
        + (x > 1) * abs(x) ** 1.5
    ),
}


def canonical(typed):
    return sl.Model(p=1, k=1, gamma=1, activation=typed).activation


@pytest.mark.parametrize("typed", FORMULAS)
def test_values_and_derivatives(typed):
    function, h = FORMULAS[typed], 1e-7
    values, slopes = values_and_slopes(canonical(typed), X)
    np.testing.assert_allclose(values, function(X), rtol=1e-13, atol=1e-14)
    np.testing.assert_allclose(slopes, (function(X + h) - function(X - h)) / (2 * h), atol=1e-5)
    in_numpy = arrays.evaluate(syntax.parse("it", typed, ["x"]), {"x": X})
    np.testing.assert_allclose(in_numpy, function(X), rtol=1e-13, atol=1e-14)


def test_values_and_slopes_far_from_zero():
    x = np.array([-1e5, -800, 0, 700, 800, 1e5])
    values, slopes = values_and_slopes(canonical("1/(1 + exp(-x)) + sin(x)"), x)
    np.testing.assert_allclose(values, special.expit(x) + np.sin(x), atol=1e-13)
    np.testing.assert_allclose(slopes, np.cos(x) + (x == 0) / 4, atol=1e-13)


@pytest.mark.parametrize("typed", ["x^2-1", " X ** 2.0  -  1 ", "(x²) − 1", "+x^(2) -\n1e0"])
def test_a_formula_has_one_spelling(typed):
    assert canonical(typed) == "x^2 - 1"


def test_a_polynomial_gets_the_exact_averages():
    typed, named = (
        sl.drift(sl.Model(p=3, k=2, gamma=1, activation=each))
        for each in ("x*(x - sqrt(3))*(2*x + sqrt(12))/2", "hermite3")
    )
    assert "quadrature_error" not in typed.attrs
    np.testing.assert_allclose(typed.Q, named.Q, rtol=1e-13)
    assert activations.coefficients(canonical("hermite(2, x + 1)")) == (0, 2, 1)
    assert not activations.coefficients(canonical("x^2 + abs(x)"))


def test_a_formula_in_a_study():
    study = sl.sweep(activation="X^2-1", d=50, p=2, gamma=0.02, seeds=2, progress=False)
    for typed in "x^2 - 1", "x**2-1":
        (case,) = sl.select(study, activation=typed).children.values()
    np.testing.assert_array_equal(sl.rebuild(case).Q, case["sgd"].Q)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("rleu", "did you mean 'relu'"),
        ("tnah(x)", "did you mean 'tanh'"),
        ("x + y", "unknown variable 'y'"),
        ("2x", "write 2\\*x"),
        ("(x", "check its brackets"),
        ("0,5*x", "decimals with a point"),
        ("x²3", "cannot be read"),
        ("x^1/2", "could be read two ways"),
        ("x^3/2", "could be read two ways"),
        ("x^2^3", "could be read two ways"),
        ("min(x)", "min takes 2"),
        ("hermite(x, x)", "n must be a number"),
        ("hermite(2.5, x)", "whole number"),
        ("3", "does not depend on x"),
        ("log(x)", "has no finite value"),
        ("x + 9^(9^9)", "is not finite"),
        ("x.real", "cannot hold"),
        ("print('x')", "cannot hold"),
        ("x if x else 1", "cannot be read"),
        ("x" + " + x" * 200, "400 characters"),
        ("-" * 99 + "x", "60 operations"),
    ],
)
def test_a_bad_formula_is_refused_with_advice(typed, message):
    with pytest.raises(ValueError, match=message):
        canonical(typed)


def branches(inner):
    unary = st.tuples(st.sampled_from(["negative", "sin"]), st.tuples(inner))
    binary = st.tuples(st.sampled_from([*"+-*/^", "max"]), st.tuples(inner, inner))
    return (unary | binary).map(lambda both: Call(*both))


LEAVES = st.sampled_from([Symbol("x"), *map(Constant, [1.0, 2.0, 3.0, 0.5, 1e-20])])


@settings(max_examples=400)
@given(formula=st.recursive(LEAVES, branches, max_leaves=8))
def test_a_printed_formula_parses_to_itself(formula):
    try:
        parsed = syntax.parse("it", printing.as_text(formula), ["x"])
    except ValueError as error:
        parsed = formula if "is not finite" in str(error) else error
    assert parsed == formula


@settings(max_examples=400)
@given(typed=st.text("x12.e+-*/^(), ") | st.text())
def test_any_text_is_a_formula_or_is_refused(typed):
    parsed = None
    with contextlib.suppress(ValueError):
        parsed = canonical(typed)
    assert parsed is None or canonical(parsed) == parsed


@pytest.mark.parametrize(
    ("typed", "spelling"),
    [("ln(1 + e^x)", "log(1 + exp(x))"), ("e^-(x^2)", "exp(-x^2)"), ("ATAN(x)", "arctan(x)")],
)
def test_an_alias_gets_the_canonical_spelling(typed, spelling):
    assert sl.Model(p=1, k=1, gamma=1, activation=typed).activation == spelling


def test_arctan_in_a_kernel():
    x = np.concatenate([np.linspace(-3, 3, 61), [-1e300, -1e9, 1e-9, 1e9]])
    values, slopes = values_and_slopes("arctan(x)", x)
    np.testing.assert_allclose(values, np.arctan(x), rtol=1e-13, atol=1e-15)
    np.testing.assert_allclose(slopes, np.hypot(1, x) ** -2, rtol=1e-13)


@pytest.mark.parametrize(
    ("typed", "hint"), [("sinh(x)", r"as \(exp\(x\) - exp"), ("np.tanh(x)", "no module")]
)
def test_a_missing_function_gets_the_right_hint(typed, hint):
    with pytest.raises(ValueError, match=hint):
        sl.Model(p=1, k=1, gamma=1, activation=typed)


@pytest.mark.parametrize("name", sorted(entrywise.OPERATIONS.keys() - {"hermite", "larger"}))
def test_an_operation_jumps_or_has_a_kink_or_a_pole_just_where_it_is_said_to(name):
    x, zero = Symbol("x"), Constant(0.0)
    operands = {"/": (Constant(1.0), x), "^": (x, Constant(-1.0))}
    operands |= dict.fromkeys(["+", "-", "*", "chain", "coin", "min", "max"], (x, zero))
    operands["category"] = (Constant(-1.0), x, zero)
    node, h = Call(name, operands.get(name, (x,))), 1e-6
    values = arrays.evaluate(node, {"x": h * np.array([-2, -1, 1, 2])})
    left_slope, _, right_slope = np.diff(values) / h
    if not abs(left_slope) + abs(right_slope) < 100:
        observed = {Behaviour.POLE}
    elif abs(values[2] - values[1]) > 0.1:
        observed = {Behaviour.JUMP}
    else:
        observed = {Behaviour.KINK} if abs(right_slope - left_slope) > 0.1 else set()
    sharp = [each for each in critical_arguments(node) if each.behaviour != Behaviour.BEND]
    if name in ("arcsin", "arccos"):  # They are smooth at 0, and their slopes have poles at ±1.
        ((argument, behaviour),) = sharp
        assert behaviour == Behaviour.POLE
        assert not arrays.evaluate(argument, {"x": np.array([-1.0, 1.0])}).any()
        sharp = []
    assert {each.behaviour for each in sharp} == observed
    assert all(arrays.evaluate(each.formula, {"x": np.zeros(())}) == 0 for each in sharp)


def test_a_narrow_feature_of_a_formula_is_in_the_risk():
    model = sl.Model(p=1, k=1, gamma=1, activation="100*step(x - 0.31)*step(0.3102 - x)")
    share = special.ndtr(0.3102) - special.ndtr(0.31)
    run = sl.simulate(model, sl.Overlaps(1, 0), d=10, t=0)
    assert run.risk.item() == pytest.approx(2e4 * share * (1 - share), abs=1e-8)


@pytest.mark.parametrize("name", ["e", "E"])
def test_a_power_of_a_symbol_named_e_is_no_exponential(name):
    assert arrays.evaluate(syntax.parse("it", f"{name}^2", [name]), {name: np.array(3.0)}) == 9


@pytest.mark.parametrize(
    ("divisor", "value"), [("erf(1)", special.erf(1)), ("log(softplus(1))", np.log(np.log1p(np.e)))]
)
def test_a_polynomial_may_be_divided_by_any_constant(divisor, value):
    assert activations.coefficients(f"x/{divisor}") == pytest.approx((0, 1 / value))


def test_the_search_for_features_ends_after_a_jump_at_zero():
    formula = syntax.parse("it", "2*step(t)/(1 + t)", ["t"])
    points = feature_points.find([formula], lambda t: {"t": t}, end=10.0)
    assert points[points > 1e-15] == pytest.approx([1])


def test_a_comparison_in_a_formula_with_no_arrays_gets_advice():
    with pytest.raises(ValueError, match=r"write step\(x - y\)"):
        syntax.parse("activation", "step(x >= 0)", ["x"])


def test_a_power_of_a_gradient_is_shown_in_brackets():
    assert printing.as_latex(lines.read("y = grad(f, h)^2")["y"].formula) == r"{(\nabla_{h}f)}^{2}"


def test_a_decorator_is_not_dropped_in_silence():
    def doubled(function):
        return functools.wraps(function)(lambda x: 2 * function(x))

    @doubled
    def sigma(x):
        return x * x

    @doubled
    def derivative(x):
        return 2 * x

    with pytest.raises(ValueError, match="differs from its source"):
        sl.Activation(sigma, derivative)


def test_an_activation_may_read_an_array_with_infinite_entries():
    bounds = np.array([-np.inf, np.inf])

    def sigma(x):
        return min(max(x, bounds[0]), bounds[1])

    def derivative(x):
        return 1.0

    assert "[-numpy.inf, numpy.inf]" in sl.Activation(sigma, derivative).source


@pytest.mark.parametrize(
    ("text", "latex"),
    [
        ("2*u @ v", r"2 \, u \cdot v"),
        ("(u @ v)*w", r"(u \cdot v) \, w"),
        ("2*3^u", r"2 \times {3}^{u}"),
        ("2*(1/3)", r"2 \times \frac{1}{3}"),
        ("u*[1, 2]", r"u \times [{1},\, {2}]"),
    ],
)
def test_a_typeset_dot_is_an_inner_product_and_other_products_cannot_be_misread(text, latex):
    assert printing.as_latex(lines.read(f"y = {text}")["y"].formula) == latex


@pytest.mark.parametrize("text", ["(u @ v)*w", "u @ (v*w)", "u @ v/d"])
def test_the_text_of_an_inner_product_keeps_the_brackets_that_a_reader_needs(text):
    assert printing.as_text(lines.read(f"y = {text}")["y"].formula) == text
