"""The ODE near a state: Dψ, and the covariance Σ of a step.

A state here is every distinct entry of Q, M and any variables, since noise breaks the start's
symmetry.
"""

import numpy as np
from scipy.linalg import block_diag
from scipy.special import ndtri
from scipy.stats import qmc

from sgdlimit.problem import activations
from sgdlimit.problem.keys.keys import teacher_activation
from sgdlimit.problem.language import inputs
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model, bands
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array
from sgdlimit.theory.drift.drift import Drift
from sgdlimit.theory.drift.jacobian import Jacobian, Measure
from sgdlimit.theory.means import risk
from sgdlimit.theory.odes import term_weights


def _polynomial_degree(model: Model) -> int:
    """The higher of the student's and the teacher's, or 0 if neither is a polynomial."""
    counts = [
        len(activations.coefficients(x)) for x in (model.activation, teacher_activation(model))
    ]
    return max(*counts, 1) - 1


class Linearisation:
    def __init__(self, model: Model, start: Overlaps, ode: str = "full") -> None:
        self._model, self._P = model, risk.teacher_overlaps(model, start)
        self.drift = Drift(model, start, term_weights(model, ode), symmetric=False)
        self.jacobian = Jacobian(self.drift)

    def largest_eigenvalue(self, state: Array) -> float:
        """The largest real part among Dψ's."""
        return float(np.linalg.eigvals(self.jacobian(state)).real.max())

    def risk_gradient(self, state: Array, t: float) -> Array:
        return Measure(self.drift, self._P, "risk").gradient(state, t)

    def _inputs(
        self, omega: Array, points: int, generator: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        """The fields, the draws' normals and the probability of each of some scrambled Sobol'
        points."""
        values, vectors = np.linalg.eigh(omega)
        # The points are most even in their first coordinates, so they get the largest variances.
        root = (vectors * np.sqrt(values.clip(0)))[:, ::-1]
        count = len(root) + inputs.normal_count(graph_of(self._model))
        normals = ndtri(qmc.Sobol(count, rng=generator).random(points) + 2.0**-31).T
        coordinates = normals[1 : 1 + len(root)]
        of_draws = np.vstack([normals[:1], normals[1 + len(root) :]])
        # A polynomial's moments lie in the tails, so the points are spread wider, and weighted.
        widened = 1 + 2 * _polynomial_degree(self._model) / len(root)
        probability = np.exp((1 - widened) / 2 * (coordinates**2).sum(axis=0))
        return np.sqrt(widened) * root @ coordinates, of_draws, probability / probability.sum()

    def step_covariance(
        self, state: Array, points: int, generator: np.random.Generator, t: float = 0
    ) -> Array:
        """Σ = Cov[(Ω' - Ω)/δt]. The samples of a step are independent."""
        eigenvalues, units = bands(self._model).eigenvalues, self._model.p + self._model.k
        draws = inputs.normal_count(graph_of(self._model))
        inputs.check_sampled_dimensions(len(eigenvalues) * units + draws)
        # Each band gives an independent part of the fields.
        covariances = eigenvalues[:, None, None] * self.drift.band_omegas(state)
        parts, of_draws, probability = self._inputs(block_diag(*covariances), points, generator)
        parts = parts.reshape(len(eigenvalues), -1, points)
        rates = self.drift.sampled_rates(state[:, None], parts, of_draws, t)
        deviations = (rates - (rates @ probability)[:, None]) * np.sqrt(probability)
        return np.asarray(deviations @ deviations.T / self._model.batch)
