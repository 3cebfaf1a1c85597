"""A jump in the fields is solved as one, however it is written."""

import pytest

import sgdlimit as sl
from sgdlimit.problem import starts
from sgdlimit.theory.drift import flows
from sgdlimit.theory.solving import refinement

pytestmark = pytest.mark.usefixtures("no_closed_forms")

SAM = "h2 = h + {}*u/sqrt(sum(u^2)); dw = -gamma*grad((y - mean(sigma(h2)))^2/2, h2)"


def model_with(lines, p=1, **keys):
    return sl.Model(p=p, k=1, gamma=1, noise=0.01, equations=f"u = grad(loss, h); {lines}", **keys)


def accuracy(model):
    return flows.drift_for_ode(model, starts.resolve(sl.Start("fixed"), model), "full").accuracy


@pytest.mark.parametrize(
    ("lines", "p", "expected"),
    [
        ("dw = -gamma*u/abs(u)", 1, "rough"),
        ("dw = -gamma*u/sqrt(sum(u^2))", 3, "rough"),
        ("dw = -gamma*u/(abs(u) + 1e-12)", 2, "rough"),
        ("dw = -gamma*max(min(1e6*u, 1), -1)", 1, "rough"),
        ("b(0) = 0; dw = -gamma*u; db = 1e-9*arctan(1e8*(z1 - b))", 1, "rough"),
        (SAM.format(0.05), 2, "rough"),
        ("dw = -gamma*max(min(u, 0.1), -0.1)", 2, "sampled"),
        ("dw = -gamma*u*abs(h)", 1, "sampled"),
        ("dw = -gamma*u/sqrt(0.01 + sum(u^2))", 3, "sampled"),
        ("dw = -gamma*u*(1 + z1/abs(z1))", 1, "sampled"),  # No point ever crosses this jump.
        ("b(0) = 1; db = 1; dw = -gamma*tanh(u)*step(b - 1.003)", 1, "sampled"),
    ],
)
def test_a_mean_is_rough_only_if_its_points_cross_a_jump(lines, p, expected):
    assert accuracy(model_with(lines, p)) == expected


@pytest.mark.parametrize(("slope", "expected"), [(10, "sampled"), (1e6, "rough")])
def test_a_parameter_decides_whether_a_slope_is_a_jump(slope, expected):
    assert accuracy(model_with("dw = -gamma*tanh(c*u)", parameters={"c": slope})) == expected


@pytest.mark.slow
def test_a_quotient_has_the_solution_of_the_sign_that_it_is():
    quotient, sign = (
        sl.integrate(model_with(f"dw = -gamma*{step}"), alpha=[0.1])
        for step in ("u/sqrt(sum(u^2))", "sign(u)")
    )
    assert abs(quotient.Q - sign.Q).max() <= quotient.solver_error < 2e-4


def test_a_slope_that_steepens_into_a_jump_is_found_along_the_solution():
    model = model_with("c(0) = 0; dc = 30; dw = -gamma*tanh(exp(min(c, 20))*u)")
    drift = flows.drift_for_ode(model, starts.resolve(sl.Start("fixed"), model), "full")
    assert drift.accuracy == "sampled"
    assert refinement.Refinement(drift, 1).solution(1e-2).drift.accuracy == "rough"
