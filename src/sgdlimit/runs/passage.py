"""A run's *first passage*: the first step at which some quantity, such as its risk, meets a level.

`Passage` says what to watch for. `WatchedRuns` wraps an exact engine's runs, and tests the state
after every step, or has a GPU do so. `WatchedPaths` wraps those of the engine "diffusion", which
covers many steps of SGD at once, and finds the step by bisection. Both have an engine's own
interface, so `Batch` drives them like any other runs.

A run has *ended* once it has crossed the level or diverged. One that diverges first never crosses.
A *measure* is a mean over a fresh sample, such as the risk, and a *variable* is a number or an
array, such as a bias, that is trained beside the weights. An *exact* engine runs SGD itself.
`time_inputs` has what each step reads of the time, such as a schedule's factor, for the engine.
"""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from sgdlimit import checks
from sgdlimit.engines.protocol import Paths, Runs, Watch
from sgdlimit.problem.language.axes import measure_dims
from sgdlimit.problem.language.equations import graph_of, measure_names
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import OVERLAPS, Array, Arrays, Layout
from sgdlimit.theory.means import risk

if TYPE_CHECKING:
    from sgdlimit.runs.case import Case

_ENTRY_PATTERN = re.compile(r"(\w+)\[([0-9]{1,9}(?:,[0-9]{1,9})?)\]")
_NEVER = np.iinfo(np.int64).max  # The step of ending, for a run that has not ended.
# See `WatchedPaths` for pieces and blur. With a larger median blur, the passages are refused.
_TESTS_PER_PIECE = 4
_MAX_MEDIAN_BLUR = 0.05


def _name_and_index(quantity: str) -> tuple[str, tuple[int, ...]]:
    """Split "M[0,1]" into "M" and (0, 1). A bare name has the index ()."""
    entry = _ENTRY_PATTERN.fullmatch(quantity)
    return (entry[1], tuple(map(int, entry[2].split(",")))) if entry else (quantity, ())


def canonical_quantity(
    value: object, model: Model, variable_shapes: Mapping[str, tuple[int, ...]]
) -> str:
    """Return the one spelling of a quantity to watch, or refuse it if these runs do not have it."""
    text = "".join(checks.instance("of", value, str, "text, such as 'risk' or 'M[0,0]'").split())
    graph = graph_of(model)
    shapes = {name: tuple(measure_dims(graph, name).values()) for name in measure_names(model)}
    shapes |= {"Q": (model.p, model.p), "M": (model.p, model.k), **variable_shapes}
    name, index = _name_and_index(text)
    name = checks.choice("quantity", name, [*shapes, "M[0,0]"])  # A refusal then shows an entry.
    shape = shapes[name]
    if not index and (name in OVERLAPS or not shape):
        return name
    if len(index) != len(shape) or any(i >= size for i, size in zip(index, shape, strict=True)):
        extent = " × ".join(map(str, shape)) or "one number"
        first_entry = f"{name}[{','.join('0' * len(shape))}]"
        cause = f"has no {text}" if index else f"needs an index, as in {first_entry}"
        raise ValueError(f"{name} is {extent}, counted from 0, and {cause}")
    return f"{name}[{','.join(map(str, index))}]"


@dataclass(frozen=True, kw_only=True)
class Passage:
    """A quantity and a level. A run has crossed once it is at least `above`, or at most `below`.

    The quantity `of` is a measure such as the risk, a variable, or an entry such as M[0,0]. The
    bare name of an overlap, Q or M, stands for the largest absolute value among its entries.
    """

    of: str
    above: float | None = None
    below: float | None = None
    stop: bool = True  # If true, a run keeps the state in which it ended, at all later records.

    def __post_init__(self) -> None:
        if (self.above is None) == (self.below is None):
            raise ValueError("give the level as one of above and below")
        side = "below" if self.above is None else "above"
        checks.set_frozen(self, **{side: checks.real(side, getattr(self, side))})

    def __str__(self) -> str:
        if self.above is None:
            return f"{self.of} ≤ {self.below:g}"
        return f"{self.of} ≥ {self.above:g}"

    @property
    def name(self) -> str:
        """The name of the measure or the block that the quantity is, or is an entry of."""
        return _name_and_index(self.of)[0]

    def as_watch(self, P: Array) -> Watch:
        """Return the test in the form that an engine takes, for teachers with the overlaps P."""
        sign, level = (-1.0, self.below) if self.above is None else (1.0, self.above)
        assert level is not None
        return Watch(*_name_and_index(self.of), sign, float(level), bool(self.stop), P)

    def watches_measure(self, model: Model) -> bool:
        """Return whether the quantity is a measure, which costs far more to get than an overlap."""
        return self.name in measure_names(model)

    def values(self, model: Model, P: Array, state: Arrays, alpha: Array) -> Array:
        """Return the quantity, over the leading axes of the state's arrays.

        A measure also needs the teachers' overlaps `P`, and `alpha`, the samples so far over d.
        """
        name, index = _name_and_index(self.of)
        if self.of in OVERLAPS:
            matrix = state[self.of]  # NumPy is slow to reduce short axes, so this loops over them.
            entries = np.moveaxis(matrix.reshape(*matrix.shape[:-2], -1), -1, 0)
            return np.asarray(functools.reduce(np.maximum, map(np.abs, entries)))
        array = state[name] if name in state else risk.measures(model, P, state, alpha)[name].value
        entry: tuple[Any, ...] = ..., *index
        return np.asarray(array[entry])

    def is_crossed(self, values: Any) -> Array:
        """Return whether each of these values of the quantity is at the level or past it."""
        return np.asarray(values <= self.below if self.above is None else values >= self.above)


class WatchedRuns(Runs):
    """An engine's runs, which are tested after every step until all of them have ended."""

    def __init__(self, runs: Runs, case: "Case", layout: Layout) -> None:
        assert case.passage is not None
        self._runs = runs
        self._case = case
        self._passage = case.passage
        self._layout = layout
        self.stride, self.max_call_states = runs.stride, runs.max_call_states
        self._watcher = runs.watcher(case.passage.as_watch(case.teacher_overlaps))
        first_states = runs.advance(np.zeros(1, np.int64), np.empty(0))  # This takes no step.
        count = len(first_states)
        self._step = np.zeros(count, np.int64)  # All are equal, but what is saved must be by run.
        self._end_states = first_states[:, 0].copy()  # The state in which each run ended.
        self._crossed_at = np.full(count, np.inf)  # The step at which each run crossed.
        self._ended_at = np.full(count, _NEVER)  # The step at which it crossed or diverged.
        self._note_endings(first_states, self._step[:, None])

    @property
    def is_over(self) -> bool:
        """True once every run's ending has been found, so that none is left to watch."""
        return bool((self._ended_at < _NEVER).all())

    @property
    def reads_every_state(self) -> bool:
        """True while the engine must hand over its state after each step, to be tested here."""
        return not (self._watcher or self.is_over)

    @property
    def has_stopped(self) -> bool:
        """True once no state can change any more, so that the engine need not be called."""
        return self._passage.stop and bool((self._ended_at <= self._step).all())

    def results(self) -> Arrays:
        """Return each run's step of passage, or infinity, under its array's name in a store."""
        has_crossed = self._crossed_at <= self._step
        return {"runs/passage_step": np.where(has_crossed, self._crossed_at, np.inf)}

    def _quantity(self, states: Array, steps: Array) -> Array:
        """Return the watched quantity of these flat states, which are those after these steps."""
        case = self._case
        state = self._layout.unpack(states)
        with np.errstate(all="ignore"):
            return self._passage.values(
                case.model, case.teachers_for_measures, state, case.alpha_at(steps)
            )

    def _is_crossed(self, states: Array, steps: Array, is_wanted: Array) -> Array:
        """Return whether each state is past the level. Runs that are not wanted may be skipped."""
        is_crossed = np.zeros(states.shape[:-1], bool)
        # Skipping runs takes a copy, which costs less than a measure but more than an overlap.
        runs = is_wanted if self._passage.watches_measure(self._case.model) else slice(None)
        is_crossed[runs] = self._passage.is_crossed(self._quantity(states[runs], steps[runs]))
        return is_crossed

    def _note_endings(self, states: Array, steps: Array) -> None:
        """Note each run that first ends among these states, which are over (run, test, entry)."""
        is_waiting = self._ended_at == _NEVER
        is_crossed = self._is_crossed(states, steps, is_waiting)
        # A run that has diverged does not come back, so its last state shows whether it has.
        is_ending = is_crossed.any(axis=1) | self._layout.has_diverged(states[:, -1])
        for run in np.flatnonzero(is_ending & is_waiting):
            has_diverged = self._layout.has_diverged(states[run])
            test = (is_crossed[run] | has_diverged).argmax()
            self._ended_at[run] = steps[run, test]
            self._end_states[run] = states[run, test]
            if not has_diverged[test]:
                self._crossed_at[run] = steps[run, test]

    def _watch_until(self, stops: Array, time_inputs: Array) -> Array:
        """Test every step up to the last of the steps `stops`, and return the states at those."""
        now = self._step[0]
        if self._watcher:
            is_waiting = self._ended_at == _NEVER
            gaps = np.diff(stops, prepend=now)
            states, endings, end_states = self._watcher(gaps, time_inputs, is_waiting)
            runs = np.flatnonzero(is_waiting & np.isfinite(endings))
            self._ended_at[runs] = now + endings[runs].astype(np.int64)
            self._end_states[runs] = end_states[runs]
            crossed = runs[~self._layout.has_diverged(end_states[runs])]
            self._crossed_at[crossed] = self._ended_at[crossed]
            return states
        tests = np.arange(min(now + 1, stops[0]), stops[-1] + 1)  # The first stop may be `now`.
        states = self._runs.advance(np.diff(tests, prepend=now), time_inputs)
        self._note_endings(states, np.broadcast_to(tests, states.shape[:2]))
        return states[:, tests.searchsorted(stops)]

    def advance(self, gaps: Array, time_inputs: Array) -> Array:
        """Take each gap's number of steps, and return the states over (run, gap, entry)."""
        stops = self._step[0] + np.cumsum(gaps)
        if self.has_stopped:
            states = np.repeat(self._end_states[:, None], len(gaps), axis=1)
        elif self.is_over:
            states = self._runs.advance(gaps, time_inputs)
        else:
            states = self._watch_until(stops, time_inputs)
        self._step[:] = stops[-1]
        has_stopped = (self._ended_at[:, None] <= stops) & self._passage.stop
        return np.where(has_stopped[..., None], self._end_states[:, None], states)

    def _watch_state(self) -> Arrays:
        """Return the arrays that are saved beside the engine's, under their stored names."""
        return {
            "watch/step": self._step,
            "watch/last": self._end_states,
            "watch/crossed": self._crossed_at,
            "watch/ended": self._ended_at,
        }

    def save(self) -> Arrays:
        return self._runs.save() | self._watch_state()

    def load(self, saved: Arrays) -> None:
        self._runs.load(saved)
        for name, values in self._watch_state().items():
            values[...] = saved[name]


class WatchedPaths(WatchedRuns):
    """The diffusion's paths, which are drawn a *piece* of many SGD steps at a time.

    Each piece is tested a few times, and where a path has crossed, bisection finds the step.

    A path is smoother than SGD, so it misses crossings that the noise makes between two tests. A
    run's *blur* says how much that matters: it is the time that the drift needs to cover the noise
    of half a piece, as a share of the time of the passage.
    """

    def __init__(self, paths: Paths, case: "Case", layout: Layout) -> None:
        super().__init__(paths, case, layout)
        self._paths = paths
        # Each run's blur, and the diffusion's estimate of its own error, when the run ended.
        self._blur, self._step_errors = np.zeros((2, len(self._step)))

    def results(self) -> Arrays:
        """Return each run's step of passage, and the diffusion's estimate of the error that its
        finite pieces have left in the state. Refuse the runs if their blur is large."""
        results = super().results()
        blur = self._blur[np.isfinite(results["runs/passage_step"])]
        if len(blur) and np.median(blur) > _MAX_MEDIAN_BLUR:
            raise ValueError(
                f"runs reach {self._passage} by their noise more than by their drift, and the "
                "diffusion's steps would miss such crossings; use an exact engine"
            )
        has_stopped = (self._ended_at <= self._step) & self._passage.stop
        step_errors = np.where(has_stopped, self._step_errors, self._paths.step_errors())
        return results | {"runs/step_error": step_errors}

    def _has_ended(self, steps: Array, is_wanted: Array) -> Array:
        """Return whether each wanted run has crossed or diverged, at its own step of this piece."""
        states = self._paths.states_at(steps)
        has_ended = self._is_crossed(states, steps, is_wanted) | self._layout.has_diverged(states)
        return np.asarray(is_wanted & has_ended)

    def _watch_next_piece(self) -> None:
        """Draw the next piece of every path, and note each run that ends in it."""
        paths = self._paths
        begin = paths.reach  # The step up to which the paths have been drawn.
        paths.extend()
        is_waiting = self._ended_at == _NEVER
        # No run has ended at its `low` step. A run that `is_ending` has ended at its `high` step.
        low, high = np.full((2, len(is_waiting)), begin)
        is_ending = np.zeros_like(is_waiting)
        for test in range(1, _TESTS_PER_PIECE + 1):
            step = begin + (paths.reach - begin) * test // _TESTS_PER_PIECE
            low = np.where(is_ending, low, high)
            high = np.where(is_ending, high, step)
            if step > begin and (is_waiting & ~is_ending).any():
                is_ending |= self._has_ended(high, is_waiting & ~is_ending)
        if not is_ending.any():
            return
        while (is_unsure := is_ending & (high - low > 1)).any():
            middle = low + (high - low) // 2
            is_past = self._has_ended(middle, is_unsure)
            low = np.where(is_unsure & ~is_past, middle, low)
            high = np.where(is_past, middle, high)
        states = paths.states_at(high)
        self._note_endings(states[:, None], high[:, None])
        self._step_errors[is_ending] = paths.step_errors()[is_ending]
        self._blur[is_ending] = self._blur_at(states, high)[is_ending]

    def _blur_at(self, states: Array, steps: Array) -> Array:
        """Return each run's blur, which is infinite if the drift leads away from the level."""
        moves = self._paths.moves_at(steps)
        with np.errstate(all="ignore"):
            now, after_drift, after_noise = (
                self._quantity(moved, steps)
                for moved in (states, moves.after_drift, moves.after_noise)
            )
            progress = after_drift - now if self._passage.below is None else now - after_drift
            blur = np.abs(after_noise - now) / progress * moves.steps / steps
        return np.where(progress > 0, blur, np.inf)

    def _watch_until(self, stops: Array, time_inputs: Array) -> Array:
        states = []
        for stop, gap in zip(stops, np.diff(stops, prepend=self._step[0]), strict=True):
            while self._paths.reach < stop and not self.is_over:
                self._watch_next_piece()
            if self._passage.stop and (self._ended_at <= stop).all():
                states.append(self._end_states[:, None].copy())
            else:
                states.append(self._paths.advance(np.array([gap]), time_inputs))
        return np.concatenate(states, axis=1)

    def _watch_state(self) -> Arrays:
        added = {"watch/blur": self._blur, "watch/errors": self._step_errors}
        return super()._watch_state() | added
