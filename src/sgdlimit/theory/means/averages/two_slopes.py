"""Exact averages for σ(x) = b x + e |x|, such as relu and leaky relu. Then σ′ = b + e sign(x).

Each field is taken as a vector, so that covariances are dot products, and each average is a sum
over the angles between those vectors and between their planes.
"""

import numpy as np

from sgdlimit.problem.state import Array
from sgdlimit.theory.means.averages import four_signs
from sgdlimit.theory.means.averages.protocol import Accuracy, Bounded, Residual, with_own

Slopes = tuple[float, float]  # Left and right of 0.

# Ω is known to rounding, and so its vectors only to the square root of that.
_RESOLUTION = 1e-8


def _parts(slopes: Slopes) -> tuple[float, float]:
    """b and e."""
    left, right = slopes
    return (right + left) / 2, (right - left) / 2


def _geometry(covariance: Array, first: Array, second: Array) -> tuple[Array, Array]:
    """2/π times the area that two vectors span, and the mean product of their fields' signs."""
    area = np.sqrt(np.maximum(first * second - covariance**2, 0))
    return 2 / np.pi * area, 2 / np.pi * np.arctan2(covariance, area)


def correlation(f: Slopes, g: Slopes, covariance: Array, first: Array, second: Array) -> Array:
    straight, bent = np.multiply(_parts(f), _parts(g))
    area, signs = _geometry(covariance, first, second)
    return np.asarray(straight * covariance + bent * (area + covariance * signs))


def _unit_vectors(omega: Array, lengths: Array) -> Bounded:
    """A row for each field, and how far rounding can then move an angle.

    They are independent by `_RESOLUTION` at the least, so that every angle exists.
    """
    scales = np.where(lengths > 0, lengths, 1)
    correlations = omega / np.outer(scales, scales)
    np.fill_diagonal(correlations, 1)
    values, vectors = np.linalg.eigh(correlations)
    widths = np.sqrt(values.clip(_RESOLUTION**2))
    rows = vectors * widths
    blur = _RESOLUTION**2 * len(omega) / widths[0]
    return Bounded(rows / np.linalg.norm(rows, axis=1, keepdims=True), blur)


class TwoSlopes:
    learning_accuracy: Accuracy = "exact"
    variance_accuracy: Accuracy = "bounded"
    has_sampled = False

    def __init__(self, student: Slopes, teacher: Slopes, k: int) -> None:
        self._student, self._teacher, self._k = _parts(student), _parts(teacher), k

    def _parts_by_unit(self, count: int) -> Array:
        """b and e, each over the units."""
        return np.repeat([self._student, self._teacher], [count - self._k, self._k], axis=0).T

    def learning_term(self, omega: Array, residual: Residual) -> Bounded:
        p, (b, e) = len(omega) - self._k, self._student
        straight, bent = self._parts_by_unit(len(omega)) * residual.weight
        rows, own = omega[:p], omega.diagonal()[:p, None]
        area, signs = _geometry(rows, own, omega.diagonal())
        along_itself = e * (area @ bent)[:, None] / np.where(own > 0, own, 1)
        return Bounded(with_own(b * straight + e * bent * signs, along_itself[:, 0]))

    def variance_term(self, omega: Array, residual: Residual, pairs: Array) -> Bounded:
        if not np.isfinite(omega).all():
            return Bounded(np.full(len(pairs), np.nan))
        lengths = np.sqrt(omega.diagonal().clip(0))
        weight = residual.pair_weight * np.outer(lengths, lengths)
        parts = self._parts_by_unit(len(omega))
        rows, blur = _unit_vectors(omega, lengths)
        of_gap = four_signs.sums(rows, parts, weight, pairs)

        j, l = pairs.T
        b, e = self._student
        _, signs = _geometry(omega[j, l], omega[j, j], omega[l, l])
        of_noise = residual.noise * (b * b + e * e * signs)
        steepest = np.abs(parts).sum(axis=0).max()
        size = steepest**4 * np.abs(weight).sum() + steepest**2 * residual.noise
        return Bounded(of_gap + of_noise, (blur + four_signs.ERROR) * size)
