"""The search for fixed points, their branches, and the one that runs reach."""

from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy.optimize import brentq

import sgdlimit as sl
from sgdlimit.theory.drift.entries import variable_units
from sgdlimit.theory.stability import fixed_points

COMMITTEE = sl.Model(p=2, k=2, gamma=1.5, readout="sum")
UNFACTORED_COMMITTEE = replace(COMMITTEE, equations="f = sum(sigma(h + 0*h^2 + 1e-30))")
SINGLE = sl.Model(p=1, k=1, gamma=1)
LARGEST_STABLE_GAMMA = np.pi * np.sqrt(5 / 3)


def reached(points):
    return points.sel(point=points.reached).squeeze("point")


def test_the_committees_three_points():
    points = sl.fixed_points(COMMITTEE)
    np.testing.assert_allclose(points.risk, [0, 0.0693, 0.0822], atol=5e-5)
    np.testing.assert_allclose(points.eigenvalue[1:, 0], [0.034, 0.062], atol=5e-4)
    np.testing.assert_allclose(points.eigenvalue_alpha, 1.5**2 * points.eigenvalue)
    assert points.unstable.values.tolist() == [0, 1, 3]
    assert points.reached.values.tolist() == [False, True, False]
    assert sl.fixed_point(COMMITTEE).risk.item() == pytest.approx(points.risk[2].item())
    for _, point in points.groupby("point"):
        rates = sl.drift(COMMITTEE, sl.Overlaps(point.Q[0], point.M[0]))
        assert max(abs(rates.Q).max(), abs(rates.M).max()) < 1e-10


@pytest.mark.parametrize("gamma", [1.5, 2])
def test_runs_from_a_random_start_sit_at_the_marked_point(gamma):
    model = replace(COMMITTEE, gamma=gamma)
    point, textbook = reached(sl.fixed_points(model, guesses=5)), sl.fixed_point(model)
    runs = sl.simulate(model, "random", d=100_000, t=110, seeds=8)
    assert abs(runs.risk.median() - point.risk) < abs(textbook.risk - point.risk) / 10


def test_a_closed_step_has_its_fixed_points_to_rounding():
    points, exact = sl.fixed_points(UNFACTORED_COMMITTEE), sl.fixed_points(COMMITTEE)
    np.testing.assert_allclose(points.risk, exact.risk, rtol=0, atol=1e-11)
    np.testing.assert_allclose(points.eigenvalue, exact.eigenvalue, rtol=0, atol=1e-8)
    assert (points.reached == exact.reached).all()


@pytest.mark.usefixtures("no_closed_forms")
@pytest.mark.filterwarnings("ignore:the numerical error of the fixed point")
def test_the_marked_point_of_a_sampled_step_is_not_lost_to_its_sampling():
    point = reached(sl.fixed_points(UNFACTORED_COMMITTEE, guesses=1))
    assert abs(point.risk - 0.069255) < max(point.solver_error, 1e-6)
    assert abs(point.eigenvalue[0] - 0.03394) < point.eigenvalue_error < 0.01
    assert point.unstable == 1


def test_every_guess_leads_to_a_fixed_point():
    found, rng = set(), np.random.default_rng(0)
    for _ in range(30):
        W = rng.standard_normal((2, 4)) / 2
        found.add(round(sl.fixed_point(COMMITTEE, sl.Overlaps(W @ W.T, W[:, :2])).risk.item(), 4))
    assert found == {0, 0.0693, 0.0822}


def test_stability_is_lost_at_the_known_rate():
    gammas = [5, 1, 4.0557, 4.0558, 4.2]
    points = sl.fixed_points(SINGLE, over={"gamma": gammas}, guesses=10)
    assert points.gamma.values.tolist() == gammas
    assert "gamma" not in points.attrs
    np.testing.assert_allclose(points.M[0], 1, atol=1e-6)
    np.testing.assert_array_equal(points.unstable, [[1, 0, 0, 1, 1], [0, np.nan, np.nan, 0, 0]])
    assert points.reached.argmax("point")[[0, 1, 4]].values.tolist() == [1, 0, 1]

    def growth(gamma):
        point = sl.fixed_point(replace(SINGLE, gamma=gamma), sl.Overlaps(1, 1))
        return point.eigenvalue_alpha[0].item().real

    assert brentq(growth, 4, 4.1) == pytest.approx(LARGEST_STABLE_GAMMA, abs=1e-7)

    ax = sl.branches(points)
    lines = {(x.get_linestyle(), x.get_color()): x.get_xydata() for x in ax.lines[:2]}
    stable, unstable = (xy[np.isfinite(xy[:, 1]), 0] for xy in lines.values())
    assert [style for style, _ in lines] == ["-", "--"]
    assert stable.max() == unstable.min() == pytest.approx(LARGEST_STABLE_GAMMA, abs=5e-5)
    plt.close("all")


def test_a_point_keeps_its_index_where_branches_are_close():
    """At γ = 0.25 the two saddles' risks differ by 10⁻⁵."""
    points = sl.fixed_points(COMMITTEE, over={"gamma": [0.25, 1, 2]}, guesses=10)
    np.testing.assert_array_equal(points.unstable, [[0] * 3, [1] * 3, [3] * 3])
    assert points.reached[1].all()
    np.testing.assert_allclose(points.Q[2, :, 0, 0], points.Q[2, :, 0, 1], atol=1e-8)


def test_phase_retrievals_known_points_along_the_noise():
    model = sl.Model(p=1, k=1, gamma=0.05, activation="square", spherical=True)
    points = sl.fixed_points(model, over={"noise": [0.1, 1]}, guesses=20)
    assert points.sizes["point"] == 2  # M and −M count as one.
    np.testing.assert_allclose(points.risk[0], 0.1 * points.noise / 0.7)
    np.testing.assert_allclose(
        2 * points.eigenvalue[1, :, 0], 8 * (1 - 0.05 * (6 + points.noise / 2))
    )
    assert points.reached[1].all()


def test_a_continuum_is_one_point_and_a_parameter_can_be_followed():
    model = sl.Model(
        p=2,
        k=1,
        gamma=1,
        activation="linear",
        equations="y = y0 + sqrt(c)*zeta",
        parameters={"c": 1},
    )
    points = sl.fixed_points(model, sl.Start("random", P=[[2]]), over={"c": [0.1, 0.4]}, guesses=20)
    np.testing.assert_allclose(points.risk, [[0.1 / 3, 0.4 / 3]])
    np.testing.assert_allclose(points.M.mean("student"), 2)


def test_a_key_that_adds_the_second_layer_to_the_state():
    points = sl.fixed_points(SINGLE, over={"weight_decay": [0, 0.01]}, guesses=5)
    for decay in points.weight_decay.values:
        end = sl.integrate(replace(SINGLE, weight_decay=decay), t=2000)
        assert reached(points.sel(weight_decay=decay)).M.item() == pytest.approx(end.M.item())


def test_a_random_start_with_a_spectrum():
    model = sl.Model(p=1, k=1, gamma=1, noise=0.1, spectrum=[0, 2])
    end = sl.integrate(model, "random", d=10**12, seeds=1, t=2000)
    assert reached(sl.fixed_points(model, guesses=5)).risk.item() == pytest.approx(end.risk.item())


def test_a_variable_that_starts_on_a_jump_has_the_unit_of_its_speed():
    model = replace(SINGLE, equations="b(0) = 0; db = 1e6*(z1 - sign(b))")
    assert 1e6 / 2 < variable_units(model, sl.Overlaps(1, 0), {"b": np.zeros(1)})["b"] < 2e6


def test_the_error_of_a_fast_variable_does_not_hold_the_overlaps_still():
    lines = "r(0) = 0; dr = 1e3*(sign(z1 + 0.3*sum(h)) - r); dw = -gamma*grad(loss, h)"
    model = sl.Model(p=1, k=1, gamma=0.1, activation="linear", equations=lines)
    point = fixed_points.reached_from(model, sl.Overlaps(1, 0.5))
    assert point.error < 0.25  # M starts twice as far as that from the teacher.
    np.testing.assert_allclose([point.blocks["Q"], point.blocks["M"]], 1, atol=point.error)


def test_an_ode_that_diverges_from_the_start_has_no_marked_point():
    with pytest.warns(UserWarning, match="no point is marked"):
        points = sl.fixed_points(replace(SINGLE, gamma=3, activation="linear"), guesses=5)
    assert (points.unstable.item(), points.reached.item()) == (1, False)


@pytest.mark.parametrize(
    ("model", "keywords", "words"),
    [
        (SINGLE, {"over": {"p": [1, 2]}}, "unknown key"),
        (SINGLE, {"over": {"gamma": [1], "noise": [0]}}, "one key"),
        (SINGLE, {"over": {"gamma": [1, 1]}}, "twice"),
        (SINGLE, {"over": {"gamma": [-1, 1]}}, "gamma must be"),
        (replace(SINGLE, schedule="1/(1 + t)"), {}, "has no fixed point"),
        (replace(SINGLE, p=100), {}, "the limit is 2,500"),
        (replace(SINGLE, gamma=3, noise=1, activation="linear"), {"guesses": 5}, "found no fixed"),
    ],
)
def test_refusals(model, keywords, words):
    with pytest.raises(ValueError, match=words):
        sl.fixed_points(model, **keywords)


def test_a_frozen_second_layer_on_the_sphere_with_a_spectrum():
    model = replace(SINGLE, spherical=True, spectrum=[0.5, 1.5], teacher_second=[1.1])
    point = sl.fixed_point(model, "fixed")
    end = sl.integrate(model, t=2000)
    assert point.M.item() == pytest.approx(end.M.item())
    assert point.unstable == 0
