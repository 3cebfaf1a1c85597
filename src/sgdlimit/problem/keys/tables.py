"""A number that changes in stages, given as a table over time."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sgdlimit import checks
from sgdlimit.problem.formulas import feature_points
from sgdlimit.problem.state import Array, Arrays

MOST_VALUES = 10_000
KEYS = ("alpha", "t", "value")
# A time is multiplied by this, so that rounding does not leave it just before its stage.
ROUND_UP_FACTOR = 1 + feature_points.SAME_POINT_TOLERANCE / 2
_MOST_SHOWN = 6
_SHORTEST = 1e-12  # A stage, as a share of the time at which it ends.


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Schedule:
    """A table of values over time, for a model's `schedule` or for any of its `parameters`.

    Each value holds from its own time up to the next, and the last one holds for good. A step takes
    the value of the time at which it begins.

    Parameters
    ----------
    alpha, t
        The times, as samples over d or as t: give one. They begin with 0, and rise.
    value
        One for each time, and at most 10,000.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> stages = sl.Schedule(alpha=[0, 3, 4], value=[1, 0, 0.5])
    >>> model = sl.Model(p=2, k=1, gamma=1, schedule=stages)
    >>> sl.integrate(model, alpha=[3, 4, 5]).risk.values.round(3)
    array([0.103, 0.103, 0.087])
    """

    alpha: Array | None
    t: Array | None
    value: Array
    _digest: str

    def __init__(
        self, *, alpha: ArrayLike | None = None, t: ArrayLike | None = None, value: ArrayLike
    ) -> None:
        if (alpha is None) == (t is None):
            raise ValueError("give a Schedule's times as one of alpha and t")
        clock, given = ("alpha", alpha) if t is None else ("t", t)
        times = checks.finite_array(f"a Schedule's {clock}", given, 1, MOST_VALUES)
        values = checks.finite_array("a Schedule's value", value, 1, MOST_VALUES)
        if len(times) != len(values):
            raise ValueError(
                f"a Schedule needs one value for each {clock}, which is the time from which that "
                f"value holds; this has {len(times):,} times and {len(values):,} values"
            )
        if times[0] != 0:
            raise ValueError(f"a Schedule's first {clock} must be 0, not {times[0]:g}")
        if len(wrong := np.flatnonzero(np.diff(times) <= _SHORTEST * np.abs(times[1:]))):
            before, after = times[wrong[0] : wrong[0] + 2]
            raise ValueError(f"a Schedule's {clock} must rise, but {after:g} follows {before:g}")
        checks.real(f"a Schedule's last {clock}", times[-1], 0)
        checks.real("the size of a Schedule's values", np.abs(values).max(), 0)
        digest = hashlib.sha256(clock.encode() + times.tobytes() + values.tobytes()).hexdigest()
        checks.set_frozen(
            self, value=values, _digest=digest, **{"alpha": None, "t": None, clock: times}
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        """A long table is named by its hash."""
        if len(self.value) > _MOST_SHOWN:
            clock = "alpha" if self.t is None else "t"
            return f"Schedule({len(self.value)} values over {clock}, {self._digest[:8]})"
        columns = (f"{name}={numbers}" for name, numbers in describe(self).items())
        return f"Schedule({', '.join(columns)})".replace(".0,", ",").replace(".0]", "]")


def describe(table: Schedule) -> dict[str, list[float]]:
    """Its keywords, as plain data."""
    return {x: column.tolist() for x in KEYS if (column := getattr(table, x)) is not None}


def is_a_table(value: object) -> bool:
    """Whether it is a `Schedule`, or is meant as the keywords of one."""
    if isinstance(value, Mapping):
        return any(checks.known_spelling(key, KEYS) for key in value)
    return isinstance(value, Schedule)


def as_schedule(value: Any) -> Schedule:
    if isinstance(value, Schedule):
        return value
    columns = {checks.choice("key of a Schedule", key, KEYS): x for key, x in value.items()}
    if "value" not in columns:
        raise ValueError("a Schedule needs the key value, beside alpha or t")
    return Schedule(**columns)


def stage_starts(table: Schedule, t_of_alpha: float) -> Array:
    """The α at which each stage begins."""
    return np.asarray(table.alpha if table.t is None else table.t / t_of_alpha)


def all_stage_starts(each: Iterable[Schedule], t_of_alpha: float) -> Array:
    """Each α at which any of the tables begins a stage, from 0 on."""
    return np.unique(np.concatenate([[0.0], *(stage_starts(table, t_of_alpha) for table in each)]))


def values_at(named: Mapping[str, Schedule], t_of_alpha: float, alpha: Array) -> Arrays:
    """alpha, t and each table's value, in the shape of these values of α."""
    found = {"alpha": alpha, "t": alpha * t_of_alpha}
    for name, table in named.items():
        begun = np.searchsorted(stage_starts(table, t_of_alpha), alpha * ROUND_UP_FACTOR, "right")
        found[name] = table.value[begun - 1]
    return found
