"""The times of the diffusion's steps, which every run of a case shares.

They are chosen along a *pilot*, which is the ODE's solution from the case's start. Steps come in
pairs, and a pair is shortened until one step across it would take the pilot nearly as far.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from sgdlimit.engines.protocol import USUAL_DIFFUSION_STEP, Setup
from sgdlimit.problem import starts
from sgdlimit.problem.schedules import Interval
from sgdlimit.problem.state import Array
from sgdlimit.theory.drift.psi import TOLERANCES
from sgdlimit.theory.means import recognition
from sgdlimit.theory.noise.diffusion import DiffusionLimit
from sgdlimit.theory.solving import refinement
from sgdlimit.theory.solving.integrators import MOST_STEPS

_FIRST_SHARE = 1 / 32  # The first step is this share of the longest.
_GROWTH = 1 / 16  # A step is at most this share of the time so far.
_STRIDE = 0.75  # The most that a step times Dψ's largest eigenvalue may be.
_TOLERANCE = 0.01  # The pilot's error in a unit of time, over the size √(δt/b) of the noise.
_MOST_HALVINGS = 30
_MOST_SHORT_PAIRS = 100  # In a row.
_RUNAWAY = 100  # A pilot that grows this many times as fast as the ODE's first pace is diverging.

Rates: TypeAlias = Callable[[Array, float], Array]


class Pair(NamedTuple):
    """Two equal steps, inside one stretch of the schedule."""

    begin: float
    end: float
    stretch: Interval
    # What more points add to a sampled ψ along the pilot. Half of their sets give the shadow's,
    # which is as far from this as this is from the truth.
    correction: Array | float = 0.0
    shadow_correction: Array | float = 0.0

    @property
    def step(self) -> float:
        return (self.end - self.begin) / 2

    @property
    def times(self) -> Array:
        """Its two ends, as times inside its stretch."""
        return np.array([self.stretch.inside(self.begin), self.stretch.inside(self.end)])


def slopes(rates: Rates, state: Array, first: Array, t: float, h: float) -> list[Array]:
    """Runge and Kutta's four, of which the `first` is known."""
    found = [first]
    for share in 0.5, 0.5, 1:
        found.append(rates(state + share * h * found[-1], t + share * h))
    return found


def along(state: Array, slopes: list[Array], h: float, share: Array | float = 1) -> Array:
    """The state at this share of a step, by the cubic that goes with the four slopes."""
    square, cube = share**2, 2 * share**3 / 3
    first, second, third, fourth = slopes
    mean = (share - 1.5 * square + cube) * first + (square - cube) * (second + third)
    return np.asarray(state + h * (mean + (cube - square / 2) * fourth))


def _stable_step(rate: float) -> float:
    """A power of 2, for this size of Dψ's largest eigenvalue."""
    return float(2.0 ** math.floor(math.log2(_STRIDE / max(rate, _STRIDE / USUAL_DIFFUSION_STEP))))


class Clock:
    """A user's `diffusion_step` takes the place of the pilot's choice."""

    def __init__(self, setup: Setup, diffusion: DiffusionLimit) -> None:
        model, start = setup.model, setup.common_start or setup.starts[0]
        self._diffusion, self._given = diffusion, setup.diffusion_step
        self._stretches: list[Interval] = []
        self._short_pairs = 0
        self._pilot = diffusion.state(start)[:, None]
        self._trusted = math.inf  # The longest step that the pilot's last pair vouches for.
        noise = math.sqrt(model.dt(setup.d) / model.batch)
        self._tolerance = max(_TOLERANCE * noise, 10 * TOLERANCES[diffusion.drift.accuracy])
        fixed = starts.resolve(starts.Start("fixed", P=start.P), model)
        rate = max(diffusion.fastest_rate(diffusion.state(each), 0) for each in (start, fixed))
        if not math.isfinite(rate):
            raise ValueError("ψ is not finite at the start: σ or a rate overflows there")
        self.longest = self._given or _stable_step(rate)
        self._stable = self.longest  # The longest stable step in the present stretch.

    def _stretch_at(self, t: float) -> Interval:
        if not self._stretches or self._stretches[-1].end <= t:
            self._stretches = self._diffusion.drift.stretches(t * (1 + 1e-9))
        return self._stretches[np.searchsorted([x.end for x in self._stretches], t, "right")]

    def _pilot_through(self, pair: Pair) -> tuple[Array, float]:
        """The pilot's state after the pair, and its error over what is allowed."""

        def rates(state: Array, t: float) -> Array:
            return self._diffusion.rates(state, pair.stretch.inside(t))

        state, t, h = self._pilot, pair.begin, pair.step
        psi = rates(state, t)
        at_once = along(state, slopes(rates, state, psi, t, 2 * h), 2 * h)
        middle = along(state, slopes(rates, state, psi, t, h), h)
        end = along(middle, slopes(rates, middle, rates(middle, t + h), t + h, h), h)
        size = max(np.abs(state).max(), 1)
        return end, np.abs(end - at_once).max() / (self._tolerance * 2 * h + 1e-14) / size

    def next_pair(self, t: float) -> Pair:
        """The pair that begins at `t`, where the last one ended."""
        stretch = self._stretch_at(t)
        has_pilot = not self._given and bool(np.isfinite(self._pilot).all())
        if has_pilot and t == stretch.begin and self._diffusion.drift.reads_time:
            ends = stretch.inside(stretch.begin), stretch.inside(stretch.end)
            rates = [self._diffusion.fastest_rate(self._pilot[:, 0], time) for time in ends]
            self._stable = min(self.longest, _stable_step(min(max(rates), 1e12)))
        h = min(max(_GROWTH * t, _FIRST_SHARE * self.longest), self._stable, self._trusted)
        pair = Pair(t, min(t + 2 * h, stretch.end), stretch)
        before, diffusion = self._pilot, self._diffusion
        diffusion.refuse_jumps(before[:, 0], pair.times)
        if has_pilot:
            pair = self._vouched(pair)
        elif self._given and (
            diffusion.drift.switches or not recognition.has_factored_step(diffusion.model)
        ):
            self._pilot, _ = self._pilot_through(pair)
        self._count_short_pairs(pair)
        diffusion.refuse_pulses(np.hstack([before, self._pilot]), pair.times)
        return self._corrected(pair, (before + self._pilot)[:, 0] / 2)

    def _count_short_pairs(self, pair: Pair) -> None:
        """Refuse steps that have long been too short for a unit of time to be affordable."""
        most = MOST_STEPS[self._diffusion.drift.accuracy]
        is_short = not self._given and pair.end < pair.stretch.end and pair.step * most < 1
        self._short_pairs = (self._short_pairs + 1) * is_short
        if self._short_pairs > _MOST_SHORT_PAIRS:
            raise self._diffusion.refusal(self._pilot[:, 0], pair.times[1])

    def _corrected(self, pair: Pair, state: Array) -> Pair:
        if self._diffusion.drift.has_diverged(state):
            return pair
        t = pair.begin + pair.step
        correction = refinement.refined_at_state(self._diffusion.drift, state, t).correction
        if correction is None:
            return pair
        of_sets = correction(t)[:, :, None]
        half = of_sets[: len(of_sets) // 2]
        return pair._replace(correction=of_sets.mean(axis=0), shadow_correction=half.mean(axis=0))

    def _vouched(self, first_try: Pair) -> Pair:
        pair = first_try
        for _ in range(_MOST_HALVINGS):
            pilot, error = self._pilot_through(pair)
            if error <= 1:
                break
            pair = pair._replace(end=pair.begin + pair.step)
        growth = np.abs(pilot).max() / max(np.abs(self._pilot).max(), 1) - 1
        if not error <= 1 or growth * self._stable > _RUNAWAY * pair.step:
            self._pilot, self._trusted = np.full_like(pilot, np.nan), math.inf
            return first_try
        if pair.end < pair.stretch.end:  # The error in a unit of time grows as the step to the 4th.
            self._trusted = pair.step * min(0.85 * max(error, 1e-9) ** -0.25, 2)
        self._pilot = pilot
        return pair

    def save(self) -> Array:
        return np.append(self._pilot, [self._trusted, self._stable])

    def load(self, saved: Array) -> None:
        self._pilot, (self._trusted, self._stable) = saved[:-2, None], saved[-2:].tolist()
