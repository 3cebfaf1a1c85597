"""Giving up a solve that would not end, and finding the line of the model to blame.

A user's *line*, which is one of the model's equations, can make the drift ψ change so abruptly that
an adaptive solver's steps shrink without end. A `StepBudget` notices that early, from the solver's
pace. A `DriftHistory` remembers where ψ was last asked for, so that the refusal can name the line
that changes most there.
"""

import collections

import numpy as np

from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.state import Array
from sgdlimit.theory.drift.psi import Drift
from sgdlimit.theory.drift.switches import lines_at_fixed_sample, switches_in

# The solver's steps in one interval of time, by the accuracy of ψ: a closed form, a quadrature with
# a bound, a smooth sampled mean, or one that jitters. A sampled ψ costs far more.
MAX_STEPS = {"exact": 200_000, "bounded": 50_000, "sampled": 10_000, "rough": 10_000}
_WINDOW = 50  # The solver's pace is the time that a window of so many steps covers.
_SLOW_WINDOWS = 3  # A pace must have been steady for so many windows to be extrapolated.
_STEADY_RATIO = 3  # A pace is steady if it varies by no more than this factor.
_MAX_REMEMBERED_STATES, _MAX_REMEMBERED_NUMBERS = 48, 2**20  # These bound a history's memory.
_ABRUPT_CHANGE = 1e-3  # To be blamed, a line must change by this share of itself in the history.


class StalledError(ValueError):
    """The solver cannot get past some time."""


class StepBudget:
    """The steps that a solver may take to cross an interval of some `length`, from the time 0.

    The solution's first changes take about the time `unit`, which a spectrum can make far below 1.
    """

    def __init__(self, length: float, max_steps: int, unit: float = 1) -> None:
        self._length, self.max_steps, self._unit = length, max_steps, unit
        self.steps = 0
        self._window_ends = [0.0]

    @property
    def pace(self) -> float:
        """The time that the last whole window of steps covered, or infinity before the first."""
        ends = self._window_ends
        return ends[-1] - ends[-2] if len(ends) > 1 else np.inf

    def spend(self, t: float) -> bool:
        """Count a step that has reached this time, and return whether the solver may go on. It may
        not once its steps are too many, or have long been so short that they would be."""
        self.steps += 1
        if self.steps % _WINDOW:
            return self.steps < self.max_steps
        self._window_ends.append(t)
        paces = np.diff(self._window_ends[-_SLOW_WINDOWS - 1 :])
        is_steady = len(paces) == _SLOW_WINDOWS and paces.max() <= _STEADY_RATIO * paces.min()
        # Steps grow with the time, so a pace is extrapolated only by the time so far, or by a unit.
        ahead = min(max(t, self._unit), self._length - t)
        is_too_slow = is_steady and _WINDOW * ahead > self.max_steps * paces.max()
        return self.steps < self.max_steps and not is_too_slow


def _relative_change(values: Array) -> float:
    """Return the largest range of an entry along the second axis, over the size of the values. It
    is infinite if a value is not finite."""
    if not np.isfinite(values).all():
        return np.inf
    return float(np.ptp(values, axis=1).max() / (np.abs(values).max() or 1))


class DriftHistory:
    """The latest times and states at which a solver asked for ψ, with ψ's values there."""

    def __init__(self, drift: Drift) -> None:
        self._drift = drift
        whole_size = max(len(drift.start), drift.model.p**2)  # A refusal needs every student.
        count = min(_MAX_REMEMBERED_STATES, _MAX_REMEMBERED_NUMBERS // whole_size + 2)
        self._calls = collections.deque[tuple[float, Array, Array]](maxlen=count)
        self.latest_time = 0.0  # The latest at which ψ was asked for, since a caller reset this.

    def add(self, t: float, state: Array, psi: Array) -> None:
        self._calls.append((t, state.copy(), psi))
        self.latest_time = max(self.latest_time, t)

    def _line_that_changes(self, entry: int) -> str:
        """Return the name of the line that changes this entry of the state."""
        drift = self._drift
        only_entry = np.zeros(len(drift.start))
        only_entry[entry] = 1
        variables = drift.entries.kept_variables(only_entry)
        graph = graph_of(drift.model)
        changing = (f"d{name}" for name in graph.step.changes if variables[name].any())
        return next(changing, graph.step_line)

    def refusal(self, reason: str) -> StalledError:
        """Return an error that names the line which changes most among the latest states. If no
        line changes much, it names the one that drives the entry whose rate changes most."""
        times, states, rates = (np.array(column) for column in zip(*self._calls, strict=True))
        is_finite = np.isfinite(states).all(axis=1)
        graph = graph_of(self._drift.model)
        # A first value such as b(0), and the risk, are no part of a step of SGD.
        names = [x for x in graph.lines if x in graph and not x.endswith("(0)") and x != "risk"]
        lines = [graph.line(name) for name in names]
        # A line that is a d-vector, or that grows with d, shows only in the step's coefficients.
        lines += [graph.step.dw, *graph.step.along_rows.values()]
        names += [graph.step_line] * (len(lines) - len(names))
        line_values = lines_at_fixed_sample(
            self._drift, lines, states[is_finite].T, times[is_finite]
        )
        changes = np.array([_relative_change(values) for values in line_values])
        has_no_value = np.isinf(changes).any()
        if not has_no_value:  # A polynomial only passes on the changes of other lines.
            changes[[not switches_in(graph, [line]) for line in lines]] = 0
        if changes.max() > _ABRUPT_CHANGE:  # The first that changes much is the cause of the rest.
            name = names[np.argmax(changes >= changes.max() / 2)]
        else:
            spreads = np.nan_to_num(np.ptp(rates[is_finite], axis=0), nan=np.inf)
            name = self._line_that_changes(int(spreads.argmax()))
        fault = "has no value there" if has_no_value else "changes too abruptly there"
        if has_no_value and self._drift.is_sampled:
            fault += ". This ODE is sampled, so its error may be the cause; try an earlier time"
        return StalledError(
            f"the ODE's solver cannot get past t = {times[is_finite][-1]:.6g} {reason}: the line "
            f"{graph.line_text(name)} {fault}"
        )
