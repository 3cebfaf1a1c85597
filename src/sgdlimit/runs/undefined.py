"""Telling a run that has diverged from one in which a line has lost its value, as sqrt(v) does
once v is below 0."""

from collections.abc import Callable

import numpy as np

from sgdlimit.engines.protocol import Setup
from sgdlimit.problem import schedules
from sgdlimit.problem.formulas import printing
from sgdlimit.problem.formulas.tree import Call, nodes
from sgdlimit.problem.language import inputs, probes, validation
from sgdlimit.problem.language.equations import graph_of, measure_names
from sgdlimit.problem.state import Arrays
from sgdlimit.runs.case import Case

_MOST_STEPS_A_CALL = 2**18
_MODERATE = 1e3  # In a state with a larger entry, an overflow is part of a divergence.
_FIELD_SIZES = (1, 3)  # The sample at fault may have been a rare one.


def _can_lose_its_value(case: Case) -> bool:
    graph = graph_of(case.model)
    parts = nodes(map(graph.line, graph.lines))
    return case.model.equations is not None and any(
        isinstance(x, Call)
        and x.name in ("log", "sqrt", "/", "^", "exp")
        and not x.symbols <= graph.parameters.keys()
        for x in parts
    )


def _last_state(case: Case, setup: Setup, last_step: int) -> tuple[int, Arrays] | None:
    """Make one run again, and return the step and the state just before it stopped being a number,
    or else those of `last_step`. Return None if it grew past all bounds."""
    runs, layout = case.backend.start(setup), setup.layout
    step, count = 0, _MOST_STEPS_A_CALL
    state = runs.advance(np.zeros(1, np.int64), np.empty(0))[0, 0]
    while count := min(count, last_step - step):
        saved = {name: values.copy() for name, values in runs.save().items()}
        times = np.empty(0)
        if graph_of(case.model).time_inputs:
            times = schedules.inputs_of_steps(case.model, case.alpha_at(step + np.arange(count)))
        later = runs.advance(np.array([count]), times)[0, 0]
        if not layout.has_diverged(later):
            step, state = step + count, later
        elif np.isfinite(later).all():
            return None
        else:
            runs.load(saved)
            count //= 2
    return step, layout.unpack(state)


def _line_at_fault(case: Case, step: int, state: Arrays) -> str | None:
    model, graph = case.model, graph_of(case.model)
    samples = probes.samples(model, state, case.teacher_overlaps.diagonal())
    samples |= inputs.time_values(model, case.alpha_at([step]))
    if max(np.abs(values).max() for values in state.values()) > _MODERATE:
        parts = probes.evaluate(model, nodes(graph.step), samples)
        if any(np.isinf(values).any() for values in parts):
            return None
    drawn = ["h", "z", "zeta", *(x.name for x, law in graph.draws.items() if law == "normal")]
    for size in _FIELD_SIZES:
        wider = samples | {name: size * samples[name] for name in drawn}
        if line := validation.line_without_a_value(model, wider):
            return line
    return None


def check(case: Case, results: Arrays, setup_of_run: Callable[[int], Setup]) -> None:
    """Raise a ValueError that names the line, if the first run of a batch to stop being finite did
    so because a line had no value. `setup_of_run` takes the run's place in the batch."""
    measures = [results[f"runs/{name}"] for name in measure_names(case.model)]
    is_lost = np.any([~np.isfinite(np.atleast_3d(each)).all(axis=2) for each in measures], axis=0)
    if not (is_lost.any() and case.backend.is_exact and _can_lose_its_value(case)):
        return
    record, run = np.argwhere(is_lost.T)[0]
    last = _last_state(case, setup_of_run(run), case.steps[record])
    if last and (line := _line_at_fault(case, *last)):
        step, state = last
        graph = graph_of(case.model)
        read = sorted(graph.line(line).symbols & graph.changes.keys())
        values = [f", where {x} = {np.array2string(state[x], threshold=8)}" for x in read[:3]]
        raise ValueError(
            f"the line {line} = {printing.as_text(graph.lines[line])} has no finite value in a run at "
            f"alpha = {case.alpha_at(step):.6g}{''.join(values)}; keep what it reads within its "
            "range, as with sqrt(max(v, 0))"
        )
