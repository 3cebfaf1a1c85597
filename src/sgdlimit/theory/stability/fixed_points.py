"""One fixed point of the ODE, with its stability.

A fixed point is a zero of the drift ψ, which `zeros.py` finds. It is stable if no eigenvalue of the
Jacobian Dψ has a positive real part. A *plateau* of the risk is the time that a solution spends
near an unstable one. `sl.fixed_point` and the studies of plateaus call the functions here.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import null_space

from sgdlimit.problem import starts
from sgdlimit.problem.model import Model, measures_need_bands
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory.drift.jacobian import Jacobian, perturbed_jacobian
from sgdlimit.theory.drift.psi import Drift
from sgdlimit.theory.odes import term_weights
from sgdlimit.theory.solving import refinement, sliding
from sgdlimit.theory.stability import zeros

_GROWTH_RATE_TOLERANCE = 1e-8  # An eigenvalue's real part counts as 0 below this and its error.


class FixedPoint(NamedTuple):
    state: Array  # The flat state with every entry, whatever its symmetry.
    blocks: Arrays  # The same state as the overlaps Q and M, and any variables.
    error: float  # The largest error of an entry of the blocks.
    eigenvalues: Array  # Those of Dψ, by falling real part.
    eigenvalue_error: float

    @property
    def unstable(self) -> int:
        """The number of eigenvalues whose real part is above 0 by more than their error."""
        return int((self.eigenvalues.real > self.eigenvalue_error + _GROWTH_RATE_TOLERANCE).sum())


def steady_drift(model: Model, start: Overlaps, ode: str, symmetric: bool = True) -> Drift:
    """Return the drift of this ODE. Refuse one that changes with the time, or that has no mean."""
    drift = Drift(model, start, term_weights(model, ode), symmetric=symmetric)
    if drift.reads_time:
        raise ValueError(
            "a schedule, or a line that reads the time, makes ψ change with time, so it has no "
            "fixed point"
        )
    refinement.require_means(drift, drift.start)
    return drift


def with_stability(drift: Drift, zero: zeros.Zero) -> FixedPoint:
    """Return the fixed point at a zero of the drift, which is found again with more points if ψ is
    sampled. Dψ is taken in all entries, since a mode that breaks symmetry ends a plateau."""
    if (finer := refinement.refined_at_state(drift, zero.state)) is not drift:
        zero = zeros.find_zero(finer, zero.state) or zero
    blocks, bands = drift.entries.unpack(zero.state), drift.entries.unpack_bands(zero.state)
    whole = drift.unreduced()
    state = whole.entries.from_blocks(bands["Q_band"], bands["M_band"], blocks)
    # If ψ jumps here and points at the jump from both sides, this gives the drift along the jump.
    whole, state = sliding.drift_onward(whole, state, 0)
    directions = whole.entries.free_directions()
    if isinstance(whole, sliding.SlidingDrift):  # A jump undoes any move off it at once.
        directions = directions @ null_space(whole.sides(state, 0).normals @ directions)
    with np.errstate(all="ignore"):
        # A second Jacobian, with other numerical errors, shows how far the eigenvalues can be off.
        eigenvalues, perturbed = (
            np.sort_complex(np.linalg.eigvals(directions.T @ jacobian(state) @ directions))[::-1]
            for jacobian in (Jacobian(whole), perturbed_jacobian(whole))
        )
    gaps = np.abs(eigenvalues[:, None] - perturbed).min(axis=1, initial=np.inf)
    if measures_need_bands(drift.model):
        blocks |= bands
    state_error = zero.error * float(whole.entries.units.max())
    return FixedPoint(state, blocks, state_error, eigenvalues, float(2 * gaps.max(initial=0)))


def find_near(model: Model, guess: Overlaps, ode: str = "full") -> FixedPoint | None:
    """Return the fixed point that Newton's method finds from the guess. If that fails, return the
    one to which the ODE leads from the guess, if there is one."""
    drift = steady_drift(model, guess, ode)
    zero = zeros.find_zero(drift, drift.start) or zeros.resting_point(drift, drift.start)
    return zero and with_stability(drift, zero)


def reached_from(model: Model, start: Overlaps, ode: str = "full") -> FixedPoint | None:
    """Return the fixed point at which the ODE from this start comes to rest, if it does."""
    drift = steady_drift(model, start, ode)
    zero = zeros.resting_point(drift, drift.start)
    return zero and with_stability(drift, zero)


def _symmetric_guess(model: Model) -> Overlaps:
    """Return the symmetric plateau of an erf network with as many students as its k orthonormal
    teachers, at a small learning rate (Saad and Solla, 1995). It is a guess for any other model."""
    p, k = model.p, model.k
    Q = np.full((p, p), 1 / (2 * k - 1))
    M = np.full((p, k), (k * (2 * k - 1)) ** -0.5)
    return starts.adapt_to_model(Overlaps(Q, M), model)


def find_plateau(model: Model, ode: str = "full") -> FixedPoint | None:
    """Return the saddle on which all students are identical, or else a saddle at which they are
    orthogonal to the teachers. With neither, return any point near the symmetric guess."""
    # With one teacher, the symmetric guess is that teacher: a minimum, however large γ is.
    symmetric = find_near(model, _symmetric_guess(model), ode) if model.k > 1 else None
    if symmetric and symmetric.unstable:
        return symmetric
    reached = reached_from(model, starts.at_infinite_d(starts.Start("random"), model), ode)
    if reached and reached.unstable and np.abs(reached.blocks["M"]).max() < 1e-6 + reached.error:
        return reached
    return symmetric if model.k > 1 else find_near(model, _symmetric_guess(model), ode)
