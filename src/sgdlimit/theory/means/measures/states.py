"""The states at which measures are taken, in the form that each method reads.

A state has the overlaps Q and M and any variables, such as a bias. P holds the teachers' overlaps.
A *band* is a set of input coordinates that share a variance. If there are several, Q, M and P are
the covariances of the fields, and "Q_band" and "M_band" may hold the overlaps within each band.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sgdlimit.problem.activations import AnyActivation
from sgdlimit.problem.formulas.tree import Formula
from sgdlimit.problem.language import inputs
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.language.graph import MEAN_EIGENVALUE
from sgdlimit.problem.model import Model, bands, mean_eigenvalue
from sgdlimit.problem.starts import band_overlaps
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory.means import recognition
from sgdlimit.theory.means.closed_forms.factors import covariance_name
from sgdlimit.theory.means.quadrature import sums

# To bound the memory, one call of a series or of the sampler takes at most so many students' fields
# from all of its states together.
MAX_FIELDS_AT_ONCE = 2**11


class Network(NamedTuple):
    """The sum Σ_a weight_a σ(λ_a) over one layer. Each array has the units as its last axis."""

    activation: AnyActivation
    variances: Array  # Of the fields λ.
    weights: Array  # One number may stand for all units.


@functools.lru_cache(maxsize=256)
def constant_values(model: Model, formula: Formula) -> Array:
    """Return the entries of a formula that reads only parameters, and variables at their start."""
    return graph_of(model).evaluate([formula], inputs.constants(model))[0][:, 0]


@functools.lru_cache(maxsize=256)
def _lines_read_time(model: Model) -> bool:
    graph = graph_of(model)
    clock = {"alpha", "t", "schedule", *graph.tables}
    return any(clock & graph.line(name).symbols for name in graph.lines if name in graph)


class MeasuredStates:
    """States whose `blocks` share any `leading` axes, at the times `alpha` = steps/d.

    `P` is over (teacher, teacher), or over (band, teacher, teacher) if a measure needs the bands.
    """

    def __init__(self, model: Model, P: Array, blocks: Arrays, alpha: Array | float) -> None:
        self.model, self.graph, self.blocks, self._alpha = model, graph_of(model), blocks, alpha
        self._given_P = P
        self.P = P if P.ndim == 2 else band_overlaps.field_covariance(P, bands(model))
        self.leading = blocks["Q"].shape[:-2]
        self._student, self._teacher = recognition.activations_of(self.graph)

    @functools.cached_property
    def _inputs(self) -> Arrays:
        """All that a formula may read, except for the sample, over (entry, state)."""
        times = {}
        if _lines_read_time(self.model):
            alpha = np.broadcast_to(self._alpha, self.leading)
            times = inputs.record_time_values(self.model, alpha)
        blocks = self.blocks | {"P": self.P}
        if self._given_P.ndim == 3:
            blocks["P_band"] = self._given_P
        return inputs.constants(self.model) | times | inputs.state_values(self.graph, blocks)

    def require_bands(self, name: str) -> None:
        """Raise a ValueError if the measure of this name needs each band's own overlaps, and these
        states lack them. It needs them if it reads overlaps that the eigenvalues do not weight."""
        if self.model.spectrum is None:
            return
        unweighted = {x.name: y.block for x, y in self.graph.overlaps.items() if not y.is_weighted}
        for symbol, block in (unweighted | {"norm2": "Q"}).items():
            is_given = self._given_P.ndim == 3 if block == "P" else f"{block}_band" in self.blocks
            if symbol in self.graph.line(name).symbols and not is_given:
                raise ValueError(
                    f"with a spectrum, the measure {name} needs {block} in each band apart; make "
                    "the result with bands=True"
                )

    def values(self, formula: Formula) -> Array:
        """Return the entries of a formula that reads no sample, along the last axis.

        The result has the leading axes only if the formula reads the state or the time.
        """
        fixed_variables = self.graph.first_values.keys() - self.blocks.keys()
        if formula.symbols <= self.graph.parameters.keys() | fixed_variables:
            return constant_values(self.model, formula)
        (entries,) = self.graph.evaluate([formula], self._inputs)
        return np.broadcast_to(entries.T, (math.prod(self.leading), len(entries))).reshape(
            *self.leading, len(entries)
        )

    def students(self, weights: Formula) -> Network:
        variances = np.diagonal(self.blocks["Q"], axis1=-2, axis2=-1)
        return Network(self._student, variances, self.values(weights))

    def teachers(self, weights: Formula) -> Network:
        return Network(self._teacher, self.P.diagonal(), self.values(weights))

    def select(self, indices: Array) -> "MeasuredStates":
        """Return the states at these indices into the flattened leading axes, along one axis."""
        axis_count = len(self.leading)
        blocks = {
            name: block.reshape(-1, *block.shape[axis_count:]).take(indices, axis=0)
            for name, block in self.blocks.items()
        }
        alpha = np.broadcast_to(self._alpha, self.leading).ravel()[indices]
        return MeasuredStates(self.model, self._given_P, blocks, alpha)

    def in_chunks(
        self, is_chosen: Array, max_fields: int = MAX_FIELDS_AT_ONCE
    ) -> Iterator[tuple[Array, "MeasuredStates"]]:
        """Yield the chosen states in chunks, each as its indices and as its states along one axis.
        A chunk has at most `max_fields` students in all, or else a single state."""
        indices, length = np.flatnonzero(is_chosen), max(max_fields // self.graph.p, 1)
        for first in range(0, len(indices), length):
            chunk = indices[first : first + length]
            yield chunk, self.select(chunk)

    @functools.cached_property
    def _omega(self) -> Array:
        """The covariance of all fields over (unit, unit, state), for states along one axis."""
        p, units = self.graph.p, self.graph.p + self.graph.k
        omega = np.empty((units, units, *self.leading))
        omega[:p, :p] = self.blocks["Q"].transpose(1, 2, 0)
        omega[:p, p:] = self.blocks["M"].transpose(1, 2, 0)
        omega[p:, :p], omega[p:, p:] = omega[:p, p:].swapaxes(0, 1), self.P[..., None]
        return omega

    def for_quadrature(self) -> sums.States:
        """Return states that have one leading axis in the form that the sampling kernel reads."""
        omega = np.ascontiguousarray(self._omega.transpose(2, 0, 1))
        return sums.States(omega, self._inputs, mean_eigenvalue(self.model))

    def for_closed_forms(self) -> Arrays:
        """Return states that have one leading axis as the values that `ClosedMeans` reads."""
        return self._inputs | {
            covariance_name(): self._omega.reshape(-1, *self.leading),
            MEAN_EIGENVALUE.name: np.full((1, 1), mean_eigenvalue(self.model)),
        }
