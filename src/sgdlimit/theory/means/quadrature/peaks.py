"""Finding an integrand's peaks that are narrow in several directions at once, as in 1/(z1² + z2²).

None of the straight paths of `rays` hits such a peak. It lies where a *watched* value, such as a
denominator, comes close to 0 but never changes its sign. So a cloud of samples is drawn into that
place by subset simulation. Each *level* keeps the quarter of the samples in which the value is
smallest, and moves copies of those about within their region. `surveys` adds what is found to a
sampled mean's error.
"""

from typing import NamedTuple

import numpy as np

from sgdlimit.problem.state import Array
from sgdlimit.theory.means.quadrature import rays
from sgdlimit.theory.means.quadrature.integrand import Integrand

# The last level is as rare as 4⁻²⁰, or about 10⁻¹². The thresholds below are rules of thumb.
_SAMPLES, _COPIES, _LEVELS, _MOVES_PER_LEVEL = 256, 4, 21, 5
_LEVEL_CHANCES = float(_COPIES) ** -np.arange(_LEVELS)  # Of a sample lying in each level's region.
_ACCEPTANCE_RATE = 0.35  # The moves' length is tuned so that about this share are kept.
_MAX_SEARCHES = 4  # Any further watched values are not searched.
# A watched value is searched if its smallest size in the first cloud is below this share of
# its median,
_NEAR_ZERO = 0.2
# and if that median is over this multiple of the range of values in which the integrand bends.
_MIN_STEEPNESS = 30
_MIN_PEAK_RATIO = 8  # A peak is so many times as high as anything that the points see.
_POLE_MASS_RATIO = 0.4  # Masses that fall by less than this in seven levels count as a pole.
_NEGLIGIBLE_MASS = 1e-9  # A pole whose inner levels each add less to the mean does not count.


class Peaks(NamedTuple):
    """What a search finds in each *column*: the integrand's components, and then their absolute
    values, or their squares where a variance is needed."""

    missed: Array  # The part of the mean that lies in peaks which the points could miss.
    is_pole: Array


def _level_heights(
    integrand: Integrand, loadings: Array, state_values: Array, points: Array, watched_index: int
) -> Array:
    """Return each column's mean absolute value between one level's region and the next, over
    (level, column). The cloud starts at `points`, and closes in on this watched value's 0."""

    def as_cloud(points: Array) -> Array:
        """Return a row for each point: the watched value's size, the point, and its columns."""
        values, watched = rays.at_points(integrand, loadings, state_values, points)
        return np.hstack([np.abs(watched[0, :, watched_index, None]), points, values[0]])

    generator = np.random.default_rng(0)
    kept = _SAMPLES // _COPIES
    first_column = 1 + integrand.dimensions
    cloud, heights, move_length = as_cloud(points), [], 0.5
    for _ in range(_LEVELS):
        cloud = cloud[cloud[:, 0].argsort(kind="stable")]
        heights.append(np.nan_to_num(np.abs(cloud[kept:, first_column:]), posinf=0).mean(axis=0))
        threshold = cloud[kept, 0]
        cloud = cloud[:kept].repeat(_COPIES, axis=0)
        for _ in range(_MOVES_PER_LEVEL):  # Each keeps the normal law within the region as it is.
            noise = move_length * generator.normal(size=points.shape)
            moved = as_cloud(np.sqrt(1 - move_length**2) * cloud[:, 1:first_column] + noise)
            is_inside = moved[:, 0] <= threshold
            cloud[is_inside] = moved[is_inside]
            move_length = min(move_length * np.exp(3 * (is_inside.mean() - _ACCEPTANCE_RATE)), 1)
    return np.array(heights)


def search(integrand: Integrand, loadings: Array, state_values: Array, chance: float) -> Peaks:
    """Return the peaks in which a sample lies with less than this chance.

    The search is at one state, whose `loadings` turn normals into fields, and whose
    `state_values` are the other numbers that the formulas read.
    """
    points = np.random.default_rng(1).normal(size=(_SAMPLES, integrand.dimensions))
    (values,), (watched,) = rays.at_points(integrand, loadings, state_values, points)
    medians = np.median(np.abs(watched), axis=0)
    is_suspect = (watched > 0).all(axis=0) | (watched < 0).all(axis=0)
    is_suspect &= np.abs(watched).min(axis=0) < _NEAR_ZERO * medians
    is_suspect &= medians > _MIN_STEEPNESS * rays.watched_widths(integrand)
    missed, is_pole = np.zeros(values.shape[1]), np.zeros(values.shape[1], bool)
    for index in np.flatnonzero(is_suspect)[:_MAX_SEARCHES]:
        heights = _level_heights(integrand, loadings, state_values, points, index)
        masses = heights * _LEVEL_CHANCES[:, None]
        is_seen = _COPIES * chance < _LEVEL_CHANCES  # The Sobol' points reach the next level too.
        has_peak = heights.max(axis=0) > _MIN_PEAK_RATIO * heights[is_seen].max(axis=0)
        missed = np.maximum(missed, has_peak * masses[~is_seen].sum(axis=0))
        # Three levels are averaged at each of three depths, since one level's mass is noisy.
        outer, middle, inner = (masses[first : first + 3].mean(axis=0) for first in (4, 11, 18))
        inner_holds = inner > _POLE_MASS_RATIO * middle + _NEGLIGIBLE_MASS
        is_pole |= (middle > _POLE_MASS_RATIO * outer) & inner_holds
    return Peaks(missed, is_pole)
