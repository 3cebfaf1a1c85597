"""The chain's runs on the CPU, one seed in each lane."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sgdlimit.engines.chain import Chain
from sgdlimit.engines.chain.kernel import Factor, Work, record, stepper
from sgdlimit.engines.cpu import own_activation_seconds
from sgdlimit.engines.protocol import Runs, Setup
from sgdlimit.problem import algorithm, numbers
from sgdlimit.problem.algorithm import Algorithm
from sgdlimit.problem.parts import Numbers
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.problem.step import Units
from sgdlimit.simd import random
from sgdlimit.simd.compiler import kernel
from sgdlimit.simd.dealing import by_row, in_lanes
from sgdlimit.simd.lanes import WIDTH, aligned, pointers

_WORTH_A_KERNEL = 0.2  # Seconds of work. Each width is compiled once, and then kept on disk.
_WIDEST_IN_CACHE = 64  # Students.


class Places(NamedTuple):
    """Where the parts of a run's state begin, after T; and those of its record, after Q."""

    A: int
    B: int
    layer: int
    recorded_M: int
    recorded_layer: int


def places(setup: Setup) -> Places:
    p, k = setup.model.p, setup.model.k
    offsets = setup.layout.offsets
    at_B = (p + k) * k
    return Places(k * k, at_B, at_B + p * (p + 1) // 2, offsets["M"], offsets["a"])


def first_states(setup: Setup) -> Array:
    """For each run: T and A by rows, B by columns, and any second layer."""
    factors, k = setup.factors, setup.model.k
    column, row = np.triu_indices(setup.model.p)
    parts = [factors[:, :, :k].reshape(len(factors), -1), factors[:, k + row, k + column]]
    if setup.second_layer is not None:
        parts.append(np.tile(setup.second_layer, (len(factors), 1)))
    states = np.hstack(parts)
    return np.broadcast_to(states, (len(setup.streams), states.shape[1]))


@functools.cache
def compiled(of: Algorithm, layered: bool, width: int) -> Callable[..., None]:
    lanes = pointers(width)
    step = stepper(of, layered)
    is_scheduled = of.is_scheduled

    def advance(
        states: Array,
        words: Array,
        scratch: Array,
        gaps: Array,
        factors: Array,
        out: Array,
        p: int,
        k: int,
        at: Places,
        table: Array,
        constants: Numbers,
    ) -> None:
        """Take each gap's steps in turn, and record after as many of them as `out` has room for."""
        n = p + k
        work = Work(
            u=lanes(scratch, 0),
            shrink=lanes(scratch, p),
            fields=lanes(scratch, 3 * p),
            z=lanes(scratch, 3 * p + n),
            own_z=lanes(scratch, 3 * p + n + k),
        )
        slopes = lanes(scratch, 2 * p)
        values = lanes(scratch, 3 * p + k)
        for group in range(len(states)):
            state = states[group]
            factor = Factor(lanes(state, 0), lanes(state, at.A), lanes(state, at.B))
            layer = lanes(state, at.layer)
            # Values take the places of the fields, and pushes those of the slopes.
            units = Units(work.fields, values, slopes, layer, slopes)
            rng = random.load(lanes(words[group], 0))
            done = 0
            for index in range(len(gaps)):
                for _ in range(gaps[index]):
                    scheduled = factors[done] if is_scheduled else 1.0
                    rng = step(rng, factor, units, work, scheduled, p, k, table, constants)
                    done += 1
                if index < out.shape[1]:
                    flat = out[group, index]
                    record(factor, lanes(flat, 0), lanes(flat, at.recorded_M), p, k)
                    if layered:
                        for j in range(p):
                            lanes(flat, at.recorded_layer)[j] = layer[j]
            random.save(lanes(words[group], 0), rng)

    return kernel(advance, *of.words, layered, str(width))


def _width(setup: Setup) -> int:
    """The lanes that the runs are dealt into. Every width gives the same runs.

    With twice the usual number, one half works while the other waits for a square root.
    """
    model, runs = setup.model, len(setup.streams)
    seconds = max(runs, WIDTH) * setup.steps * Chain().step_seconds(model, setup.d)
    if seconds < _WORTH_A_KERNEL or own_activation_seconds(model):
        return WIDTH
    if runs == 1:
        return 1
    fills_pairs_of_groups = math.ceil(runs / WIDTH) % 2 == 0
    return 2 * WIDTH if fills_pairs_of_groups and model.p <= _WIDEST_IN_CACHE else WIDTH


class ChainRuns(Runs):
    def __init__(self, setup: Setup) -> None:
        model = setup.model
        self._runs = len(setup.streams)
        self._entries = setup.layout.size
        self._width = width = _width(setup)
        self._states = in_lanes(first_states(setup), width)
        self._words = in_lanes(random.generator_states(setup.streams), width)
        self._scratch = aligned(3 * model.p + 2 * (model.p + model.k) + 3, width=width)
        self._kernel = compiled(algorithm.of(model), setup.layered, width)
        self._constants = (
            model.p,
            model.k,
            places(setup),
            algorithm.target_table(model),
            numbers.for_step(model, setup.d),
        )

    def _run(self, gaps: Array, factors: Array, records: int) -> Array:
        out = aligned(len(self._states), records, self._entries, width=self._width)
        self._kernel(self._states, self._words, self._scratch, gaps, factors, out, *self._constants)
        return out

    def advance(self, gaps: Array, factors: Array) -> Array:
        return by_row(self._run(gaps, factors, len(gaps)), self._runs)

    def skip(self, steps: int, factors: Array) -> None:
        self._run(np.array([steps]), factors, records=0)

    def save(self) -> Arrays:
        return {"state": by_row(self._states, self._runs), "words": by_row(self._words, self._runs)}

    def load(self, saved: Arrays) -> None:
        self._states = in_lanes(saved["state"], self._width)
        self._words = in_lanes(saved["words"], self._width)
