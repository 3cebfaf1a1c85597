"""How a study's cases lie in one Dataset: its dimensions, its coordinates and its variables.

Where a case has fewer seeds, records, units or bands than another, the rest is NaN.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from sgdlimit.problem.model import bands
from sgdlimit.problem.starts import Start
from sgdlimit.problem.state import Array
from sgdlimit.runs import description
from sgdlimit.runs.case import Case, nearest_steps
from sgdlimit.storage import variables
from sgdlimit.theory.means import recognition

if TYPE_CHECKING:
    import xarray as xr

Place: TypeAlias = dict[str, Any]  # A case's value of each swept key.

_COORDINATES = ("seed", "time", "step", "quantile")
_OF_NO_RUN = {"P": "P_teachers", "P_band": "P_band"}  # On a Mac, P would be the same folder as p.
_OF_NO_RUN |= {"band_eigenvalue": "band_eigenvalue", "band_share": "band_share"}


def variable_name(path: str) -> str | None:
    """For an array of a case. It is None for a coordinate. Copies of one array share a name."""
    group, _, name = path.rpartition("/")
    if name in _COORDINATES:
        return None
    if name in _OF_NO_RUN:
        return _OF_NO_RUN[name]
    return name if group in ("runs", "sgd") else f"{name}_{group}"


def is_a_copy(path: str) -> bool:
    group, _, name = path.rpartition("/")
    return path == "sgd/risk" or (group == "ode" and name in _OF_NO_RUN)


class Column(NamedTuple):
    """A variable of the Dataset. Its dimensions follow those of the cases."""

    dimensions: tuple[str, ...]
    shape: tuple[int, ...]
    meaning: str

    @property
    def has_seeds(self) -> bool:
        return self.dimensions[:1] == ("seed",)


def _labels(values: Sequence[Any]) -> list[Any]:
    """Where some are text, all are."""
    if not any(isinstance(value, str) for value in values):
        return list(values)
    return [f"{value:.12g}" if isinstance(value, float) else str(value) for value in values]


def _array(values: Sequence[Any]) -> Array:
    return np.array(values, dtype=object if isinstance(values[0], str) else None)


def _axes(cases: Sequence[Case], places: Sequence[Place | None]) -> dict[str, list[Any]]:
    """For each dimension, each case's label along it."""
    given = [place for place in places if place is not None]
    if len({tuple(place.values()) for place in given}) < len(cases):
        return {"case": [case.identity.name for case in cases]}
    axes = {key: _labels([place[key] for place in given]) for key in given[0]}
    return {key: labels for key, labels in axes.items() if len(set(labels)) > 1}


def _most_kinds(case: Case) -> int:
    is_fixed = isinstance(case.start, Start) and case.start.name == "fixed"
    is_reduced = is_fixed and case.model.spectrum is None and recognition.is_reducible(case.model)
    return (
        min(case.model.p, case.model.k)
        if is_reduced and "mean_field" not in case.odes
        else case.model.p
    )


class Alignment:
    def __init__(
        self, cases: Sequence[Case], places: Sequence[Place | None], nominal_times: Sequence[Array]
    ) -> None:
        self.cases, self._nominal_times = cases, nominal_times
        self._axes = _axes(cases, places)
        self._ticks = {
            key: list(dict.fromkeys(labels)) if isinstance(labels[0], str) else sorted(set(labels))
            for key, labels in self._axes.items()
        }
        self.dimensions = tuple(self._ticks)
        self.shape = tuple(map(len, self._ticks.values()))
        self.indices: list[tuple[int, ...]] = [()] * len(cases)  # Each case's, along those.
        for key, ticks in self._ticks.items():
            at = {tick: number for number, tick in enumerate(ticks)}
            pairs = zip(self.indices, self._axes[key], strict=True)
            self.indices = [(*index, at[label]) for index, label in pairs]
        self.numbers = np.full(self.shape, -1)  # The case at each index, or -1 if there is none.
        for number, index in enumerate(self.indices):
            self.numbers[index] = number

        # For each case, its own record at each nominal time. Several may fall on one step.
        self.records = [
            np.searchsorted(case.steps, nearest_steps(times, case.dt))
            for case, times in zip(cases, nominal_times, strict=True)
        ]
        p, k = max(case.model.p for case in cases), max(case.model.k for case in cases)
        self.sizes = {"student": p, "student2": p, "teacher": k, "teacher2": k}
        self.sizes["student_kind"] = self.sizes["student_kind2"] = max(map(_most_kinds, cases))
        self.sizes["seed"] = max(case.seeds for case in cases)
        self.sizes["record"] = max(map(len, nominal_times))
        self.sizes["band"] = max(len(bands(case.model).shares) for case in cases)
        self._has_own_odes = any(case.has_random_start and case.odes for case in cases)

    def column(self, number: int, path: str, shape: tuple[int, ...]) -> Column:
        """For an array of this shape, in the case of this number."""
        case, axes = self.cases[number], len(shape)
        group, _, name = path.rpartition("/")
        is_of_ode = group.startswith("ode")
        if is_of_ode and self._has_own_odes and not case.has_random_start:
            axes += 1  # Other cases have an ODE for each seed.
        own, meaning = variables.describe(name, axes, case.model, case.observables)
        dimensions = tuple("record" if each == "time" else each for each in own)
        sizes = tuple(self.sizes.get(each) or shape[-1] for each in dimensions)
        if group not in ("runs", "sgd"):
            meaning += ", for the ODE" if group == "ode" else f", for {group}"
        return Column(dimensions, sizes, meaning)

    def aligned(self, number: int, column: Column, values: Array) -> Array:
        """Some of a case's array, with the column's dimensions. It is not padded."""
        if values.ndim < len(column.dimensions):
            values = np.broadcast_to(values, (self.cases[number].keep, *values.shape))
        if "record" in column.dimensions:
            values = values.take(self.records[number], axis=column.dimensions.index("record"))
        return values

    def block_shape(self, most_cases: float) -> tuple[int, ...]:
        """Of blocks of neighbouring cases."""
        shape, room = [], int(most_cases)
        for size in reversed(self.shape):
            parts = math.ceil(size / max(room, 1))
            shape.append(math.ceil(size / parts))
            room //= size
        return tuple(reversed(shape))

    def blocks(self, shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
        each_axis = (
            [slice(first, min(first + step, size)) for first in range(0, size, step)]
            for size, step in zip(self.shape, shape, strict=True)
        )
        return itertools.product(*each_axis)

    def numbers_in(self, block: tuple[slice, ...]) -> Array:
        return np.asarray(self.numbers[block])

    def _needed_axes(self, values: Sequence[Hashable]) -> list[int]:
        """The fewest that are found to decide a value that each case has."""
        axes = list(range(len(self.shape)))
        codes = {value: code for code, value in enumerate(dict.fromkeys(values))}
        table = np.array([(*at, codes[x]) for at, x in zip(self.indices, values, strict=True)])

        def count(columns: list[int]) -> int:
            return len(np.unique(table[:, columns], axis=0)) if columns else 1

        if len(codes) == 1:
            return []
        for axis in range(len(self.shape)):
            others = [each for each in axes if each != axis]
            if count([*others, -1]) == count(others):
                axes = others
        return axes

    def _coordinate(self, values: Array, meaning: str, *more: str) -> "xr.Variable":
        """From a value for each case, over only the dimensions along which it changes."""
        import xarray as xr

        axes = self._needed_axes([x.tobytes() for x in values] if more else values.tolist())
        where = tuple(np.array([index[axis] for index in self.indices]) for axis in axes)
        known = np.zeros([self.shape[axis] for axis in axes], bool)
        known[where] = True
        if known.all():
            whole = np.empty((*known.shape, *values.shape[1:]), values.dtype)
        elif values.dtype == object:
            whole = np.full(known.shape, "", object)
        else:
            whole = np.full((*known.shape, *values.shape[1:]), np.nan)
        whole[where] = values if axes else values[0]
        dimensions = [*(self.dimensions[axis] for axis in axes), *more]
        return xr.Variable(dimensions, whole, {"long_name": meaning})

    def _over_records(self, rows: Sequence[Array], meaning: str) -> "xr.Variable":
        count = self.sizes["record"]
        if any(len(row) < count for row in rows):
            rows = [np.r_[row, np.full(count - len(row), np.nan)] for row in rows]
        return self._coordinate(np.array(rows), meaning, "record")

    def coordinates(self) -> dict[str, "xr.Variable"]:
        import xarray as xr

        def axis(name: str, values: Any, meaning: str) -> xr.Variable:
            return xr.Variable(name, values, {"long_name": meaning})

        found = {
            key: axis(key, _array(x), variables.column_meaning(key))
            for key, x in self._ticks.items()
        }
        found["seed"] = axis("seed", np.arange(self.sizes["seed"]), "seed number")
        found["record"] = axis("record", np.arange(self.sizes["record"]), "record number")

        each_case = list(zip(self.cases, self.records, strict=True))
        steps = [np.array(case.steps)[records] for case, records in each_case]
        times = [case.time[records] for case, records in each_case]
        alphas = [case.alpha_at(case.steps)[records] for case, records in each_case]
        found["nominal_time"] = self._over_records(self._nominal_times, "time t")
        found["time"] = self._over_records(times, "exact time t of the record")
        found["step"] = self._over_records(steps, "SGD steps ν")
        found["alpha"] = self._over_records(alphas, "samples per dimension α")

        listed = description.parameter_rows(self.cases)
        parameters = {key: [each[key] for each in listed] for key in listed[0]}
        parameters["case"] = [case.identity.name for case in self.cases]
        measured = {name for case in self.cases for name in case.model.measures or ()}
        for key, values in parameters.items():
            labels = _labels(["none" if value is None else value for value in values])
            if key in self._axes and _is_the_same(labels, self._axes[key]):
                continue
            name = f"{key}_value" if key in self._axes or key in measured else key
            found[name] = self._coordinate(_array(labels), variables.column_meaning(key))
        return found


def _is_the_same(values: list[Any], labels: list[Any]) -> bool:
    if isinstance(values[0], str) or isinstance(labels[0], str):
        return values == labels
    return bool(np.allclose(values, labels, rtol=1e-12, atol=0))
