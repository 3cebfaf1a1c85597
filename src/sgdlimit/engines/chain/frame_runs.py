"""The chain's runs on a `Frame`, one seed in each lane."""

import numpy as np

from sgdlimit.engines.chain import frame_size
from sgdlimit.engines.chain.dealing import by_run, in_lanes
from sgdlimit.engines.chain.frame_kernel import Scratch, Sizes, compiled
from sgdlimit.engines.protocol import Setup
from sgdlimit.problem import algorithm, numbers
from sgdlimit.problem.model import update
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.simd.lanes import aligned
from sgdlimit.simd.random import generator_states


def _first_states(setup: Setup, sizes: Sizes) -> Array:
    """For each run: the frame by rows, and then the second layer. Velocities start at 0."""
    units, count = sizes.p + sizes.k, len(setup.factors)
    frames = np.zeros((count, sizes.rows, sizes.room))
    frames[:, :units, :units] = setup.factors
    layer = np.ones(sizes.p) if setup.second_layer is None else setup.second_layer
    states = np.hstack([frames.reshape(count, -1), np.tile(layer, (count, 1))])
    return np.broadcast_to(states, (len(setup.streams), states.shape[1]))


class FrameRuns:
    def __init__(self, setup: Setup) -> None:
        model, offsets = setup.model, setup.layout.offsets
        p, k = model.p, model.k
        rows, room = frame_size(model, setup.d)
        sizes = Sizes(p, k, setup.d, update(model).samples, rows, room, offsets["M"], offsets["a"])
        self._runs, self._entries = len(setup.streams), setup.layout.size
        self._states = in_lanes(_first_states(setup, sizes))
        self._words = in_lanes(generator_states(setup.streams))
        self._columns = p + k
        self._work = Scratch(
            z=aligned(room + 2),
            teacher_values=aligned(k),
            values=aligned(p),
            pushes=aligned(p),
            layer_gains=aligned(p),
            gains=aligned(p * room),
            spread=aligned(p * p),
        )
        self._kernel = compiled(algorithm.of(model), setup.layered)
        self._constants = sizes, algorithm.target_table(model), numbers.for_step(model, setup.d)

    def _run(self, gaps: Array, factors: Array, records: int) -> Array:
        out = aligned(len(self._states), records, self._entries)
        changing = self._states, self._words, self._columns, self._work
        self._columns = self._kernel(*changing, gaps, factors, out, *self._constants)
        return out

    def advance(self, gaps: Array, factors: Array) -> Array:
        return by_run(self._run(gaps, factors, len(gaps)), self._runs)

    def skip(self, steps: int, factors: Array) -> None:
        self._run(np.array([steps]), factors, records=0)

    def meter(self) -> None:
        return None

    def save(self) -> Arrays:
        return {"state": self._states, "words": self._words, "columns": np.array(self._columns)}

    def load(self, saved: Arrays) -> None:
        self._states[...] = saved["state"]
        self._words[...] = saved["words"]
        self._columns = int(saved["columns"])
