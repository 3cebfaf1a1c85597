"""The ODE near a state: Dψ, the covariance Σ of a step, and fixed points.

A state here is every distinct entry of Q, M and any a, since noise breaks the start's symmetry.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtri
from scipy.stats import qmc

from sgdlimit import activations
from sgdlimit.activations._arrays import values_and_slopes
from sgdlimit.model import Array, Model
from sgdlimit.starts import Overlaps
from sgdlimit.theory.drift import Drift, signed_risk, term_weights

_STEP = 1e-5  # For central differences, which are then good to about 1e-10.


def _derivative(function: Callable[[Array], Array], state: Array) -> Array:
    steps = _STEP * np.eye(len(state))
    return np.array([(function(state + h) - function(state - h)) / (2 * _STEP) for h in steps]).T


class Linearisation:
    def __init__(self, model: Model, start: Overlaps, ode: str = "full") -> None:
        self._model, self._P, self._ode = model, start.P, ode
        self.drift = Drift(model, start, ode, symmetric=False)
        student, teacher = map(activations.find, (model.activation, model.teacher))
        self._degree = max(len(getattr(x, "COEFFICIENTS", [0])) - 1 for x in (student, teacher))
        if getattr(student, "SLOPE_JUMPS", False):
            raise ValueError("this activation's derivative jumps, so quadrature cannot give Dψ")

    def jacobian(self, state: Array) -> Array:
        return _derivative(self.drift, state)

    def risk_gradient(self, state: Array) -> Array:
        steps = _STEP * np.eye(len(state))
        up, down = (
            signed_risk(self._model, self._P, self.drift.unpack(x))
            for x in (state + steps, state - steps)
        )
        return np.asarray((up - down) / (2 * _STEP))

    def step_covariance(self, state: Array, points: int, numbers: np.random.Generator) -> Array:
        """Σ = Cov[(Ω' - Ω)/δt], from a scrambled Sobol' rule over the fields and the noise."""
        model, p = self._model, self._model.p
        now = self.drift.unpack(state)
        Q, M, a = now["Q"], now["M"], now.get("a", np.ones(p))
        values, vectors = np.linalg.eigh(np.block([[Q, M], [M.T, self._P]]))
        # The rule is most even in its first coordinates, so they get the largest variances.
        root = (vectors * np.sqrt(values.clip(0)))[:, ::-1]
        normals = ndtri(qmc.Sobol(len(root) + 1, rng=numbers).random(points) + 2.0**-31).T
        # A polynomial's moments lie in the tails, so the rule is widened and its points weighted.
        widened = 1 + 2 * self._degree / len(root)
        weights = np.exp((1 - widened) / 2 * (normals[1:] ** 2).sum(axis=0))
        weights /= weights.sum()
        fields = np.sqrt(widened) * root @ normals[1:]
        sigma, slope = values_and_slopes(model.activation, fields[:p])
        label = model.teacher_layer @ values_and_slopes(model.teacher, fields[p:])[0] / model.k
        residual = label + np.sqrt(model.noise) * normals[0] - a @ sigma / p
        learning, variance, rest = term_weights(model, self._ode)
        push = a[:, None] * residual * slope
        half = learning * fields[:p] + variance / 2 * push
        j, l = np.tril_indices(p)
        of_M = (learning * push[:, None] * fields[p:]).reshape(-1, points)
        of_a = rest * model.gamma_second / p * residual * sigma
        rates = np.vstack([push[j] * half[l] + push[l] * half[j], of_M, of_a])[: len(state)]
        rates = (rates - (rates @ weights)[:, None]) * np.sqrt(weights)
        return np.asarray(rates @ rates.T)


def fixed_point(linear: Linearisation) -> Array:
    """A zero of ψ near the start, by Newton's method. Least squares lets Dψ be singular."""
    psi, state = linear.drift, linear.drift.start
    with np.errstate(all="ignore"):
        for _ in range(200):
            if (size := np.linalg.norm(psi(state))) < 1e-14:
                return state
            if not np.isfinite(jacobian := linear.jacobian(state)).all():
                break
            step = np.linalg.lstsq(jacobian, psi(state), rcond=1e-8)[0]
            trials = (state - step / 2**halvings for halvings in range(30))
            if (better := next((x for x in trials if np.linalg.norm(psi(x)) < size), None)) is None:
                break
            state = better
    raise ValueError(f"found no fixed point near this guess: |ψ| stopped falling at {size:.2g}")


def plateau_guess(model: Model) -> Overlaps:
    """The symmetric plateau of erf at p = k and P = I, as γ_eff → 0 (Saad and Solla, 1995)."""
    p, k = model.p, model.k
    return Overlaps(np.full((p, p), 1 / (2 * k - 1)), np.full((p, k), (k * (2 * k - 1)) ** -0.5))
