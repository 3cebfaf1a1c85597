"""What the formulas of a model's step say about which claims and controls fit it.

A step adds dW/d to the weights, where dW = DᵀG + AR. The rows of G are the sample's fresh inputs,
and those of R are the students and the teachers. Only D gives the ODE a variance term. A step may
also shrink each student by its *decay*, and change *variables* such as a bias. γ is the learning
rate, α counts the samples over the dimension d, and the ODE's time t is a multiple of α that
depends on γ. Each answer is read from the formulas alone, and holds for all values of the
parameters.
"""

import math

from sgdlimit.problem.formulas import lines, structural
from sgdlimit.problem.formulas.algebra import ZERO
from sgdlimit.problem.formulas.tree import Call, Formula, Symbol, nodes
from sgdlimit.problem.language.equations import GRADIENT_STEP, graph_of, tables_of
from sgdlimit.problem.model import Model
from sgdlimit.theory.means import recognition

_PRODUCTS = ("*", "chain", "@")
_GRADIENT_STEPS = {"dw": "-gamma*grad(loss, h)", "dW": GRADIENT_STEP}


def _power_of_gamma(formula: Formula) -> float:
    """Return n if the formula is γⁿ times something that does not read γ, and otherwise NaN. A
    formula that is always 0 has every power, for which infinity stands."""
    powers: dict[Formula, float] = {}
    for node in nodes([formula]):
        match node:
            case Call(name, operands) if name in _PRODUCTS:
                factors = [powers[operand] for operand in operands]
                powers[node] = math.inf if math.inf in factors else sum(factors)
            case Call("/", (numerator, denominator)):
                powers[node] = powers[numerator] - powers[denominator]
            case Call(_, operands) if structural.is_linear(node):
                terms = {powers[operand] for operand in operands} - {math.inf}
                powers[node] = min(terms, default=math.inf) if len(terms) < 2 else math.nan
            case Symbol("gamma"):
                powers[node] = 1
            case _:
                powers[node] = math.inf if node == ZERO else 0
                if "gamma" in node.symbols:
                    powers[node] = math.nan
    return powers[formula]


def has_variance_term(model: Model) -> bool:
    """Return whether a step can move a student along a fresh input, so that D is not always 0."""
    return _power_of_gamma(graph_of(model).step.dw) != math.inf


def has_random_variance_term(model: Model) -> bool:
    """Return whether D depends on the sample, so that the variance term has noise of its own."""
    graph = graph_of(model)
    return has_variance_term(model) and bool(graph.step.dw.symbols & graph.random_inputs - {"xx"})


def moves_along_students(model: Model) -> bool:
    """Return whether A has a part along the students, which grows with the weights themselves."""
    step = graph_of(model).step
    return bool(step.along_self or step.along_students)


def has_noisy_overlaps(model: Model) -> bool:
    """Return whether the overlaps can have noise of the size √δt, where δt is the time of a step.

    Without it, a run leaves its ODE only by the errors of order δt that finite steps make.
    """
    graph = graph_of(model)
    return has_variance_term(model) or bool(graph.step.reads & graph.random_inputs - {"xx"})


def scales_with_gamma(model: Model) -> bool:
    """Return whether all that happens in a unit of the time t stays the same when γ changes.

    That needs D and A to be proportional to γ. There must be no decay, no variable that changes,
    and nothing that follows α.
    """
    graph = graph_of(model)
    step, schedule = graph.step, graph.line("schedule")
    # A table gives a value at listed times, which are either in t or in α.
    tables_in_alpha = (name for name, table in tables_of(model).items() if table.t is None)
    follows_alpha = {"alpha", *tables_in_alpha} & (step.reads | schedule.symbols)
    if step.decay or step.changes or follows_alpha or "gamma" in schedule.symbols:
        return False
    powers = {_power_of_gamma(part) for part in (step.dw, *step.along_rows.values())}
    return powers - {math.inf} == {1}


def is_sgd_on_a_network(model: Model) -> bool:
    """Return whether the model's lines are SGD at the rate γ on a two-layer network.

    A sample must be one input. The labels, the loss and the schedule may be any, and so may a
    shrinking of each student that no sample changes. The only variable that may change is the
    second layer a.
    """
    graph = graph_of(model)
    step, name = graph.step, graph.step_line
    gradient_step = lines.read(f"{name} = {_GRADIENT_STEPS[name]}")[name].formula
    lines_with_gamma = [name for name, line in graph.lines.items() if "gamma" in line.symbols]
    shrinking = filter(None, (step.decay, step.along_self))
    return (
        graph.lines[name] == gradient_step
        and lines_with_gamma == [name]
        and step.input_count == 1
        and step.changes.keys() <= {"a"}
        and not (step.along_students or step.along_teachers)
        and not any(rate.symbols & graph.random_inputs for rate in shrinking)
        and recognition.network_weights(graph, "f") is not None
    )
