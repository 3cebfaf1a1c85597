"""What a study's work will take on this machine: the fixed estimates, corrected by trials.

A *trial* times a short piece of a case's real work. There are five parts of that work: the steps of
SGD, the checks of their distance from the ODE, the measures at the records, solving the ODEs, and
predicting the fluctuations. For each part, cases that run the same code form a *class*. One case of
each of the costliest classes is tried, and its measured time over its fixed estimate is then the
*factor* of its class.
"""

import functools
import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sgdlimit.costs import batches, durations, memory
from sgdlimit.costs.trials import cpu_seconds, runs, warm_seconds
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model, bands
from sgdlimit.problem.starts import Start
from sgdlimit.runs.batch import Batch
from sgdlimit.runs.case import Case
from sgdlimit.theory import timing

# The times of the two benchmarks of `Machine`, on the reference machine.
_KERNEL_BENCHMARK_SECONDS, _PYTHON_BENCHMARK_SECONDS = 0.05, 0.02

_MAX_CLASSES = 3  # That are tried, for one part of one study.
_MIN_CLASS_SHARE = 0.15  # Of the part's fixed estimate, for any class after the first.
_MAX_SECONDS = 20  # For the trials of all studies together. After that, no more are begun.
# A case is not tried if one run's state has more bytes, or if by the fixed estimates one step, one
# state's measures or one value of the ODE's drift takes more seconds.
_MAX_STATE_BYTES, _MAX_PIECE_SECONDS = 2**24, 0.2
# On the reference machine.
_RANDOM_START_SECONDS = 4e-4  # Drawing the start of one seed.
_BATCH_SECONDS = 0.02  # Starting a batch, and saving its results.


class Machine:
    """This machine's *slowness*, which is its time over the reference machine's, for kernels and
    for Python's own work. It also has the time that is left for trials."""

    def __init__(self) -> None:
        # Any small case would do, but this is the one whose time on that machine is known.
        model = Model(p=8, k=4, gamma=8, noise=0.01)
        case = Case(model=model, start=Start("fixed"), d=10**4, steps=(0, 10**5), odes=())
        in_kernel = warm_seconds(lambda: Batch(case, range(8), kept=False, shared={}).run())
        self.kernel_slowness = in_kernel / _KERNEL_BENCHMARK_SECONDS
        in_python = min(
            cpu_seconds(lambda: sum(len(f"{i:x}") for i in range(10**5))) for _ in range(5)
        )
        self.python_slowness = in_python / _PYTHON_BENCHMARK_SECONDS
        self._deadline = time.process_time() + _MAX_SECONDS

    @property
    def has_time_for_trials(self) -> bool:
        return time.process_time() < self._deadline


class _Part(NamedTuple):
    """One part of the work, such as the steps."""

    piece_seconds: Callable[[Case], float]  # The fixed estimate of the least that a trial does.
    fixed_seconds: Callable[[Case], float]  # The fixed estimate of what `trial` returns.
    trial: Callable[[Case], float]
    # If true, the case with the fewest steps is tried, since its runs get furthest in a trial.
    needs_whole_runs: bool = False


def _class_of(case: Case) -> Hashable:
    model = case.model
    options = model.batch, model.momentum > 0, model.inputs, len(bands(model).shares)
    return case.engine, graph_of(model), options, case.passage


def _typical_case(costs: Mapping[Case, float]) -> Case:
    """Return the case below which half of the cost lies."""
    cases = sorted(costs, key=costs.__getitem__)
    cumulative = np.cumsum([costs[case] for case in cases])
    return cases[int(np.searchsorted(cumulative, cumulative[-1] / 2))]


def _factors(part: _Part, costs: Mapping[Case, float], machine: Machine) -> dict[Case, float]:
    """Return each case's factor for this part, of which `costs` has its fixed estimate in all.

    A class that is not tried takes the mean factor of those that are and have its engine. With none
    of those, it takes the machine's slowness.
    """
    classes: dict[Hashable, dict[Case, float]] = {}
    for case, cost in costs.items():
        if cost:
            classes.setdefault(_class_of(case), {})[case] = cost
    factors: dict[Case, float] = {}
    tried, min_cost = 0, _MIN_CLASS_SHARE * sum(costs.values())
    for members in sorted(classes.values(), key=lambda members: -sum(members.values())):
        case = _typical_case(members)
        if part.needs_whole_runs or case.passage:
            case = min(members, key=lambda member: member.steps[-1])
        is_new_engine = all(other.engine != case.engine for other in factors)
        is_worth_it = is_new_engine or (tried < _MAX_CLASSES and sum(members.values()) > min_cost)
        is_quick = (
            memory.state_bytes(case) <= _MAX_STATE_BYTES
            and part.piece_seconds(case) <= _MAX_PIECE_SECONDS
            and case.steps[-1] > 0
        )
        if is_worth_it and is_quick and machine.has_time_for_trials:
            try:
                with np.errstate(all="ignore"):  # Runs and ODEs may diverge.
                    factor = part.trial(case) / part.fixed_seconds(case)
            except ValueError:  # The workflow may get past this fault, and reports it if it cannot.
                continue
            factors |= dict.fromkeys(members, factor)
            tried += 1

    @functools.cache
    def mean_factor(engine: str) -> float:
        alike = [case for case in factors if case.engine == engine]
        if not alike:
            return machine.kernel_slowness
        return sum(factors[x] * costs[x] for x in alike) / sum(costs[x] for x in alike)

    return {case: factors.get(case) or mean_factor(case.engine) for case in costs}


def _drift_seconds(case: Case) -> float:
    students = durations.distinct_students(case.model, case.start)
    return timing.drift_seconds(case.model, students, case.odes[0])


def _measures_seconds(case: Case) -> float:
    return timing.measures_seconds(case.model)


class Forecast:
    """The seconds that these cases, of a study with this `layout`, will take on this machine.

    Runs on a GPU are not tried, since the plan may be made where there is none.
    """

    def __init__(self, cases: Sequence[Case], layout: str, machine: Machine) -> None:
        self._machine, self._layout = machine, layout

        def run_factors(
            part: _Part, seconds_in_a_run: Callable[[Case], float]
        ) -> dict[Case, float]:
            costs = {x: x.seeds * seconds_in_a_run(x) for x in cases if x.device == "cpu"}
            return dict.fromkeys(cases, machine.kernel_slowness) | _factors(part, costs, machine)

        self._step_factors = run_factors(
            _Part(durations.step_seconds, durations.step_seconds, runs.step_seconds),
            lambda case: case.steps[-1] * durations.step_seconds(case),
        )
        self._check_factors = run_factors(
            _Part(durations.check_seconds, durations.check_seconds, runs.check_seconds),
            durations.checking_seconds,
        )
        self._measure_factors = run_factors(
            _Part(_measures_seconds, _measures_seconds, self._try_measures, needs_whole_runs=True),
            lambda case: len(case.steps) * _measures_seconds(case),
        )

        predicting = {case: durations.predicting_seconds(case) for case in cases}
        shared = dict(zip(cases, batches.ode_seconds_by_case(cases, layout), strict=True))
        solving = {
            case: max(shared[case] - predicting[case], 0)
            if case.seeds_share_odes
            else case.seeds * durations.solving_seconds(case)
            for case in cases
        }
        solving_factors = _factors(
            _Part(_drift_seconds, durations.solving_seconds, self._try_solving), solving, machine
        )
        predicting_factors = _factors(
            _Part(_drift_seconds, durations.predicting_seconds, self._try_predicting),
            predicting,
            machine,
        )
        self._ode_seconds = {
            case: solving_factors[case] * solving[case]
            + predicting_factors[case] * predicting[case]
            for case in cases
        }

    def _try_measures(self, case: Case) -> float:
        step_seconds = self._machine.kernel_slowness * durations.step_seconds(case)
        return runs.measures_seconds(case, step_seconds)

    def _try_solving(self, case: Case) -> float:
        from sgdlimit.costs.trials import odes

        return odes.solving_seconds(case, self._measure_factors[case] * _measures_seconds(case))

    def _try_predicting(self, case: Case) -> float:
        from sgdlimit.costs.trials import odes

        return odes.predicting_seconds(case)

    def shared_ode_seconds(self, case: Case) -> float:
        """Return the time of the ODEs and predictions that the case's seeds share."""
        return self._ode_seconds[case] if case.seeds_share_odes else 0

    def run_seconds(self, case: Case, seeds: int) -> float:
        """Return the time of so many of the case's runs, with any ODEs of their own."""
        machine, records = self._machine, len(case.steps)
        step_seconds = self._step_factors[case] * durations.step_seconds(case)
        measures = _measures_seconds(case)
        untried = (
            records * (durations.record_seconds(case) - measures) + durations.SEED_START_SECONDS
        )
        each = records * self._measure_factors[case] * measures + machine.kernel_slowness * untried
        each += self._check_factors[case] * durations.checking_seconds(case)
        if case.has_random_start:
            each += machine.python_slowness * _RANDOM_START_SECONDS
            each += self._ode_seconds[case] / case.seeds
        batch_count = math.ceil(seeds / batches.batch_size(case, kept=False))
        if batches.is_bundled(case, self._layout):
            batch_count = 0  # Many such cases are started and saved together.
        return (
            case.backend.busy_runs(seeds) * case.steps[-1] * step_seconds
            + seeds * each
            + batch_count * machine.python_slowness * _BATCH_SECONDS
        )
