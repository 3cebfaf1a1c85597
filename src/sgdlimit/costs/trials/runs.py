"""Trials of a case's runs: of their steps, their checks against the ODE, and their measures.

They run a few of the case's own seeds with the kernels that the workflow will use, and keep no
result. A *measure* is a mean that is recorded, such as the risk. A run with a *passage* is watched
at every step for a level, and may stop there.
"""

import contextlib
import time
from dataclasses import replace

import numpy as np

from sgdlimit.costs import batches, durations
from sgdlimit.costs.trials import seconds_per_unit
from sgdlimit.engines.protocol import Runs
from sgdlimit.engines.stops import CHECK, Stops
from sgdlimit.kernels.lanes import FLOAT_BYTES
from sgdlimit.problem import schedules
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.state import Array
from sgdlimit.runs.batch import CALL_BYTES, Batch, engine_setup
from sgdlimit.runs.case import Case
from sgdlimit.theory.means import risk
from sgdlimit.theory.solving.paths import Places

# The length of a timing. That of measures is longer, since a call for sampled ones starts slowly.
_SECONDS, _MEASURING_SECONDS = 0.03, 0.1
_PASSAGE_SECONDS = 0.3  # A trial waits so long for its runs to reach their level.
_WATCHED_SEEDS = 32  # A batch goes on until its last run has crossed, so a trial needs some.
_MAX_PATHS = 512  # Of the diffusion, whose paths share the cost of each call.
_STATES_ON_THE_WAY = 8  # The cost of a sampled measure changes along a run.


class _OutOfTimeError(Exception):
    """Ends a trial."""


def _start_runs(case: Case) -> tuple[Runs, int]:
    """Return just enough runs to be as quick for each seed as a whole batch, and the number that
    their steps pay for."""
    engine = case.backend
    enough = 2 * engine.group if engine.is_exact else _MAX_PATHS  # Two groups may share vectors.
    seeds = min(case.seeds, batches.batch_size(case, kept=False), enough)
    return engine.start(engine_setup(case, range(seeds), kept=False)), engine.busy_runs(seeds)


def _advance(case: Case, runs: Runs, gaps: Array) -> Array:
    """Take each gap's steps, with the schedule of the run's beginning, and return the states."""
    time_inputs = np.empty(0)
    if case.backend.is_exact and graph_of(case.model).time_inputs:
        time_inputs = schedules.inputs_of_steps(case.model, case.alpha_at(np.arange(gaps.sum())))
    return runs.advance(gaps, time_inputs)


def _watched_step_seconds(case: Case) -> float:
    """Return the time of one watched run, over the steps up to its horizon. Runs that stop at their
    level take fewer steps, but that shows only if they all get there during the trial."""
    case = replace(case, odes=(), predictions=(), steps=(0, case.steps[-1]))
    seeds = range(min(case.seeds, _WATCHED_SEEDS))
    marks: list[tuple[float, float]] = []  # The time and the share of the steps, at each call.

    def note(share: float) -> None:
        marks.append((time.thread_time(), share))
        if len(marks) > 2 and marks[-1][0] - marks[1][0] > _PASSAGE_SECONDS:
            raise _OutOfTimeError

    with contextlib.suppress(_OutOfTimeError):
        for _ in range(2):  # The first call may compile, so a batch that is quick is run again.
            marks.clear()
            Batch(case, seeds, kept=False, shared={}).run(note)
            marks.append((time.thread_time(), 1))
    (began, first_share), (ended, last_share) = marks[0 if marks[-1][1] == 1 else 1], marks[-1]
    steps = max((last_share - first_share) * case.steps[-1], 1)
    return (ended - began) / steps / case.backend.busy_runs(len(seeds))


def step_seconds(case: Case) -> float:
    """Return the time of one step of one seed, as `durations.step_seconds` counts it."""
    if case.passage:
        return _watched_step_seconds(case)
    runs, busy_runs = _start_runs(case)
    stride = runs.stride
    seconds = seconds_per_unit(
        lambda strides: _advance(case, runs, np.array([strides * stride])),
        case.steps[-1] // stride,
        _SECONDS,
    )
    return seconds / stride / busy_runs


def check_seconds(case: Case) -> float:
    """Return the time of one check of one seed. The ODE's values make no difference, so are 0."""
    runs, busy_runs = _start_runs(case)
    p, k = case.model.p, case.model.k
    kinds = durations.distinct_students(case.model, case.start)
    in_Q, in_M = np.arange(kinds**2).reshape(kinds, kinds), np.arange(p * k).reshape(p, k)
    places = Places(np.arange(p) % kinds, in_Q, in_Q.diagonal().copy(), in_Q.size + in_M)

    def check(count: int) -> None:
        references = np.zeros((1, count, in_Q.size + in_M.size))
        stops = Stops(np.zeros(count, np.int64), np.full(count, CHECK), references, places)
        runs.visit(stops, np.empty(0))

    max_checks = 4 * CALL_BYTES // (FLOAT_BYTES * p * (p + k))
    return seconds_per_unit(check, max_checks, _SECONDS) / busy_runs


def measures_seconds(case: Case, one_step_seconds: float) -> float:
    """Return the time of the measures at one state, among those that a few runs reach soon."""
    seeds = min(case.seeds, case.backend.group)
    setup = engine_setup(case, range(seeds), kept=False)
    steps = min(case.steps[-1], _SECONDS / one_step_seconds / case.backend.busy_runs(seeds))
    gaps = np.full(_STATES_ON_THE_WAY, int(steps / _STATES_ON_THE_WAY))
    by_run = _advance(case, case.backend.start(setup), gaps)
    # However few are taken from the front, they begin in the middle of the way and then spread.
    states = np.roll(by_run, _STATES_ON_THE_WAY // 2, axis=1).reshape(-1, setup.layout.size)

    def measure(count: int) -> None:
        blocks = setup.layout.unpack(states[np.arange(count) % len(states)])
        risk.measures(case.model, case.teachers_for_measures, blocks)

    max_states = min(case.seeds * len(case.steps), 4 * CALL_BYTES // states[0].nbytes)
    return seconds_per_unit(measure, max_states, _MEASURING_SECONDS)
