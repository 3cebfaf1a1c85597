"""Surveys of what an integrand's Sobol' points could have missed, and of whether it has a mean.

The spread among scrambles of the points shows only the error in what they hit. A survey follows the
integrand along the straight lines of `rays`, and into the narrow `peaks` that no line hits. So it
also sees what is too rare to be hit. The *missed* part of a mean is the part that lies in such
places, and that the integrand around them does not suggest: a narrow bump, the tip of a
singularity, or a rare event. It is added to the stated error of a sampled step or measure.

Along a line, there is a *column* of values for each entry of the integrand, and then one for each
entry's *magnitude*. That is its absolute value, or its square for a dw whose variance is needed.
"""

import enum
import functools
import math
from typing import NamedTuple

import numpy as np

from sgdlimit.problem.model import Model
from sgdlimit.problem.state import Array
from sgdlimit.theory.means import sobol
from sgdlimit.theory.means.averages.series import normal_density
from sgdlimit.theory.means.quadrature import peaks, points, rays, roughness, sums
from sgdlimit.theory.means.quadrature.integrand import Integrand
from sgdlimit.theory.means.quadrature.rays import RAY_LENGTH, Effort, Profiles

QUICK_EFFORT = Effort(max_axes=12, aimed_lines=2, other_lines=3, max_steps=512)  # For each record.
_THOROUGH_EFFORT = Effort(max_axes=64, aimed_lines=12, other_lines=40, max_steps=1024)
_MAX_THOROUGH_ENTRIES = 32
_MAX_NUMBERS_AT_ONCE = 2**22  # In the profiles of several states. It bounds the memory.
_SURE_HITS = 5  # A region in which so many points are due is missed less than once in a hundred.
_SAFETY_FACTOR = 1.5  # On the missed parts that are found.
# A tail is expected to go on changing by `_TAIL_SLACK` times as much as it has changed since the
# place at which it was `_INNER_TAIL_RATIO` times as likely.
_TAIL_SLACK, _INNER_TAIL_RATIO = 2, 30
_TAIL_POSITIONS = RAY_LENGTH - np.arange(4.0)[::-1]  # Where a tail's decay is judged.
_NEGLIGIBLE = 1e-9  # A chance of having no value, or a pole's part of a mean.
_DIVERGENT_RATIO = 0.75  # Masses that fall by less from one scale to the next have no finite sum.
_STEP_SCALES = np.array([0, 1e-12, 1e-9, 1e-7, 1e-5])  # The edges of four classes of a ray's steps.
_MIN_JUMP = 1e-6  # As a share of the value. Less may come of the slope, or of rounding.
_KEY_RANGE = 2**40  # Coordinates from 0 to 1 are searched as whole numbers up to this.
_GRID_GAP = 4e-3  # The chance of falling between two nodes of the grid of `label_expansion`.
_MAX_GRID_PEAK = 0.05  # As a share of the mean magnitude. A kink rises less within that gap.


class Fault(enum.IntEnum):
    """A reason why an entry has no mean. Where it has several, the highest counts."""

    NONE = 0
    TAIL = 1  # It grows too fast far out.
    POLE = 2
    NO_VALUE = 3  # It is NaN or infinite for some samples.
    NEVER_A_VALUE = 4


class Survey(NamedTuple):
    """Each array is over (state, entry), for the entries of the formulas and then of any dw."""

    missed: Array
    missed_magnitude: Array  # The missed part of the mean of the entry's magnitude.
    faults: Array
    rare_jump: Array  # What the largest jump would add, if it became too rare to be hit.


def thorough_effort(integrand: Integrand) -> Effort:
    """Return the effort for where few surveys are needed, unless that takes too much memory."""
    is_small = rays.entry_count(integrand) <= _MAX_THOROUGH_ENTRIES
    return _THOROUGH_EFFORT if is_small else QUICK_EFFORT


class _Interpolator:
    """Linear interpolation along every line at once, in a coordinate that rises from 0 to 1 on
    each.

    A point's line and coordinate are joined into one sorted key, so one search serves all lines.
    """

    def __init__(self, line: Array, coordinate: Array) -> None:
        self._keys = self._key(line, coordinate)

    @staticmethod
    def _key(line: Array, coordinate: Array) -> Array:
        return np.asarray(2 * _KEY_RANGE * line + (coordinate * _KEY_RANGE).astype(np.int64))

    def __call__(self, values: Array, line: Array, coordinate: Array) -> Array:
        """Return `values`, which are over (column, point), at these places on these lines."""
        keys = self._key(line, coordinate)
        above = self._keys.searchsorted(keys).clip(1, len(self._keys) - 1)
        low, high = self._keys[above - 1], self._keys[above]
        share = ((keys - low) / np.maximum(high - low, 1)).clip(0, 1)
        return np.asarray((1 - share) * values[:, above - 1] + share * values[:, above])


class _LineAnalysis:
    """What the profiles show on each line. The public methods return arrays over (column, line),
    but the three that look for faults have only the columns of the magnitudes.

    The Sobol' points are drawn with the standard deviation `spread`. They may miss any region that
    one of them hits with less than this `chance`.
    """

    def __init__(
        self, profiles: Profiles, lines_per_state: int, chance: float, spread: float
    ) -> None:
        from scipy.special import ndtr

        self._lines_per_state = lines_per_state
        self._line, self._position, self._raw_values = profiles
        self._values = np.where(np.isfinite(self._raw_values), self._raw_values, 0)
        self._all_lines = np.arange(self._line[-1] + 1)
        self._line_starts = self._line.searchsorted(self._all_lines)
        self._steps = np.diff(self._position, append=-RAY_LENGTH).clip(0)  # To the next point.
        self._density = normal_density(self._position)
        self._masses = (self._steps + np.roll(self._steps, 1)) / 2 * self._density
        self._magnitudes = slice(len(self._values) // 2, None)
        self._chance, self._quantile = chance, ndtr(self._position / spread)
        self._at_quantile = _Interpolator(self._line, self._quantile)
        self._in_tail = np.abs(self._quantile - 0.5) > 0.5 - chance

    def _sum_by_line(self, terms: Array, indices: Array) -> Array:
        """Add up terms that belong to the points with these indices."""
        lines, count = self._line[indices], len(self._all_lines)
        return np.array([np.bincount(lines, row, count) for row in terms], float)

    def _max_by_line(self, terms: Array, indices: Array) -> Array:
        """Return the largest of terms that belong to the points with these indices, or 0."""
        maxima = np.zeros((len(terms), len(self._all_lines)))
        for maximum, row in zip(maxima, terms, strict=True):
            np.maximum.at(maximum, self._line[indices], row)
        return maxima

    def _narrow_excess(self) -> tuple[Array, Array]:
        """Return how far the values at closely spaced points lie outside those a little way off on
        either side, and return those points' indices."""
        is_short = np.diff(self._quantile, append=0) < self._chance
        close = np.flatnonzero((is_short | np.roll(is_short, 1)) & ~self._in_tail)
        values, line, quantile = self._values[:, close], self._line[close], self._quantile[close]
        sides = [
            self._at_quantile(self._values, line, quantile + x * self._chance) for x in (-1, 1)
        ]
        return np.abs(values - values.clip(np.minimum(*sides), np.maximum(*sides))), close

    def narrow_mass(self) -> Array:
        """Return the part of the mean that lies in features too narrow for the points."""
        excess, close = self._narrow_excess()
        return self._sum_by_line(excess * self._masses[close], close)

    def narrow_height(self) -> Array:
        """Return the height of the highest such feature above its surroundings."""
        return self._max_by_line(*self._narrow_excess())

    def mean(self) -> Array:
        return np.asarray(np.add.reduceat(self._values * self._masses, self._line_starts, axis=1))

    def tail_mass(self) -> Array:
        """Return the part of the mean in the tails that their inner edges do not suggest."""
        # Tail 2n is the lower one of line n, and tail 2n + 1 is its upper one.
        far, lines = np.flatnonzero(self._in_tail), self._all_lines.repeat(2)
        edge, inner = (
            self._at_quantile(self._values, lines, np.tile([x, 1 - x], len(self._all_lines)))
            for x in (self._chance, _INNER_TAIL_RATIO * self._chance)
        )
        tail = 2 * self._line[far] + (self._quantile[far] > 0.5)
        expected = _TAIL_SLACK * np.abs(edge - inner)[:, tail]
        excess = np.abs(self._values[:, far] - edge[:, tail]) - expected
        return self._sum_by_line(excess.clip(0) * self._masses[far], far)

    def largest_jump(self) -> Array:
        """Return the largest change across one of the shortest steps."""
        close = np.flatnonzero((self._steps > 0) & (self._steps < _STEP_SCALES[1]))
        jumps = np.abs(self._values[:, close + 1] - self._values[:, close])
        jumps *= jumps > _MIN_JUMP * np.abs(self._values[:, close])
        return self._max_by_line(jumps, close)

    def chance_of_no_value(self) -> Array:
        has_no_value = ~np.isfinite(self._raw_values[self._magnitudes])
        bad = np.flatnonzero(has_no_value.any(axis=0))
        return self._sum_by_line(has_no_value[:, bad] * self._masses[bad], bad)

    def has_pole(self) -> Array:
        """Return whether the shortest steps, which close in on a point, hold about as much of the
        mean as longer ones do."""
        close = np.flatnonzero((self._steps > 0) & (self._steps < _STEP_SCALES[-1]))
        magnitudes = self._values[self._magnitudes]
        masses = np.minimum(magnitudes[:, close], magnitudes[:, close + 1])
        masses *= self._steps[close] * self._density[close]
        scale = _STEP_SCALES.searchsorted(self._steps[close]) - 1
        shortest, short, long = (
            self._max_by_line(masses[:, scale == x], close[scale == x]) for x in (0, 1, 3)
        )
        limit = np.maximum(_DIVERGENT_RATIO * np.maximum(short, long), _NEGLIGIBLE)
        return np.asarray(shortest > limit)

    def has_heavy_tail(self) -> Array:
        """Return whether the magnitude times the density has not begun to fall by a line's end."""
        at_position = _Interpolator(self._line, self._position / (2 * RAY_LENGTH) + 0.5)
        positions = np.tile(np.outer([-1, 1], _TAIL_POSITIONS).ravel(), len(self._all_lines))
        lines = self._all_lines.repeat(2 * len(_TAIL_POSITIONS))
        weighted = np.nan_to_num(self._raw_values[self._magnitudes] * self._density, posinf=1e300)
        masses = at_position(weighted, lines, positions / (2 * RAY_LENGTH) + 0.5)
        masses = masses.reshape(len(masses), -1, 2, len(_TAIL_POSITIONS))
        never_falls = (masses[..., 1:] >= _DIVERGENT_RATIO * masses[..., :-1]).all(axis=-1)
        means = self.mean()[self._magnitudes]
        # A slanting line may end just as it reaches an event that another line passes through.
        largest = means.reshape(len(means), -1, self._lines_per_state).max(axis=-1)
        floor = np.maximum(1e-3 * largest, 10 * _NEGLIGIBLE).repeat(self._lines_per_state, axis=1)
        return np.asarray((never_falls & (masses[..., -1] > floor[..., None])).any(axis=-1))


def _survey_lines(
    integrand: Integrand, loadings: Array, state_values: Array, chance: float, effort: Effort
) -> Survey:
    """Return what the lines show at the states of `sums.state_arrays`, for `_LineAnalysis`'s
    chance."""

    def by_state(values: Array) -> Array:
        """Turn (column, line) into (state, column, line)."""
        return values.reshape(len(values), len(loadings), -1).swapaxes(0, 1)

    profiles = rays.profiles(integrand, loadings, state_values, effort)
    spread = math.sqrt(sobol.widened_variance(integrand.dimensions))
    lines = _LineAnalysis(profiles, effort.line_count(integrand), chance, spread)
    narrow, tails = by_state(lines.narrow_mass()), by_state(lines.tail_mass())
    # Most lines cross the same narrow features, but each axis has tails of its own.
    axes = effort.axis_count(integrand)
    axis_tails = tails[..., :axes].sum(axis=-1) * integrand.dimensions / axes
    missed = _SAFETY_FACTOR * (narrow.max(axis=-1) + np.maximum(axis_tails, tails.max(axis=-1)))
    # A jump that no axis meets bounds a corner, which may be as likely as anything that is missed.
    jumps = by_state(lines.largest_jump())
    missed += chance * jumps.max(axis=-1) * ~jumps[..., :axes].any(axis=-1)
    no_value = by_state(lines.chance_of_no_value())
    has_fault = {
        Fault.NEVER_A_VALUE: no_value.min(axis=-1) > 0.99,
        Fault.NO_VALUE: no_value.max(axis=-1) > _NEGLIGIBLE,
        Fault.POLE: by_state(lines.has_pole()).any(axis=-1),
        Fault.TAIL: by_state(lines.has_heavy_tail()).any(axis=-1),
    }
    missed_values, missed_magnitudes = np.split(missed, 2, axis=1)
    faults = np.select(list(has_fault.values()), list(has_fault))
    largest_jumps, _ = np.split(jumps.max(axis=-1), 2, axis=1)
    return Survey(missed_values, missed_magnitudes, faults, chance * largest_jumps)


@functools.lru_cache(maxsize=1024)
def _has_narrow_peaks(model: Model, integrand: Integrand) -> bool:
    """Return whether `peaks` finds any at a typical state. It costs too much to ask at every
    state."""
    arrays = sums.state_arrays(integrand, roughness.typical_states(model, integrand)[0])
    return bool(peaks.search(integrand, *arrays, chance=_GRID_GAP).missed.any())


def _add_peaks(survey: Survey, state: int, state_peaks: peaks.Peaks) -> None:
    """Add the peaks of the state of this index to the survey. The lines may have met the same
    ones."""
    in_peaks = np.split(_SAFETY_FACTOR * state_peaks.missed, 2)
    for missed, part in zip((survey.missed, survey.missed_magnitude), in_peaks, strict=True):
        missed[state] = np.maximum(missed[state], part)
    _, is_pole = np.split(state_peaks.is_pole, 2)
    survey.faults[state] = np.maximum(survey.faults[state], Fault.POLE * is_pole)


def survey(
    model: Model, integrand: Integrand, states: sums.States, count: int, effort: Effort
) -> Survey:
    """Return what `count` points in each scramble could miss, and why any entry has no mean."""
    loadings, state_values = sums.state_arrays(integrand, states)
    chance = _SURE_HITS / (points.SCRAMBLES * count)
    state_size = 4 * effort.line_count(integrand) * effort.max_steps * rays.entry_count(integrand)
    length = max(_MAX_NUMBERS_AT_ONCE // state_size, 1)
    chunks = [slice(first, first + length) for first in range(0, len(loadings), length)]
    with np.errstate(all="ignore"):
        parts = [
            _survey_lines(integrand, loadings[x], state_values[x], chance, effort) for x in chunks
        ]
        whole = Survey(*map(np.concatenate, zip(*parts, strict=True)))
        if _has_narrow_peaks(model, integrand):
            for i in range(len(loadings)):
                arrays = loadings[i, None], state_values[i, None]
                _add_peaks(whole, i, peaks.search(integrand, *arrays, chance))
    return whole


def suits_a_grid(model: Model, integrand: Integrand, state: sums.States) -> bool:
    """Return whether the integrand has a mean, and no peak that a grid's nodes could miss."""
    if survey(model, integrand, state, round(1 / _GRID_GAP), QUICK_EFFORT).faults.any():
        return False
    with np.errstate(all="ignore"):
        if _has_narrow_peaks(model, integrand):
            return False
        profiles = rays.profiles(integrand, *sums.state_arrays(integrand, state), QUICK_EFFORT)
    lines = _LineAnalysis(profiles, QUICK_EFFORT.line_count(integrand), _GRID_GAP, spread=1)
    axes = QUICK_EFFORT.axis_count(integrand)
    heights, _ = np.split(lines.narrow_height()[:, :axes], 2)
    _, mean_magnitudes = np.split(lines.mean()[:, :axes], 2)
    return bool((heights.max(axis=1) <= _MAX_GRID_PEAK * mean_magnitudes.max(axis=1)).all())


def refusal(line: str, fault: int, is_squared: bool = False) -> ValueError:
    """Return the error to raise for the line of this name, if it or its square has this fault."""
    if fault >= Fault.NO_VALUE:
        return ValueError(
            f"the line {line} has no mean: it is NaN or infinite for some samples. Look, in it and "
            "in the lines that it reads, for a log or root of a negative number, or a division by 0"
        )
    cause = "near a pole" if fault == Fault.POLE else "in the tail of a field or a draw"
    return ValueError(
        f"the line {line} has no {'variance' if is_squared else 'mean'} that samples can find: it "
        f"grows too fast {cause}. Bound it, as with min and max, or add a small number to a divisor"
    )
