"""The drift ψ = (g ψ_GF + g² ψ_var) / max(g, g²): the mean of a step, over δt.

With w_j ← mix·w_j + (g/d) u_j x√d, an overlap w_j·w_b/d gains (g/d) u_j λ_b from its first row,
the like from its second, and (g²/d) u_j u_b from both. `means` has the means of these.
"""

import numpy as np

from sgdlimit.problem import algorithm, starts
from sgdlimit.problem.model import Model
from sgdlimit.problem.overlaps import Overlaps
from sgdlimit.problem.state import Array
from sgdlimit.theory import means
from sgdlimit.theory.entries import Entries
from sgdlimit.theory.odes import term_weights


class Drift:
    """ψ as a function of a flat state, whose `entries` are those that the start leaves distinct.

    If not `symmetric`, they all are. `rule` numbers the quadrature, where that is needed.
    """

    def __init__(
        self,
        model: Model,
        start: Overlaps,
        ode: str = "full",
        *,
        threads: int = 1,
        symmetric: bool = True,
        rule: int = 0,
    ) -> None:
        self._means = means.of(model, rule, threads)
        self.exact = self._means.exact
        blocks = {"Q": start.Q, "M": start.M}
        if (layer := starts.second_layer(start, model)) is not None:
            blocks["a"] = layer
        # Quadrature treats no two students quite alike.
        self.entries = Entries(blocks, symmetric and self.exact)
        self.start = self.entries.start
        self._weights = term_weights(model, ode)
        self._decay = algorithm.decay_rate(model)
        size = len(self.entries.reduction.students)
        self._omega = np.zeros((size + model.k, size + model.k))
        self._omega[size:, size:] = start.P

    def __call__(self, state: Array) -> Array:
        entries, weights, omega = self.entries, self._weights, self._omega
        now = entries.of_kept_students(state)
        size, a = len(now["Q"]), now.get("a")
        omega[:size, :size] = now["Q"]
        omega[:size, size:] = now["M"]
        omega[size:, :size] = now["M"].T
        mean = self._means(omega, a, entries.reduction, entries.pairs)

        of_rows = weights.learning * mean.pull - weights.unscaled * self._decay * omega[:size]
        j, l = entries.pairs.T
        of_Q = of_rows[j, l] + of_rows[l, j] + weights.variance * mean.variance
        of_M = of_rows[:, size:]
        if a is None:
            return entries.pack(of_Q, of_M, None)
        if mean.layer is None:  # It is not trained, and so does not decay.
            return entries.pack(of_Q, of_M, np.zeros(size))
        return entries.pack(of_Q, of_M, weights.unscaled * (mean.layer - self._decay * a))
