"""The ODE's two Gaussian averages for any activations, with jumps and kinks, at any norm.

The fields λ of the p students and then the k teachers are normal with the covariance Ω. The
residual is E = gap + √noise ζ, where gap = Σ_a weight_a σ_a(λ_a).

The learning term, the mean of E σ′(λ_j) λ_b, needs only averages over two fields. The variance
term, the mean of E² σ′(λ_j) σ′(λ_l), is the product of the means of E² and of σ′_j σ′_l, which
again need only two fields, plus the covariance of gap² with σ′_j σ′_l. That covariance comes from a
square lattice of points (`lattice.py`) where that is cheap enough, and else from Sobol' points.

Each average comes with a bound on its error. The rest of the error is estimated by the solver, from
the gap to a *perturbed* average, which takes a shifted lattice or other points.
"""

import functools
from typing import NamedTuple

import numpy as np

from sgdlimit.problem.activations import AnyActivation
from sgdlimit.problem.activations.evaluation import values_and_slopes
from sgdlimit.problem.activations.pieces import smooth_pieces
from sgdlimit.problem.state import Array
from sgdlimit.theory.means import sobol
from sgdlimit.theory.means.averages import lattice, two_fields
from sgdlimit.theory.means.averages.protocol import Accuracy, Bounded, Residual, add_to_diagonal
from sgdlimit.theory.means.averages.series import FieldFunction

_POINT_COUNT, _PERTURBED_POINT_COUNT = 2**16, 2**14
# The points may miss a known mean by this share by chance. More shows that too few of them hold it.
_CHANCE_MISS = 0.1
# A perturbed lattice could have much the same error, which its gap would then miss. So the bound
# has this share of the lattice's known error in E[gap²], times the largest E[σ′σ′]. It is tuned.
_SHARED_LATTICE_ERROR = 0.1


class _KnownMeans(NamedTuple):
    """The two factors' own means. They also show the error of a lattice or a sample."""

    square_gap: Bounded  # E[gap²].
    slope_products: Bounded  # E[σ′_j σ′_l], over (j, l).


@functools.lru_cache(maxsize=10)
def _normals(units: int, perturbation: int) -> tuple[Array, Array]:
    """Return standard normals over (unit, point), and each point's probability."""
    count = _PERTURBED_POINT_COUNT if perturbation else _POINT_COUNT
    generator = np.random.default_rng(perturbation)
    variance = sobol.widened_variance(units)
    # The last coordinate is not used, but the scramble, and so each result's digits, depend on it.
    normals, probabilities = sobol.weighted_normals(
        units + 1, count, generator, variance, widened=slice(-1)
    )
    return np.ascontiguousarray(normals[:, :-1].T), probabilities


def _excess_miss(sampled: Array, known: Array, allowed: Array) -> float:
    """Return the most by which a sampled mean misses the known one, beyond what is allowed."""
    return float(np.maximum(np.abs(sampled - known) - allowed, 0).max())


class GeneralAverages:
    """The `protocol.Averages` of any two activations. A `perturbation` above 0 perturbs them."""

    learning_accuracy: Accuracy = "bounded"

    def __init__(
        self, student: AnyActivation, teacher: AnyActivation, k: int, perturbation: int
    ) -> None:
        self._student, self._teacher, self._k = student, teacher, k
        self._perturbation = perturbation
        self.has_sampled = False
        pieces = smooth_pieces(student)
        # Every scramble may miss a narrow feature, so then no miss is put down to chance.
        is_narrow = pieces.has_narrow_piece or smooth_pieces(teacher).has_narrow_piece
        self._chance_miss = 0 if is_narrow else _CHANCE_MISS
        has_jumps = len(pieces.jumps) + len(pieces.slope_jumps) > 0
        self.variance_accuracy: Accuracy = "rough" if has_jumps else "sampled"

    def _with_activations(
        self, f: FieldFunction, omega: Array, units: slice, times_y: bool = False
    ) -> Bounded:
        """Return E[f(λ_j) σ_a(λ_a)] over (j, a), for each j among `units` and every unit a.

        With `times_y`, the product also has λ_a's part across λ_j, scaled to a variance of 1.
        """
        p, variances = len(omega) - self._k, omega.diagonal()
        parts = [
            two_fields.mean(
                f, FieldFunction(sigma), omega[units, a], variances[units], variances[a], times_y
            )
            for sigma, a in ((self._student, slice(p)), (self._teacher, slice(p, None)))
        ]
        return Bounded(np.hstack([x.value for x in parts]), np.hstack([x.error for x in parts]))

    def learning_term(self, omega: Array, residual: Residual) -> Bounded:
        """Return H over (student, unit), such that HΩ is the learning term, and HΩ's error.

        In E[σ_a σ′_j λ_b], only λ_b's part in the plane of λ_j and λ_a counts. So it is enough to
        have the mean times each axis of that plane: z along λ_j, and y across it. Integrating by
        parts instead would lose a jump.
        """
        students = slice(len(omega) - self._k)
        rows, variances = omega[students], omega.diagonal()
        divisors = np.where(variances > 0, variances, np.inf)[students]  # A zero student gives 0.
        times_z, slope = (FieldFunction(self._student, x) for x in ("z times slope", "slope"))
        along = self._with_activations(times_z, omega, students)
        across = self._with_activations(slope, omega, students, times_y=True)
        width = two_fields.planes(rows, variances[students], variances).across
        H = residual.weight * across.value / np.where(width > 0, width, np.inf)
        diagonal = along.value @ residual.weight / np.sqrt(divisors)
        diagonal -= (H * rows).sum(axis=1) / divisors
        error = np.asarray(along.error + across.error) @ np.abs(residual.weight)
        longest_norm = np.sqrt(variances.max().clip(0))
        return Bounded(add_to_diagonal(H, diagonal), error.max() * longest_norm)

    def _mean_square_gap(self, omega: Array, residual: Residual) -> Bounded:
        p = len(omega) - self._k
        students = self._with_activations(FieldFunction(self._student), omega, slice(p))
        teachers = self._with_activations(FieldFunction(self._teacher), omega, slice(p, None))
        value = np.vstack([students.value, teachers.value]) * residual.pair_weight
        error = np.vstack([students.error, teachers.error]) * np.abs(residual.pair_weight)
        return Bounded(value.sum(), error.sum())

    def variance_term(self, omega: Array, residual: Residual, pairs: Array) -> Bounded:
        p = len(omega) - self._k
        slope = FieldFunction(self._student, "slope")
        variances = omega.diagonal()[:p]
        products = two_fields.mean(slope, slope, omega[:p, :p], variances, variances)
        known = _KnownMeans(self._mean_square_gap(omega, residual), products)
        size = lattice.affordable_size(self._student, self._teacher, omega, self._k, len(pairs))
        if size is None:
            covariance = self._sampled_covariance(omega, residual, pairs, known)
        else:
            covariance = self._lattice_covariance(omega, residual, pairs, known, size)
        square_residual = known.square_gap.value + residual.noise
        error = covariance.error + np.abs(square_residual) * np.max(products.error)
        error += known.square_gap.error * np.abs(products.value).max()
        return Bounded(square_residual * products.value[*pairs.T] + covariance.value, error)

    def _lattice_covariance(
        self, omega: Array, residual: Residual, pairs: Array, known: _KnownMeans, size: lattice.Size
    ) -> Bounded:
        """Return the covariance of gap² with σ′_j σ′_l for each pair, from a lattice."""
        both = self._student, self._teacher
        is_perturbed = self._perturbation > 0
        means = lattice.means(
            *both, omega, self._k, residual.pair_weight, pairs, size, is_perturbed
        )
        covariance = means.product - means.square_gap * means.slopes
        miss = np.abs(means.square_gap - known.square_gap.value).max()
        return Bounded(covariance, _SHARED_LATTICE_ERROR * miss * known.slope_products.value.max())

    def _sampled_covariance(
        self, omega: Array, residual: Residual, pairs: Array, known: _KnownMeans
    ) -> Bounded:
        """Return the covariance of gap² with σ′_j σ′_l for each pair, from Sobol' points.

        If the points get a known mean wrong by more than chance, they have missed some region. The
        error is that excess times the largest value of the other factor.
        """
        self.has_sampled = True
        p = len(omega) - self._k
        square_gap, products = known
        normals, probabilities = _normals(len(omega), self._perturbation)
        fields = sobol.teachers_first_root(omega, self._k) @ normals
        values, slopes = values_and_slopes(self._student, fields[:p])
        values = np.vstack([values, values_and_slopes(self._teacher, fields[p:])[0]])
        squares = np.einsum("ai,ai->i", residual.pair_weight @ values, values)
        deviations = (squares - square_gap.value) * probabilities
        covariance = (slopes * deviations) @ slopes.T - deviations.sum() * products.value

        sizes = np.abs(slopes)
        allowed = self._chance_miss * probabilities
        sampled_products = (slopes * probabilities) @ slopes.T
        slope_miss = _excess_miss(sampled_products, products.value, (sizes * allowed) @ sizes.T)
        gap_miss = _excess_miss(
            squares @ probabilities, square_gap.value, np.abs(squares) @ allowed
        )
        error = slope_miss * np.abs(squares).max() + gap_miss * sizes.max() ** 2
        return Bounded(covariance[*pairs.T], error)
