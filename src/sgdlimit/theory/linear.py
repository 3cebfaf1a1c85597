"""The ODE near a state: Dψ, and the covariance Σ of a step.

A state here is every distinct entry of Q, M and any a, since noise breaks the start's symmetry.
"""

import numpy as np
from scipy.special import ndtri
from scipy.stats import qmc

from sgdlimit.problem import activations, algorithm
from sgdlimit.problem.model import Model, update
from sgdlimit.problem.overlaps import Overlaps
from sgdlimit.problem.state import Array
from sgdlimit.theory.drift import Drift
from sgdlimit.theory.jacobian import STEP, Jacobian
from sgdlimit.theory.odes import term_weights
from sgdlimit.theory.risk import signed_risk
from sgdlimit.theory.samples import sample_steps


def _polynomial_degree(model: Model) -> int:
    """The higher of the student's and the teacher's, or 0 if neither is a polynomial."""
    of = algorithm.of(model)
    counts = [len(activations.find(each).coefficients) for each in (of.student, of.teacher)]
    return max(*counts, 1) - 1


class Linearisation:
    def __init__(self, model: Model, start: Overlaps, ode: str = "full") -> None:
        self._model, self._P = model, start.P
        self.drift = Drift(model, start, term_weights(model, ode), symmetric=False)
        self.jacobian = Jacobian(self.drift)

    def largest_eigenvalue(self, state: Array) -> float:
        """The largest real part among Dψ's."""
        return float(np.linalg.eigvals(self.jacobian(state)).real.max())

    def risk_gradient(self, state: Array) -> Array:
        steps = STEP * np.eye(len(state))
        up = signed_risk(self._model, self._P, self.drift.entries.unpack(state + steps))
        down = signed_risk(self._model, self._P, self.drift.entries.unpack(state - steps))
        return np.asarray((up.value - down.value) / (2 * STEP))

    def _inputs(
        self, omega: Array, points: int, numbers: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        """The fields, ζ and the probability of each point of a scrambled Sobol' rule."""
        values, vectors = np.linalg.eigh(omega)
        # The rule is most even in its first coordinates, so they get the largest variances.
        root = (vectors * np.sqrt(values.clip(0)))[:, ::-1]
        normals = ndtri(qmc.Sobol(len(root) + 1, rng=numbers).random(points) + 2.0**-31).T
        zeta, coordinates = normals[0], normals[1:]
        # A polynomial's moments lie in the tails, so the rule is widened and its points weighted.
        widened = 1 + 2 * _polynomial_degree(self._model) / len(root)
        probability = np.exp((1 - widened) / 2 * (coordinates**2).sum(axis=0))
        return np.sqrt(widened) * root @ coordinates, zeta, probability / probability.sum()

    def step_covariance(
        self, state: Array, points: int, numbers: np.random.Generator, t: float = 0
    ) -> Array:
        """Σ = Cov[(Ω' - Ω)/δt]. Decay is not random, and the samples of a step are independent."""
        entries, weights, p = self.drift.entries, self.drift.weights_at(t), self._model.p
        now = entries.unpack(state)
        omega = np.block([[now["Q"], now["M"]], [now["M"].T, self._P]])
        fields, zeta, probability = self._inputs(omega, points, numbers)
        pushes, layer_gains = sample_steps(self._model, fields, zeta, now.get("a"))

        j, l = entries.pairs.T
        half = weights.learning * fields[:p] + weights.variance / 2 * pushes
        of_Q = pushes[j] * half[l] + pushes[l] * half[j]
        of_M = weights.learning * pushes[:, None] * fields[p:]
        of_a = np.zeros_like(pushes) if layer_gains is None else weights.layer * layer_gains
        rates = entries.pack(of_Q, of_M, of_a if "a" in now else None)
        rates = self.drift.constrained(rates, state)
        deviations = (rates - (rates @ probability)[:, None]) * np.sqrt(probability)
        return np.asarray(deviations @ deviations.T / update(self._model).samples)
