"""The drift ψ = (g ψ_GF + g² ψ_var) / max(g, g²): the mean of a step, over δt.

With w_j ← mix·w_j + (g/d) u_j x√d, an overlap w_j·w_b/d gains (g/d) u_j λ_b from its first row,
the like from its second, and (g²/d) u_j u_b from both. `means` has the means of these.
"""

import functools

import numpy as np

from sgdlimit.problem import algorithm, soundness, starts
from sgdlimit.problem.model import Model, update
from sgdlimit.problem.overlaps import Overlaps
from sgdlimit.problem.state import Array
from sgdlimit.theory import means
from sgdlimit.theory.averages import sampling
from sgdlimit.theory.averages.protocol import Bounded
from sgdlimit.theory.entries import Entries
from sgdlimit.theory.odes import TermWeights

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
        soundness.check_start(model, start)
        self.model, self.weights = model, weights
        self._first, self._threads, self._symmetric, self._rule = start, threads, symmetric, rule
        self._means = means.of(model, weights, rule, threads)
        self.accuracy = self._means.accuracy
        blocks = {"Q": start.Q, "M": start.M}
        if (layer := starts.second_layer(start, model)) is not None:
            blocks["a"] = layer
        # A step that is sampled whole needs every student.
        reduced = symmetric and algorithm.of(model).is_plain
        self.entries = Entries(blocks, reduced, update(model).divisor)
        self.start = self.entries.start
        # A layer that is not trained does not decay.
        decay = weights.decay * algorithm.decay_rate(model)
        self._decay = decay if model.gamma else 0.0
        self._layer_decay = decay if algorithm.of(model).trains_second_layer else 0.0
        self._constraints = [rule.rates for rule in algorithm.of(model).rules if rule.rates]
        self.is_scheduled = algorithm.of(model).is_scheduled
        size = len(self.entries.reduction.students)
        self._omega = np.zeros((size + model.k, size + model.k))
        self._omega[size:, size:] = start.P
        self._nudge = starts.seeded(f"rival/{rule}").choice([-1, 1], len(self.start)) if rule else 0

    def __call__(self, state: Array, t: float = 0) -> Array:
        psi, error = self.bounded(state, t)
        return psi + error * self._nudge * self.is_free if self._rule else psi

    @functools.cached_property
    def is_free(self) -> Array:
        """Which entries can change. A frozen layer cannot, nor can a length that is held."""
        free = np.ones(len(self.start), bool)
        free[: self.entries.overlap_count] = self.model.gamma > 0
        if algorithm.of(self.model).on_sphere:
            j, l = self.entries.pairs.T
            free[np.flatnonzero(j == l)] = False
        return free

    def weights_at(self, t: float) -> TermWeights:
        if not self.is_scheduled:
            return self.weights
        alpha = np.array([t / self.weights.time_of_alpha])
        return self.weights.scheduled(algorithm.schedule(self.model, alpha).item())

    def constrained(self, rates: Array, state: Array) -> Array:
        """The entries' rates, which may have further axes, once the rules have acted on them."""
        if not self._constraints:
            return rates
        blocks, now = self.entries.of_kept_students(rates), self.entries.of_kept_students(state)
        for constraint in self._constraints:
            blocks = constraint(blocks, now)
        return self.entries.pack(blocks["Q"][*self.entries.pairs.T], blocks["M"], blocks.get("a"))

    def omega(self, state: Array) -> Array:
        """Of the kept students and the teachers. The next call writes over it."""
        now = self.entries.of_kept_students(state)
        size = len(now["Q"])
        self._omega[:size, :size] = now["Q"]
        self._omega[:size, size:] = now["M"]
        self._omega[size:, :size] = now["M"].T
        return self._omega

    def bounded(self, state: Array, t: float = 0) -> Bounded:
        entries, weights, omega = self.entries, self.weights_at(t), self.omega(state)
        size, a = len(omega) - self.model.k, entries.second_layer(state)
        pull, variance, layer = self._means(omega, a, entries.reduction, entries.pairs)

        of_rows = weights.learning * pull.value - self._decay * omega[:size]
        j, l = entries.pairs.T
        of_Q = of_rows[j, l] + of_rows[l, j] + weights.variance * variance.value
        of_a = None if a is None else weights.layer * layer.value - self._layer_decay * a
        error = 2 * weights.learning * pull.error + weights.variance * variance.error
        error += weights.layer * layer.error
        psi = self.constrained(entries.pack(of_Q, of_rows[:, size:], of_a), state)
        return Bounded(psi, error * 2 ** len(self._constraints))

    def decay_rates(self) -> Array:
        """How fast decay alone shrinks each entry."""
        size = len(self.entries.reduction.students)
        of_Q = np.full(len(self.entries.pairs), 2 * self._decay)
        of_a = np.full(size, self._layer_decay) if self.entries.layered else None
        return self.entries.pack(of_Q, np.full((size, self.model.k), self._decay), of_a)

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
        """The largest error of an entry of ψ."""
        psi, bound = self.bounded(state)
        gaps = [np.abs(rival.bounded(state).value - psi).max() for rival in self.rivals()]
        rounding = _ROUNDING * max(np.abs(psi).max(), np.abs(state).max())
        return float(bound + rounding + sampling.MARGIN * max(gaps, default=0.0))
