"""Reusing runs that were made for one case in another case of their family.

The cases of a *family* make the very same runs, and differ only in when they record them and what
they measure. So cached runs can serve a case with fewer records. If they were saved with their
engine's last state, they can also go on to a later horizon. The cache asks a `Recording` which runs
will do, and `Batch.take_over` then uses them.
"""

import bisect
from typing import NamedTuple, Self

import numpy as np

from sgdlimit.problem.state import Array, Arrays
from sgdlimit.runs.case import Case

END = "end/"  # The prefix of the paths under which results hold the engine's last state.


class Recording(NamedTuple):
    """How a case's runs were recorded. The cache keeps this beside them."""

    steps: tuple[int, ...]
    measured: frozenset[str]  # The names of its ODEs, and its observables as "name = formula".
    resumable: bool  # True if the results hold the engine's last state.

    @classmethod
    def from_case(cls, case: Case) -> Self:
        observables = (f"{name} = {formula}" for name, formula in case.observables.items())
        return cls(case.steps, frozenset([*case.odes, *observables]), case.resumable)

    def arrays(self) -> Arrays:
        return {
            "steps": np.array(self.steps),
            "measured": np.array(sorted(self.measured), dtype=str),
            "resumable": np.array(self.resumable),
        }

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        steps, measured = arrays["steps"].tolist(), arrays["measured"].tolist()
        return cls(tuple(steps), frozenset(measured), bool(arrays["resumable"]))

    def serves(self, case: Case) -> bool:
        """Return whether runs that were recorded in this way can be used for the case.

        They must have each of its records up to their own end, and be resumable if it ends later.
        An ODE whose means are sampled depends on the horizon, so its case needs the same end.
        """
        covered = case.steps[: bisect.bisect_right(case.steps, self.steps[-1])]
        can_reach_the_end = self.resumable or len(covered) == len(case.steps)
        if case.has_sampled_odes and self.steps[-1] != case.steps[-1]:
            return False
        return bool(covered) and set(covered) <= set(self.steps) and can_reach_the_end

    def has_the_measures_of(self, case: Case) -> bool:
        """Return whether the runs were measured in every way that the case asks for.

        If not, only the runs whose states were kept can be used, by measuring those again.
        """
        return self.from_case(case).measured <= self.measured


def shared_records(earlier_steps: tuple[int, ...], steps: tuple[int, ...]) -> Array:
    """Return the index in `earlier_steps` of each of `steps`, leaving out any past their end."""
    return np.searchsorted(earlier_steps, steps[: bisect.bisect_right(steps, earlier_steps[-1])])


def end_state(results: Arrays) -> Arrays:
    """Return the engine's last state under the engine's own names, or {} if it was not saved."""
    return {
        path.removeprefix(END): values for path, values in results.items() if path.startswith(END)
    }


def without_end_state(results: Arrays) -> Arrays:
    return {path: values for path, values in results.items() if not path.startswith(END)}
