"""ψ at many states at once. They are over (entry, state), and no state's rates depend on
another's."""

import numpy as np

from sgdlimit.kernels.lanes import aligned_zeros, to_lanes
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.state import Array
from sgdlimit.theory.drift.psi import Drift, Terms
from sgdlimit.theory.means import recognition
from sgdlimit.theory.means.averages import erf
from sgdlimit.theory.means.step_means import FactoredAverager


def _states_last(grouped: Array, count: int) -> Array:
    """From (group, ..., lane) to (..., state)."""
    moved = grouped.transpose(*range(1, grouped.ndim - 1), 0, -1)
    return moved.reshape(*grouped.shape[1:-1], -1)[..., :count]


def fits_lanes(drift: Drift) -> bool:
    """Whether erf's closed forms can take one state in each lane."""
    entries, model = drift.entries, drift.model
    keeps_all = len(entries.pairs) == model.p * (model.p + 1) // 2 and len(entries.rows) == model.p
    is_one_whole_omega = keeps_all and not (entries.variables or entries.has_bands)
    is_plain = recognition.has_factored_erf_step(model) and recognition.is_reducible(model)
    return is_one_whole_omega and is_plain and not graph_of(model).overlaps


def rates(drift: Drift, states: Array, t: float) -> Array:
    """A replicate's deliberate error is left out."""
    means = drift.means
    if not (fits_lanes(drift) and isinstance(means, FactoredAverager)):
        return np.transpose([drift.bounded(state, t).value for state in states.T])
    p, n, count = drift.model.p, drift.model.p + drift.model.k, states.shape[1]
    omegas, (known, schedule) = drift.omegas_of_many(states), drift.of_time(t)
    in_lanes, (residual, _) = (
        to_lanes(omegas.reshape(-1, count).T),
        means.residual_and_factors(known),
    )
    both = (
        aligned_zeros(len(in_lanes), p, n),
        aligned_zeros(len(in_lanes), len(drift.entries.pairs)),
    )
    erf.terms_at_states(in_lanes, *residual, aligned_zeros(3, n), *both)
    learning, variance = (_states_last(each, count)[None] for each in both)
    decay = means.decay(known)
    terms = Terms(learning, variance, None if decay is None else decay[:, None], {})
    return drift.assemble(terms, omegas[:, :p], schedule)
