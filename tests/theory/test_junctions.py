"""A branch of fixed points is joined to the one from which it is born."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import sgdlimit as sl
from sgdlimit.figures import bifurcations


def test_a_branch_begins_where_its_parent_loses_its_stability():
    points = sl.fixed_points(sl.Model(p=1, k=1, gamma=1), over={"gamma": [3.5, 4.5, 5]}, guesses=4)
    born_at = points.born_at[1].item()
    assert born_at == pytest.approx(np.pi * np.sqrt(5 / 3), abs=0.01)
    assert points.born_from[1] == 0
    assert np.isnan([points.born_at[0], *points.ends_at]).all()
    stable, unstable, child = (x.get_xydata() for x in sl.branches(points, ax=axes()).lines[:3])
    np.testing.assert_allclose([stable[-1], unstable[0], child[0]], [[born_at, 0]] * 3, atol=1e-9)
    (alone, *_) = sl.branches(points.sel(point=[1]), ax=axes()).lines
    assert alone.get_xdata()[0] == 4.5


def axes():
    return Figure().subplots()


def first_corners(heights, junctions):
    heights, x = np.array(heights), np.arange(3)
    unstable, reached = 0 * heights, np.zeros(heights.shape, bool)
    lines = bifurcations.branch_series(
        x, np.arange(2), heights, unstable, reached, junctions, False
    )
    return [(line.x[0], line.y[0]) for line in lines[:2]]


def test_two_branches_meet_at_a_fold():
    junctions = [bifurcations.Junction(0.25, 0, 1), bifurcations.Junction(0.25, 1, 0)]
    assert first_corners([[np.nan, 4, 4.5], [np.nan, 2, 1.5]], junctions) == [(0.25, 3)] * 2


def test_a_branch_is_not_joined_to_the_mirror_image_of_its_parent():
    junctions = [bifurcations.Junction(0.5, 1, 0)]
    assert first_corners([[1, 1, 1], [np.nan, -1.05, -1.15]], junctions)[1] == (1, -1.05)


@pytest.mark.slow
def test_opposite_variables_are_two_points_unless_a_symmetry_relates_them():
    for line, unstable in ("1 - b^2", [0, 1]), ("b - b^3", [0, 1]):
        model = sl.Model(p=1, k=1, gamma=1, equations=f"b(0) = 0.5; db = {line}")
        assert sorted(sl.fixed_points(model, guesses=12).unstable.values) == unstable
