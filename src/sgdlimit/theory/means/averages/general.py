"""The averages for any two activations, with jumps and kinks, at any norm."""

from typing import NamedTuple

import numpy as np

from sgdlimit.problem.activations import AnyActivation
from sgdlimit.problem.activations.evaluation import values_and_slopes
from sgdlimit.problem.activations.pieces import smooth_pieces
from sgdlimit.problem.state import Array
from sgdlimit.theory.means import sobol
from sgdlimit.theory.means.averages import lattice, two_fields
from sgdlimit.theory.means.averages.protocol import Accuracy, Bounded, Residual, with_own
from sgdlimit.theory.means.averages.series import Factor

# A known mean that the points miss by more than this share has its weight in too few of them.
_FAIR_MISS = 0.1
# The share of the lattice's error in E[gap²] that is stated, in case its replicate errs as it does.
_OF_LEFT_OUT = 0.1


class _Known(NamedTuple):
    risk: Bounded  # E[gap²].
    products: Bounded  # E[σ′_j σ′_l].


def _unseen(sampled: Array, known: Array, allowed: Array) -> float:
    return float(np.maximum(np.abs(sampled - known) - allowed, 0).max())


class General:
    learning_accuracy: Accuracy = "bounded"

    def __init__(
        self, student: AnyActivation, teacher: AnyActivation, k: int, replicate: int
    ) -> None:
        self._student, self._teacher, self._k, self._replicate = student, teacher, k, replicate
        self.has_sampled = False
        # Every set may miss a narrow feature, so then no miss is put down to chance.
        is_narrow = (
            smooth_pieces(student).has_narrow_piece or smooth_pieces(teacher).has_narrow_piece
        )
        self._fair_miss = 0 if is_narrow else _FAIR_MISS
        self.variance_accuracy = accuracy(student)

    def _with_each_value(
        self, f: Factor, omega: Array, units: slice, times_y: bool = False
    ) -> Bounded:
        """E[f(λ_j) σ_a(λ_a)], for each j of these units and every a."""
        p, variances = len(omega) - self._k, omega.diagonal()
        layers = (self._student, slice(p)), (self._teacher, slice(p, None))
        parts = [
            two_fields.mean(f, Factor(of), omega[units, a], variances[units], variances[a], times_y)
            for of, a in layers
        ]
        return Bounded(np.hstack([x.value for x in parts]), np.hstack([x.error for x in parts]))

    def learning_term(self, omega: Array, residual: Residual) -> Bounded:
        """In E[σ_a σ′_j λ_b], only λ_b's part in the plane of λ_j and λ_a counts. Nothing is
        integrated by parts, which would lose a jump."""
        students = slice(len(omega) - self._k)
        rows, variances = omega[students], omega.diagonal()
        own = np.where(variances > 0, variances, np.inf)[students]
        along = self._with_each_value(Factor(self._student, "tilted slope"), omega, students)
        across = self._with_each_value(Factor(self._student, "slope"), omega, students, True)
        width = two_fields.planes(rows, variances[students], variances).across
        of_others = residual.weight * across.value / np.where(width > 0, width, np.inf)
        of_itself = along.value @ residual.weight / np.sqrt(own)
        of_itself -= (of_others * rows).sum(axis=1) / own
        error = np.asarray(along.error + across.error) @ np.abs(residual.weight)
        longest = np.sqrt(variances.max().clip(0))
        return Bounded(with_own(of_others, of_itself), error.max() * longest)

    def _mean_square_gap(self, omega: Array, residual: Residual) -> Bounded:
        p = len(omega) - self._k
        students = self._with_each_value(Factor(self._student), omega, slice(p))
        teachers = self._with_each_value(Factor(self._teacher), omega, slice(p, None))
        value = np.vstack([students.value, teachers.value]) * residual.pair_weight
        error = np.vstack([students.error, teachers.error]) * np.abs(residual.pair_weight)
        return Bounded(value.sum(), error.sum())

    def variance_term(self, omega: Array, residual: Residual, pairs: Array) -> Bounded:
        """E[E²] E[σ′_j σ′_l] needs only pairs of fields. What is left is a covariance, which comes
        from a lattice if that is affordable, and else from samples."""
        p, slope = len(omega) - self._k, Factor(self._student, "slope")
        variances = omega.diagonal()[:p]
        products = two_fields.mean(slope, slope, omega[:p, :p], variances, variances)
        known = _Known(self._mean_square_gap(omega, residual), products)
        size = lattice.affordable_size(self._student, self._teacher, omega, self._k, len(pairs))
        if size is None:
            covariance = self._sampled_covariance(omega, residual, pairs, known)
        else:
            covariance = self._lattice_covariance(omega, residual, pairs, known, size)
        of_residual = known.risk.value + residual.noise
        error = covariance.error + np.abs(of_residual) * np.max(products.error)
        error += known.risk.error * np.abs(products.value).max()
        return Bounded(of_residual * products.value[*pairs.T] + covariance.value, error)

    def _lattice_covariance(
        self, omega: Array, residual: Residual, pairs: Array, known: _Known, size: lattice.Size
    ) -> Bounded:
        """The covariance of gap² and σ′_j σ′_l, on a lattice."""
        both = self._student, self._teacher
        is_replicate = self._replicate > 0
        found = lattice.means(
            *both, omega, self._k, residual.pair_weight, pairs, size, is_replicate
        )
        covariance = found.of_both - found.of_square_gap * found.of_slopes
        left_out = np.abs(found.of_square_gap - known.risk.value).max()
        return Bounded(covariance, _OF_LEFT_OUT * left_out * known.products.value.max())

    def _sampled_covariance(
        self, omega: Array, residual: Residual, pairs: Array, known: _Known
    ) -> Bounded:
        """The covariance of gap² and σ′_j σ′_l, from Sobol' points."""
        self.has_sampled = True
        p, (risk, products) = len(omega) - self._k, known
        fields, probability = sobol.points(omega, self._k, self._replicate)
        values, slopes = values_and_slopes(self._student, fields[:p])
        values = np.vstack([values, values_and_slopes(self._teacher, fields[p:])[0]])
        squares = np.einsum("ai,ai->i", residual.pair_weight @ values, values)
        excess = (squares - risk.value) * probability
        covariance = (slopes * excess) @ slopes.T - excess.sum() * products.value

        sizes = np.abs(slopes)
        sampled = (slopes * probability) @ slopes.T
        share = self._fair_miss * probability
        unseen_slopes = _unseen(sampled, products.value, (sizes * share) @ sizes.T)
        unseen_gap = _unseen(squares @ probability, risk.value, np.abs(squares) @ share)
        error = unseen_slopes * np.abs(squares).max() + unseen_gap * sizes.max() ** 2
        return Bounded(covariance[*pairs.T], error)


def accuracy(student: AnyActivation) -> Accuracy:
    return (
        "rough"
        if len(smooth_pieces(student).jumps) + len(smooth_pieces(student).slope_jumps)
        else "sampled"
    )
