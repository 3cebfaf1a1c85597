"""Some states of a model, with what its measures need to know of them."""

import functools
from typing import NamedTuple

import numpy as np

from sgdlimit.problem.activations import AnyActivation
from sgdlimit.problem.formulas.tree import Formula
from sgdlimit.problem.keys import teacher_activation
from sgdlimit.problem.language import inputs
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model, bands, mean_eigenvalue
from sgdlimit.problem.starts import band_overlaps
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory.means.quadrature import sums


class Network(NamedTuple):
    activation: AnyActivation
    variances: Array
    weights: Array  # Each unit's weight, along the last axis. One number stands for all.


@functools.lru_cache(maxsize=256)
def constant_values(model: Model, formula: Formula) -> Array:
    return graph_of(model).evaluate([formula], inputs.constants(model))[0][:, 0]


class MeasuredStates:
    """It takes the arguments of `risk.measures`."""

    def __init__(self, model: Model, P: Array, blocks: Arrays, alpha: Array | float) -> None:
        self.model, self.graph, self.blocks, self._alpha = model, graph_of(model), blocks, alpha
        self.P, self._given_P = (
            P if P.ndim == 2 else band_overlaps.field_covariance(P, bands(model)),
            P,
        )
        self.leading = blocks["Q"].shape[:-2]

    @functools.cached_property
    def _inputs(self) -> Arrays:
        of_time = inputs.record_time_values(self.model, np.broadcast_to(self._alpha, self.leading))
        return inputs.constants(self.model) | of_time | inputs.state_values(self.graph, self.blocks)

    def values(self, formula: Formula) -> Array:
        """The entries of one that no sample changes, along the last axis. It has the states'
        leading axes only if it reads them."""
        unheld = self.graph.first_values.keys() - self.blocks.keys()
        if formula.symbols <= self.graph.parameters.keys() | unheld:
            return constant_values(self.model, formula)
        (found,) = self.graph.evaluate([formula], self._inputs)
        return found.T.reshape(*self.leading, -1)

    def students(self, weights: Formula) -> Network:
        variances = np.diagonal(self.blocks["Q"], axis1=-2, axis2=-1)
        return Network(self.model.activation, variances, self.values(weights))

    def teachers(self, weights: Formula) -> Network:
        return Network(teacher_activation(self.model), self.P.diagonal(), self.values(weights))

    def some(self, numbers: Array) -> "MeasuredStates":
        """Along one leading axis."""
        first = len(self.leading)
        flat = {name: x.reshape(-1, *x.shape[first:])[numbers] for name, x in self.blocks.items()}
        alpha = np.broadcast_to(self._alpha, self.leading).ravel()[numbers]
        return MeasuredStates(self.model, self._given_P, flat, alpha)

    def for_quadrature(self) -> sums.States:
        Q, M = self.blocks["Q"], self.blocks["M"]

        def over_teachers(M: Array, P: Array) -> Array:
            return np.concatenate([M, np.broadcast_to(P, (len(M), *P.shape))], axis=1)

        columns = over_teachers(M, self.P)
        omega = np.concatenate([np.concatenate([Q, M.swapaxes(1, 2)], axis=1), columns], axis=2)
        if self._given_P.ndim == 3:
            columns = over_teachers(self.blocks["M_band"].sum(axis=1), self._given_P.sum(axis=0))
        return sums.States(omega, columns, self._inputs, mean_eigenvalue(self.model))
