"""Runs on the weights."""

import math

import numpy as np

from sgdlimit.engines import weights
from sgdlimit.engines.protocol import Runs, Setup, band_sizes
from sgdlimit.engines.weights.kernel import WORK_ROWS, Inputs, Sizes, compiled
from sgdlimit.problem import algorithm, numbers, starts
from sgdlimit.problem.catalogue import INPUTS
from sgdlimit.problem.model import Model, bands, update
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.simd.lanes import WIDTH, aligned
from sgdlimit.simd.random import generators_in_lanes


def _random_frame(count: int, d: int, stream: str) -> Array:
    """Orthonormal rows, uniform among all such."""
    q, r = np.linalg.qr(starts.seeded(f"{stream}/frame").standard_normal((d, count)))
    return np.asarray(q * np.sign(r.diagonal())).T


def _embed(setup: Setup, out: Array) -> None:
    """Write rows with the start's overlaps, over (run, unit, coordinate)."""
    (runs, n, _), sizes = out.shape, band_sizes(setup.model, setup.d)
    firsts = np.cumsum(sizes) - sizes
    factors = np.broadcast_to(setup.factors.reshape(-1, len(sizes), n, n), (runs, len(sizes), n, n))
    for of_run, of_bands, stream in zip(out, factors, setup.streams, strict=True):
        for first, size, factor in zip(firsts, sizes, of_bands, strict=True):
            rows = factor[:, factor.any(axis=0)]
            # Gaussian inputs have no preferred direction in a band, so its first axes do as well
            # as any. Other inputs would give fields that are far from Gaussian there.
            if setup.model.inputs != "gaussian":
                name = f"{stream}/{first}" if first else stream
                rows = rows @ _random_frame(rows.shape[1], size, name)
            of_run[:, first : first + rows.shape[1]] = rows


def _first_states(setup: Setup, row_size: int) -> Array:
    """For each run: the rows w/√d with the teachers first, any velocities, and the second layer."""
    model, runs = setup.model, len(setup.streams)
    n = model.p + model.k
    rows_of_layer = math.ceil(model.p / (row_size * WIDTH))
    states = aligned(runs, weights.rows(model) + rows_of_layer, row_size)
    rows = states[:, :n].reshape(runs, n, -1)
    if setup.weights is None:
        _embed(setup, rows)
    else:
        rows[:, :, : setup.d] = setup.weights
    for state in states:
        layer = 1 if setup.second_layer is None else setup.second_layer
        state[weights.rows(model) :].flat[: model.p] = layer
    return states


def _inputs(model: Model, row_size: int) -> Inputs:
    law = INPUTS.known.index(model.inputs)
    eigenvalues, _, _, sizes = bands(model)
    if sizes is None:
        return Inputs(law, aligned(0), np.zeros(0), np.zeros(0, np.int64))
    roots = aligned(row_size)
    roots.flat[: sizes.sum()] = np.repeat(np.sqrt(eigenvalues), sizes)
    return Inputs(law, roots, eigenvalues, np.cumsum([0, *sizes]))


class WeightRuns(Runs):
    def __init__(self, setup: Setup) -> None:
        model, layout = setup.model, setup.layout
        # In groups of lanes: an even number, with room for the noise's normal after the input.
        row_size = 2 * (setup.d // (2 * WIDTH) + 1)
        self._entries = layout.size
        self._states = _first_states(setup, row_size)
        self._words = generators_in_lanes(setup.streams)
        self._inputs = aligned(2, row_size)
        self._work = aligned(WORK_ROWS, math.ceil(max(model.p, model.k) / WIDTH))
        self._kernel = compiled(algorithm.of(model), setup.layered, weights.needs_velocities(model))
        self._constants = (
            Sizes(
                model.p,
                model.k,
                setup.d,
                update(model).samples,
                weights.rows(model),
                layout.offsets["M"],
                layout.offsets["a"],
                layout.offsets["Q_band"],
                layout.offsets["M_band"],
            ),
            _inputs(model, row_size),
            algorithm.target_table(model),
            numbers.for_step(model, setup.d),
        )

    def _run(self, gaps: Array, factors: Array, records: int) -> Array:
        out = np.zeros((len(self._states), records, self._entries))
        changing = self._states, self._words, self._inputs, self._work
        self._kernel(*changing, gaps, factors, out, *self._constants)
        return out

    def advance(self, gaps: Array, factors: Array) -> Array:
        return self._run(gaps, factors, len(gaps))

    def skip(self, steps: int, factors: Array) -> None:
        self._run(np.array([steps]), factors, records=0)

    def save(self) -> Arrays:
        return {"state": self._states, "words": self._words}

    def load(self, saved: Arrays) -> None:
        self._states[...] = saved["state"]
        self._words[...] = saved["words"]
