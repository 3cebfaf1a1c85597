"""A model's Gaussian averages: closed forms where its activations have them, else quadrature."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from sgdlimit import activations
from sgdlimit.activations import AnyActivation
from sgdlimit.model import Array, Model
from sgdlimit.theory import polynomials, quadrature

_WORTH_THREADS = 10**7  # Terms in ψ_var: some milliseconds of work.


def _coefficients(*pair: AnyActivation) -> list[Any] | None:
    found = [getattr(activations.find(each), "COEFFICIENTS", None) for each in pair]
    return found if all(found) else None


def correlation(
    f: AnyActivation, g: AnyActivation, covariance: Array, first: Array, second: Array
) -> Array:
    """E[f(u_i) g(v_j)] over the last two axes, from the variances of the u and of the v."""
    moments = covariance, first[..., None], second[..., None, :]
    if f == g and hasattr(module := activations.find(f), "correlation"):
        return np.asarray(module.correlation(*moments))
    if both := _coefficients(f, g):
        return polynomials.correlation(both[0], both[1], *moments)
    return quadrature.correlation(f, g, *moments)


class Averages:
    def __init__(self, model: Model, rule: int = 0, threads: int = 1) -> None:
        self._noise, self._threads, self._k = model.noise, threads, model.k
        self._closed: Any = None
        if both := _coefficients(model.activation, model.teacher):
            self._closed = polynomials.Polynomials(both[0], both[1], model.k)
        elif model.activation == model.teacher:
            self._closed = activations.find(model.activation)
        self.exact = hasattr(self._closed, "variance_term")
        self._sampled = quadrature.Sampled(model, rule)

    def terms(
        self, omega: Array, weight: Array, pair_weight: Array, pairs: Array
    ) -> tuple[Array, Array]:
        """The `learning_term` and the `variance_term` that `activations` describes."""
        if not self.exact:
            learning, variance = self._sampled.terms(omega, weight, pairs)
        if hasattr(self._closed, "learning_term"):
            learning = self._closed.learning_term(omega, weight, len(omega) - self._k)
        if not self.exact:
            return learning, variance

        def part(some: Array) -> Array:
            return np.asarray(self._closed.variance_term(omega, pair_weight, self._noise, some))

        if self._threads == 1 or len(pairs) * omega.size < _WORTH_THREADS:
            return learning, part(pairs)
        with ThreadPoolExecutor(self._threads) as pool:
            return learning, np.concatenate(
                list(pool.map(part, np.array_split(pairs, self._threads)))
            )
