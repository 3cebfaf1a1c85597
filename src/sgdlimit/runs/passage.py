"""The step at which a run first crosses a level."""

import functools
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from sgdlimit import checks
from sgdlimit.engines.protocol import Runs
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import DIVERGED, OVERLAPS, Array, Arrays, Layout
from sgdlimit.theory import risk

_ENTRY = re.compile(r"([QM])\[([0-9]{1,9}),([0-9]{1,9})\]")
_NEVER = np.iinfo(np.int64).max


def quantity(value: object, model: Model) -> str:
    """The one spelling of something that can be watched in this model's runs."""
    typed = "".join(checks.instance("of", value, str, "text, such as 'risk' or 'M[0,0]'").split())
    if not (entry := _ENTRY.fullmatch(typed.upper())):
        return checks.choice("quantity", typed, [*risk.names(model), *OVERLAPS, "M[0,0]"])
    block, row, column = entry[1], int(entry[2]), int(entry[3])
    columns = model.p if block == "Q" else model.k
    if row >= model.p or column >= columns:
        raise ValueError(f"{block} is {model.p} × {columns}, counted from 0, and has no {typed}")
    return f"{block}[{row},{column}]"


@dataclass(frozen=True, kw_only=True)
class Passage:
    """`of` is a measure such as the risk; an entry such as M[0,0]; or Q or M, for the largest size
    of any of its entries. It has crossed once it is at least `above`, or at most `below`."""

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

    @property
    def is_of_measure(self) -> bool:
        """Whether it watches the risk or the like, which costs far more than an overlap."""
        return self.of not in OVERLAPS and not _ENTRY.fullmatch(self.of)

    def _watched(self, model: Model, P: Array, state: Arrays) -> Array:
        if entry := _ENTRY.fullmatch(self.of):
            return state[entry[1]][..., int(entry[2]), int(entry[3])]
        if self.of in OVERLAPS:
            block = state[self.of]  # NumPy is slow to reduce short axes, so this loops over them.
            entries = np.moveaxis(block.reshape(*block.shape[:-2], -1), -1, 0)
            return np.asarray(functools.reduce(np.maximum, map(np.abs, entries)))
        return risk.measures(model, P, state)[self.of].value

    def is_crossed(self, model: Model, P: Array, state: Arrays) -> Array:
        """Over the leading axes of the state's blocks."""
        values: Any = self._watched(model, P, state)
        return np.asarray(values <= self.below if self.above is None else values >= self.above)


class Watched(Runs):
    """An engine's runs, which are looked at after every stride of steps until they have crossed.

    A run that diverges first never crosses.
    """

    def __init__(
        self, runs: Runs, passage: Passage, model: Model, P: Array, layout: Layout
    ) -> None:
        self._runs, self._passage = runs, passage
        self._model, self._P, self._layout = model, P, layout
        self.stride = runs.stride
        first = runs.advance(np.zeros(1, np.int64), np.empty(0))
        self._step = np.zeros(len(first), np.int64)  # It is the same for each run.
        self._last = first[:, 0].copy()  # At which each run stopped, if it has.
        self.steps = np.full(len(first), np.inf)  # At which each run crossed.
        self._ended = np.full(len(first), _NEVER)  # At which each run crossed or diverged.
        self._estimates = {name: x[:, 0].copy() for name, x in runs.estimates().items()}
        self._look(first, self._step[:1], np.arange(1))

    @property
    def is_over(self) -> bool:
        """Whether no run is left to watch."""
        return bool((self._ended < _NEVER).all())

    @property
    def has_stopped(self) -> bool:
        return self.is_over and self._passage.stop

    def _has_diverged(self, states: Array) -> Array:
        return np.asarray(~(self._layout.largest_entry(states) < DIVERGED))

    def _look(self, states: Array, steps: Array, looks: Array) -> None:
        """At some of the states after these steps, which are over (run, step, entry)."""
        if len(looks) < len(steps):
            states, steps = states[:, looks], steps[looks]
        estimates = self._runs.estimates()
        crossed, waiting = np.zeros(states.shape[:2], bool), self._ended == _NEVER
        # A measure is dear, but a copy of the runs that still wait costs more than an overlap.
        some = waiting if self._passage.is_of_measure else slice(None)
        with np.errstate(all="ignore"):
            crossed[some] = self._passage.is_crossed(
                self._model, self._P, self._layout.unpack(states[some])
            )
        ending = crossed.any(axis=1) | self._has_diverged(states[:, -1])
        for run in np.flatnonzero(ending & waiting):
            lost = self._has_diverged(states[run])
            at = (crossed[run] | lost).argmax()
            self._ended[run], self._last[run] = steps[at], states[run, at]
            for name, values in estimates.items():
                self._estimates[name][run] = values[run, looks[at]]
            if not lost[at]:
                self.steps[run] = steps[at]

    def advance(self, gaps: Array, factors: Array) -> Array:
        if self.has_stopped:
            return np.repeat(self._last[:, None], len(gaps), axis=1)
        if self.is_over:
            return self._runs.advance(gaps, factors)
        now = self._step[0]
        ends = now + np.cumsum(gaps)
        looks = self.stride * np.arange(now // self.stride + 1, ends[-1] // self.stride + 1)
        stops = np.union1d(looks, ends)
        states = self._runs.advance(np.diff(stops, prepend=now), factors)
        if len(looks):
            self._look(states, stops, stops.searchsorted(looks))
        self._step[:] = ends[-1]
        has_stopped = (self._ended[:, None] <= ends) & self._passage.stop
        return np.where(
            has_stopped[..., None], self._last[:, None], states[:, stops.searchsorted(ends)]
        )

    def skip(self, steps: int, factors: Array) -> None:
        if not self.is_over:
            self.advance(np.array([steps]), factors)
        elif not self.has_stopped:
            self._runs.skip(steps, factors)

    def estimates(self) -> Arrays:
        """A run that has stopped keeps those that it had then."""
        has_stopped = (self._ended < _NEVER) & self._passage.stop
        return {
            name: np.where(has_stopped[:, None], self._estimates[name][:, None], values)
            for name, values in self._runs.estimates().items()
        }

    def _own(self) -> Arrays:
        return {
            "watch/step": self._step,
            "watch/last": self._last,
            "watch/steps": self.steps,
            "watch/ended": self._ended,
        } | {f"watch/{name}": values for name, values in self._estimates.items()}

    def save(self) -> Arrays:
        return self._runs.save() | self._own()

    def load(self, saved: Arrays) -> None:
        self._runs.load(saved)
        for name, values in self._own().items():
            values[...] = saved[name]
