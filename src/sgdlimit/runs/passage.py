"""The step at which a run first crosses a level.

Watching an engine's runs for their first passage.
"""

import functools
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from sgdlimit import checks
from sgdlimit.engines.protocol import Paths, Runs
from sgdlimit.problem.language.equations import graph_of, measure_names
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import OVERLAPS, Array, Arrays, Layout
from sgdlimit.theory.means import risk

if TYPE_CHECKING:
    from sgdlimit.runs.case import Case

_ENTRY = re.compile(r"(\w+)\[([0-9]{1,9}(?:,[0-9]{1,9})?)\]")


def _parts(of: str) -> tuple[str, tuple[int, ...]]:
    """A name, and any index."""
    entry = _ENTRY.fullmatch(of)
    return (entry[1], tuple(map(int, entry[2].split(",")))) if entry else (of, ())


def quantity(value: object, model: Model, variables: Arrays) -> str:
    """The one spelling of something that can be watched in runs that hold these variables."""
    typed = "".join(checks.instance("of", value, str, "text, such as 'risk' or 'M[0,0]'").split())
    sizes = {name: graph_of(model).line(name).size for name in measure_names(model)}
    shapes: dict[str, tuple[int, ...]] = {x: (size,) * (size > 1) for x, size in sizes.items()}
    shapes |= {"Q": (model.p, model.p), "M": (model.p, model.k)}
    shapes |= {name: values.shape for name, values in variables.items()}
    name, index = _parts(typed)
    name = checks.choice("quantity", name, [*shapes, "M[0,0]"])
    shape = shapes[name]
    if not index and (name in OVERLAPS or not shape):
        return name
    if len(index) != len(shape) or any(i >= size for i, size in zip(index, shape, strict=True)):
        extent = " × ".join(map(str, shape)) or "one number"
        cause = f"has no {typed}" if index else f"needs an index, as in {name}[0]"
        raise ValueError(f"{name} is {extent}, counted from 0, and {cause}")
    return f"{name}[{','.join(map(str, index))}]"


@dataclass(frozen=True, kw_only=True)
class Passage:
    """`of` is a measure such as the risk, or a variable; an entry such as M[0,0]; or Q or M, for
    the largest size of any of its entries. It has crossed once it is at least `above`, or at most
    `below`."""

    of: str
    above: float | None = None
    below: float | None = None
    stop: bool = True  # Whether a run stays as it is from then on.

    def __post_init__(self) -> None:
        if (self.above is None) == (self.below is None):
            raise ValueError("give the level as one of above and below")
        side = "below" if self.above is None else "above"
        checks.set_frozen(self, **{side: checks.real(side, getattr(self, side), -1e100)})

    def __str__(self) -> str:
        if self.above is None:
            return f"{self.of} ≤ {self.below:g}"
        return f"{self.of} ≥ {self.above:g}"

    def watches_measure(self, model: Model) -> bool:
        """Whether it watches the risk or the like, which costs far more than an overlap."""
        return _parts(self.of)[0] in measure_names(model)

    def values(self, model: Model, P: Array, state: Arrays, alpha: Array) -> Array:
        """What it watches, over the leading axes of the state's blocks."""
        name, index = _parts(self.of)
        if self.of in OVERLAPS:
            block = state[self.of]  # NumPy is slow to reduce short axes, so this loops over them.
            entries = np.moveaxis(block.reshape(*block.shape[:-2], -1), -1, 0)
            return np.asarray(functools.reduce(np.maximum, map(np.abs, entries)))
        found = state[name] if name in state else risk.measures(model, P, state, alpha)[name].value
        entry: tuple[Any, ...] = ..., *index
        return np.asarray(found[entry])

    def is_crossed(self, values: Any) -> Array:
        return np.asarray(values <= self.below if self.above is None else values >= self.above)


_NEVER = np.iinfo(np.int64).max
_TESTS_A_PIECE = 4
_MOST_BLUR = 0.05


class Watched(Runs):
    """Runs that are tested after every step until they have crossed.

    A run that diverges first never crosses.
    """

    def __init__(self, runs: Runs, case: "Case", layout: Layout) -> None:
        assert case.passage is not None
        self._runs, self._case, self._passage, self._layout = runs, case, case.passage, layout
        self.stride = runs.stride
        first = runs.advance(np.zeros(1, np.int64), np.empty(0))
        self._step = np.zeros(len(first), np.int64)  # It is the same for each run.
        self._last = first[:, 0].copy()  # The state in which each run stopped, if it has.
        self._crossed = np.full(len(first), np.inf)  # The step at which each run crossed.
        self._ended = np.full(len(first), _NEVER)  # The one at which it crossed or diverged.
        self._find_crossings(first, self._step[:, None])

    @property
    def is_over(self) -> bool:
        """Whether no run is left to watch."""
        return bool((self._ended < _NEVER).all())

    @property
    def has_stopped(self) -> bool:
        return self._passage.stop and bool((self._ended <= self._step).all())

    def results(self) -> Arrays:
        """For each run, by the paths that they have in a store."""
        return {"runs/passage_step": np.where(self._crossed <= self._step, self._crossed, np.inf)}

    def _values(self, states: Array, steps: Array) -> Array:
        case, state = self._case, self._layout.unpack(states)
        with np.errstate(all="ignore"):
            return self._passage.values(
                case.model, case.teachers_for_measures, state, case.alpha_at(steps)
            )

    def _is_crossed(self, states: Array, steps: Array, runs: Array) -> Array:
        """Whether each state is past the level. It need be right only for these runs."""
        crossed = np.zeros(states.shape[:-1], bool)
        # A measure is dear, but a copy of some of the runs costs more than an overlap.
        some = runs if self._passage.watches_measure(self._case.model) else slice(None)
        crossed[some] = self._passage.is_crossed(self._values(states[some], steps[some]))
        return crossed

    def _find_crossings(self, states: Array, steps: Array) -> None:
        """Note each run that first crosses or diverges among these states, which are over (run,
        test, entry)."""
        waiting = self._ended == _NEVER
        crossed = self._is_crossed(states, steps, waiting)
        ending = crossed.any(axis=1) | self._layout.has_diverged(states[:, -1])
        for run in np.flatnonzero(ending & waiting):
            lost = self._layout.has_diverged(states[run])
            at = (crossed[run] | lost).argmax()
            self._ended[run], self._last[run] = steps[run, at], states[run, at]
            if not lost[at]:
                self._crossed[run] = steps[run, at]

    def _watch(self, ends: Array, step_times: Array) -> Array:
        """Go on to the last of these steps, and return the states at each of them."""
        now = self._step[0]
        stops = np.arange(min(now + 1, ends[0]), ends[-1] + 1)
        states = self._runs.advance(np.diff(stops, prepend=now), step_times)
        self._find_crossings(states, np.broadcast_to(stops, states.shape[:2]))
        return states[:, stops.searchsorted(ends)]

    def advance(self, gaps: Array, step_times: Array) -> Array:
        ends = self._step[0] + np.cumsum(gaps)
        if self.has_stopped:
            states = np.repeat(self._last[:, None], len(gaps), axis=1)
        elif self.is_over:
            states = self._runs.advance(gaps, step_times)
        else:
            states = self._watch(ends, step_times)
        self._step[:] = ends[-1]
        has_stopped = (self._ended[:, None] <= ends) & self._passage.stop
        return np.where(has_stopped[..., None], self._last[:, None], states)

    def skip(self, steps: int, step_times: Array) -> None:
        self.advance(np.array([steps]), step_times)

    def _own(self) -> Arrays:
        return {
            "watch/step": self._step,
            "watch/last": self._last,
            "watch/crossed": self._crossed,
            "watch/ended": self._ended,
        }

    def save(self) -> Arrays:
        return self._runs.save() | self._own()

    def load(self, saved: Arrays) -> None:
        self._runs.load(saved)
        for name, values in self._own().items():
            values[...] = saved[name]


class WatchedPaths(Watched):
    """An approximation's paths are tested a few times in each piece. Where one has crossed,
    bisection finds the step.

    A path is smoother than SGD, so it misses crossings that the noise makes between two tests. A
    run's *blur* says how much that matters: it is the time that the drift needs to cover the noise
    of one of the path's steps, as a share of the time of the passage.
    """

    def __init__(self, paths: Paths, case: "Case", layout: Layout) -> None:
        super().__init__(paths, case, layout)
        self._paths = paths
        self._blur, self._step_errors = np.zeros((2, len(self._step)))

    def results(self) -> Arrays:
        found = super().results()
        blur = self._blur[np.isfinite(found["runs/passage_step"])]
        if len(blur) and np.median(blur) > _MOST_BLUR:
            raise ValueError(
                f"runs reach {self._passage} by their noise more than by their drift, and the "
                "diffusion's steps would miss such crossings; use an exact engine"
            )
        has_stopped = (self._ended <= self._step) & self._passage.stop
        errors = np.where(has_stopped, self._step_errors, self._paths.step_errors())
        return found | {"runs/step_error": errors}

    def _has_ended(self, steps: Array, runs: Array) -> Array:
        states = self._paths.states_at(steps)
        return np.asarray(
            runs & (self._is_crossed(states, steps, runs) | self._layout.has_diverged(states))
        )

    def _watch_next_piece(self) -> None:
        paths, before = self._paths, self._paths.reach
        paths.extend()
        waiting = self._ended == _NEVER
        # Each run has not ended at its `low` step. Those that are `ending` have at their `high`.
        low, high = np.full((2, len(waiting)), before)
        ending = np.zeros_like(waiting)
        for number in range(1, _TESTS_A_PIECE + 1):
            step = before + (paths.reach - before) * number // _TESTS_A_PIECE
            low, high = np.where(ending, low, high), np.where(ending, high, step)
            if step > before and (waiting & ~ending).any():
                ending |= self._has_ended(high, waiting & ~ending)
        if not ending.any():
            return
        while (unsure := ending & (high - low > 1)).any():
            middle = low + (high - low) // 2
            is_past = self._has_ended(middle, unsure)
            low, high = np.where(unsure & ~is_past, middle, low), np.where(is_past, middle, high)
        states = paths.states_at(high)
        self._find_crossings(states[:, None], high[:, None])
        self._step_errors[ending] = paths.step_errors()[ending]
        self._blur[ending] = self._blur_at(states, high)[ending]

    def _blur_at(self, states: Array, steps: Array) -> Array:
        moves = self._paths.moves_at(steps)
        with np.errstate(all="ignore"):
            now, after_drift, after_noise = (
                self._values(each, steps) for each in (states, moves.after_drift, moves.after_noise)
            )
            towards = after_drift - now if self._passage.below is None else now - after_drift
            blur = np.abs(after_noise - now) / towards * moves.steps / steps
        return np.where(towards > 0, blur, np.inf)

    def _watch(self, ends: Array, step_times: Array) -> Array:
        states = []
        for end, gap in zip(ends, np.diff(ends, prepend=self._step[0]), strict=True):
            while self._paths.reach < end and not self.is_over:
                self._watch_next_piece()
            if self._passage.stop and (self._ended <= end).all():
                states.append(self._last[:, None].copy())
            else:
                states.append(self._paths.advance(np.array([gap]), step_times))
        return np.concatenate(states, axis=1)

    def _own(self) -> Arrays:
        return super()._own() | {"watch/blur": self._blur, "watch/errors": self._step_errors}
