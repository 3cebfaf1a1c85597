"""Measures as means over Sobol' points, which serve any line.

The points come in several *scrambles*, each of which is randomised independently. A mean's error
has two parts. Its *spread* is a few standard errors among the scrambles. The other part is what all
of the points could have missed, which a *survey* finds by searching the places where none falls.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from sgdlimit.problem.formulas.tree import Formula
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import Array
from sgdlimit.theory.means.averages.protocol import Bounded
from sgdlimit.theory.means.measures.states import MeasuredStates
from sgdlimit.theory.means.quadrature import points, roughness, sums, surveys
from sgdlimit.theory.means.quadrature.integrand import Integrand, integrand_for
from sgdlimit.theory.means.quadrature.surveys import Fault

# A few points give the mean of a cubic exactly, but for this error. It is relative above 1.
_CUBIC_ROUNDING = 1e-13
DEFAULT_POINT_COUNT, MAX_POINT_COUNT = 2**11, 2**15  # In each scramble.
_ERROR_TARGET = 1e-3  # A larger error gets more points. It is relative for values above 1.
# A sampled measure's stated error, in standard errors. It misses the true error once in 200.
_STANDARD_ERRORS = 4
# A spread needs a survey if it is above this share of the mean, which a few points may then decide.
_MAX_TRUSTED_SPREAD = 0.02
# A spread also needs one if it is below this share of `Survey.rare_jump`, since the points may then
# all lie on one side of a jump. `rare_jump` is the height of the measure's largest jump, times the
# chance of a region that the points could miss.
_MIN_TRUSTED_SPREAD = 0.25
_MAX_MODERATE_ENTRY = 25  # A state with an overlap or a variable past this may be diverging.
_ROUGH_POINT_COUNT = 2**8  # For `rough_mean`.


class Sampling(NamedTuple):
    """How to sample a measure. Each scramble has `first_count` points, and more while the error is
    large, up to `max_count`. `needs_error` is false if the caller reads only the values."""

    first_count: int
    max_count: int
    needs_error: bool = True


def sampled_means(
    states: MeasuredStates, formulas: dict[str, Formula], sampling: Sampling
) -> dict[str, Bounded]:
    """Return the mean of each formula over (state, entry), by the name of its measure. Formulas
    that read the same inputs share their points."""
    by_inputs: dict[object, dict[str, Formula]] = {}
    for name, formula in formulas.items():
        by_inputs.setdefault(tuple(states.graph.inputs_in([formula])), {})[name] = formula
    means: dict[str, Bounded] = {}
    for group in by_inputs.values():
        means |= zip(group, _on_shared_points(states, group, sampling), strict=True)
    return means


def rough_mean(states: MeasuredStates, formula: Formula) -> Array:
    """Return a formula's mean over a few points, over (state, entry)."""
    integrand = integrand_for(states.graph, (formula,))
    arrays = sums.state_arrays(integrand, states.for_quadrature())
    scramble = points.scramble(integrand, states.P, 0, _ROUGH_POINT_COUNT)
    return sums.means_over_points(integrand, *arrays, [scramble]).formula_means[0]


def _on_shared_points(
    states: MeasuredStates, formulas: dict[str, Formula], sampling: Sampling
) -> list[Bounded]:
    """Return the mean of each of these measures' formulas over (state, entry).

    A state is sampled again with four times the points if the error of its risk, or of a measure
    that the user listed, is large, until it has at least `sampling.max_count`.
    """
    names, integrand = list(formulas), integrand_for(states.graph, tuple(formulas.values()))
    count = sampling.first_count
    values, errors = _mean_and_spread(integrand, states.for_quadrature(), states.P, count)
    if sampling.needs_error and not integrand.is_cubic:
        # A survey costs several times as much as the points, so only doubtful states get one.
        is_trusted = errors >= _min_trusted_spreads(states.model, integrand, count)
        is_trusted &= errors < _MAX_TRUSTED_SPREAD * np.abs(values)
        if len(doubtful := np.flatnonzero(~is_trusted.all(axis=1))):
            spreads = errors[doubtful]
            missed = _missed_parts(states.select(doubtful), names, integrand, count, spreads)
            errors[doubtful] = np.hypot(spreads, missed)
    sizes = [formula.size for formula in integrand.formulas]
    is_listed = np.repeat(
        [name in ("risk", *(states.model.measures or ())) for name in names], sizes
    )
    is_poor = is_listed & (errors > _ERROR_TARGET * np.maximum(np.abs(values), 1))
    ends = np.cumsum(sizes[:-1], dtype=int)
    means = list(map(Bounded, np.split(values, ends, axis=1), np.split(errors, ends, axis=1)))
    if len(poor := np.flatnonzero(is_poor.any(axis=1))) and count < sampling.max_count:
        finer = _on_shared_points(
            states.select(poor), formulas, sampling._replace(first_count=4 * count)
        )
        for mean, finer_mean in zip(means, finer, strict=True):
            mean.value[poor], np.asarray(mean.error)[poor] = finer_mean
    return means


def _mean_and_spread(
    integrand: Integrand, states: sums.States, P: Array, count: int
) -> tuple[Array, Array]:
    """Return the means over (state, entry), and the errors that the scrambles' spread shows."""
    arrays = sums.state_arrays(integrand, states)
    scrambles = (points.scramble(integrand, P, index, count) for index in range(points.SCRAMBLES))
    means = [
        np.hstack(sums.means_over_points(integrand, *arrays, [scramble]).formula_means)
        for scramble in scrambles
    ]
    with np.errstate(over="ignore", invalid="ignore"):
        deviation = np.std(means, axis=0, ddof=1)
        mean, error = np.mean(means, axis=0), _STANDARD_ERRORS / math.sqrt(len(means)) * deviation
    # Exact points leave no spread, and only rounding.
    return mean, _CUBIC_ROUNDING * np.maximum(np.abs(mean), 1) if integrand.is_cubic else error


@functools.lru_cache(maxsize=1024)
def _min_trusted_spreads(model: Model, integrand: Integrand, count: int) -> Array:
    """Return, for each entry, the spread below which a state needs a survey. It is infinite if the
    points miss something at a typical state."""
    state = roughness.typical_states(model, integrand)[0]
    survey = surveys.survey(model, integrand, state, count, surveys.thorough_effort(integrand))
    _, spread = _mean_and_spread(integrand, state, np.eye(model.k), count)
    is_ordinary = (survey.faults == Fault.NONE) & (survey.missed <= spread)
    return np.where(is_ordinary, _MIN_TRUSTED_SPREAD * survey.rare_jump, np.inf)


def _missed_parts(
    states: MeasuredStates, names: list[str], integrand: Integrand, count: int, spreads: Array
) -> Array:
    """Return what the points could miss, over (state, entry), and refuse a measure with no mean.

    A diverging run can overflow a measure that is sound. That only makes its error infinite.
    """
    model, formulas = states.model, integrand.formulas
    sizes = [formula.size for formula in formulas]
    survey = surveys.survey(model, integrand, states.for_quadrature(), count, surveys.QUICK_EFFORT)
    # An error of exactly 0 is stated only after a closer look.
    is_flat = spreads + survey.missed == 0
    if len(flat := np.flatnonzero(is_flat.any(axis=1))):
        flat_states = states.select(flat).for_quadrature()
        effort = surveys.thorough_effort(integrand)
        closer = surveys.survey(model, integrand, flat_states, count, effort)
        for quick_part, closer_part in zip(survey, closer, strict=True):
            quick_part[flat] = closer_part
    largest = [
        np.abs(block).reshape(len(block), -1).max(axis=1) for block in states.blocks.values()
    ]
    is_moderate = (np.max(largest, axis=0) <= _MAX_MODERATE_ENTRY)[:, None]
    # `Fault.NEVER_A_VALUE` is not refused, since the mean then shows it by not being finite.
    may_overflow = np.isin(survey.faults, [Fault.TAIL, Fault.NO_VALUE])
    is_refused = (survey.faults == Fault.POLE) | (may_overflow & is_moderate)
    if is_refused.any():
        state, entry = np.argwhere(is_refused)[0]
        raise surveys.refusal(np.repeat(names, sizes)[entry], survey.faults[state, entry])
    return np.where(may_overflow, np.inf, survey.missed)
