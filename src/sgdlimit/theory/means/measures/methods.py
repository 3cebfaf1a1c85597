"""Choosing the method for each measure, which is the first of these that its line allows.

1. A line that reads no sample, such as 1 − M[0, 0]², is simply evaluated.
2. The squared gap between two networks is a sum of averages over pairs of units.
3. A `recognition.LabelMeasure` comes from the series of the label.
4. The three rules give a closed form, or one for some of the line's summands.
5. Anything else is sampled.

The closed forms go before any series in 2 and 3 where they are quicker, as in a narrow network.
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

# A series takes about as long for each unit as 1,000 operations of a closed form, whose number
# grows as the square of the units. The closed form wins in any case up to the first number of
# students and teachers, and is not worth deriving past the second.
_SERIES_OPERATIONS = 1000
_FEW_UNITS, _MANY_UNITS = 10, 32

Method: TypeAlias = (
    Literal["evaluated", "sampled"]
    | recognition.SquaredCombination
    | recognition.LabelMeasure
    | ClosedMeasure
)


def is_wholly_closed(method: Method | None) -> TypeGuard[ClosedMeasure]:
    return isinstance(method, ClosedMeasure) and method.rest == ZERO


def _quicker_than_series(model: Model, name: str) -> ClosedMeasure | None:
    """Return a measure's closed form, if it has a whole one that is quicker than a series."""
    units = model.p + model.k
    measure = closed.closed_measure(model, name) if units <= _MANY_UNITS else None
    if not is_wholly_closed(measure):
        return None
    is_short = measure.means.operations <= _SERIES_OPERATIONS * units
    return measure if is_short or units <= _FEW_UNITS else None


@functools.lru_cache(maxsize=256)
def _best_method(model: Model, name: str) -> Method:
    """Return the method for a measure, on the assumption that any label's series can be trusted."""
    graph = graph_of(model)
    if graph.random_inputs.isdisjoint(graph.line(name).symbols):
        return "evaluated"
    square = recognition.squared_combination(graph, name)
    both = recognition.activations_of(graph)
    # The rules never reach Python code, which planning a study must not run.
    if square and (not all(isinstance(x, str) for x in both) or has_exact_correlation(*both)):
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
