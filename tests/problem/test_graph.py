"""The graph that lines of equations make, and the evaluators that compute it."""

import dataclasses

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from latex2mathml.converter import convert

import sgdlimit as sl
from sgdlimit.kernels.cpu import Kernel
from sgdlimit.kernels.lanes import from_lanes, to_lanes
from sgdlimit.kernels.linear_algebra import copy
from sgdlimit.problem.formulas import printing
from sgdlimit.problem.formulas.lowering import compute
from sgdlimit.problem.formulas.tree import symbols_in
from sgdlimit.problem.language import equations
from sgdlimit.theory.means import recognition

import against_plain
import plain
from helpers import weights

P, K, SAMPLES = 3, 2, 11


def graph_with(lines):
    """Return the lines' graph. Every line is a measure, so that none is refused as unread."""
    typed = "\n".join(map(" = ".join, lines.items()))
    return equations.graph_of(sl.Model(p=P, k=K, gamma=1.5, equations=typed, measures=list(lines)))


def random_inputs(formulas):
    generator = np.random.default_rng(0)
    return {x.name: generator.uniform(0.1, 1, (x.size, SAMPLES)) for x in symbols_in(formulas)}


def in_kernel(graph, formula, inputs):
    symbols = symbols_in([formula])

    def function(out, *arrays):
        known = dict(zip(symbols, (each.in_lanes()[0] for each in arrays), strict=True))
        (result,) = compute([formula], known, graph.kernel_functions)
        copy(result, out.in_lanes()[0], formula.size)

    out = to_lanes(np.zeros((SAMPLES, formula.size)), 16)
    Kernel(function, 16)(out, *(to_lanes(inputs[x.name].T, 16) for x in symbols))
    return from_lanes(out, SAMPLES).T


def assert_evaluators_agree_and_grad_matches_differences(graph, number):
    formulas = [graph.line(number), graph.line("slope")]
    inputs = random_inputs([*formulas, graph.student_fields])
    _, slope = graph.evaluate(formulas, inputs)
    slope = np.broadcast_to(slope, (P, SAMPLES))
    np.testing.assert_allclose(in_kernel(graph, formulas[1], inputs), slope, rtol=1e-10, atol=1e-12)
    for j, step in enumerate(1e-6 * np.eye(P)[:, :, None]):
        up, down = (
            graph.evaluate(formulas[:1], inputs | {"h": inputs["h"] + each})[0]
            for each in (step, -step)
        )
        np.testing.assert_allclose(
            slope[j], np.broadcast_to((up - down)[0] / 2e-6, SAMPLES), rtol=1e-5, atol=1e-7
        )


def test_draws_are_fresh_in_each_place_and_shared_through_a_line():
    graph = graph_with({"u": "normal() - normal()", "v": "u * u + bernoulli(sigmoid(h))"})
    assert sorted((law, x.size) for x, law in graph.draws.items()) == [("normal", 1)] * 2 + [
        ("uniform", P)
    ]


def test_a_gradient_goes_only_through_the_named_line():
    graph = graph_with({"twin": "h", "slope": "grad(sum(twin * h^2), twin)"})
    h = np.arange(3.0)[:, None]
    np.testing.assert_array_equal(graph.evaluate([graph.line("slope")], {"h": h})[0], h**2)


def test_a_second_gradient_sees_through_every_line():
    lines = {"twin": "3*h", "inner": "sum(grad(sum(twin^3), h))", "slope": "grad(inner, twin)"}
    graph, h = graph_with(lines), np.arange(3.0)[:, None]
    np.testing.assert_array_equal(graph.evaluate([graph.line("slope")], {"h": h})[0], 54 * h)


@pytest.mark.parametrize("power", [-2, -1, 0, 0.5, 3])
def test_a_power_that_is_known_only_when_the_kernel_runs(power):
    graph = graph_with({"slope": "h^zeta"})
    inputs = {"h": np.tile([[-1.5], [0], [2]], SAMPLES), "zeta": np.full((1, SAMPLES), power * 1.0)}
    with np.errstate(all="ignore"):
        expected = inputs["h"] ** inputs["zeta"]
    np.testing.assert_allclose(in_kernel(graph, graph.line("slope"), inputs), expected)


def larger(inner):
    forms = ["tanh({})", "sigma({})", "sum({})", "mean({})", "sqrt(1 + ({})^2)", "softplus(-{})"]
    forms += ["(ones(p)*{})[1]", "grad(sum(sin({})), h)", "hermite(2, cos({}))", "log(2 + erf({}))"]
    unary = st.builds(str.format, st.sampled_from(forms), inner)
    forms = ["({} + {})", "({} - {})", "({} * {})", "({} / exp(sin({})))", "max({}, {} + 0.01)"]
    forms += ["(1 + sigmoid({}))^arctan({})", "[sum({}), 1, mean({})]"]
    return unary | st.builds(str.format, st.sampled_from(forms), inner, inner)


def programs(*names):
    leaves = ["h", "h[1]", "z2", "zeta", "a", "1.5", "[h[2], zeta, 2]", "normal(p)", "Q[0, 1]"]
    leaves += ["bernoulli(0.5)", "xx", "norm2", *names * 4]
    return st.recursive(st.sampled_from(leaves), larger, max_leaves=4)


@given(first=programs(), second=programs("u"), third=programs("u", "v"))
def test_random_programs(first, second, third):
    assume((first + second + third).count("grad") < 3)
    lines = {"u": first, "v": second, "number": f"sum({third}*v)", "slope": "grad(number, h)"}
    graph = graph_with(lines)
    assert_evaluators_agree_and_grad_matches_differences(graph, "number")

    model = sl.Model(
        p=P, k=K, gamma=1, equations="; ".join(map(" = ".join, lines.items())), measures=list(lines)
    )
    assert dataclasses.replace(model) == model
    assert "\\" not in convert(printing.as_latex(graph.lines["number"]))


def test_one_line_brings_a_new_loss_to_the_engines_and_the_theory(monkeypatch):
    square = plain.residual
    monkeypatch.setattr(plain, "residual", lambda *values: np.sin(np.arctan(square(*values))))
    keys = {"p": 2, "k": 2, "gamma": 1.01, "noise": 0.1, "gamma_second": 0.5, "weight_decay": 0.1}
    model = sl.Model(**keys, equations="loss = sqrt(1 + (y - f)^2)")
    student, teacher = weights(2, 2, 12)
    against_plain.chain_on_the_same_draws(model, student, teacher)
    against_plain.weights_on_the_same_draws(model, student, teacher)
    start = sl.Overlaps(*plain.overlaps(student, teacher))
    against_plain.drift_and_risk(model, start)
    against_plain.step_covariance(model, start)


@pytest.mark.parametrize(
    "options",
    [
        {
            "gamma_second": 0.7,
            "weight_decay": 0.2,
            "teacher_second": [1.5, -0.7],
            "readout": "sqrt",
        },
        {"loss": "correlation", "gamma_second": 0.7, "activation": "tanh", "spherical": True},
        {"activation": "relu", "readout": "sum", "spectrum": [0.5, 1.5]},
    ],
)
@pytest.mark.filterwarnings("ignore:the numerical error")
def test_a_recognised_form_agrees_with_the_general_one(options, monkeypatch, closed_forms_off):
    model = sl.Model(p=2, k=2, gamma=0.7, noise=0.1, **options)
    recognised, risk = sl.drift(model), sl.simulate(model, d=100, t=0).risk.item()
    for name in "factored_step", "squared_combination", "network_weights", "label_measure":
        monkeypatch.setattr(recognition, name, lambda *_: None)
    monkeypatch.setattr(recognition, "is_reducible", lambda _: False)
    with closed_forms_off():
        sampled, run = sl.drift(model), sl.simulate(model, d=100, t=0)
    assert 0 < sampled.quadrature_error < 1e-2
    for name in recognised:
        np.testing.assert_allclose(
            sampled[name], recognised[name], rtol=0, atol=sampled.quadrature_error
        )
    assert 0 < abs(run.risk.item() - risk) <= run.risk_error.item()
