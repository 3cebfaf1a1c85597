"""Other activations, a second layer, weight decay and other inputs."""

import json
import math

import numpy as np
import pytest

import sgdlimit as sl
from sgdlimit import studies
from sgdlimit.config import schema
from sgdlimit.engines.protocol import Setup
from sgdlimit.engines.weights import start_runs
from sgdlimit.problem import activations
from sgdlimit.problem.activations.evaluation import values_and_slopes

import against_plain
import plain
from helpers import ROOT, assert_mean, weights

LEAK = 0.2


def soft(x):
    return math.sqrt(1 + x * x)


def softsign(x):
    return x / soft(x)


def softsign_slope(x: float) -> float:
    return np.power(soft(x), -3)


def leaky(x):
    return max(x, LEAK * x)


def leaky_slope(x):
    return 1.0 if x > 0 else LEAK


OWN = sl.Activation(softsign, softsign_slope)
plain.ACTIVATIONS[OWN] = lambda x: x / np.sqrt(1 + x * x), lambda x: (1 + x * x) ** -1.5
LAYERED = {"gamma_second": 0.03, "weight_decay": 0.01, "teacher_second": [1.5, -0.7]}
VARIANTS = [
    *({"activation": name} for name in activations.NAMES),
    {"activation": OWN},
    {"activation": "max(-1, min(x, 0.7))", "teacher_activation": "sign"},
    {"activation": "relu", "teacher_activation": "tanh"},
    {"activation": "square", "teacher_activation": "hermite3"} | LAYERED,
    {"activation": "erf", "teacher_activation": "relu"} | LAYERED,
]


def model_and_start(variant, shape="generic", gamma=0.015):
    student, teacher = weights(3, 2, 12, shape)
    a = [0.8, -1.1, 1.4] if "gamma_second" in variant else None
    start = sl.Overlaps(*plain.overlaps(0.7 * student, 0.8 * teacher), a=a)
    return sl.Model(p=3, k=2, gamma=gamma, noise=0.05, **variant), start


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda v: "-".join(map(str, v.values())))
@pytest.mark.filterwarnings("ignore:the numerical error", "ignore:the ODE's own error")
def test_the_slope_the_drift_and_the_risk(variant):
    model, start = model_and_start(variant)
    x, h = np.linspace(-6, 6, 1000), 1e-6
    value, slope = values_and_slopes(model.activation, x)
    up, down = (values_and_slopes(model.activation, x + step)[0] for step in (h, -h))
    np.testing.assert_allclose(slope, (up - down) / (2 * h), rtol=1e-7, atol=1e-7)
    np.testing.assert_allclose(value, plain.ACTIVATIONS[model.activation][0](x), atol=1e-13)

    for shape in "generic", "twins":
        against_plain.drift_and_risk(*model_and_start(variant, shape, gamma=1.5))
    assert ("a" in sl.drift(model, start)) == ("gamma_second" in variant)


# One for each way to find the averages.
@pytest.mark.slow
@pytest.mark.parametrize(
    "variant",
    [*({"activation": x} for x in ("hermite3", "relu", "softplus")), *VARIANTS[-2:]],
    ids=lambda v: "-".join(map(str, v.values())),
)
@pytest.mark.filterwarnings("ignore:the numerical error", "ignore:the ODE's own error")
def test_runs_spread_as_predicted(variant):
    against_plain.predicted_spread(*model_and_start(variant))


def test_a_trained_second_layer_decays():
    against_plain.drift_and_risk(*model_and_start({"gamma_second": 1, "weight_decay": 2}, gamma=3))


@pytest.mark.parametrize("gamma", [0.5, 9.0])
@pytest.mark.parametrize("variant", [{}, {"gamma_second": 4, "weight_decay": 0.3}])
def test_the_step_covariance_is_that_of_reference_steps(variant, gamma):
    against_plain.step_covariance(*model_and_start(variant, gamma=gamma))


@pytest.mark.parametrize("engine", ["overlaps", "weights"])
def test_a_second_layer_that_is_not_trained_does_not_decay(engine):
    model = sl.Model(p=2, k=1, gamma=1, weight_decay=0.5)
    start = sl.Overlaps(np.eye(2), [[0.1], [0.2]], a=[2, -3])
    both = sl.compare(model, start, d=20, t=[3], engine=engine)
    assert both.a.values.tolist() == [[[2, -3]]]
    assert both.a_ode.values.tolist() == [[2, -3]]


def test_a_layered_step_has_the_law_of_the_reference_step():
    model, start = model_and_start(VARIANTS[-1] | {"weight_decay": 1.5, "gamma_second": 9}, gamma=4)
    student, teacher = weights(3, 2, 12)
    against_plain.engines_in_law(model, 0.7 * student, 0.8 * teacher, start.a, steps=6)


def reference(name):
    return json.loads((ROOT / f"tests/reference/{name}.json").read_text())["cases"]


@pytest.mark.parametrize(
    "case",
    reference("square") + reference("erf_second_layer_weight_decay"),
    ids=lambda c: c["name"],
)
def test_against_public_programs(case):
    model = sl.Model(
        p=case["p"],
        k=case["k"],
        gamma=case["gamma"],
        noise=case["Delta"],
        activation=case["name"].split("_")[0],
        gamma_second=case.get("gamma_a", 0),
        weight_decay=case.get("weight_decay", 0),
        teacher_second=case.get("a_teacher"),
    )
    start = sl.Overlaps(case["Q0"], case["M0"], case["P"], a=case.get("a0"))
    for name, found in sl.drift(model, start).items():
        np.testing.assert_allclose(found, case[f"d{name}dt0"], rtol=0, atol=1e-12)
    solution = sl.integrate(model, start, t=[point["t"] for point in case["trajectory"]])
    for name in set(case["trajectory"][0]) - {"t"}:
        expected = [point[name] for point in case["trajectory"]]
        np.testing.assert_allclose(solution[name], expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize("engine", ["overlaps", "weights"])
def test_the_linear_model_at_d_10_follows_its_exact_recursion(engine):
    gamma, d, noise, steps = 0.7, 10, 0.2, np.arange(5, 31, 5)
    model = sl.Model(p=1, k=1, gamma=gamma, noise=noise, activation="linear")
    runs = sl.simulate(
        model, sl.Overlaps(2, 0.3), d=d, t=steps * model.dt(d), seeds=50_000, engine=engine
    )
    factor = 1 - 2 * gamma / d + gamma**2 * (d + 2) / d**2
    floor = gamma**2 * noise / d / (1 - factor)
    assert_mean(runs.risk.values, floor + (2.4 - floor) * factor**steps)


def test_the_linear_models_fluctuations_have_their_exact_variance():
    """With e = Q - 2M + P and γ → 0, de = -2e dt + √(8e² + 4Δe) dB, in units of √δt."""
    t, noise = np.array([0.1, 1, 3]), 0.2
    model = sl.Model(p=1, k=1, gamma=1e-9, noise=noise, activation="linear")
    found = sl.fluctuations(model, sl.Overlaps(2, 0.3), t=t)
    exact = np.exp(-4 * t) * (8 * 2.4**2 * t + 2 * noise * 2.4 * (np.exp(2 * t) - 1))
    np.testing.assert_allclose(found.risk_std, np.sqrt(exact), rtol=0.01)


def erf_sigma(x):
    return math.erf(x / math.sqrt(2))


def erf_slope(x):
    return math.sqrt(2 / math.pi) * math.exp(-x * x / 2)


@pytest.mark.parametrize("shape", ["generic", "span", "twins"])
def test_quadrature_matches_erfs_closed_form_within_its_stated_error(shape):
    exact, start = model_and_start({}, shape, gamma=3)
    sampled, _ = model_and_start({"activation": sl.Activation(erf_sigma, erf_slope)}, gamma=3)
    found, solution = sl.drift(sampled, start), sl.integrate(sampled, start, t=[0, 1, 3])
    for name in "QM":
        assert abs(found[name] - sl.drift(exact, start)[name]).max() < found.quadrature_error < 1e-3
        closed = sl.integrate(exact, start, t=solution.time)
        assert abs(solution[name] - closed[name]).max() < solution.solver_error < 1e-3
    assert solution.risk[0] == pytest.approx(closed.risk[0].item(), abs=1e-12)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the numerical error", "ignore:the ODE's own error")
def test_the_spread_is_predicted_where_sampled_slopes_jump():
    against_plain.predicted_spread(*model_and_start(VARIANTS[-4], gamma=6), t=0.4)


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_quadrature_is_smooth_in_omega(activation):
    model, start = model_and_start({"activation": activation}, gamma=3)
    Q = [
        sl.drift(model, sl.Overlaps(start.Q + h * np.eye(3), start.M, start.P)).Q
        for h in (-1e-5, 0, 1e-5)
    ]
    assert abs(Q[0] - 2 * Q[1] + Q[2]).max() < 1e-3 * abs(Q[2] - Q[0]).max()


@pytest.mark.parametrize("library", [math, np])
def test_a_librarys_functions_give_the_drift_of_their_formula(library):
    models = (
        sl.Model(p=2, k=1, gamma=1, activation=sigma)
        for sigma in (sl.Activation(library.sin, library.cos), "sin(x)")
    )
    own, formula = (sl.drift(model) for model in models)
    assert abs(own.Q - formula.Q).max() < 1e-9


def test_an_own_activation_is_its_source():
    first = sl.Activation(leaky, leaky_slope)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "LEAK", 0.3)
        second = sl.Activation(leaky, leaky_slope)
    keys = [
        studies.parse({"kind": "sweep", "d": 9, "gamma": 1, "activation": each})
        .cases[0]
        .identity.key
        for each in (first, second, sl.Activation(leaky, leaky_slope))
    ]
    assert keys[0] == keys[2] != keys[1]


WEIGHTS = (0.5, 0.25)


def waves(x, terms=2):
    return sum([WEIGHTS[n] * math.sin((n + 1) * x) for n in range(terms)])


def waves_slope(x, *, terms: int = 2):
    return sum(WEIGHTS[n] * (n + 1) * math.cos((n + 1) * x) for n in range(terms))


def test_an_own_activation_with_comprehensions_and_integer_defaults():
    x = np.linspace(-3, 3, 11)
    value, slope = values_and_slopes(sl.Activation(waves, waves_slope), x)
    np.testing.assert_allclose(value, np.sin(x) / 2 + np.sin(2 * x) / 4, atol=1e-15)
    np.testing.assert_allclose(slope, np.cos(x) / 2 + np.cos(2 * x) / 2, atol=1e-15)


@pytest.mark.parametrize(
    ("head", "refused"),
    [
        ("from params import A", "params.A"),
        ("from params import *", r"params.\*"),
        ("import params as given\nA = given.A", "params"),
        ("import os\nA = float(os.environ.get('A', 1))", "os"),
        ("A = float(open('a.txt').read())", "open"),
        ("import numpy as np\nA = float(np.loadtxt('a.txt'))", "np.loadtxt"),
        ("from numpy.random import rand\nA = rand()", "numpy.random.rand"),
        ("import os\nfrom scipy.special import erf\nA = float(erf(1))", None),
        ("A = 2\nif __name__ == '__main__':\n    import sys\n    sys.exit(A)", None),
    ],
)
def test_an_activations_file_must_hold_all_that_it_depends_on(head, refused, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "params.py").write_text("A = 2.0")
    (tmp_path / "a.txt").write_text("2")
    body = "def sigma(x):\n    return A * x\ndef derivative(x):\n    return A\n"
    (tmp_path / "own.py").write_text(f"{head}\n{body}")
    (config := tmp_path / "c.yaml").write_text("studies: {s: {kind: rate, activation: own.py}}")
    if refused:
        with pytest.raises(ValueError, match=f"activation uses {refused}, which could change"):
            schema.load([config])
    else:
        assert schema.load([config]).studies


def test_a_wrong_derivative_is_refused(tmp_path):
    with pytest.raises(ValueError, match="the derivative does not match sigma: at x ="):
        sl.Activation(softsign, erf_slope)
    with pytest.raises(ValueError, match="written with def"):
        sl.Activation(lambda x: x, lambda x: 1)
    (tmp_path / "own.py").write_text(
        (ROOT / "examples/softsign.py").read_text().replace("1.5", "1")
    )
    (tmp_path / "c.yaml").write_text("studies:\n  s: {kind: rate, activation: own.py}")
    with pytest.raises(
        ValueError, match=r"c.yaml:2: studies.s.activation: the derivative does not"
    ):
        schema.load([tmp_path / "c.yaml"])


@pytest.mark.parametrize(("inputs", "fourth"), [("rademacher", 1), ("uniform", 1.8)])
@pytest.mark.slow
def test_other_inputs(inputs, fourth):
    # With the teacher 0 and σ linear, one step in one dimension multiplies w by 1 - γx².
    line = sl.Model(p=1, k=1, gamma=0.5, activation="linear", inputs=inputs)
    Q = sl.simulate(line, sl.Overlaps(1, 0, 0), d=1, t=line.dt(1), seeds=20_000).Q.values
    assert_mean(Q, 1 - 2 * 0.5 + 0.25 * fourth)

    model, start = model_and_start({"inputs": inputs}, gamma=3)
    runs = sl.compare(model, start, d=1000, t=[0, 1], seeds=64)
    assert runs.engine == "weights"
    assert_mean(runs.Q.values, runs.Q_ode.values)
    setup = Setup(model, 1000, ["a stream"], [sl.Overlaps(np.eye(3), np.zeros((3, 2)))], {})
    frame = start_runs(setup).save()["state"][0, :5]
    assert np.abs(frame).max() < 0.2
    with pytest.raises(ValueError, match="needs Gaussian inputs"):
        sl.simulate(model, d=100, t=1, engine="overlaps")


@pytest.mark.parametrize("engine", ["overlaps", "weights"])
def test_a_blow_up_stops_sgd_and_the_ode_at_its_time(engine):
    model = sl.Model(p=1, k=1, gamma=1, activation="square")
    t = np.r_[np.linspace(0, 0.1, 101), 1e6]  # It would take hours to go on to the end.
    ode = sl.integrate(model, t=t)
    runs = sl.simulate(
        model, d=20_000 if engine == "overlaps" else 5000, t=t, seeds=8, engine=engine
    )
    assert 0 < ode.diverged_at < 0.1
    assert (np.isinf(ode.risk) == (ode.time > ode.diverged_at)).all()
    assert runs.diverged.all()
    assert 0.5 < runs.diverged_at.median() / ode.diverged_at < 2


def test_results_outside_the_theorem_are_marked():
    settings = {"kind": "rate", "d": [64, 128], "gamma_eff": 0.02, "horizon": 0.1, "seeds": 4}
    assert not any(sl.refit(sl.sweep(**settings, activation="linear")).outside_theorem)
    study = sl.sweep(**settings, activation="square", weight_decay=0.001)
    assert set(sl.refit(study).outside_theorem.values) == {
        "weight_decay is set, σ is not known to be Lipschitz"
    }
    case = next(iter(study.children.values()))
    np.testing.assert_array_equal(sl.rebuild(case).a, case["sgd"].a)
