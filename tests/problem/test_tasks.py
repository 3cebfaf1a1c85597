"""Targets and losses: their runs, their theory and their measures, against independent values."""

import numpy as np
import pytest
from scipy.integrate import quad
from scipy.special import expit
from scipy.stats import norm

import sgdlimit as sl
from sgdlimit.theory.means import risk
from sgdlimit.theory.means.quadrature import sums

import against_plain
import plain
from helpers import SIGMAS, weights

POLYNOMIAL, XOR, PROBIT, SOFT, MIXED = plain.TARGETS
LOGISTIC = {"loss": "logistic", "noise": 0}
TASKS = {
    "formula": {"target": MIXED},
    "correlation": {"loss": "correlation", "spherical": True, "gamma": 0.5},
    "logistic": LOGISTIC | {"target": PROBIT},
}
STATE = {"Q": np.array([[1, 0.2], [0.2, 0.8]]), "M": np.array([[0.3, 0.1], [0.2, 0.5]])}
each_task = pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
# A sampled number may state an error of just over the size that is warned of.
pytestmark = pytest.mark.filterwarnings("ignore:the numerical error", "ignore:the ODE's own error")


def model_with(options):
    return sl.Model(**{"p": 3, "k": 2, "gamma": 2, "noise": 0.1} | options)


def start_for(model, shape="generic", a=None):
    return against_plain.start_of(model, *weights(3, 2, 8, shape), a)[0]


@each_task
def test_the_engines_take_the_reference_steps(task):
    against_plain.chain_on_the_same_draws(model_with(task), *weights(3, 2, 9))
    against_plain.weights_on_the_same_draws(model_with(task), *weights(3, 2, 9))


@each_task
def test_the_theory_has_the_moments_of_sampled_steps(task):
    model = model_with(task)
    against_plain.drift_and_risk(model, start_for(model))
    against_plain.step_covariance(model, start_for(model))


def test_runs_spread_as_predicted():
    model = model_with({"target": XOR})
    against_plain.predicted_spread(model, start_for(model), t=0.05, d=20_000)


def test_a_formula_that_is_the_network_gives_its_ode():
    network = model_with({})
    same = model_with({"target": "(erf(z1/sqrt(2)) + erf(z2/sqrt(2)))/2"})
    ode, expected = (sl.integrate(model, "span", t=[0, 0.5]) for model in (same, network))
    assert abs(ode.Q - expected.Q).max() < ode.solver_error < 1e-3
    assert abs(ode.risk - expected.risk).max() < ode.risk_error
    assert abs(ode.risk - expected.risk)[0] < 1e-10


@pytest.mark.parametrize("shape", ["generic", "twins"])
@pytest.mark.parametrize(
    "task",
    [
        *({"target": target} for target in plain.TARGETS),
        {"target": XOR, "activation": "relu", "readout": "sum"},
        LOGISTIC | {"target": PROBIT},
        LOGISTIC | {"target": PROBIT, "activation": "linear"},
        LOGISTIC | {"target": SOFT, "activation": "linear"},
        LOGISTIC | {"teacher_activation": "sigmoid", "activation": "linear"},
    ],
)
@pytest.mark.usefixtures("no_closed_forms")
def test_measures_against_random_samples(task, shape):
    model, a = model_with(task), np.array([1.5, -0.7, 2])
    start = start_for(model, shape, a)
    normals = np.random.default_rng(0).standard_normal((400_000, 6))
    fields = plain.sample_fields(model, start.omega[None], normals[:, 1:])[:, 0]
    label = plain.label(model, fields[:, 3:], normals[:, 0])
    output = plain.ACTIVATIONS[model.activation][0](fields[:, :3]) @ a * plain.readout(model, 3)
    samples = {"risk": (label - plain.prediction(model, output)) ** 2}
    if model.loss == "logistic":
        samples["population_loss"] = np.logaddexp(0, output) - label * output
        samples["error_rate"] = np.where(output > 0, 1 - label, label)
    ode = sl.integrate(model, start, t=0)
    for name, sample in samples.items():
        stated = ode[f"{name}_error"].item()
        assert abs(ode[name] - sample.mean()) < SIGMAS * sample.std() / 400_000**0.5 + stated
        assert stated < 0.01


@pytest.mark.parametrize("rho", [0, 0.6, 0.999])
@pytest.mark.usefixtures("no_closed_forms")
def test_measures_against_known_values(rho):
    def at(options, M):
        model = sl.Model(p=1, k=2, gamma=1, **options)
        return sl.integrate(model, sl.Overlaps(4, 2 * np.array([M])), t=0).squeeze()

    ode = at({"target": POLYNOMIAL, "activation": "square"}, [rho * 0.6, rho * 0.8])
    assert ode.risk == pytest.approx(2 + 48 - 2 * 2 * 4 * 0.48 * rho**2, abs=1e-12)
    # E[sign(z1 z2) λ²] = 2 m1 m2 E[|z1 z2|].
    ode = at({"target": XOR, "activation": "square"}, [rho * 0.6, rho * 0.8])
    assert ode.risk == pytest.approx(1 + 48 - 4 * 4 * 0.48 * rho**2 * 2 / np.pi, abs=1e-9)

    ode = at(LOGISTIC | {"target": PROBIT, "activation": "linear"}, [rho, 0])
    rho = rho / np.hypot(1, 0.3)
    assert ode.error_rate == pytest.approx(np.arccos(rho) / np.pi, abs=1e-9)

    def gap_squared(x):
        is_one = norm.cdf(rho * x / np.sqrt(1 - rho**2))
        return norm.pdf(x) * (is_one * expit(-2 * x) ** 2 + (1 - is_one) * expit(2 * x) ** 2)

    assert ode.risk == pytest.approx(quad(gap_squared, -10, 10)[0], abs=1e-8)


def measures_with(**options):
    """Return the measures, with their errors, of two students at `STATE`."""
    return risk.measures(sl.Model(p=2, k=2, gamma=1, **options), np.eye(2), STATE)


LOGISTIC_LINES = """
    y0 = step(z1)
    risk = (y0 - sigmoid(f))^2
    population_loss = softplus(f) - y0*f
    error_rate = 0.5 + 0.5*sign(f) - y0*sign(f)
"""
LINEAR_WITH_MEASURES = {"activation": "linear", "measures": ["population_loss", "error_rate"]}


@pytest.mark.parametrize(
    ("keys", "lines", "shared"),
    [
        ({"target": "z1 + z1*z2"}, "y0 = z1 + z1*z2", {}),
        ({"target": "exp(4*z1)"}, "y0 = exp(4*z1)", {}),
        ({"teacher_activation": "relu"}, "y0 = mean(relu(z))", {}),
        ({"teacher_activation": "x^2 - 1"}, "y0 = mean(z^2 - 1)", {}),
        ({"teacher_second": [1, -2]}, "y0 = mean([1, -2]*sigma(z))", {}),
        ({"readout": "sum"}, "y0 = sum(sigma(z)); f = sum(a*sigma(h))", {}),
        (LOGISTIC | {"target": "step(z1)"}, LOGISTIC_LINES, LINEAR_WITH_MEASURES),
    ],
)
def test_a_key_and_its_lines_have_the_same_unsampled_measures(keys, lines, shared, monkeypatch):
    monkeypatch.delattr(sums, "means_over_points")
    with_key, with_lines = measures_with(**keys, **shared), measures_with(equations=lines, **shared)
    assert with_key.keys() == with_lines.keys()
    for name in with_key:
        np.testing.assert_allclose(with_lines[name], with_key[name], rtol=1e-12)


@pytest.mark.parametrize(
    "lines",
    [
        "y0 = z1*z2; risk = (f - y0)^2",
        "y0 = z1; risk = abs(f)*y0 - tanh(f)",
        "y0 = mean(tanh(z)); risk = y0^2",
        "y0 = sum([1, 2]*abs(z)); risk = (y0 - f)^2",
        "y0 = sum(abs(z)) + sum(z^2)",  # No one activation gives this label,
        "y0 = sum(sigma(h))",  # this one is no function of the teachers,
        "b(0) = 2; db = 1; y0 = b*sum(z); risk = y0*f",  # and this one changes during a run.
    ],
)
@pytest.mark.usefixtures("no_closed_forms")
def test_a_recognised_measure_agrees_with_its_sampled_twin(lines):
    """The twin hides the students' network, so that its risk has to be sampled."""
    state = STATE | {"b": np.array([3.0])}
    recognised, sampled = (
        risk.risk(sl.Model(p=2, k=2, gamma=1, activation="linear", equations=x), np.eye(2), state)
        for x in (lines, f"{lines}; f = mean(sigma(2*h - h))")
    )
    assert abs(recognised.value - sampled.value) <= recognised.error + sampled.error < 0.02


@pytest.mark.parametrize("options", [{"target": "exp(z1^2)"}, {"equations": "y0 = log(z1 + 5)"}])
def test_a_label_with_no_mean_square_is_refused(options):
    with pytest.raises(ValueError, match="risk has no mean"):
        measures_with(**options)


@pytest.mark.parametrize(
    ("label", "square"),
    [("log(z1 + 8.2)", lambda x: np.log(x + 8.2) ** 2), ("sqrt(z1 + 12)", lambda x: x + 12)],
)
def test_a_label_may_have_no_value_where_no_sample_reaches(label, square):
    model = sl.Model(p=1, k=1, gamma=1, equations=f"y0 = {label}")
    value, error = risk.risk(model, np.eye(1), {"Q": np.zeros((1, 1)), "M": np.zeros((1, 1))})
    assert abs(value - norm.expect(square, lb=-8, ub=8)) <= error < 1e-3


@pytest.mark.usefixtures("no_closed_forms")
def test_the_stated_error_covers_a_labels_tail_beyond_its_grid():
    model = sl.Model(p=1, k=2, gamma=1, target="exp(3*z1)*z2")
    value, error = risk.risk(model, np.eye(2), {"Q": np.zeros((1, 1)), "M": np.zeros((1, 2))})
    assert abs(value - np.exp(18)) <= error < 0.02 * value


@pytest.mark.parametrize("factor", [0.5, 1e6, -1e6])
def test_a_multiple_of_the_squared_gap_keeps_its_sign_and_states_its_rounding(factor):
    model = sl.Model(p=2, k=2, gamma=1, equations=f"risk = {factor}*(y0 - f)^2")
    P, lengths = np.eye(2), 1 + 1e-12 * np.arange(200)[:, None, None]  # The true gap is near 0.
    state = {"Q": P * lengths**2, "M": P * lengths}
    values = risk.risk(model, P, state).value
    assert (factor * values >= 0).all()
    assert np.abs(values).max() <= risk.rounding_error(model, P, state, np.zeros(200))


@pytest.mark.usefixtures("no_closed_forms")
def test_many_teachers_need_no_quadrature_for_each_state(monkeypatch):
    monkeypatch.delattr(sums, "means_over_points")
    target = "z1*z2*z3*z4*z5 + sign(z6*z7*z8) + sign(z6*z9) + tanh(z1 + z9)"
    model = sl.Model(p=1, k=9, gamma=1, target=target)
    tanh_square = norm(scale=np.sqrt(2)).expect(lambda x: np.tanh(x) ** 2)
    run = sl.simulate(model, sl.Overlaps(0, np.zeros((1, 9))), d=20, t=0)
    assert run.risk.item() == pytest.approx(3 + tanh_square, abs=1e-6)


@pytest.mark.parametrize("task", [{"target": MIXED}, LOGISTIC | {"target": PROBIT}])
@pytest.mark.usefixtures("no_closed_forms")
def test_a_runs_measures_do_not_depend_on_the_runs_beside_it(task):
    together = sl.simulate(model_with(task), d=20, t=[0, 1, 2], seeds=11)
    alone = sl.simulate(model_with(task), d=20, t=[2], seeds=[9])
    for name in set(alone) & {"risk", "population_loss", "error_rate"}:
        assert alone[name].item() == together[name][9, 2]


def test_a_store_holds_the_measures():
    options = {"loss": "Logistic", "target": "STEP(z_1+0.3*ζ)", "horizon": 0.1, "records": 2}
    tree = sl.sweep(d=40, p=3, gamma=2, seeds=2, progress=False, **options)
    (case,) = sl.select(tree, target=PROBIT, loss="logistic").children.values()
    np.testing.assert_array_equal(sl.rebuild(case).error_rate, case["runs"].error_rate)
    assert abs(case["ode"].population_loss - case["runs"].population_loss).max() < 0.05
    assert sl.summary(tree).late_error_rate_mean == case["runs"].error_rate[:, -1].mean()


def test_a_teacher_written_in_python_is_checked_when_it_first_runs():
    def sigma(x):
        return 2 * x

    def derivative(x):
        return 2.0

    model = model_with(LOGISTIC | {"teacher_activation": sl.Activation(sigma, derivative)})
    with pytest.raises(ValueError, match="needs labels in"):
        sl.simulate(model, d=9, t=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "z1*z3"}, "has z3, but k = 2"),
        ({"target": "z0"}, "unknown variable 'z0'"),
        ({"target": "x^2"}, "unknown variable 'x'"),
        ({"target": "log(z1)"}, "no finite value"),
        ({"target": np.sign}, "must be a formula in z1"),
        ({"target": "z1", "teacher_second": [1, 2]}, "belong to two targets"),
        (LOGISTIC, r"needs labels in \[0, 1\], but one is -1"),
        (LOGISTIC | {"target": XOR}, "but one is -1"),
        (LOGISTIC | {"target": "relu(z1)"}, "needs labels in"),
        (LOGISTIC | {"activation": "sigmoid", "readout": "sum"}, "but one is 1.9"),
        ({"loss": "logistic", "target": PROBIT}, "noise takes them outside"),
    ],
)
def test_what_makes_no_sense_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        model_with(options)
