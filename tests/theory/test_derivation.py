"""`sl.derive`: its expressions against the solver and against plain sums, and as SymPy objects."""

import itertools
import pickle

import numpy as np
import own_models
import pytest
import sympy
from printed import (
    assert_matches_solver,
    by_entry,
    computed,
    numbers_at,
    random_start,
    values_and_errors,
)
from scipy import stats

import sgdlimit as sl
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.starts import resolve
from sgdlimit.theory.derivation.numbers import exact
from sgdlimit.theory.derivation.special import Expectation, bivariate_normal_cdf, four_signs
from sgdlimit.theory.drift.psi import Drift
from sgdlimit.theory.odes import term_weights

from helpers import assert_mean

BIAS = "b(0) = zeros(p); f = mean(sigma(h + b)); db = -gamma * grad(loss, b)"
OJA = "x = 1.5 * normal() * W_star[0] + input(); dW = gamma * outer(h, x - h @ W); risk = norm2[0]"
CLOSED = {
    "erf": {"p": 2, "k": 2, "noise": 0.1},
    "relu, with four signs": {"p": 2, "k": 2, "activation": "relu", "readout": "sqrt"},
    "the numeric keys": {
        **{"batch": 3, "momentum": 0.4, "weight_decay": 0.2, "gamma_second": 0.6},
        **{"teacher_second": [1.5], "schedule": "0.7 / (1 + t)", "gamma": 4},
    },
    "a frozen first layer": {"gamma": 0, "gamma_second": 0.5, "weight_decay": 0.1},
    "the sphere": {"p": 2, "spherical": True, "activation": "square", "weight_decay": 0.3},
    "biases": {"equations": BIAS},
    "bands": {"spectrum": sl.Spectrum([3, 0.4], shares=[1, 2]), "equations": OJA},
    "several inputs": {
        "equations": "x = input(2); again = sigma(W @ input())^2",
        "measures": ["again"],
    },
    "arrays and draws": {
        "k": 2,
        "parameters": {"C": [[1, 0.3], [-0.5, 2]], "keep": 0.7, "q": [0.2, 0.8]},
        "equations": "B(0) = eye(2); dB = outer(C @ z, z) - B; y0 = categorical(q) @ B @ z\n"
        "f = bernoulli(keep) * h[0]; both = outer([h[0], uniform()], z) * abs(M[0, 0])",
        "measures": ["both"],
    },
}
LEFT = {
    "tanh": {"activation": "tanh", "noise": 0.2, "equations": "f = bernoulli(0.6) * sigma(h[0])"},
    "logistic": {"loss": "logistic", "target": "step(z1)"},
    "bands": {"activation": "softplus", "spectrum": [2, 0.5], "spherical": True},
    "three signs with means": {
        "k": 2,
        "equations": "dw = gamma * prod(step(z - 0.3)) * step(h + 1)",
    },
    "attention": {"equations": own_models.VECTOR_MODELS["attention"][2]},
}


def model_of(keys):
    return sl.Model(**{"p": 1, "k": 1, "gamma": 0.7} | keys)


def real(names):
    return [sympy.Symbol(name, real=True) for name in names.split("; ")]


def substituted(expression, numbers):
    return float(expression.subs({x: numbers[x.name] for x in expression.free_symbols}))


@pytest.mark.parametrize("name", CLOSED)
def test_closed_expressions_match_the_solver_and_have_no_floats(name):
    ode = assert_matches_solver(model_of(CLOSED[name]))
    assert ode.is_closed
    assert not any(expression.atoms(sympy.Float) for expression in ode.values())


@pytest.mark.parametrize("name", LEFT)
def test_the_means_that_are_left_state_their_integrands_and_laws(name):
    assert not assert_matches_solver(model_of(LEFT[name])).is_closed


def test_print_shows_a_short_ode_and_says_how_to_read_a_long_one():
    lines = "dw = gamma*z; b(0) = 1; db = -b; risk = b*h[0]^2; pair = [b, z1^2]"
    short = sl.derive(sl.Model(p=1, k=1, gamma=1, equations=lines, measures=["pair"]))
    assert set(str(short).splitlines()) == {
        f"dQ[0, 0]/dalpha = {short['Q[0, 0]']}",
        "dM[0, 0]/dalpha = P[0, 0]*gamma",
        "db/dalpha = -b",
        "risk = Q[0, 0]*b",
        "pair[0] = b",
        "pair[1] = P[0, 0]",
    }
    assert "latex()" in str(sl.derive(sl.Model(p=2, k=2, gamma=1)))


def test_only_what_the_rules_cannot_reach_is_left():
    h, z, Q, M, P, noise = real("h[0]; z[0]; Q[0, 0]; M[0, 0]; P[0, 0]; noise")
    ode = sl.derive(
        model_of({"activation": "tanh", "target": "z1", "equations": "risk = (y - f)^2"})
    )
    square = Expectation(sympy.tanh(h) ** 2, [h], [[Q]])
    cross = Expectation(z * sympy.tanh(h), [h, z], [[Q, M], [M, P]])
    assert ode["risk"] == P + noise + square - 2 * cross
    assert ode["risk"].free_symbols == {Q, M, P, noise}
    assert cross.subs({h: 0, P: 1}) == Expectation(cross.integrand, [h, z], [[Q, M], [M, 1]])
    assert sympy.simplify(ode["risk"] - square - P - noise) == -2 * cross
    assert r"\mathcal{N}" in sympy.latex(ode["risk"])
    odd = "dw = gamma * z; risk = 1 + zeta * tanh(h[0])"
    assert sl.derive(model_of({"equations": odd})).is_closed


@pytest.mark.parametrize(
    "keys",
    [
        {"spectrum": [2, 0.5, 0], "spherical": True, "p": 2, "batch": 2, "activation": "linear"},
        {"spectrum": [2, 0.5], "equations": OJA, "weight_decay": 0.2},
        {"schedule": sl.Schedule(t=[0, 0.5, 2], value=[1, 0.25, 3]), "gamma": 3, "momentum": 0.5},
        {"equations": "schedule = min(1, 1/alpha) * where(alpha > 1, 1/sqrt(alpha), 2)"},
        {
            "parameters": {"pull": sl.Schedule(alpha=[0, 1], value=[0, 2])},
            "equations": "decay = pull * t * xx",
        },
    ],
)
def test_bands_and_later_times_match_the_solvers_own_drift(keys):
    model = model_of(keys)
    ode, start, weights = sl.derive(model), random_start(model), term_weights(model, "full")
    psi = Drift(model, resolve(start, model), weights)
    for alpha in 0.0, 0.03, 1.7:
        rates = psi(psi.start, alpha * weights.time_of_alpha) * weights.time_of_alpha
        expected = by_entry(psi.entries.unpack(rates) | psi.entries.unpack_bands(rates))
        numbers = numbers_at(ode, start, alpha)
        for key in ode.keys() - {"risk"}:
            assert substituted(ode[key], numbers) == pytest.approx(expected[key], abs=1e-12)


@pytest.mark.parametrize(
    "line",
    [
        "h[0] * h[1] * sign(h[0]) * sign(h[1]) * sign(h[0] - h[1]) * sign(h[0] + 2 * h[1])",
        "h[0] * h[1] * sign(h[0] - h[1]) * sign(h[0]) * sign(c * h[0] + h[1]) * sign(h[1])",
        "(abs((c - 1) * h[0]) < c) * abs(h[0] + c)",
        "max(relu(h[0]), relu(h[1]))^2",
        "max(-1, min(c, h[0])) * h[1] * sigma(h[0])",
        "h[1]^2 * sign(h[0] - c) * sign(h[0] + h[1] + 1)",
    ],
)
def test_signs_of_dependent_fields_match_a_plain_sum(line):
    lines = f"dw = gamma * c * z1 * ones(p); risk = {line}"
    model = model_of({"p": 2, "equations": lines, "parameters": {"c": 0.6}})
    ode, start = sl.derive(model), random_start(model)
    assert ode.is_closed
    scrambles = [stats.qmc.Sobol(2, seed=seed).random(2**13) for seed in range(16)]
    normals = stats.norm.ppf(np.concatenate(scrambles)).T
    fields = {"h": np.linalg.cholesky(start.Q) @ normals, "c": np.array([[0.6]])}
    (samples,) = graph_of(model).evaluate([graph_of(model).line("risk")], fields)
    assert_mean(samples.reshape(16, -1).mean(axis=1), computed(ode["risk"], numbers_at(ode, start)))


@pytest.mark.parametrize(
    ("keys", "key", "special"),
    [
        ({"equations": BIAS}, "risk", bivariate_normal_cdf),
        (
            {"k": 3, "equations": "dw = gamma * h; risk = prod(sign(z)) * sigma(h[0])"},
            "risk",
            four_signs,
        ),
        (
            {"equations": "risk = abs(M[0, 0] / sqrt(Q[0, 0])) * sign(1 / Q[0, 0] - 3)"},
            "risk",
            sympy.Max,
        ),
    ],
)
def test_an_entry_works_with_the_tools_of_sympy(keys, key, special):
    ode = sl.derive(model_of(keys))
    expression, numbers = ode[key], numbers_at(ode, random_start(ode.model))
    assert expression.has(special)
    symbols = sorted(expression.free_symbols, key=str)
    values = [numbers[symbol.name] for symbol in symbols]
    value = substituted(expression, numbers)
    assert float(expression.evalf(subs=dict(zip(symbols, values, strict=True)))) == pytest.approx(
        value
    )
    for module in "numpy", "mpmath":
        function = sympy.lambdify(
            symbols, expression, ["scipy", module] if module == "numpy" else module
        )
        assert float(function(*values)) == pytest.approx(value)
    for symbol in symbols[:4]:
        moved = numbers | {symbol.name: numbers[symbol.name] + np.array([-1e-6, 1e-6])}
        slope = np.diff(computed(expression, moved)).item() / 2e-6
        assert substituted(expression.diff(symbol), numbers) == pytest.approx(slope, abs=1e-7)
    assert special.__name__ not in sympy.latex(expression)
    assert pickle.loads(pickle.dumps(ode))[key] == pickle.loads(pickle.dumps(expression))


def test_the_bivariate_cdf_matches_scipy_also_at_its_edges():
    for h, k, rho in itertools.product([-1.3, 0, 0.4], [-0.4, 0, 0.4], [-1, -0.6, 0.99, 1]):
        if abs(rho) < 1:
            expected = stats.multivariate_normal.cdf([h, k], cov=[[1, rho], [rho, 1]], abseps=1e-9)
        else:
            below_h, below_k = stats.norm.cdf([h, k])
            expected = min(below_h, below_k) if rho == 1 else max(below_h + below_k - 1, 0)
        assert bivariate_normal_cdf._imp_(h, k, rho) == pytest.approx(expected, abs=1e-8)
        assert float(bivariate_normal_cdf(h, k, rho)) == pytest.approx(expected, abs=1e-8)
    h, k = real("h; k")
    assert sympy.simplify(bivariate_normal_cdf(h * (k + 1) - h * k, k, 0.5)).args == (h, k, 0.5)


def test_four_signs_match_exact_values():
    # With all correlations ½, all four are positive with the chance 1/5.
    assert float(four_signs(*[sympy.S.Half] * 6)) == pytest.approx(16 / 5 - 1 - 6 / 3, abs=1e-14)
    pairs = 4 * np.arcsin(0.3) * np.arcsin(-0.9) / np.pi**2
    assert four_signs._imp_(0.3, 0, 0, 0, 0, -0.9) == pytest.approx(pairs, abs=1e-14)
    # In a plane, the product changes its sign at a right angle to each of the four directions.
    for angles in [0, 0.4, 1.1, 2.5], [0, 0, 1.1, 2.5], [0.3, 1, 1 + 1e-4, 2]:
        correlations = [np.cos(x - y) for x, y in itertools.combinations(angles, 2)]
        expected = 1 - 2 * (angles[1] - angles[0] + angles[3] - angles[2]) / np.pi
        assert four_signs._imp_(*correlations) == pytest.approx(expected, abs=1e-6)


def test_constants_are_exact_unless_they_are_long_decimals():
    for number in "2/pi", "-sqrt(2/pi)/3", "49*sqrt(2*pi)/450", "sqrt(6)/6", "1/2401", "E", "pi**2":
        assert exact(float(sympy.S(number))) == sympy.S(number)
    assert (exact(1e-8), exact(0.123456789)) == (sympy.Float(1e-8), sympy.Float(0.123456789))
    (P,) = real("P[0, 0]")
    line = "risk = z1 * (z1 + hermite(3, z1) / sqrt(6)) + log(3) * pi"
    risk = sl.derive(model_of({"equations": line}))["risk"]
    assert risk.expand() == (P + 3 * (P**2 - P) / sympy.sqrt(6) + sympy.log(3) * sympy.pi).expand()


def test_users_names_stay_text():
    parameters = {"E": 2, "I": 3, "lambda": 5, "a_b": 7, "xi": 1, "band_share": 0.5}
    lines = "S(0) = 0; dS = E * I * lambda * a_b * band_share; risk = tanh(xi * normal() + S)"
    ode = sl.derive(model_of({"parameters": parameters, "equations": lines}))
    assert ode["S"] == sympy.Mul(*real("E; I; lambda; a_b; band_share"))
    assert ode["S"].subs(ode.parameters) == 105.0
    assert ode["risk"].free_symbols == {*real("xi; S")}


def test_a_python_activation_is_an_undefined_function():
    def sigma(x):
        return x / (1 + x * x)

    def derivative(x):
        return (1 - x * x) / (1 + x * x) ** 2

    ode = sl.derive(model_of({"activation": sl.Activation(sigma, derivative), "equations": BIAS}))
    typed = sl.derive(model_of({"activation": "x / (1 + x^2)", "equations": BIAS}))
    x, numbers = sympy.Dummy(real=True), numbers_at(typed, random_start(typed.model))
    definition = sympy.Function("sigma", real=True), sympy.Lambda(x, sigma(x))
    filled = {key: expression.replace(*definition).doit() for key, expression in ode.items()}
    values, expected = (values_and_errors(each, numbers, 64) for each in (filled, typed))
    assert np.array([*values.values()]) == pytest.approx(np.array([*expected.values()]))


def test_the_result_is_a_read_only_mapping():
    ode = sl.derive(model_of({"p": 2, "gamma_second": 1}))
    overlaps = ["Q[0, 0]", "Q[0, 1]", "Q[1, 1]", "M[0, 0]", "M[1, 0]"]
    assert list(ode) == [*overlaps, "a[0]", "a[1]", "risk"]
    assert ("Q[1, 0]" in ode, ode.get("Q[1, 0]")) == (False, None)
    with pytest.raises(KeyError, match=r"did you mean 'Q\[0, 1\]'"):
        ode["Q[0,1]"]
    with pytest.raises(TypeError):
        ode["risk"] = 0


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"p": 5000}, "12,507,501 entries, and the limit is 1,000"),
        ({"p": 30, "k": 10}, "terms, and the limit is 100,000"),
        ({"schedule": sl.Schedule(alpha=range(300), value=[1] * 300)}, "300 stages"),
        ({"parameters": {"P": [[2]]}, "equations": "decay = P[0, 0]"}, "P is the teachers'"),
        (
            {"spectrum": [1, 2], "equations": "band_share(0) = 1; decay = band_share"},
            "another name",
        ),
        ({"spectrum": sl.Spectrum.power_law(1.5)}, r"spectrum.at\(d\)"),
    ],
)
def test_a_model_past_the_limits_or_with_a_clashing_name_is_refused(keys, cause):
    with pytest.raises(ValueError, match=cause):
        sl.derive(model_of(keys))


def test_an_entry_that_would_take_long_to_build_is_refused(monkeypatch):
    monkeypatch.setattr("sgdlimit.theory.derivation.ode.MAX_OPERATIONS", 100)
    ode = sl.derive(model_of({"k": 2, "activation": "relu", "equations": "risk = tanh(z1)^2"}))
    with pytest.raises(ValueError, match=r"Q\[0, 0\] is too long to write out"):
        ode["Q[0, 0]"]
    assert (ode.is_closed_at("Q[0, 0]"), ode.is_closed) == (True, False)
    assert "I_{4}" in ode.latex()


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [*own_models.MODELS, *own_models.VECTOR_MODELS])
def test_the_models_of_the_literature(name):
    make = own_models.own_model if name in own_models.MODELS else own_models.vector_model
    assert_matches_solver(make(name))
