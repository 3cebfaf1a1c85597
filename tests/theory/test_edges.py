"""At the theory's edges, a number is right to its stated error, or says that it is not."""

import functools
import itertools
import math

import numpy as np
import pytest

import sgdlimit as sl
from sgdlimit import studies
from sgdlimit.analysis import claims
from sgdlimit.analysis.result import Result
from sgdlimit.api import notices
from sgdlimit.costs import durations
from sgdlimit.problem import starts
from sgdlimit.runs.case import Case
from sgdlimit.theory.drift.psi import Drift
from sgdlimit.theory.odes import term_weights
from sgdlimit.theory.solving import integrators, solver, trajectory

from helpers import assert_mean, run_case, run_study

TWINS = sl.Overlaps(np.full((2, 2), 0.5), np.full((2, 2), 0.2))


def sign(x):
    return math.copysign(1.0, x)


def zero(x):
    return 0.0


@pytest.mark.parametrize("teacher", ["sign", sl.Activation(sign, zero)])
def test_the_perceptron(teacher):
    model = sl.Model(p=1, k=1, gamma=1, teacher_activation=teacher)
    assert sl.drift(model).M.item() == pytest.approx(0.429, abs=5e-4)
    both = sl.compare(model, d=4000, t=[0, 3], seeds=256)
    assert both.risk_ode[0] == pytest.approx(0.978, abs=5e-4)
    for name in "Q", "M", "risk":
        assert_mean(both[name].values[:, 1], both[f"{name}_ode"].values[1])


def test_the_risk_of_tanh_at_a_large_norm():
    model, start = sl.Model(p=1, k=1, gamma=1, activation="tanh"), sl.Overlaps(100, 99.99, 100)
    assert sl.integrate(model, start, t=0).risk == pytest.approx(1.058e-3, abs=5e-7)
    assert sl.simulate(model, start, d=9, t=0).risk == pytest.approx(1.058e-3, abs=5e-7)


@pytest.mark.parametrize("gamma", [0.25, 4])
def test_a_limit_weighs_decay_in_its_own_time(gamma):
    model = sl.Model(p=1, k=1, gamma=gamma, activation="linear", weight_decay=1)
    flow = sl.integrate(model, t=100, limit="gradient_flow")
    assert flow.M.item() == pytest.approx(gamma / (gamma + 1))
    assert sl.drift(model, limit="variance").M.item() == pytest.approx(-0.25 / gamma**2)


@pytest.mark.parametrize(
    ("limit", "skipped"), [("gradient_flow", "variance"), ("variance", "learning")]
)
def test_a_limit_computes_only_its_own_term(limit, skipped, monkeypatch):
    monkeypatch.delattr(f"sgdlimit.theory.means.averages.erf.ErfAverages.{skipped}_term")
    assert sl.integrate(sl.Model(p=2, k=1, gamma=1), t=1, limit=limit).risk > 0


def test_rounding_is_refused_before_it_matters():
    model, steps = sl.Model(p=2, k=1, gamma=1 / 128, noise=0.01), 10**6

    def error(d):
        both = sl.compare(model, d=d, t=np.linspace(0, steps * model.dt(d), 9), seeds=32)
        return both.error.values / (model.dt(d) * np.sqrt(steps))

    with pytest.raises(ValueError, match="so near the rounding"):
        error(10**14)
    with pytest.raises(ValueError, match="so near the rounding"):
        sl.sweep(d=2**52, gamma=1, horizon=1e-12)
    limit = sl.fluctuations(model, t=np.linspace(0, 1e-6, 9)).error_mean.item() / 1e-3
    assert_mean(error(2 * 10**11), limit)


def test_a_horizon_shorter_than_one_step_is_a_warning():
    with pytest.warns(UserWarning, match="no step is taken: one step is δt = 25") as caught:
        sl.compare(sl.Model(p=2, k=1, gamma=100), d=100, t=[0, 1])
    assert caught[0].filename == __file__


@pytest.mark.parametrize("engine", ["overlaps", "weights"])
def test_identical_students_stay_so_or_the_call_is_refused(engine):
    model = sl.Model(p=2, k=2, gamma=2)
    assert np.ptp(sl.integrate(model, TWINS, t=1e5).Q.values) == 0
    sl.simulate(model, TWINS, d=64, t=5, engine=engine)
    with pytest.raises(ValueError, match="rounding has parted them"):
        sl.simulate(model, TWINS, d=64, t=1500, seeds=8, engine=engine)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"p": 2, "d": [16, 32], "start": TWINS, "horizon": 1500}, "rounding has parted them"),
        ({"d": [2**51, 2**52], "horizon": 1e-12}, "so near the rounding"),
    ],
)
def test_a_diagnostic_makes_claims_inconclusive(settings, reason):
    base = {"kind": "rate", "gamma_eff": 1, "seeds": 4, "records": 3, "horizon": 0.1}
    study = studies.parse(base | settings)
    (claim,) = (each for each in study.claims(run_study(study)) if each.name == "exponent_d")
    assert claim.verdict == "inconclusive"
    assert reason in claim.diagnostic


def test_a_large_error_of_the_risk_is_a_diagnostic():
    model = sl.Model(p=1, k=1, gamma=1, activation="sin(x)")
    case = Case(model=model, start=sl.Overlaps(1e4, 10), d=9, steps=(0, 1), odes=())
    assert "numerical error of the risk" in claims.case_diagnostic(
        Result(case, run_case(case, [0]))
    )


@pytest.mark.usefixtures("no_closed_forms")
def test_a_large_error_is_a_warning():
    model = sl.Model(p=2, k=1, gamma=1, activation="sin(x)")
    start = sl.Overlaps(1e4 * np.eye(2), [[10], [20]])
    for call in sl.drift, lambda *both: sl.simulate(*both, d=9, t=0):
        with pytest.warns(UserWarning, match="the numerical error of .* may be as large as"):
            call(model, start)
    with pytest.warns(UserWarning, match="the ODE's own error is over a twentieth"):
        sl.compare(sl.Model(p=4, k=2, gamma=4, teacher_activation="sign"), d=10**8, t=1e-3)


@pytest.mark.parametrize("activation", ["relu", "abs(x)"])
def test_a_start_at_a_kink_is_refused(activation):
    model, start = sl.Model(p=1, k=1, gamma=1, activation=activation), sl.Overlaps(0, 0)
    for call in sl.integrate, sl.simulate:
        with pytest.raises(ValueError, match="starts with no weights"):
            call(model, start, t=1, d=10)


def test_a_smooth_student_learns_from_no_weights():
    both = sl.compare(
        sl.Model(p=1, k=1, gamma=1, activation="tanh"), sl.Overlaps(0, 0), d=1000, t=1, seeds=64
    )
    assert_mean(both.M.values, both.M_ode.values)
    assert both.M_ode > 0.3


def test_an_overflow_names_its_cause():
    model = sl.Model(p=1, k=1, gamma=1, activation="log(abs(1 + exp(x)))")
    for call in sl.integrate, sl.simulate:
        with pytest.raises(
            ValueError, match=r"log.abs.1 . exp.x... or its slope is not finite at x"
        ):
            call(model, sl.Overlaps(1e5, 0), t=1, d=10)
    with pytest.raises(ValueError, match="is not finite at x"):  # The student grows into it.
        sl.integrate(
            sl.Model(p=1, k=1, gamma=1, activation=model.activation, teacher_second=[200]),
            t=100,
            limit="gradient_flow",
        )
    with pytest.raises(ValueError, match="has no bound near"):
        sl.drift(sl.Model(p=1, k=1, gamma=1, activation="1/x"))


def drifts_taken(model, start, horizon, monkeypatch):
    calls, bounded = [], Drift.bounded
    monkeypatch.setattr(Drift, "bounded", lambda *both: calls.append(1) or bounded(*both))
    return sl.integrate(model, start, t=[horizon / 100, horizon]), len(calls)


@pytest.mark.parametrize("max_dense", [2500, 0])
def test_a_stiff_ode_takes_few_steps(max_dense, monkeypatch):
    monkeypatch.setattr(integrators, "MAX_DENSE_ENTRIES", max_dense)
    model = sl.Model(p=1, k=1, gamma=1e-6, weight_decay=0.1, activation="linear")
    found, calls = drifts_taken(model, "fixed", 2, monkeypatch)
    assert abs(found.M - 1e-6 / (1e-6 + 0.1)).max() < found.solver_error < 1e-9
    assert calls < 10_000
    assert durations.solution_seconds(model, 1, 2, 2, "full") < 5


@pytest.mark.parametrize("tolerance", [1e-10, 1e-12])
@pytest.mark.slow
def test_the_solver_does_not_stall_near_a_fixed_point(tolerance):
    """LSODA alone takes millions of equal steps on about a fifth of these."""
    for gamma_eff in 2.0 ** -np.arange(6):
        model = sl.Model(p=3, k=3, gamma=3 * gamma_eff, noise=0.01)
        start, horizon = sl.Overlaps(np.eye(model.p), np.zeros((model.p, model.k))), 1e5 / gamma_eff
        steps = trajectory.solver_steps(
            Drift(model, start, term_weights(model, "full")), horizon, tolerance
        )
        assert max(step.end for step in itertools.islice(steps, 8000)) >= horizon


@pytest.mark.slow
def test_implicit_steps_give_what_explicit_ones_do(monkeypatch):
    model = sl.Model(p=4, k=2, gamma=4, noise=1e-3)
    found, calls = drifts_taken(model, "span", 3e4, monkeypatch)
    monkeypatch.setattr(integrators, "STIFF_STEP", np.inf)
    explicit, explicit_calls = drifts_taken(model, "span", 3e4, monkeypatch)
    assert calls < explicit_calls / 4
    assert abs(found.Q - explicit.Q).max() < found.solver_error < 1e-8


def test_a_solve_reports_its_progress(monkeypatch, capsys):
    model, seen = sl.Model(p=2, k=2, gamma=1), []
    solver.solve(model, starts.resolve(sl.Start("span"), model), np.array([50]), report=seen.append)
    assert seen == sorted(seen)
    assert (seen[0], seen[-1]) == (0, 1)
    monkeypatch.setattr(notices, "progress", functools.partial(notices.progress, patience=0))
    sl.integrate(model, t=50)
    assert "ODE: 100%" in capsys.readouterr().err


@pytest.mark.parametrize("p", [1, 3])
def test_the_plateau_of_phase_retrieval_is_its_saddle(p):
    found = sl.fixed_point(sl.Model(p=p, k=1, gamma=1, activation="square"), limit="gradient_flow")
    np.testing.assert_allclose(found.Q, np.eye(p) * p / (p + 2), atol=1e-12)
    np.testing.assert_allclose(found.M, 0, atol=1e-12)
    assert found.eigenvalue[0] == pytest.approx(4)


def test_a_model_with_no_plateau_says_so():
    with pytest.warns(UserWarning, match="has no plateau"):
        assert sl.fixed_point(sl.Model(p=1, k=1, gamma=1)).M.item() == pytest.approx(1)


def test_relus_plateau_is_found():
    model = sl.Model(p=2, k=2, gamma=1, activation="relu")
    with pytest.warns(UserWarning, match="error of the eigenvalues"):  # ψ has a cusp there.
        found = sl.fixed_point(model)
    psi = sl.drift(model, sl.Overlaps(found.Q, found.M))
    assert max(abs(psi.Q).max(), abs(psi.M).max()) < 1e-10
    assert found.risk > 0.01


def test_a_fixed_points_errors_cover_the_true_ones():
    exact, found = (
        sl.fixed_point(sl.Model(p=2, k=2, gamma=2, noise=0.1, activation=each))
        for each in ("erf", "erf(x/sqrt(2))")
    )
    assert abs(found.Q - exact.Q).max() < found.solver_error < 1e-4
    assert abs(found.eigenvalue - exact.eigenvalue).max() < found.eigenvalue_error < 1e-2


def test_a_run_can_go_on_from_a_result():
    model, P = sl.Model(p=2, k=2, gamma=1), [[1, 0.3], [0.3, 2]]
    start = sl.Start("fixed", P=P)
    last = sl.integrate(model, start, t=1).isel(time=-1)
    later = sl.integrate(model, sl.Overlaps(last.Q, last.M, last.P), t=1)
    np.testing.assert_allclose(later.M, sl.integrate(model, start, t=2).M, atol=1e-10)
    (case,) = sl.sweep(d=9, gamma=1, p=2, start=start, seeds=1, progress=False).children.values()
    for result in sl.compare(model, start, d=9, t=1), case["sgd"], case["ode"]:
        assert result.P.values.tolist() == P


def test_a_band_holds_the_middle_runs_on_a_logarithmic_axis():
    both = sl.compare(sl.Model(p=1, k=1, gamma=2), d=8, t=[10, 100], seeds=100)
    edge = sl.overlay(both).collections[0].get_paths()[0].vertices
    low, high = both.risk[:, -1].quantile([0.16, 0.84]).values
    assert low < both.risk[:, -1].mean() / 10
    assert set(edge[edge[:, 0] == 100, 1]) == {low, high}


@pytest.mark.parametrize("gamma", [0.05, 0.1, 0.2])
def test_a_continuum_of_minima_does_not_slow_a_long_solve(gamma, monkeypatch):
    """With a tolerance that does not grow with t, each takes over 50,000 drifts."""
    model = sl.Model(p=3, k=1, gamma=gamma, activation="square")
    found, calls = drifts_taken(model, "fixed", 1e7, monkeypatch)
    assert calls < 20_000
    assert found.risk[-1] < found.risk_error < 1e-10


def test_leaving_the_cone_is_not_called_divergence():
    """Rounding carries it along a continuum of minima."""
    with pytest.raises(ValueError, match="overlaps that no weights have"):
        sl.integrate(sl.Model(p=3, k=1, gamma=0.1, activation="square"), t=1e10)
