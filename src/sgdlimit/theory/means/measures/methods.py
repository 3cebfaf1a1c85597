"""Choosing the method for each measure, which is the first of these that its line allows.

1. A line that reads no sample, such as 1 − M[0, 0]², is simply evaluated.
2. The squared gap between two networks is a sum of averages over pairs of units.
3. A `recognition.LabelMeasure` comes from the series of the label.
4. The three rules give a closed form, or one for some of the line's summands.
5. Anything else is sampled.

The closed forms go before any series in 2 and 3 if the network is narrow, since they are then the
quicker.
"""

from typing import Literal, TypeAlias

from sgdlimit.problem.formulas.algebra import ZERO
from sgdlimit.problem.formulas.tree import Formula
from sgdlimit.problem.language.equations import graph_of, measure_names
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import Array
from sgdlimit.theory.means import recognition
from sgdlimit.theory.means.averages import has_exact_correlation
from sgdlimit.theory.means.measures import closed, networks
from sgdlimit.theory.means.measures.closed import ClosedMeasure

_MAX_NARROW_UNITS = 12  # Students and teachers together.

Method: TypeAlias = (
    Literal["evaluated", "sampled"]
    | recognition.SquaredCombination
    | recognition.LabelMeasure
    | ClosedMeasure
)


def method_for(model: Model, name: str, P: Array | None = None) -> Method:
    """Return the method for the measure of this name. Whether the label's series can be trusted
    depends on the teachers' covariance P, and is assumed if that is not given."""
    graph = graph_of(model)
    if graph.random_inputs.isdisjoint(graph.line(name).symbols):
        return "evaluated"
    square = recognition.squared_combination(graph, name)
    both = recognition.activations_of(graph)
    # The rules never reach Python code, which planning a study must not run.
    if square and (not all(isinstance(x, str) for x in both) or has_exact_correlation(*both)):
        return square
    is_narrow = graph.p + graph.k <= _MAX_NARROW_UNITS
    if is_narrow and (whole := closed.closed_measure(graph, name)) and whole.rest == ZERO:
        return whole
    if square:
        return square
    with_label = recognition.label_measure(graph, name)
    if with_label and (P is None or networks.label_with_series(model, P)):
        return with_label
    return closed.closed_measure(graph, name) or "sampled"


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
