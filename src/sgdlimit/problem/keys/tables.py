"""A number that changes in stages, given as a table over time.

A model's `schedule`, which is a factor on its learning rates, and any of its `parameters` may be
such a table. A *stage* is the time for which one value holds. Times are given as α, the number of
samples over the dimension d, or as the ODE's time t; `t_of_alpha` is the model's ratio t/α.
"""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sgdlimit import checks
from sgdlimit.problem.formulas import feature_points
from sgdlimit.problem.keys import parsing
from sgdlimit.problem.state import Array, Arrays

_MAX_VALUES = 10_000
_KEYS = ("alpha", "t", "value")
# A time is multiplied by this, so that rounding does not leave it just before its stage.
ROUND_UP_FACTOR = 1 + feature_points.SAME_POINT_TOLERANCE / 2
_MAX_VALUES_SHOWN = 6
_MIN_STAGE = 1e-12  # A stage's least length, as a share of the time at which it ends.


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
    _digest: str  # A hash of the arrays, which cannot themselves be hashed or compared by ==.

    def __init__(
        self, *, alpha: ArrayLike | None = None, t: ArrayLike | None = None, value: ArrayLike
    ) -> None:
        if (alpha is None) == (t is None):
            raise ValueError("give a Schedule's times as one of alpha and t")
        clock, typed_times = ("alpha", alpha) if t is None else ("t", t)
        times = checks.finite_array(
            f"a Schedule's {clock}", typed_times, ndim=1, maximum=_MAX_VALUES
        )
        values = checks.finite_array("a Schedule's value", value, ndim=1, maximum=_MAX_VALUES)
        if len(times) != len(values):
            raise ValueError(
                f"a Schedule needs one value for each {clock}, which is the time from which that "
                f"value holds; this has {len(times):,} times and {len(values):,} values"
            )
        if times[0] != 0:
            raise ValueError(f"a Schedule's first {clock} must be 0, not {times[0]:g}")
        if len(not_rising := np.flatnonzero(np.diff(times) <= _MIN_STAGE * np.abs(times[1:]))):
            before, after = times[not_rising[0] : not_rising[0] + 2]
            raise ValueError(f"a Schedule's {clock} must rise, but {after:g} follows {before:g}")
        for name, size in (f"last {clock}", times[-1]), ("largest value", np.abs(values).max()):
            checks.real(f"a Schedule's {name}", size, minimum=0, maximum=checks.MAX_MAGNITUDE)
        digest = hashlib.sha256(clock.encode() + times.tobytes() + values.tobytes()).hexdigest()
        checks.set_frozen(
            self, value=values, _digest=digest, **{"alpha": None, "t": None, clock: times}
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        """Return the table as it would be typed, or for a long one its length and its hash."""
        if len(self.value) > _MAX_VALUES_SHOWN:
            clock = "alpha" if self.t is None else "t"
            return f"Schedule({len(self.value)} values over {clock}, {self._digest[:8]})"
        columns = (f"{name}={numbers}" for name, numbers in describe(self).items())
        return f"Schedule({', '.join(columns)})".replace(".0,", ",").replace(".0]", "]")


def describe(table: Schedule) -> dict[str, list[float]]:
    """Return the keywords that make the table, as lists."""
    return {key: column.tolist() for key in _KEYS if (column := getattr(table, key)) is not None}


def is_a_table(value: object) -> bool:
    """Return whether the value is a `Schedule`, or a mapping with any of its keywords."""
    if isinstance(value, Mapping):
        return any(checks.known_spelling(key, _KEYS) for key in value)
    return isinstance(value, Schedule)


def as_schedule(value: Any) -> Schedule:
    """Return a `Schedule`, from itself or from a mapping of its keywords in any letter case."""
    if isinstance(value, Schedule):
        return value
    columns = {checks.choice("key of a Schedule", key, _KEYS): value[key] for key in value}
    if "value" not in columns:
        raise ValueError("a Schedule needs the key value, beside alpha or t")
    return Schedule(**columns)


def parse(value: Any) -> dict[str, list[float]]:
    """Check a table in a config, whose numbers may be text, and return its description."""
    if isinstance(value, Mapping):
        columns = parsing.filled_entries(value, _KEYS)
        value = {
            key: parsing.nested_numbers(column, max_depth=1) for key, column in columns.items()
        }
    return describe(as_schedule(value))


def stage_starts(table: Schedule, t_of_alpha: float) -> Array:
    """Return the α at which each of the table's stages begins."""
    return np.asarray(table.alpha if table.t is None else table.t / t_of_alpha)


def all_stage_starts(tables: Iterable[Schedule], t_of_alpha: float) -> Array:
    """Return each α at which any of the tables begins a stage, in rising order from 0."""
    starts = (stage_starts(table, t_of_alpha) for table in tables)
    return np.unique(np.concatenate([[0.0], *starts]))


def values_at(tables: Mapping[str, Schedule], t_of_alpha: float, alpha: Array) -> Arrays:
    """Return "alpha", "t" and each table's value at these values of α, each in their shape."""
    values = {"alpha": alpha, "t": alpha * t_of_alpha}
    for name, table in tables.items():
        starts = stage_starts(table, t_of_alpha)
        stage = np.searchsorted(starts, alpha * ROUND_UP_FACTOR, "right") - 1
        values[name] = table.value[stage]
    return values
