"""Measures from the closed forms of the three rules, with samples for what those leave.

A line that the rules do not reach as a whole is split into its summands, as they are written, and
only the unreached ones are sampled, if that is easier than sampling the whole.

A closed form is a sum of terms that cancel as learning ends, while a sample of a squared gap keeps
its digits. So each state at which the sum cannot be trusted is sampled after all.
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

# A sum has cancelled if it is below this share of its sampled part, or if rounding leaves it a
# relative error above `_MAX_RELATIVE_ERROR`.
_CANCELLED_SHARE, _MAX_RELATIVE_ERROR = 0.25, 1e-3
# Samples cannot improve on these errors, which the rounding of the overlaps itself can cause. Signs
# follow the angles between fields, and those are known only to the square root of that rounding.
_HARMLESS_ERROR, _HARMLESS_ERROR_WITH_SIGNS = 1e-11, 1e-6
_MAX_VARIANCE_SHARE = 0.5  # Of a line's variance, in a rest that is worth sampling alone.


class ClosedMeasure(NamedTuple):
    """A line as the `means` of some summands, plus the `rest`, which is 0 if all are closed."""

    means: ClosedMeans
    rest: Formula


def _means_of_entries(formula: Formula, expansion: Expansion) -> list[Mean] | None:
    entries = expansion.entries(formula)
    if not all(entry.is_reached for entry in entries):
        return None
    return list(map(Averaging(expansion.factors).mean, entries))


def _closed_means(graph: Graph, formula: Formula) -> ClosedMeans | None:
    return evaluation.closed_means(Expansion(graph), functools.partial(_means_of_entries, formula))


def _is_easier_to_sample(model: Model, rest: Formula, line: Formula) -> bool:
    """Return whether the rest of a line lacks its jumps, or has much less variance at a typical
    state. In softplus(f) − y·f it does neither, since the second summand offsets the first."""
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
    rest: Bounded | None,
    sampling: Sampling,
) -> Bounded:
    """Return a measure over (state, entry), given the sampled mean of its `rest`, if it has one."""
    line = states.graph.line(name)
    values, errors = map(np.transpose, measure.means(states.for_closed_forms(), *states.leading))
    harmless = _HARMLESS_ERROR_WITH_SIGNS if measure.means.has_signs else _HARMLESS_ERROR
    with np.errstate(invalid="ignore"):
        values = values + rest.value if rest else values
    sizes = np.abs(values)
    allowed = np.maximum(_MAX_RELATIVE_ERROR * sizes, harmless)
    has_cancelled = errors > allowed
    if rest:
        errors = errors + rest.error
        has_cancelled |= (errors > allowed) & (sizes < _CANCELLED_SHARE * np.abs(rest.value))
    has_no_value = ~np.isfinite(values) | np.isnan(errors)
    has_cancelled &= sampling.needs_error  # Finite differences need one method at all states.
    if sampling.needs_error and not rest:
        for chunk, blurred in states.in_chunks((sizes < errors).any(axis=1)):
            estimates = sampled.rough_mean(blurred, line)
            values[chunk], errors[chunk] = _with_estimates(estimates, values[chunk], errors[chunk])
    for chunk, doubtful in states.in_chunks((has_cancelled | has_no_value).any(axis=1)):
        whole = sampled.sampled_means(doubtful, {name: line}, sampling)[name]
        is_better = has_no_value[chunk] | (has_cancelled[chunk] & (whole.error < errors[chunk]))
        values[chunk] = np.where(is_better, whole.value, values[chunk])
        errors[chunk] = np.where(is_better, whole.error, errors[chunk])
    return Bounded(values, errors)


def _with_estimates(estimates: Array, values: Array, errors: Array) -> Bounded:
    """Return the values, with an estimate in place of each that is smaller than its error.

    An estimate is taken only if it lies within that error. Otherwise it still decides the sign, so
    that a line which is never negative has no negative mean.
    """
    signed = np.where(estimates * values < 0, 0.0, values)
    better = np.where(np.abs(estimates - values) <= errors, estimates, signed)
    better = np.where(np.abs(values) < errors, better, values)
    return Bounded(better, errors + np.abs(better - values))
