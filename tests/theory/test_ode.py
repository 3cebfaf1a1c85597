"""The drift and its solution, against public programs, the reference SGD and known results."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

import sgdlimit as sl
from sgdlimit import studies
from sgdlimit.problem import starts
from sgdlimit.runs import solutions
from sgdlimit.theory.drift.psi import Drift
from sgdlimit.theory.means import recognition
from sgdlimit.theory.means.quadrature import points
from sgdlimit.theory.means.step_means import default_point_count
from sgdlimit.theory.odes import term_weights
from sgdlimit.theory.solving import solver

import plain
from helpers import ROOT, assert_mean, weights

# The file names the public programs that computed its values.
REFERENCE = json.loads((ROOT / "tests/reference/erf.json").read_text())["cases"]


def close(found, expected, atol):
    np.testing.assert_allclose(found, expected, rtol=0, atol=atol)


@pytest.mark.parametrize("case", REFERENCE, ids=lambda case: case["name"])
def test_against_public_programs(case):
    model = sl.Model(p=case["p"], k=case["k"], gamma=case["gamma"], noise=case["Delta"])
    start = sl.Overlaps(Q=case["Q0"], M=case["M0"], P=case["P"])
    drift = sl.drift(model, start)
    close(drift.Q, case["dQdt0"], 1e-12)
    close(drift.M, case["dMdt0"], 1e-12)
    close(sl.integrate(model, start, t=0).risk, case["risk0"], 1e-12)
    solution = sl.integrate(model, start, t=[point["t"] for point in case["trajectory"]])
    for name in "Q", "M", "risk":
        close(solution[name], [point[name] for point in case["trajectory"]], 1e-8)
    assert 1e-13 < solution.solver_error < 1e-8


@pytest.mark.parametrize("gamma", [0.6, 12.0])
def test_the_drift_is_the_mean_of_a_step_and_the_risk_a_mean_square(gamma):
    model, (student, teacher) = sl.Model(p=3, k=2, gamma=gamma, noise=0.2), weights(3, 2, 8)
    start, rng = sl.Overlaps(*plain.overlaps(student, teacher)), np.random.default_rng(0)
    Q, M, *_ = plain.step_rates(model, start.omega, rng.standard_normal((400_000, 6)))
    assert_mean(Q, sl.drift(model, start).Q.values)
    assert_mean(M, sl.drift(model, start).M.values)
    x = rng.standard_normal((400_000, 8)) / np.sqrt(8)
    gap = plain.sigma(x @ student.T).mean(1) - plain.sigma(x @ teacher.T).mean(1)
    assert_mean(gap**2, sl.integrate(model, start, t=0).risk.item())


@given(
    sizes=st.lists(st.integers(1, 7), min_size=1, max_size=3),
    k=st.integers(1, 3),
    own=st.sampled_from([0, 0.3]),
    seed=st.integers(0, 1000),
)
def test_the_drift_with_any_symmetry_is_the_reference_drift(sizes, k, own, seed):
    rng = np.random.default_rng(seed)
    Q, M, P = plain.overlaps(*weights(len(sizes), k, 4, seed=seed))
    classes = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    start = sl.Overlaps(Q[np.ix_(classes, classes)] + own * np.eye(len(classes)), M[classes], P)
    model = sl.Model(p=len(classes), k=k, gamma=3.0, noise=0.1)
    for found, expected in zip(
        sl.drift(model, start).values(), plain.drift(model, start.omega), strict=True
    ):
        close(found, expected, 1e-13)


def test_the_symmetric_solution_is_the_whole_one():
    model = sl.Model(p=11, k=2, gamma=20.0, noise=0.1)
    start = starts.resolve(sl.Start("fixed"), model)

    def psi(_, y):
        Q, M = y[:121].reshape(11, 11), y[121:].reshape(11, 2)
        return np.concatenate(plain.drift(model, np.block([[Q, M], [M.T, start.P]])), axis=None)

    end = solve_ivp(
        psi, (0, 3), np.concatenate([start.Q, start.M], axis=None), "DOP853", rtol=1e-10, atol=1e-12
    )
    found = sl.integrate(model, t=3)
    close(np.concatenate([found.Q, found.M], axis=None), end.y[:, -1], 1e-9)


@pytest.mark.parametrize(
    "variant",
    [
        {"weight_decay": 0.3},
        {"weight_decay": 0.3, "gamma_second": 2, "teacher_second": [1.5, -0.7]},
        {"activation": "square", "gamma_second": 2},
    ],
)
def test_decay_and_a_second_layer_keep_the_symmetry(variant):
    model = sl.Model(p=13, k=2, gamma=9.0, noise=0.1, **variant)
    fixed = starts.resolve(sl.Start("fixed"), model)
    start = sl.Overlaps(fixed.Q, fixed.M, a=[0.5, *[1.3, -0.8] * 6])
    reduced, whole = (
        Drift(model, start, term_weights(model, "full")),
        Drift(model, start, term_weights(model, "full"), symmetric=False),
    )
    assert len(reduced.start) < len(whole.start) / 4
    expected = whole.entries.unpack(whole(whole.start))
    for name, found in reduced.entries.unpack(reduced(reduced.start)).items():
        close(found, expected[name], 1e-13)


def test_threads_do_not_change_the_drift():
    model, at = sl.Model(p=70, k=4, gamma=70.0), plain.overlaps(*weights(70, 4, 100))
    one, three = (
        Drift(model, sl.Overlaps(*at), term_weights(model, "full")),
        Drift(model, sl.Overlaps(*at), term_weights(model, "full"), threads=3),
    )
    assert (one(one.start) == three(three.start)).all()


@pytest.mark.parametrize(("limit", "gamma"), [("gradient_flow", 1e-8), ("variance", 1e8)])
def test_the_limits_are_limits(limit, gamma):
    extreme = sl.integrate(sl.Model(p=3, k=2, gamma=gamma, noise=0.1), "span", t=[1, 5])
    found = sl.integrate(sl.Model(p=3, k=2, gamma=2, noise=0.1), "span", t=[1, 5], limit=limit)
    close(found.Q, extreme.Q, 1e-6)
    close(found.M, extreme.M, 1e-6)


@pytest.mark.parametrize(("gamma", "stable"), [(4.0, True), (4.12, False)])
def test_the_largest_stable_learning_rate(gamma, stable):
    """It is π √(5/3) = 4.056 at p = k = 1."""
    risk = sl.integrate(sl.Model(p=1, k=1, gamma=gamma), sl.Overlaps(1.001, 1), t=[500, 1000]).risk
    assert (risk[1] < risk[0]) == stable


def test_the_floor_at_a_small_learning_rate():
    model = sl.Model(p=3, k=3, gamma=3e-3, noise=0.1)
    floor = sl.integrate(model, sl.Overlaps(np.eye(3), np.eye(3)), t=2000).risk.item()
    assert floor == pytest.approx(1e-3 * 0.1 / (np.sqrt(3) * np.pi), rel=2e-3)


def test_a_power_law_in_a_billion_dimensions_is_solved_to_its_known_exponent():
    """Its fastest band needs steps of 1e-9 at first, which is no sign of a stall."""
    case = studies.parse({"kind": "scaling_law", "exponents": [2, 1.5]}).cases[0]
    late = slice(-12, None)
    risk = solutions.solve(case)["ode/risk"][late]
    exponent = np.polyfit(np.log(case.time[late]), np.log(risk), 1)[0]
    assert exponent == pytest.approx(-(2 - 1) / 1.5, abs=0.01)


def test_the_published_floor():
    """Twice the value in Figure 3 of arXiv 2202.00293."""
    risk = sl.integrate(sl.Model(p=8, k=4, gamma=8, noise=1e-3), "span", t=1e4).risk.item()
    assert risk == pytest.approx(2.28e-4, rel=0.03)


@pytest.mark.parametrize("horizon", [3, 3000])  # The second is stiff.
def test_solving_for_several_cases_at_once_changes_no_bit(horizon):
    model = sl.Model(p=2, k=1, gamma=1, noise=0.1)
    start = starts.resolve(sl.Start("fixed"), model)
    times = [np.linspace(0, share * horizon, 5) for share in (0.01, 0.7, 1)]
    times.append(times[1].copy())
    together = solver.solve_each(model, start, list(map(solver.Wanted, times)), keeps_path=True)
    np.testing.assert_equal(
        together, [solver.solve(model, start, t, keeps_path=True) for t in times]
    )


def test_a_sampled_ode_does_not_depend_on_the_calls_before_it():
    model = sl.Model(p=1, k=1, gamma=1, equations="dw = -gamma*tanh(grad(loss, h))")
    start, other_start = sl.Overlaps(1, 0.2), sl.Overlaps(1, 0.3)

    def solved(start, wanted_error, t=(0, 0.25)):
        return solver.solve(model, start, np.array(t), keeps_path=True, wanted_error=wanted_error)

    fine, then_rough = solved(start, 1e-7), solved(start, 1e-3, (0.1, 0.25))
    assert solved(other_start, 1e-3).arrays["M"][0] == 0.3
    rough, then_fine = solved(start, 1e-3, (0.1, 0.25)), solved(start, 1e-7)
    np.testing.assert_equal((fine, rough), (then_fine, then_rough))
    assert fine.arrays["Q"][-1] != rough.arrays["Q"][-1]


@pytest.mark.slow
def test_a_sampled_ode_that_runs_out_of_memory_for_points_is_still_fit_for_a_rate_study():
    """Its default study measures an error of 1.1e-3, which must be over 20 times the ODE's."""
    lines = "shift = 0.5*ones(k); scale = 0.7; dw = -gamma*tanh(2*grad(loss, h))"
    keys = {"activation": "square", "batch": 16, "momentum": 0.3, "readout": "sqrt", "noise": 0.01}
    keys |= {"p": 3, "k": 1, "equations": lines}
    model = sl.Model(**keys, gamma=1 / 16 / sl.Model(**keys, gamma=1).gamma_eff)
    assert sl.integrate(model, t=np.linspace(0, 2, 17)).solver_error < 1.1e-3 / 20


@pytest.mark.slow
@pytest.mark.usefixtures("no_closed_forms")
def test_a_sampled_ode_is_solved_along_singular_overlaps():
    """With no variance term, each band's students stay in the span of its teachers."""
    keys = {"p": 2, "k": 2, "noise": 0.01, "gamma_eff": 0.25, "activation": "linear", "batch": 2}
    keys |= {"schedule": "min(1, 2*t)", "spherical": True, "gamma_second": 1, "start": "span"}
    keys["spectrum"] = {"values": [4, 0.5], "shares": [1, 6]}
    keys["equations"] = "dw = -gamma*max(-0.2, min(grad(loss, h), 0.2))*(1 + 0.5*normal(p))"
    case = min(studies.parse({"kind": "rate"} | keys).cases, key=lambda case: case.d)
    start = case.first_overlaps(0)
    ode, _ = solver.solve(
        case.model, start, case.time, "no_variance", form="with_bands", wanted_error=1e-3
    )
    assert ode["solver_error"] < 1e-2
    Q, M = ode["Q_band"][-1], ode["M_band"][-1]
    P = solutions.band_constants(case.model, start)["P_band"]
    outside_the_span = Q - M @ np.linalg.inv(P) @ M.swapaxes(1, 2)
    assert np.abs(outside_the_span).max() < 10 * ode["solver_error"]


@pytest.mark.usefixtures("no_closed_forms")
def test_a_sampled_control_is_only_as_accurate_as_its_gap_needs(monkeypatch):
    model = sl.Model(p=1, k=1, gamma=1, activation="linear", target="z1 + 0*sin(z1)", noise=1)
    closed, start = sl.Model(p=1, k=1, gamma=1, activation="linear", noise=1), sl.Overlaps(1, 0)
    t = np.array([0, 0.5])
    assert not recognition.has_factored_step(model)
    full, exact = (solver.solve(closed, start, t, x).arrays["Q"] for x in ("full", "doubled"))
    counts, one_set = set(), points.scramble
    monkeypatch.setattr(points, "scramble", lambda *x: counts.add(x[-1]) or one_set(*x))
    found = solver.solve(model, start, t, "doubled", wanted_error=1e-12).arrays
    assert max(counts) == default_point_count(model)
    gap = np.abs(exact - full).max()
    assert np.abs(found["Q"] - exact).max() <= found["solver_error"] <= gap / 100
