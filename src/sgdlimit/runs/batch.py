"""Taking some seeds of a case through their steps."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from sgdlimit.engines.protocol import Paths, Runs, Setup
from sgdlimit.engines.stops import RECORD, Stops
from sgdlimit.problem import schedules, starts, state
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import measures_need_bands
from sgdlimit.problem.starts import overlaps, soundness
from sgdlimit.problem.starts.overlaps import Weights
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.runs import observables, reuse, supremum, undefined
from sgdlimit.runs.case import Case
from sgdlimit.runs.measurements import Measurements
from sgdlimit.runs.passage import Watched, WatchedPaths
from sgdlimit.theory import timing

# One call of a kernel is short, so that Ctrl-C and checkpoints get their turn, and its records few.
CALL_SECONDS = 0.2
CALL_BYTES = 2**21


def engine_setup(case: Case, seeds: Sequence[int], kept: bool = True) -> Setup:
    with_own_start = seeds if case.has_random_start else seeds[:1]
    soundness.check_start(case.model, case.first_overlaps(seeds[0]))
    streams = [case.identity.stream(seed) for seed in seeds]
    given = None
    if isinstance(case.start, Weights):
        given = overlaps.weight_rows(case.start, case.model.spherical)
    measures_bands = measures_need_bands(case.model) or observables.read_bands(case.observables)
    return Setup(
        case.model,
        case.d,
        streams,
        [case.first_overlaps(seed) for seed in with_own_start],
        starts.initial_variables(case.start, case.model),
        keeps_bands=(case.bands and kept) or measures_bands,
        is_checked=case.is_checked,
        steps=case.steps[-1],
        weights=given,
        diffusion_step=case.diffusion_step,
        common_start=None if case.backend.is_exact else case.first_overlaps(0),
    )


class Batch:
    """`shared` are the ODEs that the seeds share. If `kept`, their states are results too."""

    def __init__(self, case: Case, seeds: Sequence[int], kept: bool, shared: Arrays) -> None:
        self._case, self._seeds = case, seeds
        first = engine_setup(case, seeds, kept)
        self._runs: Runs = case.backend.start(first)
        self._paths = self._runs if isinstance(self._runs, Paths) else None
        self._watched = None
        if case.passage:
            watching = case, first.layout
            self._runs = self._watched = (
                WatchedPaths(self._paths, *watching)
                if self._paths
                else Watched(self._runs, *watching)
            )
        self._measurements = Measurements(case, seeds, kept, first.layout, shared)
        self._needs_states = kept or bool(case.observables or case.compared_variables)
        self._meter = None if case.has_random_start and case.odes else self._runs.meter()
        self._steps = np.array(case.steps, dtype=np.int64)
        self._step = 0
        self._can_go_on = case.resumable
        self._earlier: Arrays = {}  # Results that stand for runs that need take no step.
        self.kernel_seconds = 0.0

        busy = case.backend.busy_runs(len(seeds))
        step_seconds = busy * case.backend.step_seconds(case.model, case.d)
        if case.passage and case.passage.watches_measure(case.model):
            step_seconds += busy * timing.measures_seconds(case.model) / self._runs.stride
        self._most_steps = max(self._runs.stride, min(int(CALL_SECONDS / step_seconds), 2**61))
        if graph_of(case.model).time_inputs and case.backend.is_exact:
            self._most_steps = min(self._most_steps, CALL_BYTES // 8)
        self._most_records = max(1, CALL_BYTES // (8 * busy * first.layout.size))

    def run(self, between_calls: Callable[[float], None] | None = None) -> Arrays:
        """Go on to the end, and return the results.

        Several times a second, `between_calls` is told the fraction of the steps that is done.
        It may take a `checkpoint`, or raise to stop.
        """
        while self._measurements.count < len(self._steps):
            if between_calls:
                between_calls(self._step / max(int(self._steps[-1]), 1))
            self._advance()
        results = self._measurements.results | self._totals()
        undefined.check(
            self._case, results, lambda run: engine_setup(self._case, [self._seeds[run]])
        )
        if self._can_go_on:
            results |= {reuse.END + name: values for name, values in self._runs.save().items()}
        return results

    def _totals(self) -> Arrays:
        """The results that have one value for each run, and are not measured of its records."""
        found = {"runs/step_error": self._paths.step_errors()} if self._paths else {}
        if self._watched:
            found |= self._watched.results()
        if self._earlier:
            found = {path: self._earlier[path] for path in found}
        if (crossed := found.get("runs/passage_step")) is not None:
            found["runs/passage_step"] = np.where(crossed <= self._steps[-1], crossed, np.inf)
        return found

    def take_over(self, steps: tuple[int, ...], earlier: Arrays) -> None:
        """Begin with what these runs' `earlier` results, at those steps, have to give.

        Their recording must serve the case. If they turn out to lack something, they are ignored.
        """
        records, end = reuse.shared_records(steps, self._case.steps), reuse.end_state(earlier)
        goes_on = bool(end) and steps[-1] <= self._case.steps[-1]
        has_measures = self._measurements.can_take_over(earlier)
        if not (has_measures and (goes_on or len(records) == len(self._steps))):
            return
        self._measurements.take_over(earlier, records)
        if goes_on:
            self._runs.load(end)
            self._step = steps[-1]
            return
        self._can_go_on, self._earlier = False, earlier

    def _steps_in_a_call(self) -> int:
        if self._watched and self._watched.has_stopped:
            return int(self._steps[-1])
        if self._watched and not self._watched.is_over:
            return min(self._most_steps, self._most_records * self._runs.stride)
        return self._most_steps

    def _next_stops(self) -> Stops:
        """Where the next call of the engine stops."""
        count, checks = self._measurements.count, self._measurements.checks
        last = self._step + self._steps_in_a_call()
        records = self._steps[count : count + self._most_records]
        records = records[records <= last]
        last = int(records[-1]) if len(records) else last
        if checks is None:
            return supremum.stops(self._step, records[:0], records, last)
        most = (
            max(1, CALL_BYTES // checks.bytes_each)
            if self._runs.checks_in_kernel
            else self._most_records
        )
        steps = checks.steps(self._step, last, most)
        last = int(steps[-1]) if len(steps) == most else last
        return checks.with_references(
            supremum.stops(self._step, steps, records[records <= last], last), steps
        )

    def _advance(self) -> None:
        """One call of the engine."""
        measurements, stops = self._measurements, self._next_stops()
        steps, records = int(stops.gaps.sum()), stops.count_of(RECORD)
        step_times = self._step_times(steps)
        if self._meter and records:
            odes = {x: state.with_whole_Q(y) for x, y in measurements.next_odes(records).items()}
            given = odes, measurements.teacher_overlaps, self._needs_states
            with self._in_kernel():
                summary, states, peaks = self._meter(stops, step_times, *given)
        else:
            with self._in_kernel():
                summary, (states, peaks) = None, self._runs.visit(stops, step_times)
        measurements.add_peaks(peaks)
        if summary and states is None:
            measurements.add_summary(summary)
        elif records and states is not None:
            measurements.add_states(states, summary)
        self._step += steps

    def _step_times(self, count: int) -> Array:
        """What each of the next so many steps reads of the time."""
        case, has_stopped = self._case, self._watched and self._watched.has_stopped
        if has_stopped or not (case.backend.is_exact and graph_of(case.model).time_inputs):
            return np.empty(0)
        return schedules.inputs_of_steps(case.model, case.alpha_at(self._step + np.arange(count)))

    @contextlib.contextmanager
    def _in_kernel(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.kernel_seconds += time.perf_counter() - began

    def checkpoint(self) -> Arrays:
        """All that `restore` needs to go on as if there had been no stop."""
        progress = np.array([self._step, self._measurements.count])
        return self._measurements.results | self._runs.save() | {"progress": progress}

    def restore(self, checkpoint: Arrays) -> None:
        self._step, records = checkpoint["progress"].tolist()
        self._measurements.restore(checkpoint, records)
        self._runs.load(checkpoint)
