"""Paths of the diffusion limit, by Runge and Kutta's steps, each with its noise as a steady force.

Steps come in pairs. A *shadow* takes each pair as one step with the same noise, and its distance
from the path estimates the steps' error. The steps begin short and lengthen, whatever is recorded.
"""

import math

import numpy as np

from sgdlimit.engines.diffusion import USUAL_STEP
from sgdlimit.engines.protocol import Runs, Setup
from sgdlimit.problem import starts
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.simd import random
from sgdlimit.simd.dealing import by_row, in_lanes
from sgdlimit.theory.diffusion import Diffusion

_SAMPLES = 4  # For each step. They give two noises.
_FIRST_SHARE = 1 / 32  # Of the longest step.
_GROWTH = 1 / 16  # A step is at most this share of the time so far.
_STRIDE = 0.75  # The most that a step times Dψ's largest eigenvalue may be.


def _longest_step(setup: Setup, diffusion: Diffusion) -> float:
    """A power of 2, from the ODE's speed at the start and at the fixed start."""
    if setup.diffusion_step:
        return setup.diffusion_step
    fixed = starts.resolve(starts.Start("fixed", P=setup.starts[0].P), setup.model)
    rate = max(
        diffusion.fastest_rate(start) for start in (setup.common_start or setup.starts[0], fixed)
    )
    if not math.isfinite(rate):
        raise ValueError("ψ is not finite at the start: σ or a rate overflows at these overlaps")
    return float(2.0 ** math.floor(math.log2(_STRIDE / max(rate, _STRIDE / USUAL_STEP))))


class DiffusionRuns(Runs):
    def __init__(self, setup: Setup) -> None:
        self._diffusion = diffusion = Diffusion(
            setup.model, setup.starts[0], setup.steps * setup.model.dt(setup.d)
        )
        self._layout, self._dt = setup.layout, setup.model.dt(setup.d)
        self._runs = len(setup.streams)
        self._longest = _longest_step(setup, diffusion)
        self.stride = max(1, round(self._longest / 2 / self._dt))
        first = np.transpose([diffusion.state(start) for start in setup.starts])
        self._state = np.array(np.broadcast_to(first, (len(first), self._runs)))
        self._shadow = self._state.copy()
        self._words = in_lanes(random.generator_states(setup.streams))
        self._errors = np.zeros(self._runs)
        self._errors_seen = [self._errors]  # At each gap of the last `advance`.
        self._step = 0  # Of SGD, at which the runs are now seen.
        self._begin = self._end = 0.0  # Of the present pair. The state is that at its end.
        # For each of its steps: the state that it began at, its four slopes, and a second noise.
        self._pair = np.zeros((2, 6, *self._state.shape))

    def _slopes(self, state: Array, first: Array, force: Array, t: float, h: float) -> list[Array]:
        """Runge and Kutta's four, from ψ at the step's start."""
        slopes = [first + force]
        for share in 0.5, 0.5, 1:
            ahead = state + share * h * slopes[-1]
            slopes.append(self._diffusion.rates(ahead, t + share * h) + force)
        return slopes

    def _take_pair(self) -> None:
        diffusion, t = self._diffusion, self._end
        h = min(max(_GROWTH * t, _FIRST_SHARE * self._longest), self._longest)
        forces = []
        for number, now in enumerate([t, t + h]):
            drawn = by_row(
                random.normals(self._words, _SAMPLES * diffusion.normal_count), self._runs
            )
            psi = diffusion.rates(self._state, now)
            # Σ is taken halfway along the drift, which the step's own noise has no part in.
            normals = drawn.T.reshape(-1, _SAMPLES, self._runs)
            one, other = diffusion.noises(self._state + h / 2 * psi, normals, now + h / 2)
            scale = math.sqrt(self._dt * h / 2)
            forces.append((one + other) * (scale / h))
            slopes = self._slopes(self._state, psi, forces[-1], now, h)
            self._pair[number] = self._state, *slopes, (one - other) * scale
            self._state = _along(self._state, slopes, h, 1)
        psi = diffusion.rates(self._shadow, t)
        slopes = self._slopes(self._shadow, psi, (forces[0] + forces[1]) / 2, t, 2 * h)
        self._shadow = _along(self._shadow, slopes, 2 * h, 1)
        gaps = np.abs(diffusion.entries.totals((self._state - self._shadow).T)).max(axis=1)
        self._errors = np.maximum(self._errors, np.where(np.isnan(gaps), np.inf, gaps))
        self._begin, self._end = t, t + 2 * h

    def _at(self, t: float) -> Array:
        """Inside a step, the second noise gives the spread of a Brownian bridge."""
        while self._end < t:
            self._take_pair()
        if t == self._end:
            return self._state
        h = (self._end - self._begin) / 2
        number = min(int((t - self._begin) / h), 1)
        share = min(max((t - self._begin) / h - number, 0), 1)
        state, *slopes, second_noise = self._pair[number]
        return np.asarray(
            _along(state, slopes, h, share) + math.sqrt(share * (1 - share)) * second_noise
        )

    def advance(self, gaps: Array, factors: Array) -> Array:
        entries, states, self._errors_seen = self._diffusion.entries, [], []
        with np.errstate(all="ignore"):
            for gap in gaps.tolist():
                self._step += gap
                states.append(self._at(self._step * self._dt))
                self._errors_seen.append(self._errors)
            by_run = np.transpose(states, (2, 0, 1))
            blocks = entries.unpack(by_run)
            if "Q_band" in self._layout.shapes:
                blocks |= entries.unpack_bands(by_run)
        return self._layout.pack(blocks)

    def skip(self, steps: int, factors: Array) -> None:
        self.advance(np.array([steps]), factors)

    def estimates(self) -> Arrays:
        return {"step_error": np.transpose(self._errors_seen)}

    def save(self) -> Arrays:
        return {
            "state": self._state.T,
            "shadow": self._shadow.T,
            "pair": np.moveaxis(self._pair, -1, 0).copy(),
            "errors": self._errors,
            "words": by_row(self._words, self._runs),
            "step": np.full(self._runs, self._step),
            "times": np.tile([self._begin, self._end], (self._runs, 1)),
        }

    def load(self, saved: Arrays) -> None:
        self._state, self._shadow = saved["state"].T, saved["shadow"].T
        self._pair[...] = np.moveaxis(saved["pair"], 0, -1)
        self._errors, self._words = saved["errors"], in_lanes(saved["words"])
        self._errors_seen = [self._errors]
        self._step = int(saved["step"][0])
        self._begin, self._end = saved["times"][0].tolist()


def _along(state: Array, slopes: list[Array], h: float, share: float) -> Array:
    """The state at this share of a step, by the cubic that goes with the four slopes."""
    square, cube = share**2, 2 * share**3 / 3
    first, second, third, fourth = slopes
    mean = (share - 1.5 * square + cube) * first + (square - cube) * (second + third)
    return np.asarray(state + h * (mean + (cube - square / 2) * fourth))
