"""One fixed point of the ODE, with its stability."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import null_space

from sgdlimit.problem import starts
from sgdlimit.problem.model import Model, measures_need_bands
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory.drift import jacobian
from sgdlimit.theory.drift.jacobian import Jacobian
from sgdlimit.theory.drift.psi import Drift
from sgdlimit.theory.odes import term_weights
from sgdlimit.theory.solving import refinement, sliding
from sgdlimit.theory.stability import zeros

_NO_RATE = 1e-8


class FixedPoint(NamedTuple):
    state: Array  # With every entry, whatever its symmetry.
    blocks: Arrays
    error: float  # The error of the blocks.
    eigenvalues: Array  # Dψ's, by falling real part.
    eigenvalue_error: float

    @property
    def unstable(self) -> int:
        """How many eigenvalues have a real part that is above 0 by more than their error."""
        return int((self.eigenvalues.real > self.eigenvalue_error + _NO_RATE).sum())


def steady_drift(model: Model, start: Overlaps, ode: str, symmetric: bool = True) -> Drift:
    drift = Drift(model, start, term_weights(model, ode), symmetric=symmetric)
    if drift.reads_time:
        raise ValueError(
            "a schedule, or a line that reads the time, makes ψ change with time, so it has no "
            "fixed point"
        )
    refinement.require_means(drift, drift.start)
    return drift


def described(drift: Drift, zero: zeros.Zero) -> FixedPoint:
    """Dψ is over all entries, since a mode that breaks the symmetry is what ends a plateau."""
    if (finer := refinement.refined_at_state(drift, zero.state)) is not drift:
        zero = zeros.find_zero(finer, zero.state) or zero
    whole = drift.unreduced()
    blocks, of_bands = drift.entries.unpack(zero.state), drift.entries.unpack_bands(zero.state)
    at = whole.entries.from_blocks(of_bands["Q_band"], of_bands["M_band"], blocks)
    whole, at = sliding.drift_onward(whole, at, 0)
    free = whole.directions()
    if isinstance(whole, sliding.SlidingDrift):  # A jump undoes any move off it at once.
        free = free @ null_space(whole.sides(at, 0).normals @ free)
    with np.errstate(all="ignore"):
        eigenvalues, others = (
            np.sort_complex(np.linalg.eigvals(free.T @ rates(at) @ free))[::-1]
            for rates in (Jacobian(whole), jacobian.replicate(whole))
        )
    error = 2 * np.abs(eigenvalues[:, None] - others).min(axis=1, initial=np.inf).max(initial=0)
    if measures_need_bands(drift.model):
        blocks |= of_bands
    state_error = zero.error * float(whole.entries.units.max())
    return FixedPoint(at, blocks, state_error, eigenvalues, float(error))


def find_near(model: Model, guess: Overlaps, ode: str = "full") -> FixedPoint | None:
    """By Newton's method from the guess, or if that fails, where the ODE leads from it."""
    drift = steady_drift(model, guess, ode)
    zero = zeros.find_zero(drift, drift.start) or zeros.resting_point(drift, drift.start)
    return zero and described(drift, zero)


def reached_from(model: Model, start: Overlaps, ode: str = "full") -> FixedPoint | None:
    """Where the ODE comes to rest."""
    drift = steady_drift(model, start, ode)
    zero = zeros.resting_point(drift, drift.start)
    return zero and described(drift, zero)


def symmetric_guess(model: Model) -> Overlaps:
    """The symmetric plateau of erf at p = k and P = I, as γ_eff → 0 (Saad and Solla, 1995)."""
    p, k = model.p, model.k
    Q = np.full((p, p), 1 / (2 * k - 1))
    M = np.full((p, k), (k * (2 * k - 1)) ** -0.5)
    return starts.adapt_to_model(Overlaps(Q, M), model)


def find_plateau(model: Model, ode: str = "full") -> FixedPoint | None:
    """The saddle on which all students are identical, or else one at M = 0. If there is neither, it
    is a stable point."""
    # With one teacher, the symmetric guess is that teacher: a minimum, however large γ is.
    first = find_near(model, symmetric_guess(model), ode) if model.k > 1 else None
    if first and first.unstable:
        return first
    second = reached_from(model, starts.at_infinite_d(starts.Start("random"), model), ode)
    if second and second.unstable and np.abs(second.blocks["M"]).max() < 1e-6 + second.error:
        return second
    return first or find_near(model, symmetric_guess(model), ode)
