"""Gaussian averages with no closed form. Nothing here inverts Ω, so it may be singular."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sgdlimit.problem import activations, algorithm
from sgdlimit.problem.activations import AnyActivation
from sgdlimit.problem.activations._arrays import values_and_slopes
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import Array

POINTS = 2**16
_TERMS = 96
_NODES = (np.arange(512) - 255.5) * 20 / 512


@functools.cache
def _hermite() -> Array:
    """The orthonormal Hermite polynomials times the midpoint rule's weights, a column each."""
    rows = [0 * _NODES, np.exp(-(_NODES**2) / 2) / np.sqrt(2 * np.pi) * 20 / len(_NODES)]
    for m in range(1, _TERMS):
        rows.append((_NODES * rows[-1] - np.sqrt(m - 1) * rows[-2]) / np.sqrt(m))
    return np.array(rows[1:]).T.copy()


class _Expansions(NamedTuple):
    """Hermite coefficients, along the last axis."""

    value: Array  # Of σ.
    slope: Array


def _expansions(activation: AnyActivation, variance: Array) -> _Expansions:
    fields = np.sqrt(np.abs(variance))[..., None, None] * _NODES
    values, slopes = values_and_slopes(activation, fields)
    # Each is a row of its own, so that its sums do not depend on what is computed beside it.
    return _Expansions((values @ _hermite())[..., 0, :], (slopes @ _hermite())[..., 0, :])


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
    of_f, of_g = _expansions(f, first), _expansions(g, second)
    return _mehler(of_f.value, of_g.value, covariance, first * second)


@functools.lru_cache(maxsize=8)
def _normals(dimensions: int, rule: int, points: int) -> Array:
    from scipy.special import ndtri
    from scipy.stats import qmc

    uniform = qmc.Sobol(dimensions, rng=np.random.default_rng(rule)).random(points)
    return np.ascontiguousarray(ndtri(uniform + 2.0**-31).T)


def symmetric_root(covariance: Array) -> Array:
    """Unlike eigenvectors, it has no choices to jump between, or to differ between libraries."""
    values, vectors = np.linalg.eigh(covariance)
    return np.asarray((vectors * np.sqrt(values.clip(0))) @ vectors.T)


def _points(rule: int) -> int:
    """Rule 0 is the one to use. The others are smaller, and independent, to judge it by."""
    return POINTS if rule == 0 else POINTS // 4


def fields_and_noise(omega: Array, rule: int) -> tuple[Array, Array]:
    """The fields over (unit, point) and ζ over the points, for a fixed scrambled Sobol' rule."""
    normals = _normals(len(omega) + 1, rule, _points(rule))
    root = symmetric_root(omega) if np.isfinite(omega).all() else omega * np.nan
    return root @ normals[:-1], normals[-1]


class Sampled:
    """The activations' averages from a fixed scrambled Sobol' rule, and so smooth in Ω. Where σ′ is
    continuous, ψ_GF comes from Mehler's series instead, which is far more accurate."""

    def __init__(self, model: Model, rule: int) -> None:
        self._model, self._rule = model, rule
        self._algorithm = algorithm.of(model)
        self._student = activations.find(model.activation)
        self._points = _points(rule)
        self._terms = _TERMS - 1 if rule == 0 else _TERMS // 2

    def _learning_by_series(self, omega: Array, weight: Array) -> Array:
        """By Stein's lemma, E[σ_a σ′_j λ_b] = Ω_ab E[σ′_a σ′_j] + Ω_jb E[σ_a σ″_j]."""
        p, variance = self._model.p, omega.diagonal()
        students = _expansions(self._algorithm.student, variance[:p])
        teachers = _expansions(self._algorithm.teacher, variance[p:])
        value = np.concatenate([students.value, teachers.value])
        slope = np.concatenate([students.slope, teachers.slope])
        own = variance[:p, None]
        curvature = students.slope[:, 1:] * np.sqrt(
            np.arange(1, _TERMS) / np.where(own > 0, own, 1)
        )
        moments = omega[:p], own * variance, self._terms
        through_slopes = _mehler(students.slope[:, None], slope, *moments) * weight @ omega
        through_curvature = _mehler(curvature[:, None], value, *moments) @ weight
        return np.asarray(through_slopes + through_curvature[:, None] * omega[:p])

    def _weighted_sum(self, fields: Array, weight: Array) -> tuple[Array, Array]:
        """Σ_a weight_a σ(λ_a), and the students' slopes."""
        p = self._model.p
        values, slopes = values_and_slopes(self._algorithm.student, fields[:p])
        teacher_values, _ = values_and_slopes(self._algorithm.teacher, fields[p:])
        return weight[:p] @ values + weight[p:] @ teacher_values, slopes

    def _in_wedges(self, root: Array, pairs: Array) -> Iterator[tuple[float, Array]]:
        """For each pair, the chance that both fields are positive, and fields given that.

        Two more coordinates of the rule are the angle and the radius in the pair's plane, so no
        point ever crosses the wedge's edge.
        """
        from scipy.special import ndtr

        normals = _normals(len(root) + 2, self._rule, self._points // 4)
        turn = ndtr(normals[0])
        radius = np.sqrt(-2 * np.log(ndtr(normals[1])))
        for j, l in pairs:
            length = np.linalg.norm(root[j])
            first = root[j] / (length or 1)
            along = root[l] @ first
            rest = root[l] - along * first
            across = np.linalg.norm(rest)
            second = rest / across if across > 1e-7 * length else np.zeros_like(rest)
            plane = np.array([first, second])
            opening = np.pi - np.arctan2(across, along)
            angle = np.pi / 2 - opening * turn
            inside = root @ plane.T
            in_plane = inside @ (radius * [np.cos(angle), np.sin(angle)])
            fields = (root - inside @ plane) @ normals[2:] + in_plane
            both_vary = length > 0 and root[l].any()
            yield opening / (2 * np.pi) if both_vary else 0.0, fields

    def _terms_in_wedges(self, root: Array, weight: Array, pairs: Array) -> tuple[Array, Array]:
        learning = np.zeros_like(root[: self._model.p])
        variance = np.zeros(len(pairs))
        for index, (chance, fields) in enumerate(self._in_wedges(root, pairs)):
            gap, _ = self._weighted_sum(fields, weight)
            variance[index] = chance * (np.mean(gap**2) + self._model.noise)
            j, l = pairs[index]
            if j == l:
                learning[j] = chance * fields @ gap / len(gap)
        return learning, variance

    def terms(self, omega: Array, weight: Array, pairs: Array) -> tuple[Array, Array]:
        """A `Definition`'s `learning_term` and `variance_term`, for weights of rank one."""
        if not np.isfinite(omega).all():
            return omega[: self._model.p] * np.nan, np.full(len(pairs), np.nan)
        root = symmetric_root(omega)
        if self._student.slope_is_a_step:
            return self._terms_in_wedges(root, weight, pairs)
        fields = root @ _normals(len(root), self._rule, self._points)
        gap, slopes = self._weighted_sum(fields, weight)
        variance = (slopes * (gap**2 + self._model.noise)) @ slopes.T / self._points
        if self._student.slope_jumps:
            learning = (slopes * gap) @ fields.T / self._points
        else:
            learning = self._learning_by_series(omega, weight)
        return learning, variance[*pairs.T]
