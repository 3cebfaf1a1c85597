"""The work that one solve of an ODE may take, and the line to blame when it fails."""

import collections

import numpy as np

from sgdlimit.problem.formulas import text
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.state import Array
from sgdlimit.theory.drift.drift import Drift
from sgdlimit.theory.drift.levels import at_one_sample, levels_of

# The solver's steps in one stretch of time, by the accuracy of ψ. A sampled ψ is far dearer.
MOST_STEPS = {"exact": 200_000, "bounded": 50_000, "sampled": 10_000, "rough": 10_000}
_WINDOW = 50  # The solver's pace is taken over so many steps.
_SLOW_WINDOWS = 3
_REMEMBERED, _REMEMBERED_ENTRIES = 48, 2**20  # Of the latest states at which ψ was asked for.
_ABRUPT = 1e-3  # The share of itself by which a line changes among those, if it is the cause.


class StalledError(ValueError):
    """The solver cannot get past some time."""


class Budget:
    """It counts the steps of a solve, and refuses the solve once they are too many, or once they
    have long been so short that they would be."""

    def __init__(self, drift: Drift, length: float, most: int | None = None) -> None:
        self._drift, self._length, self._most = drift, length, most or MOST_STEPS[drift.accuracy]
        self.steps, self._times = 0, [0.0]
        count = min(_REMEMBERED, _REMEMBERED_ENTRIES // len(drift.start) + 2)
        self._latest = collections.deque[tuple[float, Array, Array]](maxlen=count)
        self.furthest = 0.0  # The latest time at which ψ was asked for, since a caller reset it.

    def note(self, t: float, state: Array, psi: Array) -> None:
        """Remember a value of ψ, at the model's time t."""
        self._latest.append((t, state.copy(), psi))
        self.furthest = max(self.furthest, t)

    @property
    def recent_gain(self) -> float:
        """The time that the last whole window of steps covered. It is infinite before the first."""
        return self._times[-1] - self._times[-2] if len(self._times) > 1 else np.inf

    def spend(self, since: float) -> None:
        """Count a step, which has come this far from the stretch's beginning."""
        self.steps += 1
        if self.steps % _WINDOW:
            return
        self._times.append(since)
        gains = np.diff(self._times[-_SLOW_WINDOWS - 1 :])
        is_steady = len(gains) == _SLOW_WINDOWS and gains.max() <= 3 * gains.min()
        # Steps grow with the time, so the pace is held only against the time so far.
        ahead = min(max(since, 1), self._length - since)
        if self.steps >= self._most or (is_steady and _WINDOW * ahead > self._most * gains.max()):
            raise self.refusal(f"within its budget of {self._most:,} steps")

    def refusal(self, reason: str) -> StalledError:
        """An error that names the line which changes most among the latest states."""
        times, states, rates = (np.array(each) for each in zip(*self._latest, strict=True))
        graph, is_finite = graph_of(self._drift.model), np.isfinite(states).all(axis=1)
        names = [name for name in graph.lines if not name.endswith("(0)") and name != "risk"]
        lines = [graph.line(name) for name in names]
        values = at_one_sample(self._drift, lines, states[is_finite].T, times[is_finite])
        changes = np.array([_relative_change(each) for each in values])
        if not np.isinf(changes).any():  # A polynomial only passes on the changes of others.
            changes *= [bool(levels_of(graph, [line])) for line in lines]
        if changes.max() > _ABRUPT:
            name = names[np.argmax(changes >= changes.max() / 2)]
        else:
            spreads = np.nan_to_num(np.ptp(rates[is_finite], axis=0), nan=np.inf)
            name = self._drift.line_of(int(spreads.argmax()))
        fault = "has no value" if np.isinf(changes.max()) else "changes too abruptly"
        return StalledError(
            f"the ODE's solver cannot get past t = {times[is_finite][-1]:.6g} {reason}: the line "
            f"{name} = {text.written(graph.lines[name])} {fault} there"
        )


def _relative_change(values: Array) -> float:
    """The largest range of an entry over its size. It is infinite if a value is missing."""
    if not np.isfinite(values).all():
        return np.inf
    return float(np.ptp(values, axis=1).max() / (np.abs(values).max() or 1))
