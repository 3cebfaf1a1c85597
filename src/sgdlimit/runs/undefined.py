"""Telling a run that has diverged from one in which a line of the model has lost its value.

Both leave a run that is not finite. But a divergence is a result, while a line such as
`root = sqrt(v)` with v below 0 is a mistake in the model, which should be named. So the first run
of a batch to fail is made again, up to its last finite state. The model's lines are then evaluated
there on typical samples, and the first that has no value is blamed.
"""

from collections.abc import Callable

import numpy as np

from sgdlimit.engines.protocol import Setup
from sgdlimit.problem import schedules
from sgdlimit.problem.formulas.tree import Call, Constant, Formula, nodes
from sgdlimit.problem.language import inputs, probes, validation
from sgdlimit.problem.language.equations import graph_of, measure_names
from sgdlimit.problem.language.graph import Graph
from sgdlimit.problem.state import Arrays
from sgdlimit.runs.case import Case

_MAX_CALL_STEPS = 2**18
_MAX_MODERATE_ENTRY = 1e3  # In a state with a larger entry, an overflow is part of a divergence.
_MAX_SAFE_POWER = 16  # A whole power up to this does not overflow in a moderate state.
_SAMPLE_SCALES = (1, 3)  # Normal samples are also tried wider, in case a rare one was at fault.


def _can_lose_its_value(graph: Graph) -> bool:
    """Return whether some line could be NaN or infinite in a state of moderate size.

    If none could, a run that is not finite has diverged, and need not be made again. The line
    `schedule` does not count, since its values are checked before the steps that read them.
    """

    def varies(formula: Formula) -> bool:
        return not formula.symbols <= graph.parameters.keys()

    def can_fail(node: Formula) -> bool:
        match node:
            case Call("^", (_, Constant(power))) if power in range(_MAX_SAFE_POWER + 1):
                return False
            case Call("/", (_, divisor)):
                return varies(divisor)
            case Call("log" | "sqrt" | "exp" | "^"):
                return varies(node)
        return False

    lines = [graph.line(name) for name in graph.lines if name != "schedule"]
    return any(map(can_fail, nodes(lines)))


def _last_finite_state(case: Case, setup: Setup, last_step: int) -> tuple[int, Arrays] | None:
    """Make one run again, and return the step and the state just before it stopped being finite.

    If the state stays finite, as when only a measure failed, return those of `last_step`. Return
    None if the run passed the limit of divergence while it was still finite.
    """
    runs, layout = case.backend.start(setup), setup.layout
    step, count = 0, _MAX_CALL_STEPS
    state = runs.advance(np.zeros(1, np.int64), np.empty(0))[0, 0]
    while count := min(count, last_step - step):
        saved = {name: values.copy() for name, values in runs.save().items()}
        step_times = np.empty(0)
        if graph_of(case.model).time_inputs:
            alpha = case.alpha_at(step + np.arange(count))
            step_times = schedules.inputs_of_steps(case.model, alpha)
        later_state = runs.advance(np.array([count]), step_times)[0, 0]
        if not layout.has_diverged(later_state):
            step, state = step + count, later_state
        elif np.isfinite(later_state).all():
            return None
        else:  # Go back, and try half as many steps.
            runs.load(saved)
            count //= 2
    return step, layout.unpack(state)


def _line_at_fault(case: Case, step: int, state: Arrays) -> str | None:
    """Return the name of the first line that has no value in this state, if one is to blame."""
    model, graph = case.model, graph_of(case.model)
    samples = probes.samples(model, state, case.teacher_overlaps.diagonal())
    samples |= inputs.time_values(model, case.alpha_at([step]))
    if max(np.abs(values).max() for values in state.values()) > _MAX_MODERATE_ENTRY:
        node_values = probes.evaluate(model, nodes(graph.step), samples)
        if any(np.isinf(values).any() for values in node_values):
            return None
    # The students' fields, the teachers' fields, the label's noise, and the lines' own draws.
    normals = ["h", "z", "zeta"]
    normals += [draw.name for draw, law in graph.draws.items() if law == "normal"]
    for scale in _SAMPLE_SCALES:
        scaled = samples | {name: scale * samples[name] for name in normals}
        if line := validation.line_without_a_value(model, scaled):
            return line
    return None


def check(case: Case, results: Arrays, setup_of_run: Callable[[int], Setup]) -> None:
    """Refuse a batch's results if its first run to fail did so because a line had no value.

    `setup_of_run` gives the engine's setup for one run alone, from that run's index in the batch.
    """
    graph = graph_of(case.model)
    measures = [np.atleast_3d(results[f"runs/{name}"]) for name in measure_names(case.model)]
    has_failed = np.any([~np.isfinite(values).all(axis=2) for values in measures], axis=0)
    if not (has_failed.any() and case.backend.is_exact and _can_lose_its_value(graph)):
        return
    record, run = np.argwhere(has_failed.T)[0]
    last = _last_finite_state(case, setup_of_run(run), case.steps[record])
    if last and (line := _line_at_fault(case, *last)):
        step, state = last
        variables_read = sorted(graph.line(line).symbols & graph.changes.keys())
        their_values = "".join(
            f", where {name} = {np.array2string(state[name], threshold=8)}"
            for name in variables_read[:3]
        )
        raise ValueError(
            f"the line {graph.line_text(line)} has no finite value in a run at alpha = "
            f"{case.alpha_at(step):.6g}{their_values}; keep what it reads within its range, as "
            "with sqrt(max(v, 0))"
        )
