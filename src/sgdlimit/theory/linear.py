"""The ODE near a state: Dψ, the covariance Σ of a step, and fixed points.

A state here is every distinct entry of Q and M, since noise breaks any symmetry of the start.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtri
from scipy.stats import qmc

from sgdlimit.activations._arrays import values_and_slopes
from sgdlimit.model import Array, Model
from sgdlimit.starts import Overlaps
from sgdlimit.theory.drift import Drift, signed_risk, term_weights

_STEP = 1e-5  # For central differences, which are then good to about 1e-10.


def _derivative(function: Callable[[Array], Array], state: Array) -> Array:
    steps = _STEP * np.eye(len(state))
    return np.array([function(state + h) - function(state - h) for h in steps]).T / (2 * _STEP)


class Linearisation:
    def __init__(self, model: Model, start: Overlaps, ode: str = "full") -> None:
        self._model, self._P, self._ode = model, start.P, ode
        self.drift = Drift(model, start.Q, start.M, start.P, ode, symmetric=False)

    def jacobian(self, state: Array) -> Array:
        return _derivative(self.drift, state)

    def risk_gradient(self, state: Array) -> Array:
        steps = _STEP * np.eye(len(state))
        up, down = (
            signed_risk(self._model, *self.drift.unpack(x), self._P)
            for x in (state + steps, state - steps)
        )
        return np.asarray(up - down) / (2 * _STEP)

    def step_covariance(self, state: Array, points: int, numbers: np.random.Generator) -> Array:
        """Σ = Cov[(Ω' - Ω)/δt], from a scrambled Sobol' rule over the fields and the noise."""
        model, p = self._model, self._model.p
        Q, M = self.drift.unpack(state)
        values, vectors = np.linalg.eigh(np.block([[Q, M], [M.T, self._P]]))
        # The rule is most even in its first coordinates, so they get the largest variances.
        root = (vectors * np.sqrt(values.clip(0)))[:, ::-1]
        normals = ndtri(qmc.Sobol(len(root) + 1, rng=numbers).random(points) + 2.0**-31).T
        fields = root @ normals[1:]
        sigma, slope = values_and_slopes(model.activation, fields)
        residual = (
            sigma[p:].mean(axis=0) - sigma[:p].mean(axis=0) + np.sqrt(model.noise) * normals[0]
        )
        push, (learning, variance) = residual * slope[:p], term_weights(model, self._ode)
        half = learning * fields[:p] + variance / 2 * push
        j, l = np.tril_indices(p)
        of_M = (learning * push[:, None] * fields[p:]).reshape(-1, points)
        rates = np.vstack([push[j] * half[l] + push[l] * half[j], of_M])
        rates -= self.drift(state)[:, None]
        return np.asarray(rates @ rates.T / points)


def fixed_point(linear: Linearisation) -> Array:
    """A zero of ψ near the start, by Newton's method. Least squares lets Dψ be singular."""
    psi, state = linear.drift, linear.drift.start
    with np.errstate(all="ignore"):
        for _ in range(200):
            if (size := np.linalg.norm(psi(state))) < 1e-14:
                return state
            step = np.linalg.lstsq(linear.jacobian(state), psi(state), rcond=1e-8)[0]
            trials = (state - step / 2**halvings for halvings in range(30))
            if (better := next((x for x in trials if np.linalg.norm(psi(x)) < size), None)) is None:
                break
            state = better
    raise ValueError(f"found no fixed point near this guess: |ψ| stopped falling at {size:.2g}")


def plateau_guess(model: Model) -> Overlaps:
    """The symmetric plateau of erf at p = k and P = I, as γ_eff → 0 (Saad and Solla, 1995)."""
    p, k = model.p, model.k
    return Overlaps(np.full((p, p), 1 / (2 * k - 1)), np.full((p, k), (k * (2 * k - 1)) ** -0.5))
