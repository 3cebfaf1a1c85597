"""A batch of a model's states, in the forms in which `risk` needs them.

A state has the blocks Q and M, which are the students' overlaps with each other and with the
teachers, and a block for each variable, such as a bias. P holds the teachers' overlaps, and is the
same for all states. If the input's coordinates have unequal variances, these are the covariances of
the fields, and "Q_band" and "M_band" may hold the overlaps within each *band* of equal variance.
"""

import functools
from typing import NamedTuple

import numpy as np

from sgdlimit.problem.activations import AnyActivation
from sgdlimit.problem.formulas.tree import Formula
from sgdlimit.problem.language import inputs
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model, bands, mean_eigenvalue
from sgdlimit.problem.starts import band_overlaps
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory.means import recognition
from sgdlimit.theory.means.quadrature import sums


class Network(NamedTuple):
    """The sum Σ_a weight_a σ(λ_a) over one layer. Each array has the units as its last axis."""

    activation: AnyActivation
    variances: Array  # Of the fields λ.
    weights: Array  # One number may stand for all units.


@functools.lru_cache(maxsize=256)
def constant_values(model: Model, formula: Formula) -> Array:
    """Return the entries of a formula that reads only parameters, and variables at their start."""
    return graph_of(model).evaluate([formula], inputs.constants(model))[0][:, 0]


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
        """Everything but the sample that a formula may read, over (entry, state)."""
        times = inputs.record_time_values(self.model, np.broadcast_to(self._alpha, self.leading))
        return inputs.constants(self.model) | times | inputs.state_values(self.graph, self.blocks)

    def values(self, formula: Formula) -> Array:
        """Return the entries of a formula that reads no sample, along the last axis.

        The result has the leading axes only if the formula reads the state or the time.
        """
        fixed_variables = self.graph.first_values.keys() - self.blocks.keys()
        if formula.symbols <= self.graph.parameters.keys() | fixed_variables:
            return constant_values(self.model, formula)
        (entries,) = self.graph.evaluate([formula], self._inputs)
        return entries.T.reshape(*self.leading, -1)

    def students(self, weights: Formula) -> Network:
        variances = np.diagonal(self.blocks["Q"], axis1=-2, axis2=-1)
        return Network(self._student, variances, self.values(weights))

    def teachers(self, weights: Formula) -> Network:
        return Network(self._teacher, self.P.diagonal(), self.values(weights))

    def select(self, indices: Array) -> "MeasuredStates":
        """Return the states at these indices into the flattened leading axes, along one axis."""
        axis_count = len(self.leading)
        blocks = {
            name: block.reshape(-1, *block.shape[axis_count:])[indices]
            for name, block in self.blocks.items()
        }
        alpha = np.broadcast_to(self._alpha, self.leading).ravel()[indices]
        return MeasuredStates(self.model, self._given_P, blocks, alpha)

    def for_quadrature(self) -> sums.States:
        """Return states that have one leading axis in the form that the sampling kernel reads."""
        Q, M = self.blocks["Q"], self.blocks["M"]

        def stacked(M: Array, P: Array) -> Array:
            return np.concatenate([M, np.broadcast_to(P, (len(M), *P.shape))], axis=1)

        with_students = np.concatenate([Q, M.swapaxes(1, 2)], axis=1)
        with_teachers = stacked(M, self.P)
        omega = np.concatenate([with_students, with_teachers], axis=2)
        if self._given_P.ndim == 3:  # A shift needs the overlaps that no spectrum weights.
            with_teachers = stacked(self.blocks["M_band"].sum(axis=1), self._given_P.sum(axis=0))
        return sums.States(omega, with_teachers, self._inputs, mean_eigenvalue(self.model))
