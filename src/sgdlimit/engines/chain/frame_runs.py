"""The chain's runs on a `Frame` for each band, one seed in each lane."""

import numpy as np

from sgdlimit.engines.chain import frame_sizes
from sgdlimit.engines.chain.frame_kernel import Bands, Scratch, Sizes, compiled
from sgdlimit.engines.protocol import Runs, Setup, band_sizes
from sgdlimit.problem import algorithm, numbers
from sgdlimit.problem.model import bands, update
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.simd.dealing import by_row, in_lanes
from sgdlimit.simd.lanes import aligned
from sgdlimit.simd.random import generator_states


def _first_states(setup: Setup, rows: int, rooms: Array) -> Array:
    """For each run: each frame by rows, and then the second layer. Velocities start at 0."""
    units, count = setup.model.p + setup.model.k, len(setup.factors)
    factors = setup.factors.reshape(count, len(rooms), units, units)
    parts = []
    for band, room in enumerate(rooms):
        frames = np.zeros((count, rows, room))
        frames[:, :units, :units] = factors[:, band, :, :room]
        parts.append(frames.reshape(count, -1))
    layer = np.ones(setup.model.p) if setup.second_layer is None else setup.second_layer
    states = np.hstack([*parts, np.tile(layer, (count, 1))])
    return np.broadcast_to(states, (len(setup.streams), states.shape[1]))


class FrameRuns(Runs):
    def __init__(self, setup: Setup) -> None:
        model, offsets = setup.model, setup.layout.offsets
        p, k = model.p, model.k
        rows, rooms = frame_sizes(model, setup.d)
        room = int(rooms.sum())
        sizes = Sizes(
            p=p,
            k=k,
            samples=update(model).samples,
            rows=rows,
            layer=rows * room,
            recorded_M=offsets["M"],
            recorded_layer=offsets["a"],
            recorded_Q_band=offsets["Q_band"],
            recorded_M_band=offsets["M_band"],
        )
        self._bands = Bands(
            eigenvalues=bands(model).eigenvalues,
            roots=np.sqrt(bands(model).eigenvalues),
            sizes=band_sizes(model, setup.d),
            rooms=rooms,
            rooms_before=np.cumsum(rooms) - rooms,
            columns=np.minimum(rooms, p + k),
        )
        self._runs, self._entries = len(setup.streams), setup.layout.size
        self._states = in_lanes(_first_states(setup, rows, rooms))
        self._words = in_lanes(generator_states(setup.streams))
        self._work = Scratch(
            z=aligned(max(room, p) + 2),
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
        changing = self._states, self._words, self._bands.columns.copy(), self._bands, self._work
        self._kernel(*changing, gaps, factors, out, *self._constants)
        return out

    def advance(self, gaps: Array, factors: Array) -> Array:
        return by_row(self._run(gaps, factors, len(gaps)), self._runs)

    def skip(self, steps: int, factors: Array) -> None:
        self._run(np.array([steps]), factors, records=0)

    def save(self) -> Arrays:
        return {
            "state": by_row(self._states, self._runs),
            "words": by_row(self._words, self._runs),
            "columns": np.tile(self._bands.columns, (self._runs, 1)),
        }

    def load(self, saved: Arrays) -> None:
        self._states[...] = in_lanes(saved["state"])
        self._words[...] = in_lanes(saved["words"])
        self._bands.columns[...] = saved["columns"][0]
