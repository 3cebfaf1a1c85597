"""Gaussian averages with no closed form. Nothing here inverts Ω, so it may be singular."""

import functools
from collections.abc import Iterator

import numpy as np

from sgdlimit import activations
from sgdlimit.activations import AnyActivation
from sgdlimit.activations._arrays import values_and_slopes
from sgdlimit.model import Array, Model

POINTS = 2**16
_TERMS, _NODES = 96, (np.arange(512) - 255.5) * 20 / 512


@functools.cache
def _hermite() -> Array:
    """The orthonormal Hermite polynomials times the midpoint rule's weights, a column each."""
    rows = [0 * _NODES, np.exp(-(_NODES**2) / 2) / np.sqrt(2 * np.pi) * 20 / len(_NODES)]
    for m in range(1, _TERMS):
        rows.append((_NODES * rows[-1] - np.sqrt(m - 1) * rows[-2]) / np.sqrt(m))
    return np.array(rows[1:]).T.copy()


def _expansions(activation: AnyActivation, variance: Array) -> list[Array]:
    """The Hermite coefficients of σ and of σ′ at this variance, along a new last axis."""
    both = values_and_slopes(activation, np.sqrt(np.abs(variance))[..., None, None] * _NODES)
    return [(each @ _hermite())[..., 0, :] for each in both]  # Row by row, whatever the batch.


def _mehler(a: Array, b: Array, covariance: Array, variances: Array, terms: int = _TERMS) -> Array:
    """The mean of a product, from its factors' coefficients and the product of their variances."""
    rho = covariance / np.sqrt(np.where(variances > 0, variances, 1))
    total = np.zeros(covariance.shape)
    for m in reversed(range(terms)):
        total = total * rho + a[..., m] * b[..., m]
    return total


def correlation(
    f: AnyActivation, g: AnyActivation, covariance: Array, first: Array, second: Array
) -> Array:
    """E[f(u) g(v)] by Mehler's series in the correlation of u and v."""
    return _mehler(_expansions(f, first)[0], _expansions(g, second)[0], covariance, first * second)


@functools.lru_cache(maxsize=8)
def _normals(dimensions: int, rule: int, points: int) -> Array:
    from scipy.special import ndtri
    from scipy.stats import qmc

    uniform = qmc.Sobol(dimensions, rng=np.random.default_rng(rule)).random(points)
    return np.ascontiguousarray(ndtri(uniform + 2.0**-31).T)


class Sampled:
    """ψ's terms from a fixed scrambled Sobol' rule. The fields are Ω^½ z with the symmetric root,
    which has no choices to jump between, so the terms are smooth in Ω. Where σ′ is continuous,
    ψ_GF comes from Mehler's series instead, which is far more accurate.

    Rule 0 is the one to use. The others are smaller, and independent, to judge it by.
    """

    def __init__(self, model: Model, rule: int) -> None:
        self._model, self._rule = model, rule
        self._points, self._terms = (POINTS // 4, _TERMS // 2) if rule else (POINTS, _TERMS - 1)
        student = activations.find(model.activation)
        self._wedges = getattr(student, "SLOPE_IS_A_STEP", False)
        self._jumps = getattr(student, "SLOPE_JUMPS", False)

    def _learning_by_series(self, omega: Array, weight: Array) -> Array:
        """By Stein's lemma, E[σ_a σ′_j λ_b] = Ω_ab E[σ′_a σ′_j] + Ω_jb E[σ_a σ″_j]."""
        model, p, variance = self._model, self._model.p, omega.diagonal()
        layers = (
            _expansions(model.activation, variance[:p]),
            _expansions(model.teacher, variance[p:]),
        )
        (value, slope), own = np.concatenate(layers, axis=1), variance[:p, None]
        curvature = slope[:p, 1:] * np.sqrt(np.arange(1, _TERMS) / np.where(own > 0, own, 1))
        moments = omega[:p], own * variance, self._terms
        direct = _mehler(slope[:p, None], slope, *moments) * weight @ omega
        return np.asarray(
            direct + (_mehler(curvature[:, None], value, *moments) @ weight)[:, None] * omega[:p]
        )

    def _residual(self, fields: Array, weight: Array) -> tuple[Array, Array]:
        model, p = self._model, self._model.p
        values, slopes = values_and_slopes(model.activation, fields[:p])
        targets = values_and_slopes(model.teacher, fields[p:])[0]
        return weight[:p] @ values + weight[p:] @ targets, slopes

    def _in_wedges(self, root: Array, pairs: Array) -> Iterator[tuple[float, Array]]:
        """For each pair, the chance that both fields are positive, and fields given that.

        Two more coordinates of the rule are the angle and the radius in the pair's plane, so no
        point ever crosses the wedge's edge.
        """
        from scipy.special import ndtr

        normals = _normals(len(root) + 2, self._rule, self._points // 4)
        turn, radius = ndtr(normals[0]), np.sqrt(-2 * np.log(ndtr(normals[1])))
        for j, l in pairs:
            length = np.linalg.norm(root[j])
            first = root[j] / (length or 1)
            rest = root[l] - (along := root[l] @ first) * first
            across = np.linalg.norm(rest)
            plane = np.array([first, rest / across if across > 1e-7 * length else 0 * rest])
            opening = np.pi - np.arctan2(across, along)
            angle, inside = np.pi / 2 - opening * turn, root @ plane.T
            fields = (root - inside @ plane) @ normals[2:] + inside @ (
                radius * [np.cos(angle), np.sin(angle)]
            )
            yield opening / (2 * np.pi) * bool(length and root[l].any()), fields

    def terms(self, omega: Array, weight: Array, pairs: Array) -> tuple[Array, Array]:
        """An activation file's `learning_term` and `variance_term`, for weights of rank one."""
        p, noise = self._model.p, self._model.noise
        if not np.isfinite(omega).all():
            return omega[:p] * np.nan, np.full(len(pairs), np.nan)
        values, vectors = np.linalg.eigh(omega)
        root = (vectors * np.sqrt(values.clip(0))) @ vectors.T
        if not self._wedges:
            fields = root @ _normals(len(root), self._rule, self._points)
            residual, slopes = self._residual(fields, weight)
            variance = (slopes * (residual**2 + noise)) @ slopes.T / self._points
            if self._jumps:
                return (slopes * residual) @ fields.T / self._points, variance[*pairs.T]
            return self._learning_by_series(omega, weight), variance[*pairs.T]
        learning, variance = np.zeros_like(omega[:p]), np.zeros(len(pairs))
        for index, (chance, fields) in enumerate(self._in_wedges(root, pairs)):
            residual, (j, l) = self._residual(fields, weight)[0], pairs[index]
            variance[index] = chance * (np.mean(residual**2) + noise)
            if j == l:
                learning[j] = chance * fields @ residual / len(residual)
        return learning, variance
