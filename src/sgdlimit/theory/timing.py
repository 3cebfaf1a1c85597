"""Estimates of how long the theory takes, in CPU seconds on the reference machine of `costs`.

`costs` plans jobs with them, and refuses work that would take too long. No result and no cache's
key depends on them. Each bare number here is a rough fit to timings, and most formulas are a fixed
overhead plus a cost for each operation.

ψ is the ODE's right side, and a model has p students and k teachers. A step is *factored* if its
means come from averages of the activations, and otherwise it is closed or sampled. A *measure* is a
quantity whose mean is recorded, such as the risk.
"""

import numpy as np

from sgdlimit.problem import activations
from sgdlimit.problem.formulas.singularities import DISCRETE_DRAWS, JUMPING_OPERATIONS
from sgdlimit.problem.formulas.tree import Call, Formula, nodes
from sgdlimit.problem.language import probes
from sgdlimit.problem.language.equations import graph_of, measure_names
from sgdlimit.problem.model import Model
from sgdlimit.problem.schedules import stage_count
from sgdlimit.theory import sizes
from sgdlimit.theory.means import recognition, risk
from sgdlimit.theory.means.measures import methods
from sgdlimit.theory.means.measures.closed import ClosedMeasure
from sgdlimit.theory.means.quadrature import points
from sgdlimit.theory.means.quadrature.integrand import Integrand, integrand_for
from sgdlimit.theory.means.step_means import (
    default_point_count,
    step_integrand,
    step_method,
    whole_closed_step,
)
from sgdlimit.theory.odes import term_weights

_SECONDS_PER_OPERATION = 5e-11  # In the kernel that samples a model's equations.
_SECONDS_PER_CLOSED_OPERATION = 3e-9
# A risk or listed measure that jumps in a student's field takes about this many times the points.
_JUMP_POINT_FACTOR = 8
# For refining a sampled ODE with more points, which may take from none to four times this.
REFINEMENT_SECONDS = 5


def _sampling_seconds(integrand: Integrand, count: int) -> float:
    """Return the time of a mean over `count` points in each scramble. A point's operations cover
    all of its fresh inputs."""
    count = 2 * integrand.dimensions if integrand.is_cubic else count
    return _SECONDS_PER_OPERATION * points.SCRAMBLES * count * integrand.operations


def drift_seconds(model: Model, p: int, ode: str) -> float:
    """Return the time of one ψ of the ODE of this name, if `p` students stand for all."""
    has_closed_pairs = recognition.has_closed_risk(model)  # For averages over two fields.
    if ode == "mean_field":  # It uses no symmetry, and no product of two large matrices.
        return 2e-4 + 1e-8 * model.p**2 * (1 if has_closed_pairs else 10)
    has_variance = bool(term_weights(model, ode).variance)
    if closed := whole_closed_step(graph_of(model), has_variance):
        return 3e-4 + _SECONDS_PER_CLOSED_OPERATION * closed.operations
    if step_method(graph_of(model), has_variance) == "sampled":
        return 5e-4 + _sampling_seconds(step_integrand(model), default_point_count(model))
    units, pairs = p + model.k, p * (p + 1) / 2
    learning = (1e-4 if has_closed_pairs else 1e-3) + units * units * (5e-8 + 1e-10 * units)
    if not has_variance:
        return learning
    if recognition.has_factored_erf_step(model):
        return 9e-5 + 1.5e-10 * (p * units) ** 2
    if recognition.has_closed_drift(model):  # The activations are polynomials.
        both = recognition.activations_of(graph_of(model))
        degree = max(len(activations.coefficients(activation)) for activation in both) - 1
        return (1e-3 if degree >= 3 else 2e-4) + 1e-9 * (p * units) ** 2
    if has_closed_pairs:  # The activations are relu or linear.
        return learning + 2e-4 + pairs * units * units * (1.5e-7 + 3e-9 * units)
    # A lattice that would cost too much gives way to Sobol' points.
    on_a_lattice = 3e-5 * pairs * units
    return learning + 2e-3 + (on_a_lattice if on_a_lattice < 0.1 else 5e-4 * units)


def _sampled_measures_seconds(model: Model, parts: dict[str, Formula]) -> float:
    graph = graph_of(model)
    integrand = integrand_for(graph, tuple(parts.values()))
    listed = [part for name, part in parts.items() if name in ("risk", *(model.measures or ()))]
    fields = {fresh.student_fields.name for fresh in graph.inputs}
    on_students = {x.name for x in nodes(listed) if isinstance(x, Call) and fields & x.symbols}
    is_smooth = on_students.difference(DISCRETE_DRAWS).isdisjoint(JUMPING_OPERATIONS)
    factor = 1 if is_smooth else _JUMP_POINT_FACTOR
    return _sampling_seconds(integrand, risk.DEFAULT_POINT_COUNT * factor)


def measures_seconds(model: Model) -> float:
    """Return the time of the risk and any other measures, at one state."""
    units = model.p + model.k
    over_pairs = 1.4e-8 * model.p * units
    if recognition.has_closed_risk(model):  # Then every other measure has a closed form too.
        return over_pairs
    seconds, sampled = 0.0, {}
    for name in measure_names(model):
        match methods.method_for(model, name):
            case ClosedMeasure(means):
                seconds += 2e-7 + _SECONDS_PER_CLOSED_OPERATION * means.operations
            case recognition.LabelMeasure(is_squared_error=False):
                seconds += 1.7e-5  # The output is one normal field.
            case recognition.LabelMeasure() | recognition.SquaredCombination():
                seconds += over_pairs + 1.5e-6 * units  # Each unit needs its series.
        if part := methods.sampled_part(model, name):
            sampled[name] = part
    return seconds + (_sampled_measures_seconds(model, sampled) if sampled else 0)


def _decay_rate(model: Model) -> float:
    """Return the typical size of the weight decay at the start, per unit of the ODE's time t."""
    line = graph_of(model).step.decay
    if line is None:
        return 0.0
    (decay,) = probes.evaluate(model, [line], probes.typical_samples(model))
    return float(np.abs(np.nan_to_num(decay, posinf=0, neginf=0)).mean()) / model.dt(1)


def prediction_seconds(
    model: Model, records: int, horizon: float, paths: int | None = None
) -> float:
    """Return the time to sample the fluctuations of SGD around the ODE.

    The ODE is linearised at some nodes, and the `paths` then take their steps between those.
    """
    entries = sizes.entry_count(model)
    paths = paths or sizes.prediction_paths(model, records, horizon)
    step_seconds = 5e-4 + 1.5e-9 * entries**3 + paths * entries * (2e-8 + 1e-10 * entries)
    # A column of the Jacobian takes two ψ of the ODE "full", which leaves out no term.
    column_seconds = 3e-4 + 2 * drift_seconds(model, model.p, ode="full")
    node_seconds = 5e-3 + entries * column_seconds + 2e-6 * entries * entries
    # A step must also be short beside the time of any decay.
    steps = sizes.prediction_steps(model, records, horizon) + 32 * horizon * _decay_rate(model)
    node_count = 16 + 8 * (horizon * sizes.fastest_band_rate(model)) ** 0.5
    node_count += 5 * stage_count(model, horizon)
    return float(steps * step_seconds + node_count * node_seconds)
