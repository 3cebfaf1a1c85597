"""The graph that lines of equations make, and the renderers that compute it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sgdlimit as sl
from sgdlimit.kernels.cpu import Kernel
from sgdlimit.kernels.lanes import from_lanes, to_lanes
from sgdlimit.kernels.memory import copy
from sgdlimit.problem import equations
from sgdlimit.problem.formulas.in_kernels import compute
from sgdlimit.problem.formulas.tree import Symbol, nodes
from sgdlimit.problem.graph import Graph
from sgdlimit.theory import recognition

import against_plain
import plain
from helpers import weights

P, K, SAMPLES = 3, 2, 11
MODEL = sl.Model(p=P, k=K, gamma=1.5, noise=0.1)
# Each replaces or adds to the default lines.
MODELS = {
    "biases": {
        "b(0)": "[0.3, -0.2, 0]",
        "f": "mean(sigma(h + b))",
        "y0": "mean(sigma(z + 0.5))",
        "db": "-gamma * grad(loss, b)",
    },
    "AdaGrad-Norm": {
        "G(0)": "0.25",
        "u": "grad(loss, h)",
        "dw": "-gamma * u / sqrt(G)",
        "dG": "sum(u^2) * xx",
    },
    "each sample twice": {
        "h2": "h - 0.8 * xx * grad(loss, h)",
        "dw": "-gamma * grad((y - mean(sigma(h2)))^2 / 2, h2)",
    },
    "dropout": {"mask": "bernoulli(0.7 * ones(p))", "f": "mean(mask * sigma(h))"},
    "the XOR mixture": {
        "c": "bernoulli(0.5)",
        "s": "2 * bernoulli(0.5) - 1",
        "shift": "[s * c, s * (1 - c)]",
        "y0": "2 * c - 1",
    },
    "two heads": {
        "c(0)": "[0.5, -1, 2]",
        "late": "step(alpha - 0.55)",
        "y0": "(1 - late) * sigma(z1) + late * sigma(z2)",
        "f": "mean(((1 - late) * a + late * c) * sigma(h))",
        "dc": "-grad(loss, c)",
    },
    "Oja": {"shift": "[1.5 * normal()]", "dw": "gamma * h", "decay": "gamma * h^2"},
    "overlaps": {"f": "sum(sigma(h) / sqrt(norm2^2 + uniform(p)^2)) * Q[0, 1] + h[2] * M[1, 0]"},
}


def graph_with(lines):
    parameters = {"gamma": 1, "noise": 1}
    return Graph(equations.lines(MODEL) | lines, P, K, parameters, {"sigma": "erf"})


def symbols_in(formulas):
    return [each for each in nodes(formulas) if isinstance(each, Symbol)]


def random_inputs(formulas):
    generator = np.random.default_rng(0)
    return {x.name: generator.uniform(0.1, 1, (x.size, SAMPLES)) for x in symbols_in(formulas)}


def in_kernel(graph, formula, inputs):
    symbols = symbols_in([formula])

    def function(out, *arrays):
        known = dict(zip(symbols, (each.in_lanes()[0] for each in arrays), strict=True))
        (found,) = compute([formula], known, graph.kernel_functions)
        copy(found, out.in_lanes()[0], formula.size)

    out = to_lanes(np.zeros((SAMPLES, formula.size)), 16)
    Kernel(function, 16)(out, *(to_lanes(inputs[x.name].T, 16) for x in symbols))
    return from_lanes(out, SAMPLES).T


def assert_renderers_agree_and_grad_matches_differences(graph, number):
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


@pytest.mark.parametrize("lines", MODELS.values(), ids=MODELS)
def test_the_graph_holds_the_models_of_the_literature(lines):
    graph = graph_with(lines | {"slope": "grad(loss, h)"})
    assert graph.line("dw").size == P
    for name, change in graph.changes.items():
        assert change.size == graph.first_values[name].size
    assert_renderers_agree_and_grad_matches_differences(graph, "loss")
    assert recognition.plain_step(graph) is None


def test_draws_are_fresh_in_each_place_and_shared_through_a_line():
    graph = graph_with({"u": "normal() - normal()", "v": "u * u + bernoulli(sigmoid(h))"})
    assert sorted((law, x.size) for x, law in graph.draws.items()) == [("normal", 1)] * 2 + [
        ("uniform", P)
    ]


def test_a_gradient_goes_only_through_the_named_line():
    graph = graph_with({"twin": "h", "slope": "grad(sum(twin * h^2), twin)"})
    h = np.arange(3.0)[:, None]
    np.testing.assert_array_equal(graph.evaluate([graph.line("slope")], {"h": h})[0], h**2)


def larger(inner):
    forms = ["tanh({})", "sigma({})", "sum({})", "mean({})", "sqrt(1 + {}^2)"]
    of_one = st.builds(str.format, st.sampled_from(forms), inner)
    forms = ["({} + {})", "({} - {})", "({} * {})", "({} / exp({}))", "max({}, {} + 0.01)"]
    return of_one | st.builds(str.format, st.sampled_from(forms), inner, inner)


LEAVES = st.sampled_from(["h", "h[1]", "z2", "zeta", "a", "1.5", "[h[2], zeta, 2]"])


@given(vector=st.recursive(LEAVES, larger, max_leaves=6))
def test_random_lines(vector):
    graph = graph_with({"number": f"sum({vector})", "slope": "grad(number, h)"})
    assert_renderers_agree_and_grad_matches_differences(graph, "number")


@pytest.fixture
def change_lines(monkeypatch):
    """As a new key would."""
    caches = equations.graph_of, equations._constant_inputs
    usual = equations.lines
    yield lambda lines: monkeypatch.setattr(equations, "lines", lambda keys: usual(keys) | lines)
    for cache in caches:
        cache.cache_clear()


@pytest.mark.filterwarnings("ignore:the numerical error", "ignore:the ODE's own error")
def test_one_line_brings_a_new_loss_to_the_engines_and_the_theory(change_lines, monkeypatch):
    change_lines({"loss": "sqrt(1 + (y - f)^2)"})
    square = plain.residual
    monkeypatch.setattr(plain, "residual", lambda *values: np.sin(np.arctan(square(*values))))
    model = sl.Model(p=2, k=2, gamma=1.01, noise=0.1, gamma_second=0.5, weight_decay=0.1)
    student, teacher = weights(2, 2, 12)
    against_plain.chain_on_the_same_draws(model, student, teacher)
    against_plain.weights_on_the_same_draws(model, student, teacher)
    start = sl.Overlaps(*plain.overlaps(student, teacher))
    against_plain.drift_and_risk(model, start)
    against_plain.step_covariance(model, start)


@pytest.mark.parametrize("batch", [1, 2])
def test_each_student_may_have_its_own_decay(batch, change_lines):
    """With no gradient, a student's length is known exactly, in every geometry."""
    change_lines({"dw": "0 * gamma * h", "decay": "[1, 2, 5]"})
    model = sl.Model(p=3, k=1, gamma=1.02, batch=batch)
    for engine in ["overlaps", "weights", "blocks"][: 4 - batch]:
        runs = sl.simulate(model, d=10, alpha=[0, 0.4 * batch], engine=engine)
        left = (1 - np.array([1, 2, 5]) / 10) ** 4
        np.testing.assert_allclose(runs.Q[0, 1], np.outer(left, left) * runs.Q[0, 0], rtol=1e-12)
    np.testing.assert_allclose(sl.drift(model).M[:, 0] * model.dt(1), -np.array([1, 2, 5]) / 4)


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
def test_a_recognised_form_agrees_with_the_general_one(options, monkeypatch):
    model = sl.Model(p=2, k=2, gamma=0.7, noise=0.1, **options)
    recognised, risk = sl.drift(model), sl.simulate(model, d=100, t=0).risk.item()
    for name in "plain_step", "risk_gap", "network_weights":
        monkeypatch.setattr(recognition, name, lambda *_: None)
    sampled, run = sl.drift(model), sl.simulate(model, d=100, t=0)
    assert 0 < sampled.quadrature_error < 1e-2
    for name in recognised:
        np.testing.assert_allclose(
            sampled[name], recognised[name], rtol=0, atol=sampled.quadrature_error
        )
    assert 0 < abs(run.risk.item() - risk) <= run.risk_error.item()
