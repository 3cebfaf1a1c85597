"""The drift ψ = (g ψ_GF + g² ψ_var) / max(g, g²): the mean of a step, over δt.

`means` has the means HΩ and V, and `rates` assembles them. A band with the eigenvalue s and the
share r of the coordinates has its own overlaps Ω_n. In them, those two means are s·HΩ_n and s·r·V.
"""

import functools

import numpy as np

from sgdlimit.problem import schedules, spreading, starts, validation
from sgdlimit.problem.model import Model, bands
from sgdlimit.problem.overlaps import Overlaps
from sgdlimit.problem.state import Array
from sgdlimit.theory import recognition
from sgdlimit.theory.averages import sampling
from sgdlimit.theory.averages.protocol import Bounded
from sgdlimit.theory.entries import Entries
from sgdlimit.theory.means import StepMeans, best_means
from sgdlimit.theory.odes import TermWeights
from sgdlimit.theory.rates import Terms, assemble
from sgdlimit.theory.samples import sample_steps
from sgdlimit.theory.symmetry import Reduction

_ROUNDING = 1e-14


class Drift:
    """ψ as a function of a flat state and the time, at first 0.

    The state's `entries` are those that the start leaves distinct, or all if not `symmetric`.
    A `replicate` above 0 serves to estimate ψ's error: it samples other points, and is wrong on
    purpose by the whole of each error that has a bound.
    """

    def __init__(
        self,
        model: Model,
        start: Overlaps,
        weights: TermWeights,
        *,
        threads: int = 1,
        symmetric: bool = True,
        replicate: int = 0,
    ) -> None:
        self._symmetric, self._bands = symmetric, bands(model)
        self._traces = self._bands.eigenvalues * self._bands.shares
        omegas, p = spreading.band_omegas(start), model.p
        Q, M = omegas[:, :p, :p], omegas[:, :p, p:]
        reduced = symmetric and recognition.is_plain(model)  # Sampling needs every student.
        self.entries = entries = Entries(model, Q, M, starts.variables(start, model), reduced)
        self.start = entries.start
        self._prepare(model, start, weights, entries.reduction, entries.pairs, threads, replicate)
        # The teachers' block stays as it is, and the others are written over.
        first = p - len(entries.reduction.students)
        self._omegas = omegas[:, first:, first:].copy()

    def _prepare(
        self,
        model: Model,
        start: Overlaps,
        weights: TermWeights,
        reduction: Reduction,
        pairs: Array,
        threads: int,
        replicate: int,
    ) -> None:
        """What does not depend on the form of the state."""
        validation.check_start(model, start)
        self.model, self.weights = model, weights
        self._first, self._threads, self._replicate = start, threads, replicate
        self.means = best_means(model, weights, reduction, pairs, replicate, threads)
        self.accuracy = self.means.accuracy
        self.is_scheduled = model.schedule is not None

    @functools.cached_property
    def _error_signs(self) -> Array:
        return starts.seeded(f"replicate/{self._replicate}").choice([-1, 1], len(self.start))

    def __call__(self, state: Array, t: float = 0) -> Array:
        psi, error = self.bounded(state, t)
        return psi + error * self._error_signs * self.is_free if self._replicate else psi

    @functools.cached_property
    def is_free(self) -> Array:
        """Which entries can change. A frozen layer cannot, nor can a length that is held."""
        free = np.ones(len(self.start), bool)
        free[: self.entries.overlap_count] = self.model.gamma > 0
        if self.model.spherical and not self.entries.has_bands:
            free[self.entries.lengths()] = False
        return free

    def directions(self) -> Array:
        """Orthonormal columns that span the changes that the state can make."""
        free = np.eye(len(self.start))[:, self.is_free]
        if not (self.model.spherical and self.entries.has_bands and self.model.gamma):
            return free
        held = (free[self.entries.lengths()] / self.entries.units[:, None, None]).sum(axis=0)
        return np.asarray(np.linalg.svd(held)[2][len(held) :].T)

    def schedule_at(self, t: float) -> float:
        if not self.is_scheduled:
            return 1.0
        return schedules.factor_of_ode(self.model, t / self.weights.time_of_alpha)

    def stretches(self, horizon: float) -> list[schedules.Stretch]:
        """The stretches of time in which ψ is smooth."""
        return schedules.stretches(self.model, horizon, self.weights.time_of_alpha)

    def assemble(self, terms: Terms, rows: Array, schedule: float) -> Array:
        weights = self.weights.scheduled(schedule) if self.is_scheduled else self.weights
        return assemble(terms, weights, rows, self.entries, self.model.spherical)

    def _total(self, omegas: Array) -> Array:
        return spreading.total(omegas, self._bands) if self.entries.has_bands else omegas[0]

    def band_omegas(self, state: Array) -> Array:
        """Each band's own Ω, of the kept students and the teachers. A later call changes it."""
        rows = self.entries.kept_rows(state)
        size = rows.shape[1]
        self._omegas[:, :size] = rows
        self._omegas[:, size:, :size] = rows[:, :, size:].swapaxes(1, 2)
        return self._omegas

    def omega(self, state: Array) -> Array:
        """The fields' covariance, among the same units. A later call changes it."""
        return self._total(self.band_omegas(state))

    def bounded(self, state: Array, t: float = 0) -> Bounded:
        omegas, schedule = self.band_omegas(state), self.schedule_at(t)
        means = self.means(self._total(omegas), self.entries.kept_variables(state), schedule)
        rows = omegas[:, : -self.model.k]
        learning = means.learning.value @ omegas if self.weights.learning else np.zeros_like(rows)
        variance = means.variance.value[None]
        if self.entries.has_bands:
            learning = self._bands.eigenvalues[:, None, None] * learning
            variance = self._traces[:, None] * variance
        psi = self.assemble(
            Terms(learning, variance, means.decay, means.mean_changes), rows, schedule
        )
        bound = self._bound(means, schedule, omegas)
        return Bounded(psi, 2 * bound if self.model.spherical else bound)

    def sampled_rates(self, states: Array, parts: Array, zeta: Array, t: float) -> Array:
        """The step over δt of single samples, with |x|² = d. Every student must be kept.

        `parts` are the bands' parts of the fields, over (band, unit, sample). `states` has a last
        axis for the samples, which may have the length 1.
        """
        entries, schedule, (j, l) = self.entries, self.schedule_at(t), self.entries.pairs.T
        u, decay, changes = sample_steps(
            self.model, parts.sum(axis=0), zeta, entries.kept_variables(states), schedule
        )
        terms = Terms(
            u[:, None] * parts[:, None], self._traces[:, None, None] * (u[j] * u[l]), decay, changes
        )
        return self.assemble(terms, entries.kept_rows(states), schedule)

    def _term_bounds(self, means: StepMeans, schedule: float) -> tuple[Array | float, ...]:
        """Bounds on the errors that the learning term, the variance and the variables' changes
        bring."""
        return (
            2 * self.weights.learning * abs(schedule) * means.learning.error,
            self.weights.variance * schedule**2 * means.variance.error,
            self.weights.unscaled * sum(change.error for change in means.changes.values()),
        )

    def _bound(self, means: StepMeans, schedule: float, omegas: Array) -> Array | float:
        """A bound on the error of each entry of ψ."""
        of_learning, of_variance, of_changes = self._term_bounds(means, schedule)
        if not self.entries.has_bands or not (of_learning or of_variance):
            return of_learning + of_variance + of_changes
        variances = self._bands.eigenvalues * omegas.diagonal(axis1=1, axis2=2).max(axis=1).clip(0)
        of_bands = of_learning * np.sqrt(variances / variances.max()) + of_variance * self._traces
        bounds = np.repeat(of_bands * self.entries.units, self.entries.in_a_band)
        return np.asarray(np.pad(bounds, (0, len(self.start) - len(bounds))) + of_changes)

    def decay_rates(self) -> Array:
        """How fast weight decay alone shrinks each entry. It only guides the solver."""
        entries, model = self.entries, self.model
        of_band = np.full(entries.in_a_band, float(model.gamma > 0))
        of_band[: len(entries.pairs)] *= 2
        of_variables = np.full(len(self.start) - entries.overlap_count, model.gamma_second > 0)
        shares = np.concatenate([np.tile(of_band, len(entries.units)), of_variables])
        return np.asarray(self.weights.unscaled * model.weight_decay * shares)

    def changed(self, weights: TermWeights | None = None, replicate: int | None = None) -> "Drift":
        """A drift with the same entries."""
        return Drift(
            self.model,
            self._first,
            weights or self.weights,
            threads=self._threads,
            symmetric=self._symmetric,
            replicate=replicate or self._replicate,
        )

    def unreduced(self) -> "Drift":
        return Drift(
            self.model, self._first, self.weights, symmetric=False, replicate=self._replicate
        )

    def replicates(self) -> list["Drift"]:
        """The drifts that estimate this one's error at the states that it has seen. An exact drift
        has none, and sampling needs several."""
        if self.accuracy == "exact":
            return []
        replicates = sampling.REPLICATES if self.means.has_sampled else sampling.REPLICATES[:1]
        return [self.changed(replicate=replicate) for replicate in replicates]

    def error(self, state: Array) -> float:
        """The largest error of an entry of ψ, or of its totals."""

        def largest(rates: Array) -> float:
            return float(max(np.abs(rates).max(), np.abs(self.entries.totals(rates)).max()))

        psi, bound = self.bounded(state)
        gaps = [largest(replicate.bounded(state).value - psi) for replicate in self.replicates()]
        rounding = _ROUNDING * max(largest(psi), largest(state))
        of_bound = largest(np.broadcast_to(bound, psi.shape))
        return of_bound + rounding + sampling.MARGIN * max(gaps, default=0.0)
