"""Measures in closed form, with samples for any part that has none.

A *measure* is one of the model's equations, or *lines*, whose mean over a sample is recorded. If
the rules of `closed_forms` cannot give the mean of a whole line, it is split into its summands as
they are written. Those with no closed form are the *rest*. The rest is sampled alone if that is
easier than sampling the whole line.

A closed form is a sum of terms that cancel as learning ends, and so it loses its digits there. A
sample of a squared gap does not. So at each state where the closed form cannot be trusted, the
whole line is sampled after all.
"""

import functools
from typing import NamedTuple

import numpy as np

from sgdlimit.problem.formulas import algebra
from sgdlimit.problem.formulas.algebra import ZERO
from sgdlimit.problem.formulas.tree import Formula
from sgdlimit.problem.language import probes
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.language.graph import Graph
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import Array
from sgdlimit.theory.means.averages.protocol import Bounded
from sgdlimit.theory.means.closed_forms import evaluation
from sgdlimit.theory.means.closed_forms.evaluation import ClosedMeans
from sgdlimit.theory.means.closed_forms.expansion import Expansion
from sgdlimit.theory.means.closed_forms.moments import Averaging, Mean
from sgdlimit.theory.means.measures import sampled
from sgdlimit.theory.means.measures.sampled import Sampling
from sgdlimit.theory.means.measures.states import MeasuredStates
from sgdlimit.theory.means.quadrature.integrand import integrand_for

# A mean has lost its digits if its relative error is above this.
_MAX_RELATIVE_ERROR = 1e-3
# The closed part has cancelled the sampled rest if their sum is below this share of that rest.
_CANCELLED_SHARE = 0.25
# The rounding of the overlaps can itself cause an absolute error of this size, so samples would do
# no better. The error is larger if a mean has signs of fields. Those depend on the angles between
# the fields, which are known only to the square root of that rounding.
_HARMLESS_ERROR, _HARMLESS_ERROR_WITH_SIGNS = 1e-11, 1e-6
# The rest is worth sampling alone if its variance is below this share of the whole line's.
_MAX_VARIANCE_SHARE = 0.5


class ClosedMeasure(NamedTuple):
    """A line as a sum of two parts. `means` has the closed form of the first. The `rest` has to be
    sampled, and is 0 if the whole line has a closed form."""

    means: ClosedMeans
    rest: Formula


def _means_of_entries(formula: Formula, expansion: Expansion) -> list[Mean] | None:
    entries = expansion.entries(formula)
    if not all(entry.is_reached for entry in entries):
        return None
    return list(map(Averaging(expansion.factors).mean, entries))


def _closed_means(graph: Graph, formula: Formula) -> ClosedMeans | None:
    """Return the closed forms of the means of a formula's entries, or None if any has none."""
    return evaluation.closed_means(Expansion(graph), functools.partial(_means_of_entries, formula))


def _is_easier_to_sample(model: Model, rest: Formula, line: Formula) -> bool:
    """Return whether the rest of a line is easier to sample than the whole line.

    It is if only the whole line has a jump that moves with the state, or if the rest has much less
    variance at a typical state. The rest softplus(f) of softplus(f) − y·f is not easier, since the
    summand y·f offsets much of its variance.
    """
    graph = graph_of(model)
    if (
        integrand_for(graph, (line,)).has_moving_jump
        > integrand_for(graph, (rest,)).has_moving_jump
    ):
        return True
    with np.errstate(all="ignore"):
        values = probes.evaluate(model, [rest, line], probes.typical_samples(model))
        rest_variance, line_variance = (x.var(axis=1).sum() for x in values)
    return bool(rest_variance < _MAX_VARIANCE_SHARE * line_variance)


@functools.lru_cache(maxsize=256)
def closed_measure(model: Model, name: str) -> ClosedMeasure | None:
    """Return the line of this name as a `ClosedMeasure`, or None if it is best sampled whole."""
    graph = graph_of(model)
    measure = _split(graph, graph.line(name))
    if measure and measure.rest != ZERO:
        return measure if _is_easier_to_sample(model, measure.rest, graph.line(name)) else None
    return measure


@functools.lru_cache(maxsize=256)
def _split(graph: Graph, line: Formula) -> ClosedMeasure | None:
    """Return a line as a `ClosedMeasure`, or None if the rules reach no summand that is random."""
    if means := _closed_means(graph, line):
        return ClosedMeasure(means, ZERO)
    terms = algebra.summands(line, graph.random_inputs) if algebra.is_short(line) else {}
    if len(terms.keys() - {()}) < 2:
        return None
    reached, rest = list[Formula](), list[Formula]()
    multiply = functools.partial(algebra.multiply, name=algebra.product_name(line))
    for product, coefficient in terms.items():
        summand = functools.reduce(multiply, product, coefficient)
        (reached if _closed_means(graph, summand) else rest).append(summand)
    closed_part, rest_part = (
        algebra.broadcast(algebra.sum_of(x), line.size) for x in (reached, rest)
    )
    if not rest or graph.random_inputs.isdisjoint(closed_part.symbols):
        return None
    means = _closed_means(graph, closed_part)
    return ClosedMeasure(means, rest_part) if means else None


def closed_mean(
    states: MeasuredStates,
    name: str,
    measure: ClosedMeasure,
    sampled_rest: Bounded | None,
    sampling: Sampling,
) -> Bounded:
    """Return the mean of the line of this name, over (state, entry). `sampled_rest` is the mean of
    the measure's rest, or None if it has no rest."""
    line = states.graph.line(name)
    values, rounding = map(np.transpose, measure.means(states.for_closed_forms(), *states.leading))
    errors = rounding
    if sampled_rest:
        with np.errstate(invalid="ignore"):
            values, errors = values + sampled_rest.value, rounding + sampled_rest.error
    has_no_value = ~np.isfinite(values) | np.isnan(errors)
    # A caller that needs no error takes finite differences, which need one method at all states.
    has_lost_digits = np.zeros_like(has_no_value)
    if sampling.needs_error:
        has_lost_digits = _has_lost_digits(measure, values, rounding, sampled_rest)
        if not sampled_rest:
            _estimate_values_below_errors(states, line, values, errors)

    for chunk, doubtful in states.in_chunks((has_lost_digits | has_no_value).any(axis=1)):
        whole = sampled.sampled_means(doubtful, {name: line}, sampling)[name]
        is_better = has_no_value[chunk] | (has_lost_digits[chunk] & (whole.error < errors[chunk]))
        values[chunk] = np.where(is_better, whole.value, values[chunk])
        errors[chunk] = np.where(is_better, whole.error, errors[chunk])
    return Bounded(values, errors)


def _has_lost_digits(
    measure: ClosedMeasure, values: Array, rounding: Array, sampled_rest: Bounded | None
) -> Array:
    """Return whether each of a measure's values has too large an error because terms cancelled.

    The closed part's terms may cancel each other, which shows in their `rounding` error. Or the
    closed part may cancel most of the sampled rest, whose error then counts too.
    """
    sizes = np.abs(values)
    harmless = _HARMLESS_ERROR_WITH_SIGNS if measure.means.has_signs else _HARMLESS_ERROR
    allowed = np.maximum(_MAX_RELATIVE_ERROR * sizes, harmless)
    has_lost_digits: Array = rounding > allowed
    if sampled_rest:
        cancels_rest = sizes < _CANCELLED_SHARE * np.abs(sampled_rest.value)
        has_lost_digits |= cancels_rest & (rounding + sampled_rest.error > allowed)
    return has_lost_digits


def _estimate_values_below_errors(
    states: MeasuredStates, line: Formula, values: Array, errors: Array
) -> None:
    """Replace each value that is smaller than its error by an estimate from a few samples, and
    widen its error by that change. Both arrays are changed in place.

    An estimate is taken only if it lies within the value's error. Otherwise the value becomes 0 if
    the two differ in sign, so that a line which is never negative has no negative mean.
    """
    is_below_error = np.abs(values) < errors
    for chunk, some_states in states.in_chunks(np.asarray(is_below_error.any(axis=1))):
        old, estimates = values[chunk], sampled.rough_mean(some_states, line)
        with_right_sign = np.where(estimates * old < 0, 0.0, old)
        new = np.where(np.abs(estimates - old) <= errors[chunk], estimates, with_right_sign)
        values[chunk] = np.where(is_below_error[chunk], new, old)
        errors[chunk] += np.abs(values[chunk] - old)
