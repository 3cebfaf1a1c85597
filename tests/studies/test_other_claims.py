"""Each study confirms its claims on real runs, and refutes them on data changed to break them."""

import functools

import numpy as np
import pytest

import sgdlimit as sl
from sgdlimit import studies
from sgdlimit.analysis.bootstrap import Estimate
from sgdlimit.analysis.learning_curves import interpolated_passage_steps
from sgdlimit.analysis.result import Result
from sgdlimit.figures import drawing
from sgdlimit.studies.veiga import phase_diagram

from helpers import altered, run_study, verdicts

SETTINGS = {
    "width": {"p": [2, 4, 8, 16], "seeds": 128},
    "regimes": {},
    "escape": {
        "d": [100, 1600],
        "horizon": 220,
        "seeds": 1536,
        "far_d": [1e8, 1e15],
        "diffusion_seeds": 1024,
        "error_seeds": 4,
    },
    "plateau": {"gamma_eff": [1 / 16, 1 / 8]},
    "sample_complexity": {
        "gamma_eff": [1 / 16, 1 / 8, 1 / 2],
        "targets": [1.5e-3, 1e-2],
        "seeds": 256,
    },
    "phase_diagram": {"delta": [-0.75, -0.25, 0, 0.25], "kappa": 0, "seeds": 1024},
    "fluctuations": {"p": 2, "gamma_eff": 1, "dt": 2**-10},
    "batch": {"p": 2, "d": [32, 128], "batches": [4, 64], "coarse_batches": 2**16, "seeds": 1024},
    "annealing": {"c": [1, 2], "d": 16, "horizon_alpha": 2e4, "seeds": 256},
    "graded": {"k": 2, "eta": 0.1, "d": 400, "plateau_alpha": [90, 150], "horizon_alpha": 3000},
    "scaling_law": {"exponents": [2, 1.5], "d": 10**7, "samples": 10**5, "seeds": 8},
    "information_exponent": {"d": [1000, 8000], "cubic_d": [50, 200], "cubic_seeds": 128},
    "phase_retrieval": {"p": [1, 4], "d": [128, 1024], "seeds": 1024},
    "floors": {
        "p": 1,
        "k": 1,
        "d": [64, 256],
        "gamma": "d^-1/2",
        "noise": 0.1,
        "horizon": 200,
        "seeds": 64,
    },
}


# These take minutes to decide, as they do in examples/. Here they must only not be refuted.
UNDECIDED = ("exponent(ℓ = 3)", "escape_slope(p = 1)", "escape_slope(p = 4)")
UNDECIDED += ("error_swells", "error_stops_falling")


@functools.cache
def real_study(kind):
    """Return the study of this kind at its `SETTINGS`, and the results of really running it."""
    study = studies.parse({"kind": kind} | SETTINGS[kind])
    return study, run_study(study)


def scaled(path, factor):
    """Return a change that multiplies the arrays whose paths begin with `path` by
    `factor(case)`."""
    return lambda case, array_path, values: (
        values * factor(case) if array_path.startswith(path) else values
    )


def falling(case):
    return np.linspace(2, 1, len(case.steps))


def gamma_eff_of(case):
    return case.model.gamma_eff


def slower_at_small_gamma(case, path, values):
    if path == "runs/risk" and gamma_eff_of(case) < 0.1:
        return values[:, np.arange(values.shape[1]) * 2 // 3]
    return values


def floor_only(case):
    return np.where(case.time > case.time[-1] / 2, gamma_eff_of(case) ** 0.5, 1)


def same_curve_in_samples(case, path, values):
    curve = np.exp(-np.array(case.steps) / case.d) + 1 / case.model.p
    return curve + values / 1000 if path == "runs/risk" else values


def slower(engine, factor):
    """Return a change that makes this engine's risks late by `factor(case)`."""

    def change(case, path, values):
        if path != "runs/risk" or case.engine != engine:
            return values
        return values[:, (np.arange(values.shape[1]) / factor(case)).astype(int)]

    return change


ERRORS = "runs/distance", "runs/peak"
# A kind, one of its claims, and a change to its results that must refute that claim.
BREAKS = [
    ("escape", "escape_slope", slower("overlaps", lambda c: 1.4 if c.d < 1000 else 1)),
    ("escape", "diffusion_agrees(d = 100)", slower("diffusion", lambda c: 1.2)),
    ("escape", "escape_slope_far", slower("diffusion", lambda c: 1.15)),
    ("regimes", "M_freezes_predicted", scaled("ode/M", lambda c: 1.01)),
    ("plateau", "exponent_gamma_predicted", scaled("ode/risk", lambda c: gamma_eff_of(c) ** 0.05)),
    (
        "sample_complexity",
        "samples_exponent_predicted",
        scaled("ode/risk", lambda c: gamma_eff_of(c) * 16),
    ),
    (
        "sample_complexity",
        "trade_off_predicted",
        scaled("runs/risk", lambda c: floor_only(c) ** 0.2),
    ),
    (
        "phase_diagram",
        "error_exponent_predicted(delta=0, kappa=0)",
        scaled(ERRORS, lambda c: c.d**-0.07),
    ),
    ("scaling_law", "exponent(a = 2, b = 1.5)", scaled("runs/risk", lambda c: c.time**0.1)),
    ("scaling_law", "exponent_of_ode(a = 2, b = 1.5)", scaled("ode/risk", lambda c: c.time**0.1)),
    ("information_exponent", "exponent(ℓ = 2)", scaled("runs/passage", lambda c: c.d**-0.3)),
    ("phase_retrieval", "escape_slope(p = 1)", scaled("runs/passage", lambda c: 0.5)),
    ("batch", "exponent_batch", scaled(ERRORS, lambda c: c.model.batch**0.1)),
    ("batch", "exponent_proportional", scaled(ERRORS, lambda c: c.d**0.2)),
    ("batch", "predicted_error", scaled("prediction/running_error_mean", lambda c: 0.8)),
    ("batch", "euler_exponent", scaled(ERRORS, lambda c: c.d**0.5)),
    ("annealing", "exponent(c = 1)", scaled("runs/risk", lambda c: c.time**0.2)),
    ("annealing", "constant(c = 2)", scaled("runs/risk", lambda c: 1.2)),
    ("annealing", "best_c", scaled("runs/risk", lambda c: 1 / gamma_eff_of(c))),
    ("graded", "plateau_isotropic", scaled("runs/risk", lambda c: 1.05)),
    ("graded", "plateau_graded", scaled("runs/risk", lambda c: 1.05)),
    (
        "graded",
        "specialises",
        lambda c, array_path, values: values.clip(0.05) if "risk" in array_path else values,
    ),
    (
        "fluctuations",
        "mean_error(p = 2, γ_eff = 1, t ≤ 2)",
        scaled(ERRORS, lambda c: 1.15),
    ),
    ("fluctuations", "standard_deviations", scaled("prediction/M_std", lambda c: 1.2)),
    ("fluctuations", "coverage_of_entries", scaled("prediction/Q_std", lambda c: 0.7)),
    ("fluctuations", "coverage_of_runs", scaled("prediction/error_quantile", lambda c: 0.8)),
    ("fluctuations", "bias_exponent", scaled("ode/Q", lambda c: 1 + c.dt**0.5)),
    ("width", "growth_in_p", scaled(ERRORS, lambda c: c.model.p)),
    ("width", "equal_gamma_eff_converge", scaled("runs/risk", lambda c: c.model.p)),
    ("width", "equal_gamma_stay_apart", same_curve_in_samples),
    ("regimes", "gradient_flow_limit", scaled("ode_gradient_flow/Q", lambda c: 1.5)),
    ("regimes", "M_freezes", scaled("sgd/M", lambda c: 1.5)),
    ("regimes", "learns", scaled("runs/risk", lambda c: 0.1 + np.sign(c.steps))),
    ("regimes", "stationary", scaled("runs/risk", falling)),
    ("regimes", "floor_is_the_odes", scaled("runs/risk", lambda c: 1.2)),
    ("plateau", "stationary", scaled("runs/risk", falling)),
    ("plateau", "exponent_gamma", scaled("runs/risk", lambda c: gamma_eff_of(c) ** 0.2)),
    ("plateau", "exponent_noise", scaled("runs/risk", lambda c: c.model.noise**0.1)),
    ("plateau", "coefficient", scaled("runs/risk", lambda c: 0.5)),
    ("sample_complexity", "samples_exponent", slower_at_small_gamma),
    ("sample_complexity", "trade_off", scaled("runs/risk", floor_only)),
    ("sample_complexity", "best_gamma(0.01)", scaled("runs/risk", lambda c: 3)),
    ("phase_diagram", "misclassed_cells", scaled("runs/risk", lambda c: 1 / gamma_eff_of(c))),
    (
        "phase_diagram",
        "error_exponent(delta=0, kappa=0)",
        scaled(ERRORS, lambda c: c.d**0.2),
    ),
    (
        "floors",
        "floor_exponent(Δ = 0.1, γ = 1·d^-0.5, p = 1)",
        scaled("runs/risk", lambda c: c.d**0.2),
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize("kind", SETTINGS)
def test_claims_hold_on_real_runs_and_fail_on_broken_ones(kind, tmp_path):
    study, results = real_study(kind)
    claims = list(study.claims(results))
    assert any(claim.control for claim in claims)
    for claim in claims:
        assert claim.engines
        if claim.name in UNDECIDED:
            assert claim.verdict != "refuted", claim
        else:
            assert claim.verdict == ("refuted" if claim.control else "confirmed"), claim
    broken = {
        name: verdicts(study, altered(results, change))[name]
        for broken_kind, name, change in BREAKS
        if broken_kind == kind
    }
    assert set(broken.values()) == {"refuted"}, broken
    with np.errstate(all="ignore"):
        drawing.save(charts := list(study.charts(results)), tmp_path)
    assert len(list(tmp_path.iterdir())) == 3 * len(charts) > 0


@pytest.mark.parametrize(("gamma_eff", "slope"), [(1, 15.8), (1 / 256, 15.21)])
def test_the_escape_expects_the_fixed_point_that_the_symmetric_solution_tends_to(gamma_eff, slope):
    """As γ_eff → 0, Saad and Solla's μ = (2/π)/(√3·5^1.5) gives 1/(2μ) = 15.21."""
    study = studies.parse({"kind": "escape", "gamma_eff": gamma_eff})
    assert 1 / (2 * study.plateau.mu) == pytest.approx(slope, abs=0.02)


@pytest.mark.parametrize(("slope", "swell", "verdict"), [(16, 1, "confirmed"), (30, 0, "refuted")])
def test_the_escape_study_on_made_up_runs(slope, swell, verdict):
    study = studies.parse({"kind": "escape", "horizon": 400})
    rng, results = np.random.default_rng(0), []
    for case in study.cases:
        late = case.time - 55 - slope * np.log(case.d) - rng.gumbel(0, 10, (case.seeds, 1))
        distance = rng.gamma(9, 1 / 9, late.shape) * (case.d**-0.5 + swell * (late > 0))
        arrays = {
            "runs/risk": 0.007 / (1 + np.exp(late / 15)),
            "runs/distance_Q": distance,
            "runs/distance_M": distance,
            "runs/solver_error": np.zeros(1),
            "runs/step_error": np.zeros(case.seeds),
        }
        results.append(Result(case, arrays))
    by_name = verdicts(study, results)
    assert by_name.pop("control_no_delay") == "refuted"
    for d in study.d:  # Both engines' runs are made up alike.
        assert by_name.pop(f"diffusion_agrees(d = {d})") == "confirmed"
    assert set(by_name.values()) == {verdict}


def test_a_store_without_the_cases_that_came_later_is_still_judged():
    settings = {"delta": 0, "kappa": 0, "steps": 512, "long_horizon": 1, "seeds": 8}
    study = sl.sweep(kind="phase_diagram", **settings, progress=False)
    released = sl.select(study, role=["short", "step", "long"])
    lacking = set(sl.refit(study).claim.values) - set(sl.refit(released).claim.values)
    assert lacking == {"error_exponent_predicted(delta=0, kappa=0)"}
    with pytest.raises(ValueError, match="needs all of its cases"):
        sl.refit(sl.select(study, role=["short", "step", "predicted"]))


def test_a_floor_that_still_moves_is_not_read():
    study = studies.parse({"kind": "plateau", "horizon": 40})
    by_name = verdicts(study, run_study(study))
    assert by_name.pop("stationary") == "refuted"
    assert set(by_name.values()) == {"inconclusive"}


def test_runs_that_never_reach_the_target_are_infinite():
    risk = np.array(
        [[1, 0.1, 0.001, 0.5], [1, 0.5, 0.2, 0.02], [0.001, 1, 1, 1], [1, np.nan, np.nan, np.nan]]
    )
    np.testing.assert_allclose(
        interpolated_passage_steps(risk, (0, 10, 20, 30), 0.01), [15, np.inf, 0, np.inf]
    )


@pytest.mark.parametrize(
    ("exponents", "stationary", "expected"),
    [
        ((-1, -0.5, 0, -0.5), True, phase_diagram.PERFECT),
        ((-1, -0.5, 0, 0), True, phase_diagram.FLOOR),
        ((-0.5, -0.25, -0.25, 0), False, phase_diagram.VARIANCE),
        ((0, 0, -0.5, 0), True, phase_diagram.NO_ODE),
        ((-1, -0.5, 0, -0.5), False, phase_diagram.UNDECIDED),
        ((-1, -0.5, 0, -0.1), True, phase_diagram.UNDECIDED),
        ((-1, 0, 0, 0), True, phase_diagram.UNDECIDED),
        ((np.nan,) * 4, True, phase_diagram.UNDECIDED),
    ],
)
def test_cells_are_classed_from_their_exponents(exponents, stationary, expected):
    names = "step", "error", "movement", "floor"
    measured = {
        name: Estimate(x, x - 0.03, x + 0.03) for name, x in zip(names, exponents, strict=True)
    }
    assert phase_diagram.classify(measured, stationary) == expected


def test_p_grows_in_rows_with_kappa_and_gamma_follows_delta():
    study = studies.parse({"kind": "phase_diagram", "delta": -0.25, "kappa": 0.5})
    cases = [case for case in study.cases if case.labels["role"] == "short"]
    assert [case.model.p for case in cases] == [4, 8, 16]
    assert cases[2].model.gamma / cases[0].model.gamma == pytest.approx(
        (cases[2].d / cases[0].d) ** 0.25
    )
