"""An ODE's overlaps at any time, as a polynomial on each of its solver's steps."""

from typing import NamedTuple

import numpy as np

from sgdlimit.kernels.cpu import Kernel
from sgdlimit.kernels.primitives import Buffer, fma, loop
from sgdlimit.problem.state import Array

# A Brownian path's maximum lies this many of a step's deviations above its maximum on a grid
# (Broadie, Glasserman and Kou, 1997). It is -ζ(½)/√(2π).
OVERSHOOT = 0.5826
TERMS = 6
# Where in a piece, from -1 to 1, its polynomial meets the solution.
NODES = -np.cos(np.linspace(0, np.pi, TERMS))
FROM_NODES = np.linalg.inv(np.vander(NODES))


class Places(NamedTuple):
    """Where each of Q's and M's entries is among the distinct ones. Q's are by the students' kinds,
    as `problem/state.py` describes."""

    kind: Array
    Q_between: Array
    Q_own: Array
    M: Array


@Kernel
def _evaluate(coefficients: Buffer, pieces: Buffer, positions: Buffer, out: Buffer) -> None:
    for i in loop(out.length):
        terms, x = coefficients[pieces[i]], positions[i]
        for entry in loop(out.shape[1]):
            value = terms[0, entry]
            for term in range(1, TERMS):
                value = fma(value, x, terms[term, entry])
            out[i, entry] = value


class Path(NamedTuple):
    """Each array but the last is over the pieces. The path ends where the solution diverges."""

    begins: Array
    lengths: Array
    coefficients: Array  # Over (piece, term, distinct entry), from the highest power down.
    fastest_rates: Array  # The size of Dψ's largest eigenvalue.
    stretch_begins: Array  # The last time at which ψ changed abruptly, or 0.
    places: Places

    def at(self, t: Array) -> Array:
        """Over (time, distinct entry). The result for one time does not depend on the others."""
        pieces = np.searchsorted(self.begins, t, side="right") - 1
        positions = np.minimum(2 * (t - self.begins[pieces]) / self.lengths[pieces] - 1, 1)
        out = np.empty((len(t), self.coefficients.shape[2]))
        _evaluate(self.coefficients, pieces, positions, out)
        return out

    def until(self, horizon: float) -> "Path":
        count = max(int(np.searchsorted(self.begins, horizon)), 1)
        return Path._make([*(np.asarray(each)[:count] for each in self[:-1]), self.places])
