"""What runs that were made for one case can do for another case of their family."""

import bisect
from typing import NamedTuple, Self

import numpy as np

from sgdlimit.problem.state import Array, Arrays
from sgdlimit.runs.case import Case

END = "end/"  # Results hold the engine's last state under this.


class Recording(NamedTuple):
    """How a case's runs were recorded."""

    steps: tuple[int, ...]
    measured: frozenset[str]  # Its ODEs and its observables.
    resumable: bool

    @classmethod
    def from_case(cls, case: Case) -> Self:
        observed = (f"{name} = {formula}" for name, formula in case.observables.items())
        return cls(case.steps, frozenset([*case.odes, *observed]), case.resumable)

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
        """Whether its runs have each of the case's records up to their end, and can go on."""
        within = case.steps[: bisect.bisect_right(case.steps, self.steps[-1])]
        can_reach_the_end = self.resumable or len(within) == len(case.steps)
        if case.has_sampled_odes and self.steps[-1] != case.steps[-1]:
            return False
        return bool(within) and set(within) <= set(self.steps) and can_reach_the_end

    def has_the_measures_of(self, case: Case) -> bool:
        """Whether it measured all that the case does. If not, only runs whose states were kept can
        be used."""
        return self.from_case(case).measured <= self.measured


def shared_records(earlier: tuple[int, ...], steps: tuple[int, ...]) -> Array:
    """Among the `earlier` steps, the place of each of `steps` up to their end."""
    return np.searchsorted(earlier, steps[: bisect.bisect_right(steps, earlier[-1])])


def end_state(results: Arrays) -> Arrays:
    return {path.removeprefix(END): x for path, x in results.items() if path.startswith(END)}


def without_end_state(results: Arrays) -> Arrays:
    return {path: x for path, x in results.items() if not path.startswith(END)}
