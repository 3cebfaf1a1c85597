"""Runs on the weights."""

import numpy as np

from sgdlimit.engines.compiled import CompiledRuns
from sgdlimit.engines.protocol import Runs, Setup, band_sizes
from sgdlimit.engines.weights.geometry import Rows, RowsWithoutVelocities
from sgdlimit.kernels.lanes import WIDTH, aligned
from sgdlimit.problem.keys.keys import steps_along_one_input
from sgdlimit.problem.model import Model, bands
from sgdlimit.problem.starts import starts
from sgdlimit.problem.state import Array


def row_count(model: Model) -> int:
    """The teachers', the students' and any velocities'."""
    return model.k + model.p * (1 if steps_along_one_input(model) else 2)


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


def start_runs(setup: Setup) -> Runs:
    model, runs, d = setup.model, len(setup.streams), setup.d
    # A row's groups of lanes are an even number, with room for the label's noise after an input.
    groups, units = 2 * (d // (2 * WIDTH) + 1), model.p + model.k
    states = aligned(runs, row_count(model), groups)
    rows = states[:, :units].reshape(runs, units, -1)
    if setup.weights is None:
        _embed(setup, rows)
    else:
        rows[:, :, :d] = setup.weights

    eigenvalues, sizes, roots = bands(model).eigenvalues, band_sizes(model, d), aligned(groups)
    roots.flat[:d] = np.repeat(np.sqrt(eigenvalues), sizes)
    shared = aligned(2, groups), roots, eigenvalues, np.cumsum([0, *sizes])
    geometry = RowsWithoutVelocities if steps_along_one_input(model) else Rows
    return CompiledRuns(setup, geometry, {"state": states}, shared)
