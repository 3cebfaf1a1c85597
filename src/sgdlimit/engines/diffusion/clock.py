"""The times of the diffusion's steps, which all runs of one model, start and dimension share.

The times must not depend on any run's noise. So they are chosen along a *pilot*, which is the
solution of the ODE dΩ/dt = ψ from the shared start. Steps come in pairs, and a pair is halved until
one Runge-Kutta step across it would take the pilot to nearly the same state as the two do. No step
crosses the end of an *interval* in which the schedule is smooth. Steps are short enough to be
stable at the start, and, if ψ reads the time, where each interval begins.

A step's noise is that of a few samples, so only the sum over many steps is normal. Any interval
may bring far more noise than the ones before it, and so each has many steps and begins with short
ones.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from sgdlimit.engines.protocol import USUAL_DIFFUSION_STEP, Setup
from sgdlimit.problem import starts
from sgdlimit.problem.model import Model
from sgdlimit.problem.schedules import Interval
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array
from sgdlimit.theory.drift.psi import TOLERANCES
from sgdlimit.theory.noise.diffusion import DiffusionLimit
from sgdlimit.theory.solving import refinement
from sgdlimit.theory.solving.budget import MAX_STEPS

_FIRST_STEP_SHARE = 1 / 32  # An interval's first step is at most this share of the longest.
# A step is at most this share of its interval. One that is longer than the first is also at most
# this share of the time since the interval began.
_MAX_SHARE_OF_TIME = 1 / 16
_STABILITY_LIMIT = 0.75  # The most that a step times the largest eigenvalue of ψ's Jacobian may be.
# The pilot's error in a unit of time, as a share of the size √(δt/batch) of SGD's own noise.
_PILOT_TOLERANCE = 0.01
_MAX_HALVINGS = 30  # Of one pair.
_MAX_SHORT_PAIRS = 100  # In a row.
# A pilot that grows by this many times its size in two stable steps is about to diverge. Its steps
# would shrink without end on the way, so it is dropped sooner than `Drift.has_diverged` would say.
_RUNAWAY_GROWTH = 100

Rates: TypeAlias = Callable[[Array, float], Array]  # The states' rates, from them and the time.


class Pair(NamedTuple):
    """Two equal steps, inside one interval of the schedule."""

    begin: float
    end: float
    interval: Interval
    # Where ψ is a mean over sampled points, this is what more points add to it along the pilot. The
    # second takes half of them, so it is about as far from the first as that is from the truth.
    # It goes to each run's *shadow*, a less accurate copy whose distance shows the run's error.
    correction: Array | float = 0.0
    shadow_correction: Array | float = 0.0

    @property
    def step(self) -> float:
        return (self.end - self.begin) / 2

    @property
    def times(self) -> Array:
        """The pair's two ends, moved just inside its interval if they are on that one's edge."""
        return np.array([self.interval.inside(self.begin), self.interval.inside(self.end)])


def runge_kutta_slopes(
    rates: Rates, state: Array, first_slope: Array, t: float, h: float
) -> list[Array]:
    """Return the four slopes of a step of the length h from the time t. The first is given."""
    slopes = [first_slope]
    for share in 0.5, 0.5, 1:
        slopes.append(rates(state + share * h * slopes[-1], t + share * h))
    return slopes


def state_in_step(state: Array, slopes: list[Array], h: float, share: Array | float = 1) -> Array:
    """Return the state after this share of a step, by the cubic that goes with its four slopes."""
    square, cube = share**2, 2 * share**3 / 3
    first, second, third, fourth = slopes
    mean = (share - 1.5 * square + cube) * first + (square - cube) * (second + third)
    return np.asarray(state + h * (mean + (cube - square / 2) * fourth))


def runge_kutta_step(rates: Rates, state: Array, first_slope: Array, t: float, h: float) -> Array:
    return state_in_step(state, runge_kutta_slopes(rates, state, first_slope, t, h), h)


def _stable_step(fastest_rate: float) -> float:
    """Return the longest power of 2 that is stable at this size of the largest eigenvalue, and that
    is not above the usual step."""
    rate = max(fastest_rate, _STABILITY_LIMIT / USUAL_DIFFUSION_STEP)
    return float(2.0 ** math.floor(math.log2(_STABILITY_LIMIT / rate)))


def _typical_start(model: Model, start: Overlaps) -> Overlaps:
    """Return the start "fixed" with this start's teachers. It also takes this start's values of any
    variables for which it has none of its own, such as those that are drawn at random."""
    fixed = starts.Start("fixed", P=start.P)
    own = starts.variable_shapes(fixed, model).keys() - starts.drawn_variables(fixed, model)
    others = {name: values for name, values in start.variables.items() if name not in own}
    return starts.resolve(starts.with_variables(fixed, others), model)


class Clock:
    """Chooses one pair of steps after another. No step is longer than `longest`.

    A user's `diffusion_step` takes the place of that, and the pilot then shortens no step.
    """

    def __init__(self, setup: Setup, diffusion: DiffusionLimit, start: Overlaps) -> None:
        model = setup.model
        self._diffusion, self._drift = diffusion, diffusion.drift
        self._users_step = setup.diffusion_step
        self._intervals: list[Interval] = []
        self._short_pairs = 0
        self._pilot = diffusion.state(start)[:, None]  # Over (entry, 1). It is NaN once dropped.
        noise = math.sqrt(model.dt(setup.d) / model.batch)
        self._tolerance = max(_PILOT_TOLERANCE * noise, 10 * TOLERANCES[self._drift.accuracy])
        # The start may lie where ψ changes unusually slowly, so a typical state counts too.
        fixed_start = _typical_start(model, start)
        rate = max(diffusion.fastest_rate(diffusion.state(at), 0) for at in (start, fixed_start))
        if not math.isfinite(rate):
            raise ValueError("ψ is not finite at the start: σ or a rate overflows there")
        self.longest = self._users_step or _stable_step(rate)
        self._stable_step = self.longest  # The longest stable step in the present interval.
        self._accurate_step = math.inf  # The longest step that the last pair's error allows.

    def next_pair(self, t: float) -> Pair:
        """Return the pair that begins at `t`, where the last one ended. Raise a ValueError if ψ
        has a jump or a narrow pulse there, which long steps cannot follow."""
        diffusion, drift = self._diffusion, self._drift
        interval = self._interval_at(t)
        has_pilot = not self._users_step and not drift.has_diverged(self._pilot[:, 0])
        if has_pilot and t == interval.begin and drift.reads_time:
            rates = [
                diffusion.fastest_rate(self._pilot[:, 0], interval.inside(at)) for at in interval
            ]
            self._stable_step = min(self.longest, _stable_step(min(max(rates), 1e12)))
        h = max(_MAX_SHARE_OF_TIME * (t - interval.begin), _FIRST_STEP_SHARE * self.longest)
        h = min(h, _MAX_SHARE_OF_TIME * (interval.end - interval.begin))
        h = min(h, self._stable_step, self._accurate_step)
        pair = Pair(t, min(t + 2 * h, interval.end), interval)
        before = self._pilot
        diffusion.refuse_jumps(before[:, 0], pair.times)
        if has_pilot:
            pair = self._shorten_and_follow(pair)
        elif self._users_step and (drift.switches or drift.is_sampled):
            # Only a ψ that may change abruptly, or that is sampled, still needs the pilot's state.
            self._pilot, _ = self._pilot_after(pair)
        self._count_short_pairs(pair)
        diffusion.refuse_pulses(np.hstack([before, self._pilot]), pair.times)
        return self._with_corrections(pair, (before + self._pilot)[:, 0] / 2)

    def _interval_at(self, t: float) -> Interval:
        if not self._intervals or self._intervals[-1].end <= t:
            self._intervals = self._drift.smooth_intervals(t * (1 + 1e-9))
        ends = [interval.end for interval in self._intervals]
        return self._intervals[np.searchsorted(ends, t, "right")]

    def _pilot_after(self, pair: Pair) -> tuple[Array, float]:
        """Return the pilot's state after the pair, and its error over the error that is allowed."""

        def rates(state: Array, t: float) -> Array:
            return self._diffusion.rates(state, pair.interval.inside(t))

        state, t, h = self._pilot, pair.begin, pair.step
        psi = rates(state, t)
        in_one_step = runge_kutta_step(rates, state, psi, t, 2 * h)
        middle = runge_kutta_step(rates, state, psi, t, h)
        end = runge_kutta_step(rates, middle, rates(middle, t + h), t + h, h)
        allowed = self._tolerance * 2 * h + 1e-14  # The second term is for rounding.
        return end, np.abs(end - in_one_step).max() / allowed / max(np.abs(state).max(), 1)

    def _shorten_and_follow(self, first_try: Pair) -> Pair:
        """Halve the pair until the pilot's error is small enough, move the pilot through it, and
        return it. If the pilot is diverging, drop it for good and return the first try."""
        pair = first_try
        for _ in range(_MAX_HALVINGS):
            pilot, error = self._pilot_after(pair)
            if error <= 1:
                break
            pair = pair._replace(end=pair.begin + pair.step)
        growth = np.abs(pilot).max() / max(np.abs(self._pilot).max(), 1) - 1
        if not error <= 1 or growth * self._stable_step > _RUNAWAY_GROWTH * pair.step:
            self._pilot, self._accurate_step = np.full_like(pilot, np.nan), math.inf
            return first_try
        if pair.end < pair.interval.end:
            # The error in a unit of time goes as the step to the 4th. The next step stays a little
            # below what that allows, and at most doubles.
            self._accurate_step = pair.step * min(0.85 * max(error, 1e-9) ** -0.25, 2)
        self._pilot = pilot
        return pair

    def _count_short_pairs(self, pair: Pair) -> None:
        """Refuse steps that have long been too short for a unit of time to be affordable."""
        is_chosen = not self._users_step and pair.end < pair.interval.end
        is_short = is_chosen and pair.step * MAX_STEPS[self._drift.accuracy] < 1
        self._short_pairs = self._short_pairs + 1 if is_short else 0
        if self._short_pairs > _MAX_SHORT_PAIRS:
            raise self._diffusion.refusal(self._pilot[:, 0], pair.times[1])

    def _with_corrections(self, pair: Pair, middle_state: Array) -> Pair:
        """Return the pair with what more points add to ψ at its middle, if ψ is sampled."""
        if self._drift.has_diverged(middle_state):
            return pair
        t = pair.begin + pair.step
        correction = refinement.refined_at_state(self._drift, middle_state, t).correction
        if correction is None:
            return pair
        by_scramble = correction(t)[:, :, None]
        half = by_scramble[: len(by_scramble) // 2]
        return pair._replace(
            correction=by_scramble.mean(axis=0), shadow_correction=half.mean(axis=0)
        )

    def save(self) -> Array:
        """Return the numbers from which `load` lets the clock go on."""
        return np.append(self._pilot, [self._accurate_step, self._stable_step])

    def load(self, saved: Array) -> None:
        self._pilot = saved[:-2, None]
        self._accurate_step, self._stable_step = saved[-2:].tolist()
