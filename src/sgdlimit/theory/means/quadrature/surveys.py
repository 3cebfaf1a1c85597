"""What an integrand's points could have missed, and whether it has a mean at all.

The spread of the sets of points shows only the error in what they hit. `rays` also shows what is
too rare to be hit. The *unseen* part of a mean is the part that lies in such places, and that the
integrand around them does not suggest: a narrow bump, the tip of a singularity, or a rare event.
"""

import enum
import functools
import math
from typing import NamedTuple

import numpy as np

from sgdlimit.problem.model import Model
from sgdlimit.problem.state import Array
from sgdlimit.theory.means.quadrature import pockets, points, rays, roughness, sums
from sgdlimit.theory.means.quadrature.integrand import Integrand
from sgdlimit.theory.means.quadrature.rays import Effort, Profiles

_THOROUGH = Effort(most_axes=64, aimed_lines=12, other_lines=40, most_steps=1024)
QUICK = Effort(most_axes=12, aimed_lines=2, other_lines=3, most_steps=512)  # For each record.
_HITS = 5  # A region in which so many points are due is missed less than once in a hundred.
_MARGIN = 1.5
# A tail may go on changing by `_SLACK` times its change since it was `_INNER` times as likely.
_SLACK, _INNER = 2, 30
_NEGLIGIBLE = 1e-9  # A chance of having no value, or a pole's share of a mean.
_NO_DECAY = 0.75  # A ratio of masses, from one scale to the next, at which they are not summable.
_POLE_SCALES = np.array([0, 1e-12, 1e-9, 1e-7, 1e-5])  # Steps of a ray.
_LEAST_JUMP = 1e-6  # As a share of the value. Less may come of the slope, or of rounding.
_TAIL_POSITIONS = rays.END - np.arange(4.0)[::-1]
_KEYS = 2**40  # Coordinates from 0 to 1 are searched as whole numbers up to this.
_GRID_GAP = 4e-3  # The chance of falling between two nodes of a grid.
_SMALL_PEAK = 0.05  # Over the mean magnitude. A kink rises less within that gap.
_NUMBERS_AT_ONCE = 2**22


class Fault(enum.IntEnum):
    NONE = 0
    TAIL = 1
    POLE = 2
    NO_VALUE = 3  # For some samples.
    NEVER_A_VALUE = 4


class Survey(NamedTuple):
    """Each array is over (state, entry), for the entries of the formulas and then of any dw."""

    unseen: Array
    unseen_magnitude: Array  # See `rays.Profiles`.
    faults: Array
    rare_jump: Array  # What the largest jump would add, if it became too rare to be hit.


def thorough(integrand: Integrand) -> Effort:
    """Return the effort for where few surveys are needed, unless that takes too much memory."""
    return _THOROUGH if rays.entry_count(integrand) <= 32 else QUICK


def _density(position: Array) -> Array:
    return np.asarray(np.exp(-position * position / 2) / math.sqrt(2 * math.pi))


class _Interpolator:
    """Interpolates along every line, in a coordinate that rises from 0 to 1 on each."""

    def __init__(self, line: Array, coordinate: Array) -> None:
        self._keys = self._key(line, coordinate)

    @staticmethod
    def _key(line: Array, coordinate: Array) -> Array:
        return np.asarray(2 * _KEYS * line + (coordinate * _KEYS).astype(np.int64))

    def __call__(self, values: Array, line: Array, coordinate: Array) -> Array:
        keys = self._key(line, coordinate)
        above = self._keys.searchsorted(keys).clip(1, len(self._keys) - 1)
        low, high = self._keys[above - 1], self._keys[above]
        share = ((keys - low) / np.maximum(high - low, 1)).clip(0, 1)
        return np.asarray((1 - share) * values[:, above - 1] + share * values[:, above])


class _Lines:
    """The profiles of some lines. Its methods return arrays over (column, line).

    The points are drawn with the standard deviation `spread`, and may miss a region that each has
    this `chance` of hitting.
    """

    def __init__(
        self, profiles: Profiles, lines_a_state: int, chance: float, spread: float
    ) -> None:
        from scipy.special import ndtr

        self._lines_a_state = lines_a_state
        self._line, self._position, self._raw = profiles
        self._values = np.where(np.isfinite(self._raw), self._raw, 0)
        self._numbers = np.arange(self._line[-1] + 1)
        self._firsts = self._line.searchsorted(self._numbers)
        self._steps = np.diff(self._position, append=-rays.END).clip(0)  # To the line's next point.
        self._density = _density(self._position)
        self._masses = (self._steps + np.roll(self._steps, 1)) / 2 * self._density
        self._magnitudes = slice(len(self._raw) // 2, None)
        self._chance, self._quantile = chance, ndtr(self._position / spread)
        self._at = _Interpolator(self._line, self._quantile)
        self._in_tail = np.abs(self._quantile - 0.5) > 0.5 - chance

    def _summed(self, terms: Array, indices: Array) -> Array:
        """Add up terms that belong to the points with these indices."""
        lines, count = self._line[indices], len(self._numbers)
        return np.array([np.bincount(lines, row, count) for row in terms], float)

    def _largest(self, terms: Array, indices: Array) -> Array:
        """Take the largest of terms that belong to the points with these indices, or 0."""
        largest = np.zeros((len(terms), len(self._numbers)))
        for into, row in zip(largest, terms, strict=True):
            np.maximum.at(into, self._line[indices], row)
        return largest

    def _narrow_excess(self) -> tuple[Array, Array]:
        """Return how far some points' values lie outside those a little way off on either side, and
        those points' indices."""
        is_short = np.diff(self._quantile, append=0) < self._chance
        near = np.flatnonzero((is_short | np.roll(is_short, 1)) & ~self._in_tail)
        values, line, quantile = self._values[:, near], self._line[near], self._quantile[near]
        around = [self._at(self._values, line, quantile + x * self._chance) for x in (-1, 1)]
        return np.abs(values - values.clip(np.minimum(*around), np.maximum(*around))), near

    def narrow_mass(self) -> Array:
        excess, near = self._narrow_excess()
        return self._summed(excess * self._masses[near], near)

    def narrow_height(self) -> Array:
        return self._largest(*self._narrow_excess())

    def total(self) -> Array:
        return np.asarray(np.add.reduceat(self._values * self._masses, self._firsts, axis=1))

    def tail_mass(self) -> Array:
        """Return the part of the mean in the tails that their inner edges do not suggest."""
        line, values, quantile, at = self._line, self._values, self._quantile, self._at
        # Tail 2n is the lower one of line n, and tail 2n + 1 its upper one.
        far, its_line = np.flatnonzero(self._in_tail), self._numbers.repeat(2)
        edge, inner = (
            at(values, its_line, np.tile([x, 1 - x], len(self._numbers)))
            for x in (self._chance, _INNER * self._chance)
        )
        tail = 2 * line[far] + (quantile[far] > 0.5)
        excess = np.abs(values[:, far] - edge[:, tail]) - _SLACK * np.abs(edge - inner)[:, tail]
        return self._summed(excess.clip(0) * self._masses[far], far)

    def largest_jump(self) -> Array:
        near = np.flatnonzero((self._steps > 0) & (self._steps < _POLE_SCALES[1]))
        jumps = np.abs(self._values[:, near + 1] - self._values[:, near])
        jumps *= jumps > _LEAST_JUMP * np.abs(self._values[:, near])
        return self._largest(jumps, near)

    def chance_of_no_value(self) -> Array:
        is_bad = ~np.isfinite(self._raw[self._magnitudes])
        some = np.flatnonzero(is_bad.any(axis=0))
        return self._summed(is_bad[:, some] * self._masses[some], some)

    def has_pole(self) -> Array:
        """Whether the shortest steps, which close in on a point, hold as much as longer ones."""
        near = np.flatnonzero((self._steps > 0) & (self._steps < _POLE_SCALES[-1]))
        sizes = self._values[self._magnitudes]
        masses = np.minimum(sizes[:, near], sizes[:, near + 1])
        masses *= self._steps[near] * self._density[near]
        scale = _POLE_SCALES.searchsorted(self._steps[near]) - 1
        shortest, short, long = (
            self._largest(masses[:, scale == x], near[scale == x]) for x in (0, 1, 3)
        )
        return np.asarray(shortest > np.maximum(_NO_DECAY * np.maximum(short, long), _NEGLIGIBLE))

    def has_heavy_tail(self) -> Array:
        """Whether the integrand times the density has not begun to fall by the end of a line."""
        at = _Interpolator(self._line, self._position / (2 * rays.END) + 0.5)
        positions = np.tile(np.outer([-1, 1], _TAIL_POSITIONS).ravel(), len(self._numbers))
        lines = self._numbers.repeat(2 * len(_TAIL_POSITIONS))
        weighted = np.nan_to_num(self._raw[self._magnitudes] * self._density, posinf=1e300)
        masses = at(weighted, lines, positions / (2 * rays.END) + 0.5)
        masses = masses.reshape(len(masses), -1, 2, len(_TAIL_POSITIONS))
        never_falls = (masses[..., 1:] >= _NO_DECAY * masses[..., :-1]).all(axis=-1)
        totals = self.total()[self._magnitudes]
        # A slanting line may end just as it reaches an event that another line passes through.
        largest = totals.reshape(len(totals), -1, self._lines_a_state).max(axis=-1)
        least = np.maximum(1e-3 * largest, 10 * _NEGLIGIBLE).repeat(self._lines_a_state, axis=1)
        return np.asarray((never_falls & (masses[..., -1] > least[..., None])).any(axis=-1))


def _survey(
    integrand: Integrand, loadings: Array, given: Array, count: int, effort: Effort
) -> Survey:
    def by_state(values: Array) -> Array:
        return values.reshape(len(values), len(loadings), -1).swapaxes(0, 1)

    profiles, axes = rays.profiles(integrand, loadings, given, effort), effort.axes(integrand)
    spread = math.sqrt(points.widened_variance(integrand.dimensions))
    chance = _HITS / (points.SCRAMBLES * count)
    lines = _Lines(profiles, effort.lines(integrand), chance, spread)
    narrow, tails = by_state(lines.narrow_mass()), by_state(lines.tail_mass())
    # Most lines cross the same narrow features, but each axis has tails of its own.
    of_axes = tails[..., :axes].sum(axis=-1) * integrand.dimensions / axes
    unseen = _MARGIN * (narrow.max(axis=-1) + np.maximum(of_axes, tails.max(axis=-1)))
    # A jump that no axis meets bounds a corner, which may be as likely as anything that is missed.
    jumps = by_state(lines.largest_jump())
    unseen += chance * jumps.max(axis=-1) * ~jumps[..., :axes].any(axis=-1)
    no_value = by_state(lines.chance_of_no_value())
    has_fault = {
        Fault.NEVER_A_VALUE: no_value.min(axis=-1) > 0.99,
        Fault.NO_VALUE: no_value.max(axis=-1) > _NEGLIGIBLE,
        Fault.POLE: by_state(lines.has_pole()).any(axis=-1),
        Fault.TAIL: by_state(lines.has_heavy_tail()).any(axis=-1),
    }
    signed, magnitudes = np.split(unseen, 2, axis=1)
    faults = np.select(list(has_fault.values()), list(has_fault))
    return Survey(signed, magnitudes, faults, chance * np.split(jumps.max(axis=-1), 2, axis=1)[0])


@functools.lru_cache(maxsize=1024)
def _has_pockets(model: Model, integrand: Integrand) -> bool:
    """Return whether a typical state has a peak in a pocket. That is too dear to ask at each."""
    state = sums.state_arrays(integrand, roughness.typical_states(model, integrand)[0])
    return bool(pockets.search(integrand, *state, chance=_GRID_GAP).unseen.any())


def _add_pockets(survey: Survey, number: int, peaks: pockets.Peaks) -> None:
    """Add one state's peaks to the survey. The lines may have met the same ones."""
    for known, peak in zip(survey[:2], np.split(_MARGIN * peaks.unseen, 2), strict=True):
        known[number] = np.maximum(known[number], peak)
    is_pole = np.split(peaks.is_pole, 2)[1]
    survey.faults[number] = np.maximum(survey.faults[number], Fault.POLE * is_pole)


def survey(
    model: Model, integrand: Integrand, states: sums.States, count: int, effort: Effort
) -> Survey:
    """Return what `count` points in each set could miss, and why any entry has no mean."""
    loadings, given = sums.state_arrays(integrand, states)
    numbers = 4 * effort.lines(integrand) * effort.most_steps * rays.entry_count(integrand)
    at_once = max(_NUMBERS_AT_ONCE // numbers, 1)
    with np.errstate(all="ignore"):
        parts = [
            _survey(integrand, loadings[i : i + at_once], given[i : i + at_once], count, effort)
            for i in range(0, len(given), at_once)
        ]
        whole = Survey(*map(np.concatenate, zip(*parts, strict=True)))
        for i in range(len(given) if _has_pockets(model, integrand) else 0):
            state, chance = (loadings[i, None], given[i, None]), _HITS / (points.SCRAMBLES * count)
            _add_pockets(whole, i, pockets.search(integrand, *state, chance))
    return whole


def suits_a_grid(model: Model, integrand: Integrand, state: sums.States) -> bool:
    """Return whether the integrand has a mean, and no peak that a grid's nodes could miss."""
    if survey(model, integrand, state, round(1 / _GRID_GAP), QUICK).faults.any():
        return False
    with np.errstate(all="ignore"):
        if _has_pockets(model, integrand):
            return False
        profiles = rays.profiles(integrand, *sums.state_arrays(integrand, state), QUICK)
    lines, axes = _Lines(profiles, QUICK.lines(integrand), _GRID_GAP, 1), QUICK.axes(integrand)
    heights, totals = (np.split(x[:, :axes], 2) for x in (lines.narrow_height(), lines.total()))
    return bool((heights[0].max(axis=1) <= _SMALL_PEAK * totals[1].max(axis=1)).all())


def refusal(line: str, fault: int, is_squared: bool = False) -> ValueError:
    """Return the error for a line that has this fault."""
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
