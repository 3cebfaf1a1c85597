"""Choosing the method for each measure, which is the first of these that its line allows.

1. A line that reads no sample, such as 1 − M[0, 0]², is simply evaluated.
2. The squared gap between two networks is a sum of averages over pairs of units.
3. A `recognition.LabelMeasure` comes from the series of the label.
4. The rules of `closed_forms` give the mean of the line, or of some of its summands.
5. Anything else is sampled.

Method 3 uses Hermite series, and so does method 2 for most activations. A closed form from method 4
takes the place of such a series where it is quicker, as it is in a narrow network.
"""

import functools
from typing import Literal, TypeAlias, TypeGuard

from sgdlimit.problem.formulas.algebra import ZERO
from sgdlimit.problem.formulas.tree import Formula
from sgdlimit.problem.language.equations import graph_of, measure_names
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import Array
from sgdlimit.theory.means import recognition
from sgdlimit.theory.means.averages import has_exact_correlation
from sgdlimit.theory.means.measures import closed, networks
from sgdlimit.theory.means.measures.closed import ClosedMeasure

# For each unit, a series takes about as long as so many operations of a closed form.
_SERIES_OPERATIONS_PER_UNIT = 1000
# A closed form's operations grow as the square of the number p + k of units. It is always chosen
# for up to `_FEW_UNITS`, and is not even derived for more than `_MANY_UNITS`.
_FEW_UNITS, _MANY_UNITS = 10, 32

Method: TypeAlias = (
    Literal["evaluated", "sampled"]
    | recognition.SquaredCombination
    | recognition.LabelMeasure
    | ClosedMeasure
)


def is_wholly_closed(method: Method | None) -> TypeGuard[ClosedMeasure]:
    """Return whether the method is a closed form that leaves nothing to sample."""
    return isinstance(method, ClosedMeasure) and method.rest == ZERO


def _quicker_than_series(model: Model, name: str) -> ClosedMeasure | None:
    """Return a measure's closed form, if it has a whole one that is quicker than a series."""
    units = model.p + model.k
    measure = closed.closed_measure(model, name) if units <= _MANY_UNITS else None
    if not is_wholly_closed(measure):
        return None
    is_short = measure.means.operations <= _SERIES_OPERATIONS_PER_UNIT * units
    return measure if is_short or units <= _FEW_UNITS else None


@functools.lru_cache(maxsize=256)
def _best_method(model: Model, name: str) -> Method:
    """Return the method for a measure, on the assumption that any label's series can be trusted."""
    graph = graph_of(model)
    if graph.random_inputs.isdisjoint(graph.line(name).symbols):
        return "evaluated"
    square = recognition.squared_combination(graph, name)
    activations = recognition.activations_of(graph)
    if square and (recognition.has_python_activation(graph) or has_exact_correlation(*activations)):
        return square
    if series := square or recognition.label_measure(graph, name):
        return _quicker_than_series(model, name) or series
    return closed.closed_measure(model, name) or "sampled"


def method_for(model: Model, name: str, P: Array | None = None) -> Method:
    """Return the method for the measure of this name. Whether the label's series can be trusted
    depends on the teachers' covariance P, and is assumed if that is not given."""
    method = _best_method(model, name)
    needs_label = isinstance(method, recognition.LabelMeasure)
    if needs_label and P is not None and not networks.label_with_series(model, P):
        return closed.closed_measure(model, name) or "sampled"
    return method


def sampled_part(model: Model, name: str, P: Array | None = None) -> Formula | None:
    """Return what is sampled of a measure's line, which may be all of it, or None if nothing is."""
    match method_for(model, name, P):
        case "sampled":
            return graph_of(model).line(name)
        case ClosedMeasure(rest=rest) if rest != ZERO:
            return rest
    return None


def has_sampled_measures(model: Model) -> bool:
    """Return whether any part of the risk, or of another measure, is sampled."""
    return any(sampled_part(model, name) for name in measure_names(model))
