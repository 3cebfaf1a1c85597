"""The state's rate of change, assembled from the terms of a step.

With w_j ← (1 − decay_j/d) w_j + (g/d) u_j x√d, an overlap w_j·w_b/d gains (g/d) u_j λ_b from its
first row, the like from its second, and (g²/d) u_j u_b from both. This is the same whether the
terms are means, for the ODE, or those of single samples, for its noise.
"""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory.odes import TermWeights


class Coordinates(Protocol):
    """How a state holds the students. A student's *row* is linear in its weights: it is a row of Ω
    in each band, or one of a factor of Ω. Rows are over (band, student, column, any samples)."""

    def squared_length_rates(self, rows: Array, of_rows: Array, of_pairs: Array | float) -> Array:
        """The rate of each |w_j|²/d, from the rows' rates and the variance term of pairs of
        students."""

    def pack_rates(self, of_rows: Array, of_pairs: Array | float, of_variables: Arrays) -> Array:
        """The rate of a flat state."""


class Terms(NamedTuple):
    learning: Array  # u_j times the input, in the shape of the rows.
    variance: Array | float  # u_j u_l times the band's trace, over (band, pair, any samples).
    decay: Array | None  # Over (student, any samples).
    changes: Mapping[str, Array]  # Each variable's change, times d.


def assemble(
    terms: Terms, weights: TermWeights, rows: Array, coordinates: Coordinates, is_spherical: bool
) -> Array:
    of_rows, of_pairs = weights.learning * terms.learning, weights.variance * terms.variance
    if terms.decay is not None:
        of_rows = of_rows - weights.decay * terms.decay[:, None] * rows
    if is_spherical:  # Each student shrinks as fast as it would have grown.
        growth = coordinates.squared_length_rates(rows, of_rows, of_pairs)
        of_rows = (
            of_rows - (growth / coordinates.squared_length_rates(rows, rows, 0.0))[:, None] * rows
        )
    of_variables = {name: weights.variables * change for name, change in terms.changes.items()}
    return coordinates.pack_rates(of_rows, of_pairs, of_variables)
