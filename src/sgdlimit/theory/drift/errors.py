"""The numerical error of the drift ψ, which is the right-hand side of the ODE.

The error has three sources. A quadrature gives a *bound* on its own error, which `entry_bounds`
carries over to ψ's entries. The error of sampling is estimated from *perturbed* drifts, which take
other points. The third source is rounding. `entry_errors` adds them up at one state.

A perturbed drift also adds the whole of each bound to its ψ, with fixed random `signs`. So the gap
between its solution and the drift's own shows what both kinds of error do to a solution.
"""

import functools
from typing import TYPE_CHECKING

import numpy as np

from sgdlimit.problem import starts
from sgdlimit.problem.model import bands
from sgdlimit.problem.state import Array
from sgdlimit.theory.means.step_protocol import StepMeans

if TYPE_CHECKING:
    from sgdlimit.theory.drift.psi import Drift

_ROUNDING = 1e-14  # ψ's error from rounding, as a share of the largest entry of ψ or of the state.


@functools.lru_cache(maxsize=32)
def signs(perturbation: int, entry_count: int) -> Array:
    """Return the sign, ±1, of the deliberate error that a perturbed drift makes in each entry."""
    # The name seeds the generator, so another would change every stated error.
    return starts.named_generator(f"replicate/{perturbation}").choice([-1, 1], entry_count)


def term_bounds(drift: "Drift", means: StepMeans, schedule: float) -> tuple[Array | float, ...]:
    """Return bounds on the errors that ψ gets from the learning term, from the variance term and
    from the variables' changes. Each is a mean times its weight in the ODE, and the first two have
    the `schedule` and its square. An overlap has a learning term from each of its two units, and a
    state holds each variable divided by its typical size in `variable_units`."""
    weights, units = drift.weights, drift.entries.variable_units
    return (
        2 * weights.learning * abs(schedule) * means.learning.error,
        weights.variance * schedule**2 * means.variance.error,
        weights.variables * sum(dv.error / units[name] for name, dv in means.changes.items()),
    )


def entry_bounds(drift: "Drift", means: StepMeans, schedule: float, omegas: Array) -> Array | float:
    """Return a bound on the error of each entry of ψ, or one number for them all. `omegas` has the
    overlaps of each band of the inputs' spectrum."""
    learning, variance, changes = term_bounds(drift, means, schedule)
    bounds = learning + variance + changes
    entries = drift.entries
    if entries.has_bands and (learning or variance):
        # A band's learning term, and so its error, goes as the size of its part of the fields. The
        # largest band gets the whole bound. Its variance term goes as its trace, and a state holds
        # its entries times its scale.
        longest = omegas.diagonal(axis1=1, axis2=2).max(axis=1).clip(0)
        variances = bands(drift.model).eigenvalues * longest
        by_band = learning * np.sqrt(variances / variances.max()) + variance * drift.band_traces
        by_entry = np.repeat(by_band * entries.band_scales, entries.per_band)
        bounds = np.pad(by_entry, (0, len(drift.start) - len(by_entry))) + changes
    # On the sphere, the same error enters again through the rescaling.
    return 2 * bounds if drift.model.spherical else bounds


def perturbed_drifts(drift: "Drift") -> list["Drift"]:
    """Return the drifts that estimate this one's error at the states that it has seen so far. An
    exact drift has none, and sampling needs several."""
    return [drift.changed(perturbation=number) for number in drift.averager.perturbations]


def entry_errors(drift: "Drift", state: Array, t: float = 0) -> Array:
    """Return an estimate of the error of each entry of ψ, which also covers its sum over bands.

    The overlaps share one estimate. It leaves out the variables' errors from sampling and rounding,
    which can be far larger if a variable is fast.
    """
    entries = drift.entries
    psi, bound = drift.bounded(state, t)
    gaps = [other.bounded(state, t).value - psi for other in perturbed_drifts(drift)]

    def error_of_first_entries(count: int) -> float:
        def largest(values: Array) -> float:
            parts = values[:count], entries.totals(values[:count])
            return float(max(np.abs(part).max() for part in parts))

        rounding = _ROUNDING * max(largest(psi), largest(state))
        sampling = drift.averager.error_from([largest(gap) for gap in gaps])
        return largest(np.broadcast_to(bound, psi.shape)) + rounding + sampling

    errors = np.full(len(psi), error_of_first_entries(len(psi)))
    errors[: entries.overlap_count] = error_of_first_entries(entries.overlap_count)
    return errors


def largest_error(drift: "Drift", state: Array, t: float = 0) -> float:
    return float(entry_errors(drift, state, t).max())
