"""Paths of the diffusion limit, by Runge and Kutta's steps, each with its noise as a steady force.

Steps come in pairs, at times that do not depend on what is recorded. A *shadow* takes each pair as
one step with the same noise, and its distance from the path estimates the steps' error.
"""

import math

import numpy as np

from sgdlimit.engines.diffusion.clock import Clock, Pair, Rates, along, slopes
from sgdlimit.engines.protocol import Moves, Paths, Setup
from sgdlimit.engines.stops import CHECK, RECORD, Stops, peaks_of_states
from sgdlimit.kernels import random
from sgdlimit.kernels.lanes import from_lanes, to_lanes
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory.noise.diffusion import DiffusionLimit
from sgdlimit.theory.solving.paths import OVERSHOOT

_SAMPLES = 4  # Each step draws so many samples, which give two noises.
_NEWEST_SHARE = 1 / 4  # The weight of a step's noises, in the running mean of their squares.
_RESOLVED_SHARE = 1 / 4  # A path is smooth over this share of a step, where SGD is not.


class DiffusionRuns(Paths):
    def __init__(self, setup: Setup) -> None:
        self._diffusion = diffusion = DiffusionLimit(setup.model, setup.starts[0])
        self._layout, self._dt = setup.layout, setup.model.dt(setup.d)
        self._runs = len(setup.streams)
        self._clock = Clock(setup, diffusion)
        self.stride = max(1, round(self._clock.longest / 2 / self._dt))
        first = np.transpose([diffusion.state(start) for start in setup.starts])
        self._state = np.array(np.broadcast_to(first, (len(first), self._runs)))
        self._shadow = self._state.copy()
        self._generators = to_lanes(random.generator_states(setup.streams))
        self._errors = np.zeros(self._runs)
        # Σ's diagonal, as estimated from the noises of the latest steps.
        self._variances = np.zeros((self._layout.size, self._runs))
        self._is_checked, self._last_check = setup.is_checked, 0
        self._step = 0  # The step of SGD at which the runs are now seen.
        # The times of the present pair. The state is that at its end.
        self._begin = self._end = 0.0
        # For each of its steps: the state that it began at, its four slopes, and a second noise.
        self._pair = np.zeros((2, 6, *self._state.shape))

    @property
    def reach(self) -> int:
        return math.floor(self._end / self._dt)

    def _forced(self, pair: Pair, force: Array | float) -> Rates:
        return lambda state, t: self._diffusion.rates(state, pair.stretch.inside(t)) + force

    def _take_step(self, pair: Pair, number: int) -> Array:
        """The first or the second of the pair. Returns its noise, as a force."""
        diffusion, h = self._diffusion, pair.step
        t = pair.begin + number * h
        drawn = from_lanes(
            random.normals(self._generators, _SAMPLES * diffusion.normal_count), self._runs
        )
        psi = self._forced(pair, pair.correction)(self._state, t)
        # Σ is taken halfway along the drift, which the step's own noise has no part in.
        normals = drawn.T.reshape(-1, _SAMPLES, self._runs)
        one, other = diffusion.noises(self._state + h / 2 * psi, normals, t + h / 2)
        if self._is_checked:
            squares = (self._flat(one) ** 2 + self._flat(other) ** 2).T / 2
            self._variances += (squares - self._variances) * (_NEWEST_SHARE if t else 1)
        scale = math.sqrt(self._dt * h / 2)
        force: Array = (one + other) * (scale / h)
        four = slopes(self._forced(pair, force + pair.correction), self._state, psi + force, t, h)
        self._pair[number] = self._state, *four, (one - other) * scale
        self._state = along(self._state, four, h)
        return force

    def extend(self) -> None:
        with np.errstate(all="ignore"):
            pair = self._clock.next_pair(self._end)
            force = (self._take_step(pair, 0) + self._take_step(pair, 1)) / 2
            rates = self._forced(pair, force + pair.shadow_correction)
            first, length = rates(self._shadow, pair.begin), 2 * pair.step
            four = slopes(rates, self._shadow, first, pair.begin, length)
            self._shadow = along(self._shadow, four, length)
            totals = self._diffusion.entries.totals((self._state - self._shadow).T)
        gaps = np.abs(totals).max(axis=1)
        self._errors = np.maximum(self._errors, np.where(np.isnan(gaps), np.inf, gaps))
        self._begin, self._end = pair.begin, pair.end

    def _inside_pair(self, steps: Array) -> tuple[Array, Array]:
        """Each run's state at its own step of SGD, and the second noise of the step that it is in.

        That noise gives the spread of a Brownian bridge.
        """
        if self._end == 0:
            return self._state, self._pair[0, -1]
        h = (self._end - self._begin) / 2
        place = np.clip((steps * self._dt - self._begin) / h, 0, 2)
        share = np.where(place < 1, place, place - 1)
        state, *four, second_noise = np.where(place < 1, *self._pair)
        bridge = np.sqrt(share * (1 - share)) * second_noise
        return along(state, four, h, share) + bridge, second_noise

    def _flat(self, states: Array) -> Array:
        """States in the order of the `Layout`, from the theory's entries along the first axis."""
        entries, by_run = self._diffusion.entries, np.moveaxis(states, 0, -1)
        blocks = entries.unpack(by_run)
        if "Q_band" in self._layout.shapes:
            blocks |= entries.unpack_bands(by_run)
        return self._layout.pack(blocks)

    def states_at(self, steps: Array) -> Array:
        with np.errstate(all="ignore"):
            return self._flat(self._inside_pair(steps)[0])

    def moves_at(self, steps: Array) -> Moves:
        h = (self._end - self._begin) / 2
        with np.errstate(all="ignore"):
            state, noise = self._inside_pair(steps)
            psi = self._diffusion.rates(state, self._begin + h)
            return Moves(self._flat(state + h * psi), self._flat(state + noise), h / self._dt)

    def advance(self, gaps: Array, step_times: Array) -> Array:
        states = []
        with np.errstate(all="ignore"):
            for gap in gaps.tolist():
                self._step += gap
                while self.reach < self._step:
                    self.extend()
                states.append(self._inside_pair(np.array(self._step))[0])
            return self._flat(np.stack(states, axis=-1))

    def visit(self, stops: Stops, step_times: Array) -> tuple[Array, Array]:
        """A check adds how far SGD's own path would rise between the times that are resolved."""
        if not stops.count_of(CHECK):
            return super().visit(stops, step_times)
        states, rises = np.zeros((2, self._runs, len(stops.gaps), self._layout.size))
        for stop, (gap, action) in enumerate(zip(stops.gaps, stops.actions, strict=True)):
            states[:, stop] = self.advance(np.array([gap]), step_times)[:, 0]
            if action == CHECK:
                since_check, self._last_check = (
                    (self._step - self._last_check) * self._dt,
                    self._step,
                )
                unresolved = max(since_check, _RESOLVED_SHARE * (self._end - self._begin) / 2)
                missed = OVERSHOOT * (math.sqrt(unresolved) - math.sqrt(self._dt))
                rises[:, stop] = missed * np.sqrt(self._dt * self._variances.T)
        peaks = np.maximum(*(peaks_of_states(states + each, stops) for each in (rises, -rises)))
        return states[:, stops.actions == RECORD], peaks

    def skip(self, steps: int, step_times: Array) -> None:
        self.advance(np.array([steps]), step_times)

    def step_errors(self) -> Array:
        return self._errors

    def save(self) -> Arrays:
        return {
            "state": self._state.T,
            "shadow": self._shadow.T,
            "pair": np.moveaxis(self._pair, -1, 0).copy(),
            "errors": self._errors,
            "variances": self._variances.T.copy(),
            "generator": from_lanes(self._generators, self._runs),
            "step": np.tile([self._step, self._last_check], (self._runs, 1)),
            "times": np.tile([self._begin, self._end], (self._runs, 1)),
            "clock": np.tile(self._clock.save(), (self._runs, 1)),
        }

    def load(self, saved: Arrays) -> None:
        self._state, self._shadow = saved["state"].T, saved["shadow"].T
        self._pair[...] = np.moveaxis(saved["pair"], 0, -1)
        self._errors, self._generators = saved["errors"], to_lanes(saved["generator"])
        self._variances[...] = saved["variances"].T
        self._step, self._last_check = saved["step"][0].tolist()
        self._begin, self._end = saved["times"][0].tolist()
        self._clock.load(saved["clock"][0])
