"""The means of an SGD step over one fresh sample, as every method takes and returns them.

Ω is the covariance of one input's fields, for the p students and then the k teachers. A *line* is
one of the model's equations, and its *graph* holds them all. A step moves the students by dw along
each of the sample's fresh inputs, and by A along the units' own weights. Student j's *update* u_j
is dw_j with the learning rate left out. The ODE needs the mean of u_j times each field (the
*learning term*) and that of u_j·u_l (the *variance term*), both summed over the inputs. It also
needs the means of A, of the weight decay, and of the change of each *variable*, such as a bias.

An *averager* is a way to take these means. One with a `perturbation` above 0 makes other numerical
errors than the true one does, so that the gap between their results shows the size of those errors.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory.means.averages.protocol import Accuracy, Bounded


class StepMeans(NamedTuple):
    """A step's means at one state. A term that has no weight in the ODE may be left at 0."""

    learning: Bounded  # H, with (HΩ)_jb = E[u_j·λ_b] for unit b's field. The error is that of HΩ.
    variance: Bounded  # E[u_j·u_l], for each pair (j, l).
    decay: Array | None  # For each student, or one for all.
    changes: dict[str, Bounded]  # Each variable's change, times d.
    # The flat parts of A, as `Step.along_rows` names them, with the learning rate left out. One
    # entry may stand for all.
    along_rows: Arrays

    def row_coefficients(self, eigenvalues: Array | None = None) -> Array:
        """Return H + A over (student, unit). On average, the students move by this matrix times the
        units' weights. With the `eigenvalues` s of a spectrum, return sH + A for each of those."""
        H = self.learning.value
        if eigenvalues is None and not self.along_rows:
            return H
        total, p = H.copy() if eigenvalues is None else np.multiply.outer(eigenvalues, H), len(H)
        for name, part in self.along_rows.items():
            if name == "along_self":
                np.einsum("...jj->...j", total[..., :p])[...] += part  # It is a view.
            else:
                block = total[..., :p] if name == "along_students" else total[..., p:]
                block += part.reshape(p, -1) if part.size > 1 else part
        return total

    @property
    def mean_changes(self) -> Arrays:
        return {name: change.value for name, change in self.changes.items()}


class StepAverager(Protocol):
    """A way to take a step's means."""

    accuracy: Accuracy

    @property
    def perturbations(self) -> Sequence[int]:
        """The perturbations that are needed to estimate the error at the states seen so far."""

    def error_from(self, gaps: Sequence[float]) -> float:
        """Return a result's error, from its largest gap to that result under each perturbation."""

    def __call__(self, omega: Array, known: Arrays) -> StepMeans:
        """Return the means at a state. `known` has what the lines read from the state and time."""
