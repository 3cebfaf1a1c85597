"""Whether a sampled mean is *rough*: whether it jumps a little as its points cross a jump.

A jump need not be written as one: u/abs(u) and tanh(1e6*u) have no `sign`. So the mean is taken
at closely spaced states, where the high differences of a smooth or kinked mean are tiny.
"""

import functools
import math

import numpy as np

from sgdlimit.problem.language import probes
from sgdlimit.problem.model import Model, mean_eigenvalue
from sgdlimit.problem.state import Array
from sgdlimit.theory.means.quadrature import points, sums
from sgdlimit.theory.means.quadrature.integrand import Integrand

OFFSETS = 4e-4 * np.arange(19)  # How far each state is from the first, as a share of its size.
_ORDER = 6
_POINTS = 2**13
# The jitter above which a mean is rough, as a share of the integrand's size. Kinks give about a
# fifth of this, and sign(u) a hundred times as much.
ROUGH = 5e-7


def jitter(values: Array) -> Array:
    """Return the noise in each column of values that were taken at the `MOVES`.

    It is a median, so that one true jump in the state does not count.
    """
    differences = np.abs(np.diff(values, _ORDER, axis=0))
    return np.asarray(np.median(differences, axis=0) / math.comb(2 * _ORDER, _ORDER) ** 0.5)


def typical_states(model: Model, integrand: Integrand) -> list[sums.States]:
    """Return states along a short line in general position, on which no variable is 0."""
    graph, generator, units = integrand.graph, np.random.default_rng(0), model.p + model.k
    rows, direction = generator.normal(size=(2, units, 3 * units)) / math.sqrt(3 * units)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    rows[model.p :], direction[model.p :] = np.eye(model.k, 3 * units), 0
    given = probes.typical_samples(model)
    moving = {symbol.name for symbol in integrand.state_symbols} - {
        *graph.parameters,
        *graph.tables,
    }
    starts = {name: np.where(given[name] == 0, 0.3, given[name]) for name in moving}
    states = []
    for move in OFFSETS:
        moved = rows + move * direction
        omega = (moved @ moved.T)[None]
        inputs = given | {name: start * (1 + move) for name, start in starts.items()}
        states.append(sums.States(omega, omega[..., model.p :], inputs, mean_eigenvalue(model)))
    return states


@functools.lru_cache(maxsize=1024)
def is_rough(model: Model, integrand: Integrand) -> bool:
    """Return whether the integrand has a jump that moves with the state, written or not."""
    if integrand.is_rough:
        return True
    sets = [points.scramble(integrand, np.eye(model.k), number, _POINTS) for number in (0, 1)]
    states = typical_states(model, integrand)

    def blocks(state: sums.States, point_set: Array) -> list[Array]:
        means = sums.means_over_points(integrand, *sums.state_arrays(integrand, state), [point_set])
        return [block.ravel() for block in (*means.formula_means, means.learning, means.variance)]

    with np.errstate(all="ignore"):
        along_line = zip(*(blocks(state, sets[0]) for state in states), strict=True)
        for values, other in zip(along_line, blocks(states[0], sets[1]), strict=True):
            # Where a mean cancels, the gap between two sets still shows the integrand's size.
            size = np.abs([*values, math.sqrt(_POINTS) * (values[0] - other)]).max(initial=0)
            if jitter(np.array(values)).max(initial=0) > ROUGH * size:
                return True
    return False
