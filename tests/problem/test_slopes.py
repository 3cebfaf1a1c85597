"""grad at kinks and where its parts overflow, in NumPy and in kernels."""

from decimal import Decimal, localcontext

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special

import sgdlimit as sl
from sgdlimit.kernels.cpu import Kernel
from sgdlimit.kernels.lanes import from_lanes, to_lanes
from sgdlimit.kernels.linear_algebra import copy
from sgdlimit.problem.activations.evaluation import values_and_slopes
from sgdlimit.problem.formulas.lowering import compute
from sgdlimit.problem.formulas.tree import Symbol
from sgdlimit.problem.language import equations

ELU = "relu(x) + exp(min(x, 0)) - 1"


def model(lines=None, **keys):
    return sl.Model(**{"p": 1, "k": 1, "gamma": 1} | keys, equations=lines)


def formulas(number, **keys):
    """Return a graph, and in it the formulas of a number in the variable b and of its slope."""
    lines = f"b(0) = 0; number = {number}; db = grad(number, b)"
    graph = equations.graph_of(model(lines, **keys))
    return graph, [graph.line("number"), graph.line("db")]


def in_numpy(number, b, **keys):
    graph, lines = formulas(number, **keys)
    b = np.atleast_1d(b).astype(float)
    return np.array([np.broadcast_to(x[0], b.shape) for x in graph.evaluate(lines, {"b": b[None]})])


def in_kernel(number, b, **keys):
    graph, lines = formulas(number, **keys)

    def function(out, value):
        results = compute(lines, {Symbol("b"): value.in_lanes()[0]}, graph.kernel_functions)
        for row, result in enumerate(results):
            copy(result, out.in_lanes()[0][row:], 1)

    out = to_lanes(np.zeros((1, 2)))
    Kernel(function)(out, to_lanes(np.full((1, 1), float(b))))
    return from_lanes(out, 1).T


@pytest.mark.parametrize(
    ("number", "b", "value", "slope"),
    [
        ("relu(b) + 10*abs(b) + 100*min(3*b, b) + 1000*max(b, -2*b)", 0, 0, 0.5 + 200 - 500),
        ("max(b, 0) + log(1 + exp(-abs(b)))", 0, np.log(2), 0.5),
        ("sum(b^[0, 1, 2])", 0, 1, 1),
        ("grad(sum(b^[0, 1, 2, 3]), b)", 0, 1, 2),
        ("log(sigmoid(-1000*b))", 1, -1000, -1000),
        ("log(s); s = 1 - c; c = sigmoid(b)", 50, -50, -1),
        ("log(1 - 1/(1 + exp(-b)))", 900, -900, -1),
        ("log(1 + exp(b)) + log(1 + e^(2*b))", 800, 2400, 3),
        ("log(exp(b) - 1)", 800, 800, 1),
        ("log(c*exp(b) + 1); c = b/400", 800, 800 + np.log(2), 1 + 1 / 800),
        ("log((exp(b) + exp(-b))/2)", -800, 800 - np.log(2), -1),
        ("log(sum(exp(b*[1, 2, 3])))", -800, -800, 1),
        ("log(c[0]); c = exp(b*[1, 2])/sum(exp(b*[1, 2]))", 800, -800, -1),
        ("exp(b)/(1 + exp(b))", 800, 1, 0),
        ("(exp(b) - exp(-b))/(exp(b) + exp(-b))", -800, -1, 0),
        ("1e25*tanh(b)", 30, 1e25, 4e25 * np.exp(-60)),
        ("log(1 - tanh(b))", 400, np.log(2) - 800, -2),
        ("log(1 - tanh(b)^2)", 400, np.log(4) - 800, -2),
        ("log(softplus(b))", -60, -60, 1),
        ("log(softplus(b))", -900, -900, 1),
    ],
)
def test_the_value_and_the_slope_at_a_kink_or_an_overflow(number, b, value, slope):
    for evaluator in in_numpy, in_kernel:
        np.testing.assert_allclose(evaluator(number, b)[:, 0], [value, slope], 1e-12, 1e-12)


def test_the_named_relu_has_the_mean_slope_where_it_can_meet_its_kink():
    assert in_kernel("sigma(b)", 0, activation="relu")[1] == 0.5


def test_an_activation_s_formula_has_the_same_rules_for_slopes():
    np.testing.assert_array_equal(values_and_slopes("max(x, 0.5*x)", np.zeros(9))[1], 0.75)
    x = np.array([-900.0, 0, 900])
    sharp = model(activation="log(1 + exp(1000*x))/1000").activation
    np.testing.assert_allclose(values_and_slopes(sharp, x)[1], [0, 0.5, 1])


def test_elu_learns_from_no_weights():
    start = sl.Overlaps(0, 0)
    own = model(gamma=0.5, activation=ELU)
    np.testing.assert_allclose(
        sl.integrate(own, start, alpha=[1, 3]).risk, [0.361, 0.128], atol=1e-3
    )
    as_a_line = model(f"x = h[0]; f = {ELU}", gamma=0.5, activation=ELU)
    for each in own, as_a_line:
        assert (sl.simulate(each, start, d=10**4, alpha=1).M > 0.1).all()


def test_a_slope_that_is_lost_at_no_weights_is_refused():
    own = model(activation="step(x)*x + step(-x)*(exp(x) - 1)")
    with pytest.raises(ValueError, match="starts with no weights"):
        sl.simulate(own, sl.Overlaps(0, 0), d=100, alpha=1)


@pytest.mark.parametrize("length", ["Q[0, 0]", "norm2[0]"])
def test_a_threshold_that_vanishes_with_the_weights_is_refused_there(length):
    queries = model(f"dw = gamma * sign(z1) * (abs(h) < sqrt({length}) / 2)")
    with pytest.raises(ValueError, match="starts with no weights"):
        sl.integrate(queries, sl.Overlaps(0, 0), alpha=1)


def test_a_variable_leaves_a_kink_that_only_its_spelling_has():
    own = model("b(0) = 0; db = -grad(max(b, 0) + log(1 + exp(-abs(b))), b)")
    exact = integrate.solve_ivp(lambda _, b: -special.expit(b), (0, 1), [0], rtol=1e-9).y[0, -1]
    assert sl.simulate(own, d=10**4, alpha=1).b.item() == pytest.approx(exact, abs=1e-4)
    assert sl.integrate(own, alpha=1).b.item() == pytest.approx(exact, abs=1e-5)


def test_a_probability_that_varies_is_cut_to_lie_from_0_to_1():
    own = model("v(0) = 0; dv = bernoulli(normal() + 0*h[0])")
    probability = integrate.quad(lambda q: 1 - special.ndtr(q), 0, 1)[0]
    end = sl.compare(own, d=10**5, alpha=1)
    assert end.v_ode.item() == pytest.approx(probability, abs=1e-4)
    assert end.v.item() == pytest.approx(probability, abs=4 * np.sqrt(0.25 / 10**5))


def exactly(number, b):
    """Evaluate in decimal arithmetic, which has the digits and the range for every typed part."""
    functions = {"exp": Decimal.exp, "log": Decimal.ln, "sqrt": Decimal.sqrt, "b": b}
    functions["sigmoid"] = lambda x: 1 / (1 + (-x).exp())
    functions["softplus"] = lambda x: (1 + x.exp()).ln()
    functions["tanh"] = lambda x: 1 - 2 / (1 + (2 * x).exp())
    functions["relu"] = lambda x: max(x, Decimal(0))
    return eval(number.replace("^", "**"), functions)


def assert_matches_differences(number, b, digits):
    with localcontext(prec=digits):
        at, step = Decimal(b), Decimal("1e-20")
        slope = (exactly(number, at + step) - exactly(number, at - step)) / (2 * step)
        expected = [float(exactly(number, at)), float(slope)]
    np.testing.assert_allclose(in_numpy(number, b)[:, 0], expected, rtol=1e-9, atol=1e-9)


def combined(leaves, unary, binary):
    def larger(inner):
        one = st.builds(str.format, st.sampled_from(unary), inner)
        return one | st.builds(str.format, st.sampled_from(binary), inner, inner)

    return st.recursive(st.sampled_from(leaves), larger, max_leaves=3)


POSITIVE = combined(
    ["exp(b)", "exp(-2*b)", "sigmoid(b)", "(1 - sigmoid(b))", "(1 + tanh(b/2))", "softplus(b)"],
    ["sqrt({})", "(1 + {})", "({})^2", "(3/{})"],
    ["({} + {})", "({} * {})", "({} / {})"],
)


@settings(max_examples=60, deadline=None)
@given(positive=POSITIVE, b=st.sampled_from([-750, -40, -0.5, 2, 40, 750]))
def test_a_logarithm_of_exponentials_has_its_slope_at_any_size(positive, b):
    assert_matches_differences(f"log({positive})", b, digits=400)


KINKED = combined(
    ["relu(b)", "abs(2*b)", "max(b, -3*b)", "min(sigmoid(b) - sigmoid(-b), 2*b)", "b"],
    ["tanh({} + 1)", "exp({})", "softplus(-{})"],
    ["({} + {})", "({} - {})", "({} * (1 + {}))", "({} / (1 + exp({})))"],
)


@settings(max_examples=100, deadline=None)
@given(number=KINKED, b=st.sampled_from([0, 0, -0.25, 0.25]))
def test_a_kink_has_the_slope_of_a_central_difference(number, b):
    assert_matches_differences(number, b, digits=60)
