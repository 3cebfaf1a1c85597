"""Peaks that are narrow in several directions at once, as that of 1/(z1² + z2²) is.

No straight line hits one. It lies where a watched value that never changes its sign comes close to
0. So a cloud of samples is drawn into that *pocket* by subset simulation: each level keeps the
quarter of them with the smallest value, and moves copies of those about within their region.
"""

from typing import NamedTuple

import numpy as np

from sgdlimit.problem.state import Array
from sgdlimit.theory.means.quadrature import rays
from sgdlimit.theory.means.quadrature.integrand import Integrand

_SAMPLES, _COPIES, _LEVELS, _MOVES = 256, 4, 21, 5
_CHANCES = float(_COPIES) ** -np.arange(_LEVELS)  # Of each level's region.
_MOST_POCKETS = 4
_NEAR_ZERO = 0.2  # The smallest of some typical values, over their median.
_STEEP = 30  # The median of a function's argument, over the width of that function's feature.
_PEAK = 8  # A peak is so many times as high as anything that the points see.
_NO_DECAY = 0.4  # A ratio of masses, seven levels apart, at which they are not summable.
_NEGLIGIBLE = 1e-9


class Peaks(NamedTuple):
    """Each array has an entry for each column of `rays.Profiles.values`."""

    unseen: Array
    is_pole: Array


def _heights(
    integrand: Integrand, loadings: Array, given: Array, points: Array, watched: int
) -> Array:
    """Return each column's mean absolute value between one level's region and the next."""

    def evaluated(points: Array) -> Array:
        """Return rows that hold a point's distance from the pocket, the point, and its values."""
        values, all_watched = rays.at_points(integrand, loadings, given, points)
        return np.hstack([np.abs(all_watched[0, :, watched, None]), points, values[0]])

    generator, kept, stride = np.random.default_rng(0), _SAMPLES // _COPIES, 0.5
    cloud, heights, first_value = evaluated(points), [], 1 + integrand.dimensions
    for _ in range(_LEVELS):
        cloud = cloud[cloud[:, 0].argsort(kind="stable")]
        heights.append(np.nan_to_num(np.abs(cloud[kept:, first_value:]), posinf=0).mean(axis=0))
        edge, cloud = cloud[kept, 0], cloud[:kept].repeat(_COPIES, axis=0)
        for _ in range(_MOVES):  # Each leaves the normal distribution within the region as it is.
            noise = stride * generator.normal(size=points.shape)
            moved = evaluated(np.sqrt(1 - stride**2) * cloud[:, 1:first_value] + noise)
            is_inside = moved[:, 0] <= edge
            cloud[is_inside] = moved[is_inside]
            stride = min(stride * np.exp(3 * (is_inside.mean() - 0.35)), 1)
    return np.array(heights)


def search(integrand: Integrand, loadings: Array, given: Array, chance: float) -> Peaks:
    """Return the part of the mean that lies in peaks with less than this chance, for the one state
    of `sums.loadings_and_given`."""
    points = np.random.default_rng(1).normal(size=(_SAMPLES, integrand.dimensions))
    (values,), (watched,) = rays.at_points(integrand, loadings, given, points)
    medians = np.median(np.abs(watched), axis=0)
    has_pocket = (watched > 0).all(axis=0) | (watched < 0).all(axis=0)
    has_pocket &= np.abs(watched).min(axis=0) < _NEAR_ZERO * medians
    has_pocket &= medians > _STEEP * rays.watched_widths(integrand)
    unseen, is_pole = np.zeros(values.shape[1]), np.zeros(values.shape[1], bool)
    for number in np.flatnonzero(has_pocket)[:_MOST_POCKETS]:
        heights = _heights(integrand, loadings, given, points, number)
        masses, is_seen = heights * _CHANCES[:, None], _COPIES * chance < _CHANCES
        has_peak = heights.max(axis=0) > _PEAK * heights[is_seen].max(axis=0)
        unseen = np.maximum(unseen, has_peak * masses[~is_seen].sum(axis=0))
        outer, middle, inner = (masses[first : first + 3].mean(axis=0) for first in (4, 11, 18))
        is_pole |= (middle > _NO_DECAY * outer) & (inner > _NO_DECAY * middle + _NEGLIGIBLE)
    return Peaks(unseen, is_pole)
