"""The steps at which runs are checked, so that their error is the supremum over every step.

A path with the variance s² in a unit of time, seen every m steps, has a maximum that is too low by
0.583·s·√δt·(√m − 1) (Broadie, Glasserman and Kou, 1997). The maximum is at least about 1.3·s·√T,
where T is the time for which a deviation lasts. So m can grow as T/δt does.
"""

import bisect
from collections.abc import Sequence

import numpy as np

from sgdlimit.engines.stops import CHECK, PASS, RECORD, Stops
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case
from sgdlimit.theory.solving.paths import OVERSHOOT, Path

_MISSED_SHARE = 0.0085  # The checks may miss up to this share of the mean error.
_DIFFUSION_CHECKS = 32  # The diffusion's checks in the time for which a deviation lasts.
# The stride is chosen again once the time since an abrupt change has grown by this factor.
_GROWTH = 1.25


def stride(case: Case, steps: Array | float, lasting_steps: Array | float) -> Array:
    """The steps from one check to the next. That is after so many `steps` with no abrupt change,
    where a deviation lasts for so many."""
    lasting = np.clip(steps, 1, np.maximum(lasting_steps, 1))
    if not case.backend.is_exact:  # The diffusion allows for what its checks miss.
        return np.asarray(np.ceil(lasting / _DIFFUSION_CHECKS))
    # The largest of many deviations is larger. Not all of them vary alike, so this is cautious.
    deviations = case.model.p * (case.model.p + case.model.k) / 2 * np.maximum(steps / lasting, 1)
    maximum = 1.3 * (1 + 0.15 * np.log(deviations)) * np.sqrt(lasting)
    return np.asarray(np.floor((1 + _MISSED_SHARE * maximum / OVERSHOOT) ** 2).clip(max=2.0**61))


class Checks:
    """`paths` is the ODE that the runs share, or each run's own. The `pilot` sets the steps, which
    depend on neither the records nor the other seeds."""

    def __init__(self, case: Case, pilot: Path, paths: Sequence[Path]) -> None:
        self._paths = paths
        self._dt = dt = case.dt
        # The stride may change at each of the solver's steps, and at growing times after a change.
        since_change = _GROWTH ** np.arange(16, 200)
        ends = [*np.unique(pilot.stretch_begins)[1:], pilot.begins[-1] + pilot.lengths[-1]]
        edges = [pilot.begins]
        for begin, end in zip(np.unique(pilot.stretch_begins), ends, strict=True):
            edges.append(begin + dt * since_change[dt * since_change < end - begin])
        t = np.unique(np.concatenate(edges))
        pieces = np.searchsorted(pilot.begins, t, side="right") - 1
        lasting_steps = 1 / (pilot.fastest_rates[pieces] * dt).clip(1e-300)
        steps_since_change = (t - pilot.stretch_begins[pieces]) / dt
        strides = stride(case, steps_since_change, lasting_steps).astype(np.int64)
        is_new = np.diff(strides, prepend=0) != 0
        # From each of these steps on, the multiples of its stride are checked.
        self._firsts = np.ceil(np.minimum(t[is_new] / dt, 2.0**62)).astype(np.int64).tolist()
        self._strides = strides[is_new].tolist()

    @property
    def bytes_each(self) -> int:
        return sum(8 * path.coefficients.shape[2] for path in self._paths)

    def steps(self, after: int, last: int, most: int) -> Array:
        """The checks after the step `after` and up to the `last`, or the `most` that come first."""
        found = [np.empty(0, np.int64)]
        for number in range(bisect.bisect_right(self._firsts, after) - 1, len(self._firsts)):
            first, every = max(self._firsts[number], after + 1), self._strides[number]
            if first > last or most == 0:
                break
            stop = min([*self._firsts[number + 1 : number + 2], last + 1, first + most * every])
            found.append(np.arange(-(-first // every) * every, stop, every))
            most -= len(found[-1])
        return np.concatenate(found)

    def with_references(self, stops: Stops, steps: Array) -> Stops:
        references = np.array([path.at(steps * self._dt) for path in self._paths])
        return stops._replace(references=references, places=self._paths[0].places)


def stops(first: int, checks: Array, records: Array, last: int) -> Stops:
    """The stops from the step `first` to the `last`. A check comes before a record of the same
    step."""
    end = [] if last in (*checks[-1:], *records[-1:]) else [last]
    steps = np.concatenate([checks, records, np.array(end, np.int64)])
    actions = np.repeat([CHECK, RECORD, PASS], [len(checks), len(records), len(end)])
    order = np.argsort(steps, kind="stable")
    return Stops(np.diff(steps[order], prepend=first), actions[order])
