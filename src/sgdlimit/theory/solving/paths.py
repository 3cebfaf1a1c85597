"""The overlaps of an ODE's solution at any time, as a piecewise polynomial.

A run of SGD is compared with its ODE at every one of its steps, so the solution is needed at far
more times than could be stored. A `Path` has one polynomial *piece* for each step that the ODE's
solver took. `trajectory.PathRecorder` makes it. This file does not import SciPy, since every job
that simulates reads a path.
"""

from typing import NamedTuple

import numpy as np

from sgdlimit.kernels.cpu import Kernel
from sgdlimit.kernels.primitives import Buffer, fma, loop
from sgdlimit.problem.state import Array

# A Brownian path's maximum lies above its maximum on a grid by this many standard deviations of one
# step of the grid (Broadie, Glasserman and Kou, 1997). The number is -ζ(½)/√(2π). A run's distance
# from its `Path` is like such a path. All that estimate its maximum share this, without SciPy.
OVERSHOOT = 0.5826
TERMS = 6  # The number of coefficients of a piece's polynomial.
# A piece runs from the position -1 to 1. Its polynomial meets the solution at these Chebyshev
# points, and the matrix turns the values there into the coefficients.
NODES = -np.cos(np.linspace(0, np.pi, TERMS))
COEFFICIENTS_FROM_VALUES = np.linalg.inv(np.vander(NODES))


class Places(NamedTuple):
    """Where each entry of the overlaps Q and M is among a path's distinct entries. Students that
    are alike share a *kind*, and Q is given by kinds, so that a wide network's stays small."""

    kind: Array  # The number of each student's kind.
    Q_between: Array  # The place of Q_jl for two different students, over (kind, kind).
    Q_own: Array  # The place of Q_jj, over the kinds.
    M: Array  # Over (student, teacher).


@Kernel
def _evaluate(coefficients: Buffer, pieces: Buffer, positions: Buffer, out: Buffer) -> None:
    """Set each row of `out` to its piece's polynomials at its position, by Horner's rule."""
    for i in loop(out.length):
        terms, x = coefficients[pieces[i]], positions[i]
        for entry in loop(out.shape[1]):
            value = terms[0, entry]
            for term in range(1, TERMS):
                value = fma(value, x, terms[term, entry])
            out[i, entry] = value


class Path(NamedTuple):
    """A solution up to its horizon, or up to where it diverges. The first axis of each array is
    over the pieces. `runs/solutions.py` names the arrays in the cache after these fields."""

    begins: Array
    lengths: Array
    coefficients: Array  # Over (piece, term, distinct entry), from the highest power down.
    # These two say how often a run must be compared with the path. A deviation lasts for about one
    # over the fastest rate, and builds up anew after each abrupt change of the ODE's drift.
    fastest_rates: Array  # The size of the largest eigenvalue of the drift's Jacobian.
    last_changes: Array  # The time of the last such change, or 0.
    places: Places

    def at(self, t: Array) -> Array:
        """Return the overlaps over (time, distinct entry), at times from 0 on. Past the path's end,
        as after a divergence, they keep their last values."""
        pieces = np.searchsorted(self.begins, t, side="right") - 1
        positions = np.minimum(2 * (t - self.begins[pieces]) / self.lengths[pieces] - 1, 1)
        overlaps = np.empty((len(t), self.coefficients.shape[2]))
        _evaluate(self.coefficients, pieces, positions, overlaps)
        return overlaps

    def until(self, horizon: float) -> "Path":
        """Return the path without the pieces that begin at the horizon or later."""
        count = max(int(np.searchsorted(self.begins, horizon)), 1)
        return Path._make([*(np.asarray(array)[:count] for array in self[:-1]), self.places])
