"""Taking a *batch*, which is some seeds of one case, through all of its steps.

The engine is called many times, for a fraction of a second each, so that Ctrl-C, progress bars and
checkpoints get their turn. Each call is given its *stops*, which are steps of two kinds. At a
*record* the runs are measured, and at a *check* only their distance from the ODE is taken.
`Measurements` collects both. The public functions and the workflow make all their runs here.

A case is one model, start and dimension. The engine "diffusion" only approximates SGD, and its runs
are called *paths*. Runs are *watched* if the case asks when they first reach some level.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from sgdlimit.engines.protocol import Paths, Runs, Setup
from sgdlimit.engines.stops import RECORD, Stops
from sgdlimit.problem import schedules, starts
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import measures_need_bands
from sgdlimit.problem.starts import soundness
from sgdlimit.problem.starts.overlaps import Weights, weight_rows
from sgdlimit.problem.state import Array, Arrays, with_whole_Q
from sgdlimit.runs import observables, reuse, supremum, undefined
from sgdlimit.runs.case import MAX_STEPS, Case
from sgdlimit.runs.measurements import Measurements
from sgdlimit.runs.passage import WatchedPaths, WatchedRuns
from sgdlimit.theory import timing

# Limits on one call of an engine: its estimated time, and the size of its states, of its ODE values
# and of each input that varies in time. Results depend on neither, as tests check.
CALL_SECONDS = 0.2
CALL_BYTES = 2**21
_FLOAT_BYTES = 8


def engine_setup(case: Case, seeds: Sequence[int], kept: bool = True) -> Setup:
    """Return what an engine needs to start these seeds. `kept` says if their states are results."""
    seeds_with_own_start = seeds if case.has_random_start else seeds[:1]
    run_starts = [case.first_overlaps(seed) for seed in seeds_with_own_start]
    soundness.check_start(case.model, run_starts[0])
    weights = None
    if isinstance(case.start, Weights):
        weights = weight_rows(case.start, case.model.spherical)
    needs_bands = measures_need_bands(case.model) or observables.read_bands(case.observables)
    return Setup(
        case.model,
        case.d,
        [case.identity.stream(seed) for seed in seeds],
        run_starts,
        starts.initial_variables(run_starts[0], case.model),
        keeps_bands=(case.bands and kept) or needs_bands,
        is_checked=case.is_checked,
        steps=case.steps[-1],
        weights=weights,
        diffusion_step=case.diffusion_step,
        # The diffusion's own steps must not depend on the batch, so seed 0's start sets them.
        common_start=None if case.backend.is_exact else case.first_overlaps(0),
    )


class Batch:
    """Some seeds of a case, which step together.

    `shared` holds the ODEs that the seeds share, from `solutions.solve_shared`. If `kept` is true,
    the runs' states are among the results.
    """

    def __init__(self, case: Case, seeds: Sequence[int], kept: bool, shared: Arrays) -> None:
        self._case = case
        self._seeds = seeds
        setup = engine_setup(case, seeds, kept)
        self._runs: Runs = case.backend.start(setup)
        self._paths = self._runs if isinstance(self._runs, Paths) else None  # The diffusion's.
        self._watched: WatchedRuns | None = None
        if case.passage and self._paths:
            self._runs = self._watched = WatchedPaths(self._paths, case, setup.layout)
        elif case.passage:
            self._runs = self._watched = WatchedRuns(self._runs, case, setup.layout)
        self._measurements = Measurements(case, seeds, kept, setup.layout, shared)
        self._needs_states = kept or bool(case.observables or case.compared_variables)
        # A meter measures the runs where they are, as on a GPU, but only against shared ODEs.
        self._meter = None if case.has_random_start and case.odes else self._runs.meter()
        self._record_steps = np.array(case.steps, dtype=np.int64)
        self._step = 0  # The number of steps that the runs have taken.
        self._saves_end_state = case.resumable
        self._reused: Arrays = {}  # Earlier results, if they leave no step to take.
        self.kernel_seconds = 0.0  # The time that has been spent in the engine.

        busy_runs = case.backend.busy_runs(len(seeds))
        stride = self._runs.stride  # The steps from one state to the next that is worth a look.
        step_seconds = busy_runs * case.backend.step_seconds(case.model, case.d)
        if case.passage and case.passage.watches_measure(case.model):
            # The engine's own test takes time for its idle runs too.
            tested = busy_runs / case.test_speedup if case.test_speedup > 1 else len(seeds)
            step_seconds += tested * timing.measures_seconds(case.model) / stride
        # The cap keeps the last step of a call within a 64-bit integer.
        self._max_call_steps = max(stride, min(int(CALL_SECONDS / step_seconds), MAX_STEPS // 2))
        if graph_of(case.model).time_inputs and case.backend.is_exact:  # See `_time_inputs`.
            self._max_call_steps = min(self._max_call_steps, CALL_BYTES // _FLOAT_BYTES)
        state_bytes = _FLOAT_BYTES * busy_runs * setup.layout.size
        self._max_call_states = self._runs.max_call_states or max(1, CALL_BYTES // state_bytes)

    def run(self, between_calls: Callable[[float], None] | None = None) -> Arrays:
        """Go on to the last record, and return the results by their paths in a store.

        Several times a second, `between_calls` is told the fraction of the steps that is done.
        It may take a `checkpoint`, or raise to stop.
        """
        while self._measurements.count < len(self._record_steps):
            if between_calls:
                between_calls(self._step / max(self._case.steps[-1], 1))
            self._advance()
        results = self._measurements.results | self._whole_run_results()
        undefined.check(
            self._case, results, lambda run: engine_setup(self._case, [self._seeds[run]])
        )
        if self._saves_end_state:
            results |= {reuse.END + name: values for name, values in self._runs.save().items()}
        return results

    def _whole_run_results(self) -> Arrays:
        """Return each run's step of passage and the diffusion's error, where the case has them."""
        results = {"runs/step_error": self._paths.step_errors()} if self._paths else {}
        if self._watched:
            results |= self._watched.results()
        if self._reused:
            results = {path: self._reused[path] for path in results}
        if (steps := results.get("runs/passage_step")) is not None:  # Reused runs may be longer.
            results["runs/passage_step"] = np.where(steps <= self._record_steps[-1], steps, np.inf)
        return results

    def take_over(self, steps: tuple[int, ...], earlier: Arrays) -> None:
        """Reuse `earlier` results of these same runs, which were recorded at `steps`.

        The caller must have checked them with `reuse.Recording.serves`. If they lack a measurement,
        or a last state that is needed, they are ignored, and the runs are made from their start.
        """
        records = reuse.shared_records(steps, self._case.steps)
        end_state = reuse.end_state(earlier)
        can_resume = bool(end_state) and steps[-1] <= self._case.steps[-1]
        has_measures = self._measurements.can_take_over(earlier)
        if not (has_measures and (can_resume or len(records) == len(self._record_steps))):
            return
        self._measurements.take_over(earlier, records)
        if can_resume:
            self._runs.load(end_state)
            self._step = steps[-1]
        else:
            self._saves_end_state = False
            self._reused = earlier

    def _steps_in_next_call(self) -> int:
        """Return the most steps that the next call of the engine may take."""
        if self._watched and self._watched.has_stopped:  # Every run is frozen, so steps are free.
            return self._case.steps[-1]
        if self._watched and self._watched.reads_every_state:
            return min(self._max_call_steps, self._max_call_states * self._runs.stride)
        return self._max_call_steps

    def _next_stops(self) -> Stops:
        """Return the records and the checks of the next call, as many as its limits allow."""
        recorded = self._measurements.count
        checks = self._measurements.checks
        last = self._step + self._steps_in_next_call()
        records = self._record_steps[recorded : recorded + self._max_call_states]
        records = records[records <= last]
        last = int(records[-1]) if len(records) else last
        if checks is None:
            return supremum.merge_stops(self._step, np.empty(0, np.int64), records, last)
        max_checks = (
            max(1, CALL_BYTES // checks.reference_bytes)
            if self._runs.checks_in_kernel
            else self._max_call_states
        )
        check_steps = checks.steps(self._step, last, max_checks)
        last = int(check_steps[-1]) if len(check_steps) == max_checks else last
        stops = supremum.merge_stops(self._step, check_steps, records[records <= last], last)
        return checks.with_references(stops, check_steps)

    def _advance(self) -> None:
        """Call the engine once, and add what it returns to the measurements."""
        measurements = self._measurements
        stops = self._next_stops()
        step_count = int(stops.gaps.sum())
        record_count = stops.count_of(RECORD)
        time_inputs = self._time_inputs(step_count)
        if self._meter and record_count:
            ode_states = measurements.next_odes(record_count)
            odes = {ode: with_whole_Q(state) for ode, state in ode_states.items()}
            with self._timing_kernel():
                summary, states, peaks = self._meter(
                    stops, time_inputs, odes, measurements.teacher_overlaps, self._needs_states
                )
        else:
            summary = None
            with self._timing_kernel():
                states, peaks = self._runs.visit(stops, time_inputs)
        measurements.add_peaks(peaks)
        if summary and states is None:
            measurements.add_summary(summary)
        elif record_count and states is not None:
            measurements.add_states(states, summary)
        self._step += step_count

    def _time_inputs(self, count: int) -> Array:
        """Return what the next `count` steps read of the time, such as the schedule's factor.

        The array is over (step, value), and is empty if the engine needs none.
        """
        case = self._case
        has_stopped = self._watched and self._watched.has_stopped
        if has_stopped or not (case.backend.is_exact and graph_of(case.model).time_inputs):
            return np.empty(0)
        return schedules.inputs_of_steps(case.model, case.alpha_at(self._step + np.arange(count)))

    @contextlib.contextmanager
    def _timing_kernel(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.kernel_seconds += time.perf_counter() - began

    def checkpoint(self) -> Arrays:
        """Return all that `restore` needs to go on as if there had been no stop."""
        progress = np.array([self._step, self._measurements.count])
        return self._measurements.results | self._runs.save() | {"progress": progress}

    def restore(self, checkpoint: Arrays) -> None:
        """Put a new batch of the same case and seeds where the checkpoint was taken."""
        self._step, record_count = checkpoint["progress"].tolist()
        self._measurements.restore(checkpoint, record_count)
        self._runs.load(checkpoint)
