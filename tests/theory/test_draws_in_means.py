"""Means over Bernoulli draws whose chances read other draws, against values in closed form."""

import pytest

import sgdlimit as sl


@pytest.mark.parametrize(
    ("lines", "mean"),
    [
        ("u = uniform(); dv = bernoulli(u)", 1 / 2),
        ("u = uniform(); dv = u*bernoulli(u)", 1 / 3),
        ("u = uniform(); dv = bernoulli(u)*bernoulli(u)", 1 / 3),
        ("u = uniform(3); dv = sum(u*bernoulli(u))", 1),
        ("u = uniform(); dv = sum(bernoulli(u*ones(8)))*bernoulli(u)", 8 / 3),
        ("c = bernoulli(0.3); dv = c + bernoulli(bernoulli(0.2 + 0.5*c))", 0.65),
        ("dv = z1*bernoulli(step(z1))", 0.3989422804014327),
        ("dv = sqrt(z1*bernoulli(step(z1)))^4", 1 / 2),
        ("dv = 1/bernoulli(1)", 1),
        ("u = uniform(); shift = [bernoulli(u)]; dv = u*z1", 1 / 3),
        ("u = uniform(); scale = 1 + bernoulli(u); dv = xx*bernoulli(u)", 3 / 2),
        ("shift = [bernoulli(0.5)]; dv = bernoulli(step(z1 - 0.5))", 1 / 2),
    ],
)
@pytest.mark.usefixtures("with_and_without_closed_forms")
def test_a_chance_may_read_other_draws_and_fields(lines, mean):
    drift = sl.drift(sl.Model(p=1, k=1, gamma=1, equations=f"v(0) = 0; {lines}"))
    assert abs(drift.v.item() - mean) <= drift.quadrature_error < 1e-3


@pytest.mark.usefixtures("with_and_without_closed_forms")
def test_a_step_that_is_taken_with_a_random_chance_is_one_with_the_mean_chance():
    random, fixed = (
        sl.integrate(sl.Model(p=1, k=1, gamma=1, equations=lines), alpha=[1])
        for lines in (
            "u = uniform(); dw = -gamma*bernoulli(u)*grad(loss, h)",
            "dw = -gamma*bernoulli(0.5)*grad(loss, h)",
        )
    )
    assert abs(random.Q - fixed.Q).max() <= random.solver_error + fixed.solver_error < 1e-4
