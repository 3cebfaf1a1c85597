"""The drift ψ = (g ψ_GF + g² ψ_var) / max(g, g²): the mean of a step, over δt.

With w_j ← mix·w_j + (g/d) u_j x√d, an overlap w_j·w_b/d gains (g/d) u_j λ_b from its first row,
the like from its second, and (g²/d) u_j u_b from both. `means` has the means of these: HΩ,
and V. A band with the eigenvalue s and the share r of the coordinates has its own overlaps Ω_n. In
them, those two means are s·HΩ_n and s·r·V.
"""

import functools

import numpy as np

from sgdlimit.problem import algorithm, schedules, soundness, spreading, starts
from sgdlimit.problem.model import Model, bands
from sgdlimit.problem.overlaps import Overlaps
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory import means
from sgdlimit.theory.averages import sampling
from sgdlimit.theory.averages.protocol import Bounded
from sgdlimit.theory.entries import Entries
from sgdlimit.theory.means import StepMeans
from sgdlimit.theory.odes import TermWeights
from sgdlimit.theory.samples import sample_steps

_ROUNDING = 1e-14


class Drift:
    """ψ as a function of a flat state and the time, at first 0.

    The state's `entries` are those that the start leaves distinct, or all if not `symmetric`.
    A `rule` above 0 makes it a rival, by which ψ is judged: it
    uses other points, and is wrong on purpose by the whole of each error that has a bound.
    """

    def __init__(
        self,
        model: Model,
        start: Overlaps,
        weights: TermWeights,
        *,
        threads: int = 1,
        symmetric: bool = True,
        rule: int = 0,
    ) -> None:
        self._prepare(model, start, weights, threads, rule)
        self._symmetric, self._bands = symmetric, bands(model)
        # The teachers' blocks stay as they are, and the others are written over.
        self._omegas, p = spreading.band_omegas(start), model.p
        Q, M = self._omegas[:, :p, :p], self._omegas[:, :p, p:]
        # A step that is sampled whole needs every student.
        reduced = symmetric and algorithm.of(model).is_plain
        self.entries = Entries(model, Q, M, self._first_layer, reduced)
        self.start = self.entries.start
        self._constraints = [rule.rates for rule in algorithm.of(model).rules if rule.rates]
        self._size = len(self.entries.reduction.students)
        self._omegas = self._omegas[:, p - self._size :, p - self._size :].copy()

    def _prepare(
        self, model: Model, start: Overlaps, weights: TermWeights, threads: int, rule: int
    ) -> None:
        """What does not depend on the form of the state."""
        soundness.check_start(model, start)
        self.model, self.weights = model, weights
        self._first, self._threads, self._rule = start, threads, rule
        self._first_layer = starts.second_layer(start, model)
        self._means = means.of(model, weights, rule, threads)
        self.accuracy = self._means.accuracy
        self.is_scheduled = algorithm.of(model).is_scheduled
        # A layer that is not trained does not decay.
        decay = weights.decay * algorithm.decay_rate(model)
        self._decay = decay if model.gamma else 0.0
        self._layer_decay = decay if algorithm.of(model).trains_second_layer else 0.0

    @functools.cached_property
    def _nudge(self) -> Array:
        return starts.seeded(f"rival/{self._rule}").choice([-1, 1], len(self.start))

    def __call__(self, state: Array, t: float = 0) -> Array:
        psi, error = self.bounded(state, t)
        return psi + error * self._nudge * self.is_free if self._rule else psi

    @functools.cached_property
    def is_free(self) -> Array:
        """Which entries can change. A frozen layer cannot, nor can a length that is held."""
        free = np.ones(len(self.start), bool)
        free[: self.entries.overlap_count] = self.model.gamma > 0
        if algorithm.of(self.model).on_sphere and not self.entries.has_bands:
            free[self.entries.lengths()] = False
        return free

    def directions(self) -> Array:
        """Orthonormal columns that span the changes that the state can make."""
        free = np.eye(len(self.start))[:, self.is_free]
        if not (algorithm.of(self.model).on_sphere and self.entries.has_bands and self.model.gamma):
            return free
        held = (free[self.entries.lengths()] / self.entries.units[:, None, None]).sum(axis=0)
        return np.asarray(np.linalg.svd(held)[2][len(held) :].T)

    def weights_at(self, t: float) -> TermWeights:
        if not self.is_scheduled:
            return self.weights
        alpha = t / self.weights.time_of_alpha
        return self.weights.scheduled(schedules.factor_of_ode(self.model, alpha))

    def stretches(self, horizon: float) -> list[schedules.Stretch]:
        """Those in which ψ is smooth in time."""
        return schedules.stretches(self.model, horizon, self.weights.time_of_alpha)

    def constrained(self, rates: Array, state: Array) -> Array:
        """The entries' rates, which may have further axes, once the rules have acted on them."""
        if not self._constraints:
            return rates
        blocks, now = self.entries.of_kept_students(rates), self.entries.of_kept_students(state)
        for constraint in self._constraints:
            blocks = constraint(blocks, now)
        j, l = self.entries.pairs.T
        return self.entries.pack(blocks["Q"][:, j, l], blocks["M"], blocks.get("a"))

    def _written_out(self, now: Arrays) -> Array:
        size = self._size
        self._omegas[:, :size, :size] = now["Q"]
        self._omegas[:, :size, size:] = now["M"]
        self._omegas[:, size:, :size] = now["M"].swapaxes(1, 2)
        return self._omegas

    def _total(self, omegas: Array) -> Array:
        return spreading.total(omegas, self._bands) if self.entries.has_bands else omegas[0]

    def band_omegas(self, state: Array) -> Array:
        """Each band's own Ω, of the kept students and the teachers. A later call changes it."""
        return self._written_out(self.entries.of_kept_students(state))

    def omega(self, state: Array) -> Array:
        """The fields' covariance, likewise."""
        return self._total(self.band_omegas(state))

    def bounded(self, state: Array, t: float = 0) -> Bounded:
        entries, weights, size = self.entries, self.weights_at(t), self._size
        now = entries.of_kept_students(state)
        omegas, a = self._written_out(now), now.get("a")
        means = self._means(self._total(omegas), a, entries.reduction, entries.pairs)

        eigenvalues, traces = self._bands.eigenvalues, self._bands.eigenvalues * self._bands.shares
        of_rows = -self._decay * omegas[:, :size]
        if weights.learning:
            of_rows += (weights.learning * eigenvalues)[:, None, None] * (means.pull.value @ omegas)
        j, l = entries.pairs.T
        of_Q = of_rows[:, j, l] + of_rows[:, l, j]
        of_Q += (weights.variance * traces)[:, None] * means.variance.value
        of_a = None if a is None else weights.layer * means.layer.value - self._layer_decay * a
        psi = self.constrained(entries.pack(of_Q, of_rows[:, :, size:], of_a), state)
        return Bounded(psi, self._bound(means, weights, omegas) * 2 ** len(self._constraints))

    def of_samples(self, states: Array, parts: Array, zeta: Array, t: float) -> Array:
        """The random part of a step over δt, for single samples and with |x|² = d.

        `parts` are the bands' parts of the fields, over (band, unit, sample). `states` is one
        state, or has a last axis for the samples. Every student must be kept.
        """
        entries, weights, p = self.entries, self.weights_at(t), self.model.p
        a = entries.of_kept_students(states).get("a")
        pushes, layer_gains = sample_steps(self.model, parts.sum(axis=0), zeta, a)
        j, l = entries.pairs.T
        traces = (self._bands.eigenvalues * self._bands.shares)[:, None, None]
        half = weights.learning * parts[:, :p] + weights.variance / 2 * traces * pushes
        of_Q = pushes[j] * half[:, l] + pushes[l] * half[:, j]
        of_M = weights.learning * pushes[:, None] * parts[:, None, p:]
        of_a = np.zeros_like(pushes) if layer_gains is None else weights.layer * layer_gains
        return self.constrained(entries.pack(of_Q, of_M, None if a is None else of_a), states)

    def _bound(self, means: StepMeans, weights: TermWeights, omegas: Array) -> Array | float:
        """On the error of each entry of ψ."""
        of_pull = 2 * weights.learning * means.pull.error
        of_variance = weights.variance * means.variance.error
        of_layer = weights.layer * means.layer.error
        if not self.entries.has_bands or not (of_pull or of_variance):
            return of_pull + of_variance + of_layer
        eigenvalues = self._bands.eigenvalues
        variances = eigenvalues * omegas.diagonal(axis1=1, axis2=2).max(axis=1).clip(0)
        of_bands = of_pull * np.sqrt(variances / variances.max())
        of_bands += of_variance * eigenvalues * self._bands.shares
        bounds = np.repeat(of_bands * self.entries.units, self.entries.in_a_band)
        return np.asarray(np.pad(bounds, (0, len(self.start) - len(bounds))) + of_layer)

    def decay_rates(self) -> Array:
        """How fast decay alone shrinks each entry."""
        entries = self.entries
        of_band = np.full(entries.in_a_band, self._decay)
        of_band[: len(entries.pairs)] *= 2
        of_a = np.full(len(self.start) - entries.overlap_count, self._layer_decay)
        return np.concatenate([np.tile(of_band, len(entries.units)), of_a])

    def changed(self, weights: TermWeights | None = None, rule: int | None = None) -> "Drift":
        """A drift with the same entries."""
        return Drift(
            self.model,
            self._first,
            weights or self.weights,
            threads=self._threads,
            symmetric=self._symmetric,
            rule=rule or self._rule,
        )

    def unreduced(self) -> "Drift":
        return Drift(self.model, self._first, self.weights, symmetric=False, rule=self._rule)

    def rivals(self) -> list["Drift"]:
        """For the states that it has seen. An exact drift has none, and sampling needs several."""
        if self.accuracy == "exact":
            return []
        rules = sampling.RIVALS if self._means.has_sampled else sampling.RIVALS[:1]
        return [self.changed(rule=rule) for rule in rules]

    def error(self, state: Array) -> float:
        """The largest error of an entry of ψ, or of its totals."""

        def largest(rates: Array) -> float:
            return float(max(np.abs(rates).max(), np.abs(self.entries.totals(rates)).max()))

        psi, bound = self.bounded(state)
        gaps = [largest(rival.bounded(state).value - psi) for rival in self.rivals()]
        rounding = _ROUNDING * max(largest(psi), largest(state))
        of_bound = largest(np.broadcast_to(bound, psi.shape))
        return of_bound + rounding + sampling.MARGIN * max(gaps, default=0.0)
